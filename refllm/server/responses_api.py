"""`/v1/responses`: a chat's reply as the output items and events of OpenAI's Responses API."""

import itertools
import time
from collections.abc import Iterator, Sequence

from refllm.api.replies import logprob_entries
from refllm.engine.logprobs import Logprobs
from refllm.server import prompts, reports
from refllm.server.blocks import Block, BlockReply, new_id
from refllm.server.exchange import EventStream
from refllm.server.failures import HttpError
from refllm.server.responses_request import ResponsesRequest
from refllm.server.schema import ChatRequest, Json
from refllm.server.service import Ticket

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


async def responses(ticket: Ticket, body: ResponsesRequest) -> Json | EventStream:
    return await _Response(ticket, body).answer()


async def input_tokens(ticket: Ticket, body: ChatRequest) -> Json:
    prompt = await ticket.in_thread(prompts.chat_prompt, ticket.model, body, ticket.settings)
    return {"object": "response.input_tokens", "input_tokens": len(prompt.tokens)}


class _Response(BlockReply):
    body: ResponsesRequest

    def __init__(self, ticket: Ticket, body: ResponsesRequest) -> None:
        super().__init__(ticket, body)
        self._id = f"resp_{new_id()}"
        self._created = int(time.time())
        self._sequence_numbers = itertools.count()

    def on_start(self) -> Iterator[Json]:
        yield self._event("created", response=self._response("in_progress"))
        yield from self.on_progress()

    def on_progress(self) -> Iterator[Json]:
        yield self._event("in_progress", response=self._response("in_progress"))

    def on_open(self, block: Block) -> Iterator[Json]:
        yield self._event("output_item.added", output_index=block.index, item=self._item(block, done=False))
        if block.kind != "call":
            yield self._block_event(block, "content_part.added", part=self._part(block))

    def on_delta(self, block: Block, text: str, logprobs: Sequence[Logprobs]) -> Iterator[Json]:
        event = self._block_event(block, f"{_EVENT_NAMES[block.kind]}.delta", delta=text)
        yield event | {"logprobs": self._logprobs(logprobs)} if block.kind == "text" else event

    def on_close(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        done = self._block_event(block, f"{_EVENT_NAMES[block.kind]}.done")
        if block.kind == "call":
            yield done | {"name": item["name"], "arguments": item["arguments"]}
        else:
            (part,) = item["content"]
            yield done | {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._block_event(block, "content_part.done", part=part)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def on_finish(self) -> Iterator[Json]:
        response = self.whole()
        yield self._event(response["status"], response=response, timings=response["timings"])

    def on_error(self, error: HttpError) -> Iterator[Json]:
        """The API's reference has the error's fields at the top level; clients raise on the nested copy."""
        body = error.responses_body()
        yield body["error"] | body | {"type": "error", "sequence_number": next(self._sequence_numbers)}
        cause = {
            "code": "server_error" if error.status >= 500 else "invalid_prompt",
            "message": error.message,
        }
        yield self._event("failed", response=self._response("failed") | {"error": cause})

    def whole(self) -> Json:
        generation = self.generation
        timings = generation.timings
        cut_short = generation.finish_reason == "length"
        return self._response("incomplete" if cut_short else "completed") | {
            "completed_at": None if cut_short else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": {
                "input_tokens": generation.job.n_prompt,
                "input_tokens_details": {"cached_tokens": timings.n_cached, "cache_write_tokens": 0},
                "output_tokens": timings.n_generated,
                "output_tokens_details": {"reasoning_tokens": self.n_reasoning_tokens},
                "total_tokens": generation.job.n_prompt + timings.n_generated,
            },
            "timings": reports.timings(generation),
        }

    def _response(self, status: str) -> Json:
        sampling = self.generation.options.sampling
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "status": status,
            "model": self.ticket.service.name,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "parallel_tool_calls": self.body.parallel_tool_calls,
            "tool_choice": "auto",
            "tools": [],
            "text": {"format": {"type": "text"}},
            **self.body.echoed,
        }

    def _item(self, block: Block, done: bool = True) -> Json:
        status = "incomplete" if block.cut_short else "completed"
        item: Json = {"id": _item_id(block), "status": status if done else "in_progress"}
        if block.kind == "call":
            item |= {"type": "function_call", "call_id": block.call_id, "name": block.name}
            if block.name in self.body.namespaces:
                item["namespace"], item["name"] = self.body.namespaces[block.name]
            return item | {"arguments": block.text}
        item["content"] = [self._part(block)] if done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _part(self, block: Block) -> Json:
        part: Json = {"type": _EVENT_NAMES[block.kind], "text": block.text}
        if block.kind == "text":
            part |= {"annotations": [], "logprobs": self._logprobs(block.logprobs)}
        return part

    def _logprobs(self, entries: Sequence[Logprobs]) -> list[Json]:
        return logprob_entries(self.ticket.model.vocabulary.piece, entries, with_ids=False)

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **fields}

    def _block_event(self, block: Block, name: str, **fields: object) -> Json:
        event = self._event(name, item_id=_item_id(block), output_index=block.index, **fields)
        return event if block.kind == "call" else event | {"content_index": 0}


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"
