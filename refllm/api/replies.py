"""Generations as the dicts of OpenAI's API, whole or as a stream of chunks, for `Llama` and the server.

A reply's choices are its generations, in order. Counterpart: llama-server's `to_json_oaicompat`.
"""

import codecs
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refllm import cancellation
from refllm.api.generation import Generation, Piece
from refllm.api.text_model import TextModel
from refllm.engine.logprobs import Logprobs

Json = dict[str, Any]
_LogprobRow = tuple[str, int, float | None, Json | None]  # token, text offset, logprob, top logprobs


class _Reply:
    _extended = False  # whether to follow llama-server, which adds token ids and cached tokens

    def __init__(self, prefix: str, model: TextModel, name: str, generations: Sequence[Generation]) -> None:
        self.generations = generations
        self._piece = model.vocabulary.piece
        self.id = f"{prefix}-{uuid.uuid4()}"
        self.created = int(time.time())
        self.name = name

    def usage(self, n_per_prompt: int = 1) -> Json:
        """Where each prompt has several choices, it counts once."""
        return token_usage(self.generations, n_per_prompt, self._extended)

    def _wrap(self, kind: str, choices: list[Json]) -> Json:
        header = {"id": self.id, "object": kind, "created": self.created, "model": self.name}
        return header | {"choices": choices}

    def _text(self, token: int) -> str:
        return self._piece(token).decode(errors="ignore")


class CompletionReply(_Reply):
    """`prompts` are the texts, for `echo` and for offsets; by default the tokens are spelled out."""

    def __init__(
        self,
        model: TextModel,
        name: str,
        generations: Sequence[Generation],
        echo: bool = False,
        prompts: Sequence[str | None] = (),
    ) -> None:
        super().__init__("cmpl", model, name, generations)
        self._echo = echo
        self._prompts = [
            text
            if text is not None
            else b"".join(map(self._piece, generation.prompt)).decode(errors="replace")
            for generation, text in zip(generations, prompts or [None] * len(generations), strict=True)
        ]
        self._control = model.vocabulary.control
        self._cursors: dict[int, _Cursor] = {}

    def whole(self, n_per_prompt: int = 1) -> Json:
        """Waits for every generation."""
        choices = []
        for index, generation in enumerate(self.generations):
            generation.wait()
            self._cursors.pop(index, None)
            choices.append(
                self._choice(index, generation.text, generation.logprobs, generation.finish_reason)
            )
        return self._wrap("text_completion", choices) | {"usage": self.usage(n_per_prompt)}

    def chunks(self, index: int, piece: Piece) -> list[Json]:
        """What to send for a piece of the generation at `index`. The finish reason has its own chunk."""
        choices = []
        echo_due = self._echo and piece.finish_reason and index not in self._cursors
        if piece.text or piece.logprobs or echo_due:
            choices.append(self._choice(index, piece.text, piece.logprobs, None))
        if piece.finish_reason:
            choices.append(
                {"text": "", "index": index, "logprobs": None, "finish_reason": piece.finish_reason}
            )
        return [self._wrap("text_completion", [choice]) for choice in choices]

    def usage_chunk(self, n_per_prompt: int = 1) -> Json:
        return self._wrap("text_completion", []) | {"usage": self.usage(n_per_prompt)}

    def _choice(self, index: int, text: str, logprobs: Sequence[Logprobs], finish_reason: str | None) -> Json:
        generation = self.generations[index]
        prompt = self._prompts[index]
        rows: list[_LogprobRow] = []
        if index not in self._cursors:
            self._cursors[index] = _Cursor(len(prompt))
            if self._echo:
                text = prompt + text
                rows = self._prompt_rows(generation, prompt)
        for entry in logprobs:
            hidden = entry.token in self._control and not generation.options.special
            offset = self._cursors[index].advance(b"" if hidden else self._piece(entry.token))
            rows.append(self._row(entry, offset))
        names = ("tokens", "text_offset", "token_logprobs", "top_logprobs")
        table: Json = {name: [row[column] for row in rows] for column, name in enumerate(names)}
        if self._extended:
            table["content"] = logprob_entries(self._piece, logprobs, with_ids=True)
        shown = None if generation.options.logprobs is None else table
        return {"text": text, "index": index, "logprobs": shown, "finish_reason": finish_reason}

    def _prompt_rows(self, generation: Generation, text: str) -> list[_LogprobRow]:
        if not generation.options.prompt_logprobs:
            return []
        first = generation.prompt[0]
        added = first in self._control and not text.startswith(self._text(first))  # a BOS that the text lacks
        pieces = [b"" if added else self._piece(first), *map(self._piece, generation.prompt[1:])]
        has_space_prefix = b"".join(pieces).decode(errors="replace") == " " + text  # SentencePiece adds one
        cursor = _Cursor(-1 if has_space_prefix else 0)
        offsets = [max(0, cursor.advance(piece)) for piece in pieces]
        return [(self._text(first), 0, None, None), *map(self._row, generation.prompt_logprobs, offsets[1:])]

    def _row(self, entry: Logprobs, offset: int) -> _LogprobRow:
        cancellation.check()
        top: Json = {}
        for token, logprob in entry.top:
            top.setdefault(self._text(token), logprob)
        return self._text(entry.token), offset, entry.logprob, top | {self._text(entry.token): entry.logprob}


