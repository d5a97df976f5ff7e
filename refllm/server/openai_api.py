"""`/v1/chat/completions` and `/v1/completions`: the API's own replies, with llama-server's additions."""

from collections.abc import AsyncIterator
from dataclasses import replace

from refllm.api import ChatPrompt, ChatReply, CompletionReply, Piece
from refllm.api.replies import token_usage
from refllm.server import prompts, reports
from refllm.server.exchange import EventStream
from refllm.server.options import choice_options
from refllm.server.schema import ChatRequest, CompletionRequest, GenerateRequest, Json
from refllm.server.service import Ticket
from refllm.server.settings import MAX_CHOICES
from refllm.text.messages import checked_messages


class _ChatReply(ChatReply):
    _extended = True


class _CompletionReply(CompletionReply):
    _extended = True


Reply = ChatReply | CompletionReply


async def chat_completions(ticket: Ticket, body: ChatRequest) -> Json | EventStream:
    model = ticket.model
    settings = ticket.settings

    def start() -> ChatPrompt:
        choices = choice_options(model, body, settings.generation)
        prompt = prompts.chat_prompt(model, body, settings)
        for options in choices:
            ticket.generate(prompt, options, body.stream)
        return prompt

    ticket.reserve(body.n)
    prompt = await ticket.in_thread(start)
    answer = await _answer(ticket, body, _ChatReply(model, ticket.service.name, ticket.generations))
    if not isinstance(answer, EventStream) and prompt.options.continue_final_message:
        for choice in answer["choices"]:
            _repeat_prefill(choice["message"], prompt, body)
    return answer


def _repeat_prefill(message: Json, prompt: ChatPrompt, body: ChatRequest) -> None:
    """As in llama-server, a whole message starts with what the client wrote of it. A stream does not."""
    begun = {"content": prompt.prefill, "reasoning_content": prompt.prefilled_thought}
    if prompt.options.reasoning_format == "none":  # thinking stays in the content, as the client spelled it
        begun = {"content": checked_messages(body.messages[-1:])[0]["content"]}
    for field, text in begun.items():
        if text:
            message[field] = text + (message.get(field) or "")


async def completions(ticket: Ticket, body: CompletionRequest) -> Json | EventStream:
    model = ticket.model
    settings = ticket.settings
    given = prompts.split_prompts(body.prompt, f"prompt, with n = {body.n},", MAX_CHOICES // body.n)

    def encode(prompt: object) -> list[int]:
        if not body.suffix:
            return prompts.completion_prompt(model, prompt)
        before, after = (prompts.encode(model, text, False, False) for text in (prompt, body.suffix))
        return model.infill_prompt(before, after, settings.suffix_first)

    def start() -> Reply:
        choices = choice_options(model, body, settings.generation)
        scored = body.echo and body.n_top_logprobs is not None
        for tokens in map(encode, given):
            for options in choices:
                ticket.generate(tokens, replace(options, prompt_logprobs=scored), body.stream)
        texts = [prompt if isinstance(prompt, str) else None for prompt in given for _ in choices]
        return _CompletionReply(model, ticket.service.name, ticket.generations, body.echo, texts)

    ticket.reserve(len(given) * body.n)
    return await _answer(ticket, body, await ticket.in_thread(start))


async def _answer(ticket: Ticket, body: GenerateRequest, reply: Reply) -> Json | EventStream:
    if body.stream:
        return EventStream(_chunks(ticket, body, reply), ending=b"data: [DONE]\n\n")
    await ticket.finished()
    return await ticket.reply_in_thread(reply.whole, body.n) | _extras(ticket)


async def _chunks(ticket: Ticket, body: GenerateRequest, reply: Reply) -> AsyncIterator[list[Json]]:
    async for arrived in ticket.pieces():
        lazy = (chunk for index, piece in arrived for chunk in _chunks_of(ticket, body, reply, index, piece))
        # A prompt's log-probabilities come all at once, and would hold up the event loop.
        scored = ticket.generations[0].options.prompt_logprobs
        chunks: list[Json] = await ticket.reply_in_thread(list, lazy) if scored else list(lazy)
        if chunks:
            yield chunks
    if body.stream_options.include_usage:
        yield [reply.usage_chunk(body.n) | _extras(ticket)]


def _chunks_of(ticket: Ticket, body: GenerateRequest, reply: Reply, index: int, piece: Piece) -> list[Json]:
    generation = ticket.generations[index]
    if not piece.progress:
        chunks = reply.chunks(index, piece)
    elif body.return_progress:
        empty: Json = {"delta": {}} if isinstance(reply, ChatReply) else {"text": ""}
        choice = {"index": index, **empty, "logprobs": None, "finish_reason": None}
        chunks = [reply.usage_chunk() | {"choices": [choice], "usage": None}]
    else:
        return []
    for chunk in chunks:
        chunk["system_fingerprint"] = reports.BUILD
        if body.stream_options.include_usage:
            chunk["usage"] = None
    if chunks:
        chunks[-1] |= reports.stream_extras(body, generation, piece)
    if piece.finish_reason:
        chunks[-1]["timings"] = reports.timings(generation)
        if isinstance(reply, CompletionReply) and not body.stream_options.include_usage:
            chunks[-1]["usage"] = token_usage([generation], 1, extended=True)
    return chunks


def _extras(ticket: Ticket) -> Json:
    return {"system_fingerprint": reports.BUILD, "timings": reports.timings(ticket.generations[0])}
