"""Storing keys and values, and attending to them."""

from functools import partial

import numpy as np

from refllm.backends.batch import Batch
from refllm.backends.cache import CacheSpec, LayerCache
from refllm.backends.cuda.cache import CudaCache
from refllm.backends.cuda.compiler import Kernel, Source
from refllm.backends.cuda.launch import Launch, ceil_div
from refllm.backends.cuda.ops.base import Launcher, rows_of
from refllm.backends.recording import TapeTensor, expect_shape, n_tokens

WARPS = 4  # in a block of the kernels that work in teams
QUERIES = 4  # the most that a warp's registers hold
MANY_TOKENS = 128  # from here on the queries alone fill the GPU
WARPS_TO_FILL = 16  # for each multiprocessor
MAX_SPLITS = 128


class AttentionOps(Launcher):
    def store(self, cache: LayerCache, k: TapeTensor, v: TapeTensor, batch: Batch) -> None:
        assert isinstance(cache, CudaCache)
        spec, tokens = cache.spec, self.count(batch, n_tokens)
        for tensor in (k, v):
            expect_shape("this cache", tensor, (tokens, spec.n_kv_heads, spec.head_dim))
        self.check(batch, Batch.check_pages, cache.n_pages)
        job = {
            "x": k,
            "v": v,
            "slots": self.once("slots", lambda: self.read(batch, lambda b: b.slots, tokens, padding=-1)),
            "keys": cache.keys.buffer,
            "values": cache.values.buffer,
            "n_tokens": rows_of(k),
            "n_kv_heads": spec.n_kv_heads,
        }
        self.launch(by_warp(Kernel(cache_source("store", spec), "store"), rows_of(k) * spec.n_kv_heads, job))

    def attend(
        self, q: TapeTensor, cache: LayerCache, batch: Batch, scale: float, sinks: TapeTensor | None = None
    ) -> TapeTensor:
        assert isinstance(cache, CudaCache)
        spec, tokens, n_rows = cache.spec, self.count(batch, n_tokens), rows_of(q)
        group = max(1, q.shape[1] // spec.n_kv_heads)
        n_heads = group * spec.n_kv_heads
        expect_shape("attention", q, (tokens, n_heads, spec.head_dim))
        if sinks is not None:
            expect_shape("sinks", sinks, (n_heads,))
        self.check(batch, Batch.check_pages, cache.n_pages)
        self.verify("attention", group, spec.head_dim, spec.type_k, spec.type_v)

        # A warp takes as many heads as share their keys, and then, in a prompt, as many tokens as fit.
        heads = max(count for count in range(1, QUERIES + 1) if group % count == 0)
        tile = QUERIES // heads if n_rows >= MANY_TOKENS else 1
        warps = n_rows * n_heads // heads
        n_splits = min(WARPS_TO_FILL * self.device.n_processors // warps, MAX_SPLITS) if tile == 1 else 1
        n_splits = max(n_splits, 1)

        def from_batch(name: str, fill: partial, *shape: int, padding: int | None = 0) -> TapeTensor:
            key = name, *shape, *fill.keywords.values()
            return self.once(key, lambda: self.read(batch, fill, tokens, *shape, padding=padding))

        source, out = cache_source("attention", spec, TOKENS=tile, HEADS=heads), self.new(*q.shape)
        both = {
            "ranges": from_batch("ranges", partial(Batch.key_ranges, window=spec.window), 2),
            "sums": self.new(tokens, n_heads, n_splits, 8 * team_size(spec.head_dim)),
            "weights": self.new(tokens, n_heads, n_splits, 2),
            "n_heads": n_heads,
            "n_splits": n_splits,
        }
        job = {
            "x": q,
            "keys": cache.keys.buffer,
            "values": cache.values.buffer,
            "tiles": from_batch("tiles", partial(_tiles, size=tile), 3),
            "page_table": from_batch("pages", partial(_page_table), cache.n_pages, padding=None),
            "n_tiles": n_rows,
            "n_kv_heads": spec.n_kv_heads,
            "scale": float(scale),
        }
        self.launch(by_warp(Kernel(source, "attend"), warps * n_splits, job | both))
        job = {"sinks": sinks, "out": out, "n_tokens": n_rows, "width": spec.head_dim}
        self.launch(by_warp(Kernel(source, "merge"), n_rows * n_heads, job | both))
        return out


def cache_source(name: str, spec: CacheSpec, **macros: int) -> Source:
    return Source.of(
        f"kernels/{name}.cu",
        HEAD_DIM=spec.head_dim,
        KEY_ROW=f"Row{spec.keys.format.name}",
        VALUE_ROW=f"Row{spec.values.format.name}",
        KEY_ROTATION=spec.keys.rotation,
        VALUE_ROTATION=spec.values.rotation,
        **macros,
    )


def team_size(head_dim: int) -> int:
    """The lanes that hold a head, as in `teams.cuh`."""
    return next(lanes for lanes in (4, 8, 16, 32) if head_dim <= 8 * lanes)


def by_warp(kernel: Kernel, warps: int, job: dict) -> Launch:
    return Launch(kernel, ceil_div(warps, WARPS), 32 * WARPS, **job)


def _page_table(batch: Batch) -> np.ndarray:
    return batch.page_table


def _tiles(batch: Batch, size: int) -> np.ndarray:
    """Each span cut into runs of tokens, as `Tile`s."""
    columns, tiles = batch.page_table.shape[1], []
    for number, rows in enumerate(batch.span_rows()):
        tiles += [(first, min(size, rows.stop - first), number * columns) for first in rows[::size]]
    return np.array(tiles + [(0, 0, 0)] * (batch.size - len(tiles)), np.int32)
