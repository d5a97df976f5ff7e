"""Run a vision encoder on a tile, in pieces, so that the engine can serve other requests in between.

Bidirectional attention cannot be chunked as a prefill is, because a patch needs the keys of later ones. So a
layer takes two sweeps over the chunks: one stores every key and value, and one does the rest.
"""

import copy
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from refllm.backends import Batch, CacheSpec, LayerCache, Ops, Span
from refllm.backends.batch import pages_for
from refllm.backends.interface import Program
from refllm.backends.ops import Tensor
from refllm.models.vision.encoder import VisionEncoder

CHUNK_ROWS = 256  # enough to pay for reading a layer's weights

Pieces: TypeAlias = Generator[None, None, np.ndarray]  # pauses after each piece, and returns the result


class Step(NamedTuple):
    """A part of the encoder that is one forward pass. Its input is the batch's embeddings."""

    result: str  # the name by which hooks know that
    run: Callable[[VisionEncoder, Ops, Batch], Tensor]


Watch = Callable[[VisionEncoder, Step, Batch], np.ndarray]  # runs a step with hooks


class Encoding:
    """The recorded steps and the KV cache for one tile at a time, of up to `max_patches`."""

    def __init__(self, encoder: VisionEncoder, max_patches: int, cache_type: str) -> None:
        cfg = encoder.config
        self.encoder = encoder
        self.max_patches = max_patches
        self._backend = encoder.weights.backend
        self._spec = CacheSpec(cfg.n_heads, cfg.head_dim, cache_type, cache_type)
        self._cache = self._backend.new_cache(
            self._spec, pages_for(max_patches)
        )  # every layer uses it in turn
        self._programs: dict[tuple[str, bool], Program] = {}

    def pieces(self, pixels: np.ndarray, watch: Watch | None = None) -> Pieces:
        """uint8 [height, width, 3] -> [tokens, width]. With `watch`, a piece is a whole step for all rows."""
        encoder = self.encoder
        cfg = encoder.config
        inputs, positions = encoder.inputs(pixels)
        by_token, row_by_row = _token_order(positions, cfg.merge)
        x = yield from self._each_row(Step("v.inputs", _embed), inputs, watch)
        deepstack = []
        for index in range(cfg.n_layers):
            x = yield from self._layer(index, x, positions, watch)
            if index in cfg.deepstack_layers:
                step = Step(f"v.deepstack.{index}.out", partial(_deepstack_head, index))
                deepstack.append((yield from self._each_row(step, encoder.merge(x[by_token]), watch)))
        x = yield from self._each_row(Step("v.out", _final), x, watch)
        merged = encoder.merge(x[by_token])
        tokens = yield from self._each_row(Step("mm.out", partial(_head, merged.shape[1])), merged, watch)
        tokens = np.concatenate([tokens, *deepstack], axis=1)[row_by_row]
        return encoder.finish(tokens.reshape(len(pixels) // cfg.token_size, -1, tokens.shape[1]))

    def _each_row(self, step: Step, x: np.ndarray, watch: Watch | None) -> Pieces:
        """A step without attention."""
        if watch:
            return watch(self.encoder, step, _batch(0, x))
        results = []
        for rows in _chunks(range(len(x))):
            results.append(self._run(step, _batch(0, x[rows])))
            yield
        return np.concatenate(results)

    def _layer(self, index: int, x: np.ndarray, positions: np.ndarray, watch: Watch | None) -> Pieces:
        groups = self.encoder.attention_groups(index, positions)
        if watch:
            yield
            return self._watched_layer(index, x, positions, groups, watch)
        result = np.empty_like(x)
        for group in groups:
            chunks = _chunks(group)
            at_once = len(chunks) == 1
            for rows in () if at_once else chunks:
                batch = _batch(rows.start - group.start, x[rows], positions[:, rows])
                self._run(Step(f"v.blk.{index}.keys", partial(_store_keys, index, self._cache)), batch)
                yield
            for rows in chunks:  # a span sees the keys up to its end, so each is placed at the group's end
                batch = _batch(len(group) - len(x[rows]), x[rows], positions[:, rows])
                result[rows] = self._run(_layer_step(index, self._cache, at_once), batch, at_once)
                yield
        return result

    def _watched_layer(
        self, index: int, x: np.ndarray, positions: np.ndarray, groups: Sequence[range], watch: Watch
    ) -> np.ndarray:
        each = pages_for(max(map(len, groups)))
        spans = [Span(0, len(group), range(i * each, (i + 1) * each)) for i, group in enumerate(groups)]
        cache = self._backend.new_cache(self._spec, each * len(groups))
        batch = Batch(spans, embeddings=x, positions=positions, causal=False)
        return watch(self.encoder, _layer_step(index, cache, store=True), batch)

    def _run(self, step: Step, batch: Batch, stores: bool = False) -> np.ndarray:
        key = step.result, stores
        if key not in self._programs:
            self._programs[key] = self._backend.record(partial(step.run, self.encoder), CHUNK_ROWS)
        return self._programs[key](batch)


def finished(pieces: Pieces) -> np.ndarray:
    """Run all the pieces now."""
    while True:
        try:
            next(pieces)
        except StopIteration as end:
            return end.value


def _token_order(positions: np.ndarray, merge: int) -> tuple[np.ndarray, np.ndarray]:
    """Each token's patches [N, merge²], in the patches' order, and the order [N] that is row by row."""
    rows, columns = positions
    patches = np.lexsort([columns, rows, columns // merge, rows // merge]).reshape(-1, merge**2)
    order = np.argsort(patches[:, 0])
    return patches[order], np.argsort(order)


def _chunks(rows: range) -> list[slice]:
    return [slice(start, min(start + CHUNK_ROWS, rows.stop)) for start in rows[::CHUNK_ROWS]]


def _batch(start: int, rows: np.ndarray, positions: np.ndarray | None = None) -> Batch:
    """A tile takes a hundred pieces or more, so none pays for checking its span or copying its rows."""
    batch = copy.copy(_checked_batch(start, len(rows)))
    batch.embeddings = rows
    if positions is not None:
        batch.positions = positions
    return batch


@lru_cache(256)
def _checked_batch(start: int, length: int) -> Batch:
    span = Span(start, length, range(pages_for(start + length)))
    return Batch([span], embeddings=np.zeros((length, 1)), causal=False)


def _embed(encoder: VisionEncoder, ops: Ops, batch: Batch) -> Tensor:
    return encoder.embed(ops, batch)


def _store_keys(index: int, cache: LayerCache, encoder: VisionEncoder, ops: Ops, batch: Batch) -> Tensor:
    w = encoder.layers[index]
    x = ops.given(batch, encoder.config.width)
    encoder.store_keys(ops, w, encoder.norm(ops, x, w.ln1), batch, cache)
    return x


def _layer_step(index: int, cache: LayerCache, store: bool) -> Step:
    def run(encoder: VisionEncoder, ops: Ops, batch: Batch) -> Tensor:
        return encoder.layer(ops, index, ops.given(batch, encoder.config.width), batch, cache, store)

    return Step(f"v.blk.{index}.out", run)


def _final(encoder: VisionEncoder, ops: Ops, batch: Batch) -> Tensor:
    return encoder.final(ops, ops.given(batch, encoder.config.width))


def _head(width: int, encoder: VisionEncoder, ops: Ops, batch: Batch) -> Tensor:
    return encoder.head(ops, ops.given(batch, width))


def _deepstack_head(index: int, encoder: VisionEncoder, ops: Ops, batch: Batch) -> Tensor:
    return encoder.deepstack_head(ops, index, ops.given(batch, encoder.config.merged_width))
