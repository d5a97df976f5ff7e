"""`/v1/chat/completions` and `/v1/completions`: the API's own replies, with llama-server's additions."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from refllm.api import ChatReply, CompletionReply, Piece
from refllm.engine.logprobs import Logprobs
from refllm.server import prompts, reports
from refllm.server.exchange import Events
from refllm.server.options import choice_options
from refllm.server.schema import Chat, Completion, Generate, Json
from refllm.server.service import Ticket
from refllm.server.settings import MAX_CHOICES
from refllm.text.messages import checked_messages

Reply = ChatReply | CompletionReply


async def chat_completions(ticket: Ticket, body: Chat) -> Json | Events:
    model, settings = ticket.model, ticket.settings

    def start() -> Reply:
        choices = choice_options(model, body, settings.generation)
        prompt = prompts.chat_prompt(model, body, settings)
        for options in choices:
            ticket.generate(prompt, options, body.stream)
        return ChatReply(model, ticket.service.name, ticket.generations)

    ticket.reserve(body.n)
    answer = await _answer(ticket, body, await ticket.off_loop(start))
    if not isinstance(answer, Events) and prompts.continues(body, settings):
        (begun,) = checked_messages(body.messages[-1:])  # a whole message has its start; a stream does not
        for choice in answer["choices"]:
            choice["message"]["content"] = begun["content"] + (choice["message"]["content"] or "")
    return answer


async def completions(ticket: Ticket, body: Completion) -> Json | Events:
    model, settings = ticket.model, ticket.settings
    given = prompts.split_prompts(body.prompt, f"prompt, with n = {body.n},", MAX_CHOICES // body.n)

    def encode(prompt: object) -> list[int]:
        if not body.suffix:
            return prompts.completion_prompt(model, prompt)
        before, after = (prompts.encode(model, text, False, False) for text in (prompt, body.suffix))
        return model.infill_prompt(before, after, settings.suffix_first)

    def start() -> Reply:
        choices = choice_options(model, body, settings.generation)
        scored = body.echo and body.alternatives is not None
        for tokens in map(encode, given):
            for options in choices:
                ticket.generate(tokens, replace(options, prompt_logprobs=scored), body.stream)
        texts = [prompt if isinstance(prompt, str) else None for prompt in given for _ in choices]
        return CompletionReply(model, ticket.service.name, ticket.generations, body.echo, texts)

    ticket.reserve(len(given) * body.n)
    return await _answer(ticket, body, await ticket.off_loop(start))


async def _answer(ticket: Ticket, body: Generate, reply: Reply) -> Json | Events:
    if body.stream:
        return Events(_chunks(ticket, body, reply), ending=b"data: [DONE]\n\n")
    await ticket.finished()
    return await ticket.off_loop(_whole, ticket, body, reply)


def _whole(ticket: Ticket, body: Generate, reply: Reply) -> Json:
    answer = reply.whole()
    for choice, generation in zip(answer["choices"], ticket.generations, strict=True):
        _add_probabilities(ticket, choice, generation.logprobs)
    return answer | _totals(ticket, body)


async def _chunks(ticket: Ticket, body: Generate, reply: Reply) -> AsyncIterator[list[Json]]:
    async for arrived in ticket.pieces():
        chunks = [
            chunk for index, piece in arrived for chunk in _chunks_of(ticket, body, reply, index, piece)
        ]
        if chunks:
            yield chunks
    if body.stream_options.include_usage:
        yield [reply.usage_chunk() | _totals(ticket, body)]


def _chunks_of(ticket: Ticket, body: Generate, reply: Reply, index: int, piece: Piece) -> list[Json]:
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
        _add_probabilities(ticket, chunk["choices"][0], piece.logprobs)
        if body.stream_options.include_usage:
            chunk["usage"] = None
    if chunks:
        chunks[-1] |= reports.stream_extras(body, generation, piece)
    if piece.finish_reason:
        chunks[-1]["timings"] = reports.timings(generation)
        if isinstance(reply, CompletionReply) and not body.stream_options.include_usage:
            chunks[-1]["usage"] = reports.usage([generation], 1)
    return chunks


def _totals(ticket: Ticket, body: Generate) -> Json:
    return {
        "system_fingerprint": reports.BUILD,
        "usage": reports.usage(ticket.generations, body.n),
        "timings": reports.timings(ticket.generations[0]),
    }


def _add_probabilities(ticket: Ticket, choice: Json, entries: Sequence[Logprobs]) -> None:
    """llama-server's list has token ids, and stands in plain completions too, beside OpenAI's table."""
    if choice["logprobs"]:
        choice["logprobs"]["content"] = reports.probabilities(ticket.model, entries)