class _Cursor:
    """Tracks `text_offset`, in characters, over tokens whose bytes may end inside a UTF-8 character."""

    def __init__(self, offset: int) -> None:
        self._offset = offset
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, piece: bytes) -> int:
        """The offset at which the piece starts."""
        start = self._offset
        self._offset += len(self._decoder.decode(piece))
        return start


class ChatReply(_Reply):
    def __init__(self, model: TextModel, name: str, generations: Sequence[Generation]) -> None:
        super().__init__("chatcmpl", model, name, generations)
        self._started: set[int] = set()

    def whole(self, n_per_prompt: int | None = None) -> Json:
        """Waits for every generation."""
        choices = [
            {
                "index": index,
                "message": generation.wait().message,
                "logprobs": None
                if generation.options.logprobs is None
                else self._logprobs(generation.logprobs),
                "finish_reason": generation.finish_reason,
            }
            for index, generation in enumerate(self.generations)
        ]
        return self._wrap("chat.completion", choices) | {"usage": self.usage(n_per_prompt or len(choices))}

    def chunks(self, index: int, piece: Piece) -> list[Json]:
        """What to send for one piece of the generation at `index`: the role first, the finish reason last."""
        if piece.progress:
            return []

        def choice(delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
            return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}

        choices = [] if index in self._started else [choice({"role": "assistant"})]
        self._started.add(index)
        logprobs = self._logprobs(piece.logprobs) if piece.logprobs else None
        for delta in piece.deltas or ([{}] if logprobs else []):
            choices.append(choice(delta, logprobs))
            logprobs = None
        if piece.finish_reason:
            choices.append(choice({}, None, piece.finish_reason))
        return [self._wrap("chat.completion.chunk", [choice]) for choice in choices]

    def usage_chunk(self, n_per_prompt: int | None = None) -> Json:
        usage = self.usage(n_per_prompt or len(self.generations))
        return self._wrap("chat.completion.chunk", []) | {"usage": usage}

    def _logprobs(self, entries: Sequence[Logprobs]) -> Json:
        return {"content": logprob_entries(self._piece, entries, self._extended), "refusal": None}


def token_usage(generations: Sequence[Generation], n_per_prompt: int, extended: bool) -> Json:
    """llama-server (`extended`) also counts the token that ended a reply; llama-cpp-python does not."""
    firsts = generations[::n_per_prompt]
    prompt = sum(first.job.n_prompt if extended else len(first.prompt) for first in firsts)
    completion = sum(each.timings.n_generated if extended else len(each.tokens) for each in generations)
    usage: Json = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
    if extended:
        usage["prompt_tokens_details"] = {"cached_tokens": sum(first.timings.n_cached for first in firsts)}
    return usage


def logprob_entries(piece: Callable[[int], bytes], entries: Sequence[Logprobs], with_ids: bool) -> list[Json]:
    def describe(token: int, logprob: float) -> Json:
        entry = {
            "token": piece(token).decode(errors="ignore"),
            "bytes": list(piece(token)),
            "logprob": logprob,
        }
        return {"id": token} | entry if with_ids else entry

    described = []
    for entry in entries:
        cancellation.check()
        alternatives = [describe(*other) for other in entry.top]
        described.append(describe(entry.token, entry.logprob) | {"top_logprobs": alternatives})
    return described


def embedding_reply(name: str, vectors: Sequence[np.ndarray], n_tokens: int) -> Json:
    data = [
        {"object": "embedding", "embedding": vector.tolist(), "index": i} for i, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": n_tokens, "total_tokens": n_tokens}
    return {"object": "list", "data": data, "model": name, "usage": usage}
