"""A model with its cache: tokens in, logits out. Counterpart: `llama_context` and `llama_decode`."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from refllm.backends import Batch, Span
from refllm.backends.batch import cache_slots, pages_for
from refllm.backends.memory import lazy_zeros
from refllm.backends.state import StateSpec
from refllm.engine.hooks import Hook
from refllm.engine.pages import CachedSequence, PageManager
from refllm.engine.stage import CacheCapacity, ForwardPass, LocalStage, Place, Spec, Stage
from refllm.errors import ContextOverflowError, InvalidInputError
from refllm.models import Model
from refllm.quant import PackedTensor

SNAPSHOT_BYTES = 512 << 20  # for snapshots of recurrent state, unless one for each sequence is more
MAX_SNAPSHOTS = 64
CHUNKS_PER_STAGE = 16  # of a prompt in a pipeline, which then spends 1/16 of the time filling and draining
MIN_CHUNK = 64  # tokens; with fewer, the time goes into reading weights


def state_slots(state_bytes: int, n_sequences: int, n_rollback: int = 0) -> int:
    """How many recurrent states of this size are kept: those in use, and snapshots."""
    if not state_bytes:
        return 0
    n_snapshots = max(n_sequences, min(SNAPSHOT_BYTES // state_bytes, MAX_SNAPSHOTS))
    return n_sequences * (1 + n_rollback) + n_snapshots


@dataclass(slots=True)
class Chunk:
    """Tokens to add to a sequence. Logits are wanted for the last `n_outputs` of them."""

    sequence: CachedSequence
    tokens: Sequence[int]
    n_outputs: int = 1
    snapshots: Collection[int] = ()  # lengths of the sequence at which recurrent state should be kept
    embeddings: np.ndarray | None = None  # [T, D]: the model's input, for which `tokens` are then only names
    positions: np.ndarray | None = None  # [axes, T], if they are not the tokens' indices


class Runner:
    """Room for `n_sequences` of `n_ctx` tokens each. Not for several threads at once.

    `model` runs as one stage. If `stages` are given, they run in its place, and it only describes them.
    """

    def __init__(
        self,
        model: Model,
        n_ctx: int,
        n_batch: int = 512,
        n_sequences: int = 1,
        type_k: str = "f16",
        type_v: str = "f16",
        stages: Sequence[Stage] = (),
    ) -> None:
        for name, value in (("n_ctx", n_ctx), ("n_batch", n_batch), ("n_sequences", n_sequences)):
            if not 1 <= value <= 2**24:
                raise InvalidInputError(f"{name} must be between 1 and {2**24}, not {value}")
        config = model.config
        self.model, self.backend = model, model.weights.backend
        self.stages = list(stages) or [LocalStage(model)]
        self.n_ctx, self.n_sequences = min(n_ctx, config.max_positions or n_ctx), n_sequences
        self.type_k, self.type_v = type_k, type_v
        self._batch_limit = n_batch if config.causal else max(n_batch, self.n_ctx)  # an encoder cannot chunk
        specs = model.cache_specs(config, type_k, type_v)
        self.state_bytes = sum(spec.bytes_per_slot for spec in specs if isinstance(spec, StateSpec))
        self.can_move_keys = (
            all(config.rope_of(layer) for layer in range(len(specs))) and not self.state_bytes
        )
        self.depth = self.stages[-1].depth  # batches worth having under way
        self.hooks: list[Hook] = []
        # Speculation sets these two, and allocates again.
        self.n_rollback = 0  # how many tokens each sequence may have to take back
        self.tapped_layers: Sequence[int] = ()  # after each pass, `room.taps` holds their inputs
        self.allocate()

    def allocate(self) -> None:
        """Start with an empty cache. It takes memory only as it fills."""
        self.n_batch = min(self._batch_limit, self.n_ctx * self.n_sequences)
        n_pages = self.n_sequences * pages_for(self.n_ctx)
        n_states = state_slots(self.state_bytes, self.n_sequences, self.n_rollback)
        taps = {
            layer: lazy_zeros((self.n_batch, self.model.config.width), np.float32)
            for layer in self.tapped_layers
        }
        self.page_manager = PageManager(n_pages, n_states)
        self.room = CacheCapacity(self.n_batch, n_pages, n_states, self.type_k, self.type_v, taps)
        for stage in self.stages:
            stage.allocate(self.room)

    def start(self, chunks: Sequence[Chunk], hidden: bool = False) -> Callable[[], np.ndarray]:
        """Add the chunks to their sequences in one forward pass. The function returned waits for its result.

        On an error nothing is added, and a recurrent sequence, whose state is then half written, goes back
        to a snapshot.
        """
        starts, spans = [len(chunk.sequence.tokens) for chunk in chunks], []
        try:
            for chunk, start in zip(chunks, starts, strict=True):
                self._make_room(chunk.sequence, start + len(chunk.tokens))
                # A copy of the pages: the job may end while an asynchronous stage still has the batch.
                spans.append(Span(start, len(chunk.tokens), tuple(chunk.sequence.pages)))
            work, x = ForwardPass(self._batch(chunks, spans), hidden, self.hooks), None
            for stage in self.stages:
                x = stage.run(work, x)
            for chunk in chunks:
                if self.hooks:
                    chunk.sequence.altered_from, chunk.sequence.hooked = chunk.sequence.n_exact, True
                chunk.sequence.tokens.extend(map(int, chunk.tokens))
        except BaseException:
            for chunk, start in zip(chunks, starts, strict=True):
                self.page_manager.truncate(chunk.sequence, start)
            raise
        return partial(self.stages[-1].wait, x)

    def step(self, chunks: Sequence[Chunk], hidden: bool = False) -> np.ndarray:
        """The wanted logits [outputs, V] in order, or with `hidden` the final hidden states [outputs, D]."""
        return self.start(chunks, hidden)()

    def chunk_size(self, n_tokens: int) -> int:
        """For a prompt of this length. A pipeline needs many small batches to keep all its parts busy."""
        if self.depth == 1 or not self.model.config.causal:
            return self.n_batch
        return min(self.n_batch, max(MIN_CHUNK, n_tokens // (CHUNKS_PER_STAGE * (self.depth - 1))))

    def feed(
        self, sequence: CachedSequence, tokens: Sequence[int], n_outputs: int = 1
    ) -> Iterator[np.ndarray]:
        """Add any number of tokens, a batch at a time, and yield each batch's share of the wanted logits."""
        self._make_room(sequence, len(sequence.tokens) + len(tokens))
        under_way, size = [], self.chunk_size(len(tokens))
        for start in range(0, len(tokens), size):
            part = tokens[start : start + size]
            later = len(tokens) - start - len(part)
            under_way.append(self.start([Chunk(sequence, part, max(0, min(len(part), n_outputs - later)))]))
            while len(under_way) >= (self.depth if later else 1):
                yield under_way.pop(0)()

    def logits(self, tokens: Sequence[int], n_outputs: int | None = None) -> np.ndarray:
        """Logits for a text on its own: after every token, or after the last `n_outputs`."""
        sequence = CachedSequence()
        try:
            wanted = len(tokens) if n_outputs is None else n_outputs
            return np.concatenate(list(self.feed(sequence, tokens, wanted)))
        finally:
            self.page_manager.truncate(sequence, 0)

    @property
    def specs(self) -> list[Spec]:
        """What each layer caches."""
        return [spec for stage in self.stages for spec in stage.specs]

    @property
    def tensors(self) -> dict[str, PackedTensor]:
        """The weights of all stages, with their adapters."""
        return {name: tensor for stage in self.stages for name, tensor in stage.tensors.items()}

    @property
    def cache_bytes(self) -> int:
        """The most that the cache can grow to."""
        per_token = sum(spec.bytes_per_token for spec in self.specs if not isinstance(spec, StateSpec))
        return per_token * self.n_ctx * self.n_sequences + self.state_bytes * self.room.n_states

    def copy(self, source: Place, target: Place) -> None:
        for stage in self.stages:
            stage.copy(source, target)

    def move_back(self, sequence: CachedSequence, start: int, stop: int, distance: int) -> None:
        """Move the cached tokens [start, stop) to earlier positions. Counterpart: llama.cpp's K-shift.

        Keys are cached already rotated, and rotations add up, so turning them back by `distance` positions
        is enough. What they absorbed from the tokens that are now gone stays in them.
        """
        span = Span(start - distance, stop - start, sequence.pages)
        target = Batch([span], sequence.tokens[start:stop], positions=np.full(span.length, distance))
        for stage in self.stages:
            stage.move_back(cache_slots(sequence.pages, start, stop), target)

    def replace_tensor(self, name: str, tensor: PackedTensor) -> None:
        """Swap a weight. What is in the cache came from the old one, so the caller should drop it."""
        if name not in self.tensors:
            raise InvalidInputError(f"the model has no weight named {name!r}")
        for stage in self.stages:
            if name in stage.tensors:
                stage.replace_tensor(name, tensor)

    def describe(self) -> str:
        return "; ".join(stage.describe() for stage in self.stages)

    @property
    def problem(self) -> str | None:
        """Why no pass can run at present, if none can."""
        return next(filter(None, (stage.problem for stage in self.stages)), None)

    def cancel(self) -> None:
        """From another thread: cut a running pass short."""
        for stage in self.stages:
            stage.cancel()

    def close(self) -> None:
        for stage in self.stages:
            stage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _make_room(self, sequence: CachedSequence, n_tokens: int) -> None:
        if n_tokens > self.n_ctx:
            raise ContextOverflowError(f"{n_tokens} tokens do not fit a context of {self.n_ctx}")
        self.page_manager.grow(sequence, n_tokens)

    def _batch(self, chunks: Sequence[Chunk], spans: list[Span]) -> Batch:
        tokens, outputs = list[int](), list[int]()
        for chunk in chunks:
            tokens.extend(chunk.tokens)
            outputs.extend(range(len(tokens) - chunk.n_outputs, len(tokens)))
        given: dict[str, Any] = {"tokens": tokens}
        if any(chunk.embeddings is not None for chunk in chunks):
            given = {"embeddings": np.concatenate([chunk.embeddings for chunk in chunks])}
        if n_axes := max(
            (len(chunk.positions) for chunk in chunks if chunk.positions is not None), default=0
        ):
            parts = [
                np.arange(span.start, span.stop) if chunk.positions is None else chunk.positions
                for chunk, span in zip(chunks, spans, strict=True)
            ]
            given["positions"] = np.hstack(
                [np.broadcast_to(part, (n_axes, part.shape[-1])) for part in parts]
            )
        if self.page_manager.recurrent:
            slots = [self.page_manager.advance_state(c.sequence, len(c.tokens), c.snapshots) for c in chunks]
            given["state_in"] = [source for source, _ in slots]
            given["state_out"] = [target for _, targets in slots for target in targets]
        return Batch(spans, outputs=outputs, causal=self.model.config.causal, **given)
