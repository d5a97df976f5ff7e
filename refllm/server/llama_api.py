"""llama-server's own endpoints for completing, filling in and tokenizing text."""

from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import cache
from typing import Any

from refllm.api import GenerationOptions, Piece
from refllm.server import prompts, reports, schema
from refllm.server.exchange import EventStream
from refllm.server.line_limits import LineLimits
from refllm.server.options import choice_options
from refllm.server.schema import Json
from refllm.server.service import Ticket
from refllm.server.settings import MAX_CHOICES

ANY_SLOT = -1  # all requests share one KV cache, so none has a slot of its own


async def completion(ticket: Ticket, body: schema.NativeCompletionRequest) -> Any:
    given = prompts.split_prompts(body.prompt, f"prompt, with n = {body.n},", MAX_CHOICES // body.n)
    ticket.reserve(len(given) * body.n)
    return await _NativeCompletion(ticket, body).answer(
        lambda options: [prompts.completion_prompt(ticket.model, prompt) for prompt in given]
    )


async def infill(ticket: Ticket, body: schema.InfillRequest) -> Any:
    def encode(options: GenerationOptions) -> list[list[int]]:
        return [prompts.infill_prompt(ticket.model, body, options.max_tokens, ticket.settings.suffix_first)]

    ticket.reserve(body.n)
    return await _NativeCompletion(ticket, body).answer(encode)


class _NativeCompletion:
    def __init__(self, ticket: Ticket, body: schema.NativeCompletionRequest) -> None:
        self._ticket = ticket
        self._model = ticket.model
        self._body = body
        self._limits: list[LineLimits | None] = []

    async def answer(self, encode: Callable[[GenerationOptions], list[list[int]]]) -> Any:
        await self._ticket.in_thread(self._start, encode)
        if self._body.stream:
            return EventStream(self._chunks())
        await self._ticket.finished()
        results: list[Json] = await self._ticket.reply_in_thread(
            list, map(self._result, range(len(self._limits)))
        )
        return results if len(results) > 1 else results[0]

    def _start(self, encode: Callable[[GenerationOptions], list[list[int]]]) -> None:
        choices = choice_options(self._model, self._body, self._ticket.settings.generation)
        self._settings = reports.generation_settings(choices[0], self._body)
        for tokens in encode(choices[0]):
            for options in choices:
                self._generate(tokens, options)

    def _generate(self, tokens: list[int], options: GenerationOptions) -> None:
        body = self._body
        limits = None
        if body.n_indent or body.t_max_predict_ms > 0:
            limits = watched = LineLimits(body.n_indent, body.t_max_predict_ms)
            options = replace(options, stop_when=lambda tokens, logits: watched.reached)
        self._limits.append(limits)
        self._ticket.generate(tokens, options, body.stream, limits)

    async def _chunks(self) -> AsyncIterator[list[Json]]:
        n_sent = [0] * len(self._limits)
        async for arrived in self._ticket.pieces():
            chunks = []
            for index, piece in arrived:
                end_token = self._ticket.generations[index].end_token
                if piece.finish_reason and end_token is not None:
                    piece = replace(piece, tokens=[*piece.tokens, end_token])
                n_sent[index] += len(piece.tokens)
                if piece.text or piece.tokens or (piece.progress and self._body.return_progress):
                    chunks.append(self._partial(index, piece, n_sent[index]))
                if piece.finish_reason:
                    chunks.append(self._result(index))
            if chunks:
                yield chunks

    def _partial(self, index: int, piece: Piece, n_sent: int) -> Json:
        generation = self._ticket.generations[index]
        chunk = {
            "index": index,
            "content": piece.text,
            "tokens": piece.tokens,
            "stop": False,
            "id_slot": ANY_SLOT,
            "tokens_predicted": n_sent,
            "tokens_evaluated": generation.job.n_prompt,
        }
        if piece.logprobs:
            chunk["completion_probabilities"] = reports.probabilities(self._model, piece.logprobs)
        return chunk | reports.stream_extras(self._body, generation, piece)

    def _result(self, index: int) -> Json:
        """A finished generation's final message, without what a stream has already sent."""
        generation = self._ticket.generations[index]
        limits = self._limits[index]
        body = self._body
        text = limits.text if limits else generation.text
        job = generation.job
        options = generation.options
        ended = [] if generation.end_token is None else [generation.end_token]
        stop_type = "eos" if ended else "limit" if generation.stopped_by is None else "word"
        context_full = generation.finish_reason == "length" and job.timings.n_generated != options.max_tokens
        result = {
            "index": index,
            "content": "" if body.stream else text,
            "tokens": generation.tokens + ended if body.return_tokens and not body.stream else [],
            "id_slot": ANY_SLOT,
            "stop": True,
            "model": self._ticket.service.name,
            "tokens_predicted": job.timings.n_generated,
            "tokens_evaluated": job.n_prompt,
            "generation_settings": self._settings | {"seed": generation.seed},
            "prompt": b"".join(map(self._model.vocabulary.piece, generation.prompt)).decode(errors="replace"),
            "has_new_line": "\n" in text,
            "truncated": job.truncated or context_full,
            "stop_type": "limit" if limits and limits.reached else stop_type,
            "stopping_word": generation.stopped_by or "",
            "tokens_cached": len(job.tokens) - 1 if job.timings.n_generated else len(job.tokens),
            "timings": reports.timings(generation),
        }
        if generation.logprobs and not body.stream:
            result["completion_probabilities"] = reports.probabilities(self._model, generation.logprobs)
        return _select_fields(result, body.response_fields) if body.response_fields else result


def _select_fields(result: Json, paths: list[str]) -> Json:
    """The values at paths such as "timings/prompt_n", each under its path."""
    picked = {}
    for path in paths:
        value: Any = result
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            picked[path] = value
    return picked


async def tokenize(ticket: Ticket, body: schema.TokenizeRequest) -> Json:
    @cache  # a long text has few distinct tokens
    def spelled(token: int) -> Json:
        piece = ticket.model.vocabulary.piece(token)
        try:
            return {"id": token, "piece": piece.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(piece)}

    def work() -> Json:
        tokens = prompts.encode(ticket.model, body.content, body.add_special, body.parse_special)
        return {"tokens": list(map(spelled, tokens)) if body.with_pieces else tokens}

    return await ticket.in_thread(work)


async def detokenize(ticket: Ticket, body: schema.DetokenizeRequest) -> Json:
    text = await ticket.in_thread(ticket.model.tokenizer.decode, body.tokens, True)
    return {"content": text.decode(errors="replace")}


async def apply_template(ticket: Ticket, body: schema.ChatRequest) -> Json:
    return {"prompt": await ticket.in_thread(prompts.chat_text, ticket.model, body, ticket.settings)}
