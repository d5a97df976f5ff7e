"""What one forward pass is given: a flat run of tokens from any number of sequences.

Prefill, decode and serving differ only in the batch they build. Counterpart: `llama_batch`.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from refllm.errors import InvalidInputError

PAGE_SIZE = 64  # tokens in one page (vLLM: block) of the KV cache


def pages_for(tokens: int) -> int:
    return (tokens + PAGE_SIZE - 1) // PAGE_SIZE


def cache_slots(pages: Sequence[int] | np.ndarray, start: int, stop: int) -> np.ndarray:
    """The slot mapping: where the KV cache keeps tokens [start, stop) of the owner of these pages."""
    page, offset = np.divmod(np.arange(start, stop, dtype=np.int32), PAGE_SIZE)
    return np.asarray(pages, np.int32)[page] * PAGE_SIZE + offset


@dataclass(frozen=True)
class Span:
    """One sequence's part of a batch: `length` new tokens that follow `start` cached ones."""

    start: int
    length: int
    pages: Sequence[int]  # the sequence's page table: its pages of the KV cache, in order
    # A second page table, for sliding-window layers. Pages wholly before the window may be anyone's.
    window_pages: Sequence[int] = field(default=(), kw_only=True, repr=False)

    @property
    def stop(self) -> int:
        return self.start + self.length


