"""A model with its cache: tokens in, logits out. Counterpart: `llama_context` and `llama_decode`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from refllm.backends import Batch, Span
from refllm.backends.batch import pages_for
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
        self.n_ctx, self.n_batch = n_ctx, min(n_batch, n_ctx * n_sequences)
        self.pool = PagePool(n_sequences * pages_for(n_ctx))
        specs = model.cache_specs(model.config, type_k, type_v)
        self.cache = [self.backend.new_cache(spec, self.pool.n_pages) for spec in specs]
        self._record()

    def step(self, chunks: Sequence[Chunk]) -> np.ndarray:
        """One forward pass. Returns the wanted logits [outputs, V] in order; on an error nothing is added."""
        spans, tokens, outputs = [], list[int](), list[int]()
        for chunk in chunks:
            span = Span(len(chunk.history.tokens), len(chunk.tokens), chunk.history.pages)
            self._make_room(chunk.history, span.stop)
            spans.append(span)
            tokens.extend(chunk.tokens)
            outputs.extend(range(len(tokens) - chunk.n_outputs, len(tokens)))
        logits = self._program(Batch(spans, tokens, outputs=outputs))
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

    def replace_tensor(self, name: str, tensor: PackedTensor) -> None:
        """Swap a weight. What is in the cache came from the old one, so the caller should drop it."""
        self.model.replace_tensor(name, tensor)
        self._record()

    def _record(self) -> None:
        self._program = self.backend.record(partial(self.model.forward, cache=self.cache), self.n_batch)

    def _make_room(self, history: History, n_tokens: int) -> None:
        if n_tokens > self.n_ctx:
            raise ContextOverflowError(f"{n_tokens} tokens do not fit a context of {self.n_ctx}")
        self.pool.grow(history, n_tokens)
