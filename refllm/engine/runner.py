"""The model runner: a model with its KV cache. Tokens in, logits out. Counterpart: `llama_context`."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from refllm.backends import Batch, Span
from refllm.backends.cache_interface import CacheGroup, Spec, owned_specs
from refllm.backends.gpu_program import GpuProgram
from refllm.backends.memory import lazy_zeros
from refllm.engine.capacity import CacheCapacity, ContextParams, state_bytes
from refllm.engine.hooks import Hook
from refllm.engine.pages import CachedSequence, PageManager
from refllm.engine.stage import ForwardPass, LocalStage, Stage
from refllm.errors import ContextOverflowError, InvalidInputError
from refllm.machine import Closing
from refllm.models import Model
from refllm.models.vision.masks import IMAGE_BATCHES, Mask
from refllm.quant import PackedTensor

CHUNKS_PER_STAGE = 16  # of a prompt in a pipeline, which then spends 1/16 of the time filling and draining
MIN_CHUNK = 64  # tokens; with fewer, the time goes into reading weights


@dataclass(slots=True)
class Chunk:
    """Tokens to add to a sequence. Logits are wanted for the last `n_outputs` of them."""

    sequence: CachedSequence
    tokens: Sequence[int]
    n_outputs: int = 1
    checkpoints: Collection[int] = ()  # lengths of the sequence at which recurrent state should be kept
    embeddings: np.ndarray | None = None  # [T, D]: the model's input; `tokens` are then only cache keys
    positions: np.ndarray | None = None  # [axes, T], if they are not the tokens' indices
    index: int = 0  # by which hooks know the sequence
    mask: Mask = Mask.CAUSAL  # a chunk with another is an image, and is alone in its batch
    n_candidates: int = 0  # if set, a GPU may keep the logits, and give `DeviceRow`s with the largest so many


class Runner(Closing):
    """Has room for `n_sequences` of `n_ctx` tokens each. Not for several threads at once.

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
        swa_full: bool = False,
    ) -> None:
        for name, value in (("n_ctx", n_ctx), ("n_batch", n_batch), ("n_sequences", n_sequences)):
            if not 1 <= value <= 2**24:
                raise InvalidInputError(f"{name} must be between 1 and {2**24}, not {value}")
        config = model.config
        self.model = model
        self.backend = model.weights.backend
        self.stages = list(stages) or [LocalStage(model)]
        self.n_ctx = min(n_ctx, config.max_positions or n_ctx)
        self.n_sequences = n_sequences
        self.type_k = type_k
        self.type_v = type_v
        self.swa_full = swa_full or not config.causal  # an encoder has every token in the cache at once
        self._batch_limit = n_batch if config.causal else max(n_batch, self.n_ctx)  # an encoder cannot chunk
        self._layer_specs = model.cache_specs(config, type_k, type_v)
        self.state_bytes = state_bytes(owned_specs(self._layer_specs))
        self.depth = self.stages[-1].depth  # batches worth having in flight
        self.hooks: list[Hook] = []
        # Speculation sets these two, and allocates again.
        self.n_rollback = 0  # how many tokens each sequence may have to take back
        self.tapped_layers: Sequence[int] = ()  # after each pass, `capacity.taps` holds their inputs
        self.allocate()

    def allocate(self) -> None:
        """Start with an empty cache. It takes memory only as it fills."""
        self.in_forward_pass = False  # while it is true, no page is changing hands
        self.n_batch = min(self._batch_limit, self.n_ctx * self.n_sequences)
        params = ContextParams(
            self.n_ctx, self.n_batch, self.n_sequences, self.type_k, self.type_v, self.swa_full
        )
        window_pages = all(stage.window_pages for stage in self.stages)
        capacity = CacheCapacity.plan(owned_specs(self._layer_specs), params, self.n_rollback, window_pages)
        shape = self.n_batch, self.model.config.width
        self.capacity = replace(capacity, taps={i: lazy_zeros(shape, np.float32) for i in self.tapped_layers})
        self.page_manager = PageManager(self.capacity)
        for stage in self.stages:
            stage.allocate(self.capacity)

    def start(self, chunks: Sequence[Chunk], hidden: bool = False) -> Callable[[], Any]:
        """Add the chunks to their sequences in one forward pass. The function returned waits for its result.

        On an error nothing is added, and a recurrent sequence, whose state is then half written, goes back
        to a checkpoint.
        """
        hooks = tuple(self.hooks)  # another thread may change the list
        try:
            for chunk in chunks:
                self._check_length(len(chunk.sequence.tokens) + len(chunk.tokens))
                self.page_manager.grow(chunk.sequence, len(chunk.sequence.tokens) + len(chunk.tokens))
            batch = self.batch_of(chunks, self._advance_states(chunks))
            indices = [chunk.index for chunk in chunks]
            work = ForwardPass(batch, hidden, hooks, indices, n_candidates_for(chunks))
            x = None
            self.in_forward_pass = True
            for stage in self.stages:
                x = stage.run(work, x)
        except Exception:
            self.in_forward_pass = False
            for chunk in chunks:
                self.page_manager.truncate(chunk.sequence, len(chunk.sequence.tokens))
            raise
        self.in_forward_pass = False
        for chunk in chunks:
            if hooks:
                chunk.sequence.altered_from = chunk.sequence.n_exact
                chunk.sequence.hooked = True
            chunk.sequence.tokens.extend(map(int, chunk.tokens))
        return partial(self.stages[-1].wait, x)

    def step(self, chunks: Sequence[Chunk], hidden: bool = False) -> np.ndarray:
        """The wanted logits [outputs, V] in order, or with `hidden` the final hidden states [outputs, D]."""
        return self.start(chunks, hidden)()

    @property
    def gpu_programs(self) -> list[GpuProgram]:
        """That of each stage, if all have one."""
        programs = [program for stage in self.stages if (program := stage.gpu_program)]
        return programs if len(programs) == len(self.stages) else []

    @property
    def max_running(self) -> int:
        """An encoder's texts keep no pages between passes, so as many short ones as it has pages can run."""
        return self.n_sequences if self.model.config.causal else self.capacity.n_pages

    def chunk_size(self, n_tokens: int) -> int:
        """For a prompt of this length. A pipeline needs many small batches to keep all its parts busy."""
        if self.depth == 1 or not self.model.config.causal:
            return self.n_batch
        return min(self.n_batch, max(MIN_CHUNK, n_tokens // (CHUNKS_PER_STAGE * (self.depth - 1))))

    def feed(
        self, sequence: CachedSequence, tokens: Sequence[int], n_outputs: int = 1
    ) -> Iterator[np.ndarray]:
        """Chunked prefill of any number of tokens. Yields each batch's part of the wanted logits."""
        self._check_length(len(sequence.tokens) + len(tokens))
        in_flight = []
        size = self.chunk_size(len(tokens))
        for start in range(0, len(tokens), size):
            part = tokens[start : start + size]
            later = len(tokens) - start - len(part)
            in_flight.append(self.start([Chunk(sequence, part, max(0, min(len(part), n_outputs - later)))]))
            while len(in_flight) >= (self.depth if later else 1):
                yield in_flight.pop(0)()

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
        """Of every cache, in the order of the layers."""
        return [spec for stage in self.stages for spec in stage.specs]

    @property
    def tensors(self) -> dict[str, PackedTensor]:
        """The weights of all stages, with their adapters."""
        return {name: tensor for stage in self.stages for name, tensor in stage.tensors.items()}

    @property
    def cache_bytes(self) -> int:
        """The most that the cache can grow to."""
        return self.capacity.nbytes(self.specs)

    @property
    def can_move_keys(self) -> bool:
        """A K-shift needs RoPE in every cache, and every token's keys."""
        keeps_every_token = self.capacity.n_window_pages in (0, self.capacity.n_pages)
        cached_layers = [layer for layer, wanted in enumerate(self._layer_specs) if owned_specs([wanted])]
        rotated = all(map(self.model.config.rope_of, cached_layers))
        return rotated and keeps_every_token and not self.state_bytes

    def copy(self, group: CacheGroup, source: np.ndarray, target: np.ndarray) -> None:
        for stage in self.stages:
            stage.copy(group, source, target)

    def move_back(self, sequence: CachedSequence, start: int, stop: int, distance: int) -> None:
        """The K-shift: move the cached tokens [start, stop) to earlier positions.

        Keys are cached after RoPE, and rotations add up, so rotating them back by `distance` positions is
        enough. What they absorbed from the tokens that are now gone stays in them.
        """
        tokens = sequence.tokens[start:stop]
        source = Batch([sequence.span(start, len(tokens))], tokens)
        span = sequence.span(start - distance, len(tokens))
        target = Batch([span], tokens, positions=np.full(len(tokens), distance))
        for stage in self.stages:
            stage.move_back(source, target)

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

    def _check_length(self, n_tokens: int) -> None:
        if n_tokens > self.n_ctx:
            raise ContextOverflowError(f"{n_tokens} tokens do not fit a context of {self.n_ctx}")

    def _advance_states(self, chunks: Sequence[Chunk]) -> list[tuple[int, list[int]]]:
        if not self.page_manager.recurrent:
            return []
        return [self.page_manager.advance_state(c.sequence, len(c.tokens), c.checkpoints) for c in chunks]

    def batch_of(self, chunks: Sequence[Chunk], slots: Sequence[tuple[int, list[int]]]) -> Batch:
        """For a recurrent model, `slots` has each chunk's state slots, as `advance_state` gives them."""
        spans = [chunk.sequence.span(len(chunk.sequence.tokens), len(chunk.tokens)) for chunk in chunks]
        tokens: list[int] = []
        outputs: list[int] = []
        for chunk in chunks:
            tokens.extend(chunk.tokens)
            outputs.extend(range(len(tokens) - chunk.n_outputs, len(tokens)))
        given: dict[str, Any] = {"tokens": tokens}
        if any(chunk.embeddings is not None for chunk in chunks):
            given = {"embeddings": np.concatenate([chunk.embeddings for chunk in chunks])}
        if any(chunk.positions is not None for chunk in chunks):
            given["positions"] = _positions(chunks, spans)
        if slots:
            given["state_in"] = [source for source, _ in slots]
            given["state_out"] = [target for _, targets in slots for target in targets]
        if chunks[0].mask is not Mask.CAUSAL:
            return IMAGE_BATCHES[chunks[0].mask](spans, outputs=outputs, causal=False, **given)
        return Batch(spans, outputs=outputs, causal=self.model.config.causal, **given)


def n_candidates_for(chunks: Sequence[Chunk]) -> int:
    """How many of each row's largest logits serve all the chunks, or 0 if one needs whole rows."""
    wanted = [chunk.n_candidates for chunk in chunks if chunk.n_outputs]
    return max(wanted) if wanted and all(wanted) else 0


def _positions(chunks: Sequence[Chunk], spans: Sequence[Span]) -> np.ndarray:
    """M-RoPE gives an image's tokens a position on each of several axes. Text has the same one on all."""
    parts = [
        np.arange(span.start, span.stop)[None] if chunk.positions is None else chunk.positions
        for chunk, span in zip(chunks, spans, strict=True)
    ]
    n_axes = max(map(len, parts))
    return np.hstack([np.broadcast_to(part, (n_axes, part.shape[1])) for part in parts])