class Batch:
    """T tokens, span after span. It checks itself and is read-only, so kernels can trust it.

    Give either `tokens` [T] or `embeddings` [T, D]. `positions` is [T] or [axes, T] and defaults to each
    token's index in its sequence. `outputs` lists the rows whose result is wanted, by default all.
    With `causal` off, a token also sees the later tokens of its span.

    For recurrent layers, `state_in` [spans] names the slot that each span starts from (-1: zeros), and
    `state_out` [T] the slot that receives the state after each token (-1: none). A span may overwrite the
    slot that it starts from, but no slot that another span uses.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        tokens: ArrayLike | None = None,
        *,
        embeddings: np.ndarray | None = None,
        positions: ArrayLike | None = None,
        outputs: ArrayLike | None = None,
        causal: bool = True,
        state_in: ArrayLike | None = None,
        state_out: ArrayLike | None = None,
    ) -> None:
        if not spans or any(span.start < 0 or span.length < 1 for span in spans):
            raise InvalidInputError("a batch needs at least one span, and each span at least one token")
        if (tokens is None) == (embeddings is None):
            raise InvalidInputError("a batch takes either tokens or embeddings")
        self.causal = causal
        self.size = size = sum(span.length for span in spans)

        self.span_of = _frozen(np.repeat(np.arange(len(spans)), [span.length for span in spans]))  # [T]
        self.indices = _frozen(np.concatenate([np.arange(span.start, span.stop) for span in spans]))  # [T]
        self._map_slots(spans)

        self.tokens = None if tokens is None else _checked("token id", tokens)
        self.embeddings = None if embeddings is None else _frozen(embeddings, np.float32)
        self.positions = np.atleast_2d(self.indices if positions is None else _checked("position", positions))
        self.outputs = _frozen(np.arange(size)) if outputs is None else _checked("output row", outputs, size)
        for name, array, rank, axis in (
            ("tokens", self.tokens, 1, 0),
            ("embeddings", self.embeddings, 2, 0),
            ("positions", self.positions, 2, 1),
        ):
            if array is not None and (array.ndim != rank or array.shape[axis] != size or not array.size):
                raise InvalidInputError(f"the spans hold {size} tokens, but {name} has shape {array.shape}")
        if self.outputs.ndim != 1 or len(self.outputs) > size:
            raise InvalidInputError(f"outputs must list at most {size} rows, not {self.outputs.shape}")
        self.state_in = _state_slots("state_in", state_in, len(spans))
        self.state_out = _state_slots("state_out", state_out, size)
        if state_out is not None:
            self._refuse_shared_states()
        self._windowed: Batch | None = None
        if spans[0].window_pages:
            windowed = copy.copy(self)
            windowed._map_slots([Span(span.start, span.length, span.window_pages) for span in spans])
            self._windowed = windowed

    def for_window(self, window: int) -> "Batch":
        """The batch whose `spans`, `page_table` and `slots` hold for a layer with this sliding window."""
        return self._windowed if window and self._windowed else self

    def span_rows(self) -> list[range]:
        """The rows of each span."""
        stops = accumulate(span.length for span in self.spans)
        return [range(stop - span.length, stop) for span, stop in zip(self.spans, stops, strict=True)]

    def key_ranges(self, window: int = 0) -> np.ndarray:
        """For each token, the indices [first, stop) of the keys that it may see. -> [T, 2]"""
        ranges = np.zeros((self.size, 2), np.int32)
        if window:
            ranges[:, 0] = np.maximum(0, self.indices + 1 - window)
        ranges[:, 1] = (
            self.indices + 1 if self.causal else np.take([s.stop for s in self.spans], self.span_of)
        )
        return ranges

    def check_input(self, n_vocab: int, width: int) -> None:
        """Refuse ids outside an embedding table [n_vocab, width], or embeddings of another width."""
        if self.tokens is not None and self.tokens.max() >= n_vocab:
            raise InvalidInputError(f"token id {self.tokens.max()} is outside the vocabulary of {n_vocab}")
        if self.tokens is None:
            self.check_embeddings(width)

    def check_embeddings(self, width: int) -> None:
        if self.embeddings is None:
            raise InvalidInputError("this part of the model takes embeddings, not token ids")
        if self.embeddings.shape[1] != width:
            raise InvalidInputError(f"embeddings are {self.embeddings.shape[1]} wide, not {width}")

    def check_pages(self, n_pages: int) -> None:
        if self.page_table.max() >= n_pages:
            raise InvalidInputError(f"page {self.page_table.max()} is outside a cache of {n_pages} pages")

    def check_states(self, n_slots: int) -> None:
        if (slot := max(self.state_in.max(), self.state_out.max())) >= n_slots:
            raise InvalidInputError(f"state slot {slot} is outside a store of {n_slots} slots")
        if any(span.start and slot < 0 for span, slot in zip(self.spans, self.state_in, strict=True)):
            raise InvalidInputError(
                "a span that continues a sequence must name the state that it starts from"
            )

    def _map_slots(self, spans: Sequence[Span]) -> None:
        self.spans = tuple(spans)
        self.page_table = _page_table(spans)  # [spans, pages]
        page, offset = np.divmod(self.indices, PAGE_SIZE)
        self.slots = _frozen(self.page_table[self.span_of, page] * PAGE_SIZE + offset)  # [T]

    def _refuse_shared_states(self) -> None:
        rows = np.flatnonzero(self.state_out >= 0)
        writers = dict(zip(self.state_out[rows].tolist(), self.span_of[rows].tolist(), strict=True))
        if len(writers) < len(rows) or any(
            writers.get(slot, span) != span for span, slot in enumerate(self.state_in.tolist())
        ):
            raise InvalidInputError("a state slot may be written once in a batch, and read by no other span")


def _state_slots(name: str, slots: ArrayLike | None, size: int) -> np.ndarray:
    array = np.full(size, -1) if slots is None else np.asarray(slots)
    if array.shape != (size,) or array.dtype.kind not in "iu" or array.min() < -1 or array.max() >= 2**31:
        raise InvalidInputError(f"{name} must hold {size} slot numbers, with -1 for none")
    return _frozen(array)


def _page_table(spans: Sequence[Span]) -> np.ndarray:
    table = np.zeros((len(spans), max(pages_for(span.stop) for span in spans)), np.int32)
    for row, span in zip(table, spans, strict=True):
        needed = pages_for(span.stop)
        if len(span.pages) < needed:
            raise InvalidInputError(f"{span.stop} tokens need {needed} pages, not {len(span.pages)}")
        row[:needed] = _checked("page", span.pages[:needed], 2**31 // PAGE_SIZE)
    table.flags.writeable = False
    return table


def _checked(what: str, values: ArrayLike, limit: int = 2**31) -> np.ndarray:
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise InvalidInputError(f"each {what} must be an integer from 0 to {limit - 1}")
    if array.size and (array.min() < 0 or array.max() >= limit):
        bad = array.min() if array.min() < 0 else array.max()
        raise InvalidInputError(f"{what} {bad} is not between 0 and {limit - 1}")
    return _frozen(array)


def _frozen(values: np.ndarray, dtype: type = np.int32) -> np.ndarray:
    array: np.ndarray = np.array(values, dtype, order="C")
    array.flags.writeable = False
    return array
