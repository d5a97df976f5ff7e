"""A model with its cache: tokens in, logits out. Counterpart: `llama_context` and `llama_decode`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from refllm.backends import Batch, Ops, Span
from refllm.backends.batch import cache_slots, pages_for
from refllm.backends.interface import Program
from refllm.backends.ops import Tensor
from refllm.engine.pages import History, PagePool
from refllm.errors import ContextOverflowError, InvalidInputError
from refllm.models import Model
from refllm.quant import PackedTensor


@dataclass(frozen=True)
class Chunk:
    """Tokens to add to a sequence. Logits are wanted for the last `n_outputs` of them."""

    history: History
    tokens: Sequence[int]
    n_outputs: int = 1


class Runner:
    """Room for `n_sequences` of `n_ctx` tokens each. Not for several threads at once."""

    def __init__(
        self,
        model: Model,
        n_ctx: int,
        n_batch: int = 512,
        n_sequences: int = 1,
        type_k: str = "f16",
        type_v: str = "f16",
    ) -> None:
        for name, value in (("n_ctx", n_ctx), ("n_batch", n_batch), ("n_sequences", n_sequences)):
            if not 1 <= value <= 2**24:
                raise InvalidInputError(f"{name} must be between 1 and {2**24}, not {value}")
        self.model, self.backend = model, model.weights.backend
        self.n_ctx, self.n_sequences = n_ctx, n_sequences
        self.n_batch = min(n_batch, n_ctx * n_sequences)
        self.pool = PagePool(n_sequences * pages_for(n_ctx))
        specs = model.cache_specs(model.config, type_k, type_v)
        self.cache = [self.backend.new_cache(spec, self.pool.n_pages) for spec in specs]
        self._record()

    def step(self, chunks: Sequence[Chunk], hidden: bool = False) -> np.ndarray:
        """One forward pass. Returns the wanted logits [outputs, V] in order; on an error nothing is added.

        With `hidden`, returns the final hidden states [outputs, D] instead.
        """
        spans, tokens, outputs = [], list[int](), list[int]()
        for chunk in chunks:
            span = Span(len(chunk.history.tokens), len(chunk.tokens), chunk.history.pages)
            self._make_room(chunk.history, span.stop)
            spans.append(span)
            tokens.extend(chunk.tokens)
            outputs.extend(range(len(tokens) - chunk.n_outputs, len(tokens)))
        program = self._hidden_program() if hidden else self._program
        logits = program(Batch(spans, tokens, outputs=outputs))
        for chunk in chunks:
            chunk.history.tokens.extend(map(int, chunk.tokens))
        return logits

    def feed(self, history: History, tokens: Sequence[int], n_outputs: int = 1) -> Iterator[np.ndarray]:
        """Add any number of tokens, a batch at a time, and yield each batch's share of the wanted logits."""
        self._make_room(history, len(history.tokens) + len(tokens))
        for start in range(0, len(tokens), self.n_batch):
            part = tokens[start : start + self.n_batch]
            later = len(tokens) - start - len(part)
            yield self.step([Chunk(history, part, max(0, min(len(part), n_outputs - later)))])

    def logits(self, tokens: Sequence[int], n_outputs: int | None = None) -> np.ndarray:
        """Logits for a text on its own: after every token, or after the last `n_outputs`."""
        history = History()
        try:
            wanted = len(tokens) if n_outputs is None else n_outputs
            return np.concatenate(list(self.feed(history, tokens, wanted)))
        finally:
            self.pool.truncate(history, 0)

    def copy_slots(self, source: np.ndarray, target: np.ndarray) -> None:
        for layer in self.cache:
            layer.write(target, *layer.read(source))

    def move_back(self, history: History, start: int, stop: int, distance: int) -> None:
        """Move the cached tokens [start, stop) to earlier positions. Counterpart: llama.cpp's K-shift.

        Keys are cached already rotated, and rotations add up, so turning them back by `distance` positions
        is enough. What they absorbed from the tokens that are now gone stays in them.
        """
        rope = self.model.config.rope
        backwards = replace(rope, frequencies=-rope.frequencies, magnitude=1.0)
        span = Span(start - distance, stop - start, history.pages)
        batch = Batch([span], history.tokens[start:stop], positions=np.full(span.length, distance))
        source = cache_slots(history.pages, start, stop)
        for layer in self.cache:
            keys, values = layer.read(source)
            layer.write(batch.slots, Ops().rope(keys, batch, backwards), values)

    def replace_tensor(self, name: str, tensor: PackedTensor) -> None:
        """Swap a weight. What is in the cache came from the old one, so the caller should drop it."""
        self.model.replace_tensor(name, tensor)
        self._record()

    def _record(self) -> None:
        self._program = self.backend.record(partial(self.model.forward, cache=self.cache), self.n_batch)
        self._recorded_hidden: Program | None = None

    def _hidden_program(self) -> Program:
        model, cache = self.model, self.cache

        def forward(ops: Ops, batch: Batch) -> Tensor:
            x = model.embed(ops, batch)
            for index, layer_cache in enumerate(cache):
                x = model.layer(ops, index, x, batch, layer_cache)
            return model.final_hidden(ops, x, batch)

        if self._recorded_hidden is None:
            self._recorded_hidden = self.backend.record(forward, self.n_batch)
        return self._recorded_hidden

    def _make_room(self, history: History, n_tokens: int) -> None:
        if n_tokens > self.n_ctx:
            raise ContextOverflowError(f"{n_tokens} tokens do not fit a context of {self.n_ctx}")
        self.pool.grow(history, n_tokens)
