"""A chat reply as a list of content blocks, which is how the Responses and Messages APIs both see it.

A chat's deltas name a field: thinking, content, or a tool call. Here a run of deltas of one field is a block,
which opens, grows and closes. Each API then only has to name the events.
"""

import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from refllm.api import Piece
from refllm.engine.logprobs import Logprobs
from refllm.server import prompts, reports
from refllm.server.exchange import EventStream
from refllm.server.failures import HttpError
from refllm.server.options import choice_options
from refllm.server.schema import ChatRequest, Json
from refllm.server.service import Ticket

Kind = Literal["reasoning", "text", "call"]


def new_id() -> str:
    return uuid.uuid4().hex


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""  # of the function that is called
    id: str = field(default_factory=new_id)
    fragments: list[str] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    cut_short: bool = False  # by the token limit

    @property
    def text(self) -> str:
        """For a call, its arguments as JSON."""
        return "".join(self.fragments)


class BlockReply(ABC):
    """Follows one generation. A subclass gives its API's events, and the object that they add up to."""

    def __init__(self, ticket: Ticket, body: ChatRequest) -> None:
        self.ticket = ticket
        self.body = body
        self.blocks: list[Block] = []
        self.n_reasoning_tokens = 0
        self._call_index: int | None = None

    @abstractmethod
    def on_start(self) -> Iterator[Json]:
        """The request has left the queue, so its count of cached tokens is known."""

    @abstractmethod
    def on_progress(self) -> Iterator[Json]:
        """An event to carry the prefill's progress, for a request with `return_progress`."""

    @abstractmethod
    def on_open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def on_delta(self, block: Block, text: str, logprobs: Sequence[Logprobs]) -> Iterator[Json]: ...

    @abstractmethod
    def on_close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def on_finish(self) -> Iterator[Json]: ...

    @abstractmethod
    def on_error(self, error: HttpError) -> Iterator[Json]: ...

    @abstractmethod
    def whole(self) -> Json:
        """The finished reply."""

    async def answer(self) -> Json | EventStream:
        self.ticket.reserve(1)
        await self.ticket.in_thread(self._submit)
        if self.body.stream:
            return EventStream(self._batches(), named=True, on_error=self.on_error)
        pieces = [piece async for arrived in self.ticket.pieces() for _, piece in arrived]
        return await self.ticket.reply_in_thread(self._whole_of, pieces)

    def _submit(self) -> None:
        ticket = self.ticket
        (options,) = choice_options(ticket.model, self.body, ticket.settings.generation)
        ticket.generate(prompts.chat_prompt(ticket.model, self.body, ticket.settings), options, stream=True)
        (self.generation,) = ticket.generations

    def _whole_of(self, pieces: list[Piece]) -> Json:
        for piece in pieces:
            deque(self._add(piece), maxlen=0)  # builds the blocks; nobody wants the events
        return self.whole()

    async def _batches(self) -> AsyncIterator[list[Json]]:
        started = False
        async for arrived in self.ticket.pieces():
            events = [] if started else list(self.on_start())
            started = True
            for _, piece in arrived:
                added = list(self._add(piece))
                if piece.progress and self.body.return_progress:
                    added += self.on_progress()
                if piece.finish_reason:
                    added += self.on_finish()
                if added:
                    added[-1] |= reports.stream_extras(self.body, self.generation, piece)
                events += added
            if events:
                yield events

    def _add(self, piece: Piece) -> Iterator[Json]:
        logprobs = piece.logprobs
        if any("reasoning_content" in delta for delta in piece.deltas):
            self.n_reasoning_tokens += len(piece.tokens)
        for delta in piece.deltas:
            if text := delta.get("reasoning_content"):
                yield from self._extend("reasoning", text)
            if text := delta.get("content"):
                yield from self._extend("text", text, logprobs)
                logprobs = ()
            for call in delta.get("tool_calls", ()):
                if call["index"] != self._call_index:
                    self._call_index = call["index"]
                    yield from self._open("call", call["id"], call["function"]["name"])
                if text := call["function"].get("arguments"):
                    yield from self._extend("call", text)
        if piece.finish_reason:
            if not self.blocks:  # clients read the first block without looking whether there is one
                yield from self._open("text")
            self.blocks[-1].cut_short = piece.finish_reason == "length"
            yield from self.on_close(self.blocks[-1])

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Json]:
        if self.blocks:
            yield from self.on_close(self.blocks[-1])
        self.blocks.append(Block(kind, len(self.blocks), call_id, name))
        yield from self.on_open(self.blocks[-1])

    def _extend(self, kind: Kind, text: str, logprobs: Sequence[Logprobs] = ()) -> Iterator[Json]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(kind)
        block = self.blocks[-1]
        block.fragments.append(text)
        block.logprobs += logprobs
        yield from self.on_delta(block, text, logprobs)
