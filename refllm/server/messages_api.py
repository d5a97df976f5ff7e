"""`/v1/messages`: a chat's reply as the content blocks and events of Anthropic's Messages API."""

from collections.abc import Iterator, Sequence

from pydantic_core import from_json

from refllm.engine.logprobs import Logprobs
from refllm.server import prompts
from refllm.server.blocks import Block, BlockReply, new_id
from refllm.server.exchange import EventStream
from refllm.server.failures import HttpError
from refllm.server.messages_request import MessagesRequest
from refllm.server.schema import Json
from refllm.server.service import Ticket

# Nothing checks a thinking block's signature here, but some clients drop a block that has none.
_SIGNATURE = "unsigned"
# The type of a block's delta, and the field that holds its text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


async def messages(ticket: Ticket, body: MessagesRequest) -> Json | EventStream:
    return await _Message(ticket, body).answer()


async def count_tokens(ticket: Ticket, body: MessagesRequest) -> Json:
    prompt = await ticket.in_thread(prompts.chat_prompt, ticket.model, body, ticket.settings)
    return {"input_tokens": len(prompt.tokens)}


class _Message(BlockReply):
    def on_start(self) -> Iterator[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = self._usage() | {"output_tokens": 0}
        yield {"type": "message_start", "message": self._header() | empty | {"usage": usage}}

    def on_progress(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def on_open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block, "")}

    def on_delta(self, block: Block, text: str, logprobs: Sequence[Logprobs]) -> Iterator[Json]:
        kind, field = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def on_close(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def on_finish(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def on_error(self, error: HttpError) -> Iterator[Json]:
        yield error.messages_body()

    def whole(self) -> Json:
        content = [_content(block, _SIGNATURE) for block in self.blocks]
        return self._header() | {"content": content} | self._stop() | {"usage": self._usage()}

    def _header(self) -> Json:
        return {
            "id": f"msg_{new_id()}",
            "type": "message",
            "role": "assistant",
            "model": self.ticket.service.name,
        }

    def _usage(self) -> Json:
        """Unlike in OpenAI's APIs, the input tokens leave out those that came from the prefix cache."""
        timings = self.generation.timings
        return {
            "input_tokens": self.generation.job.n_prompt - timings.n_cached,
            "cache_read_input_tokens": timings.n_cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": timings.n_generated,
        }

    def _stop(self) -> Json:
        generation = self.generation
        if generation.finish_reason == "length":
            at_limit = generation.timings.n_generated == generation.options.max_tokens
            reason = "max_tokens" if at_limit else "model_context_window_exceeded"
        elif generation.finish_reason == "tool_calls":
            reason = "tool_use"
        elif generation.stopped_by in self.body.stop:  # not one of the template's own stop strings
            return {"stop_reason": "stop_sequence", "stop_sequence": generation.stopped_by}
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}


def _content(block: Block, signature: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    try:  # a call that the token limit cut short keeps its finished arguments
        arguments = from_json(block.text or "{}", allow_partial=True)
    except ValueError as error:
        raise HttpError(500, f"the model's arguments for {block.name} are not valid JSON: {error}") from None
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
