"""Writing the KV cache, and attending to it."""

from dataclasses import replace
from functools import partial

import numpy as np

from refllm.backends.batch import Batch
from refllm.backends.cache import CacheSpec
from refllm.backends.cuda.cache import CudaCache
from refllm.backends.cuda.compiler import Kernel, KernelSource
from refllm.backends.cuda.ops.base import CudaLauncher, rows_of, team_size
from refllm.backends.kernels import VisibleKeys
from refllm.backends.recording import TapeTensor, round_up

QUERIES = 4  # the most that a warp's registers hold, of heads that come in one part
MANY_TOKENS = 128  # from here on the queries alone fill the GPU
WARPS_TO_FILL = 16  # for each multiprocessor
MAX_SPLITS = 128


class AttentionKernels(CudaLauncher):
    def store(self, cache: CudaCache, k: TapeTensor, v: TapeTensor | None, slots: TapeTensor) -> None:
        fields = {"x": k, "v": v, "slots": slots, "n_tokens": rows_of(k)} | _cache_fields(cache)
        self.by_warp(Kernel(cache_source("store", cache.spec), "store"), rows_of(k) * k.shape[1], fields)

    def attend(
        self,
        out: TapeTensor,
        q: TapeTensor,
        cache: CudaCache,
        batch: Batch,
        keys: VisibleKeys,
        scale: float,
        sinks: TapeTensor | None,
    ) -> None:
        spec = cache.spec
        tokens, n_heads, value_dim = out.shape
        n_rows = rows_of(q)
        group = n_heads // spec.n_kv_heads
        self.verify("attention", group, replace(spec, n_kv_heads=1, window=0, chunked=False))

        # A warp takes several query heads of one KV head (GQA) and, in prefill, as many tokens as then fit.
        widest = max(spec.head_dim, value_dim)
        part = 8 * team_size(widest)
        n_queries = QUERIES if widest <= part else QUERIES // 2
        heads = max(count for count in range(1, n_queries + 1) if group % count == 0)
        tile = n_queries // heads if n_rows >= MANY_TOKENS else 1
        warps = n_rows * n_heads // heads
        # Split-KV (flash-decoding): if the queries are too few to fill the GPU, warps divide the keys.
        n_splits = min(WARPS_TO_FILL * self.device.n_processors // warps, MAX_SPLITS) if tile == 1 else 1
        n_splits = max(n_splits, 1)

        source = cache_source("attention", spec, TOKENS=tile, HEADS=heads)
        read_tiles = partial(self.ops.read, batch, partial(_tiles, size=tile), tokens, 2)
        fields = _cache_fields(cache) | {
            "x": q,
            "tiles": self.ops.once(("tiles", tile), read_tiles),
            "ranges": keys.ranges,
            "page_table": keys.pages,
            "sinks": sinks,
            "sums": self.ops.new(tokens, n_heads, n_splits, round_up(value_dim, part)),
            "weights": self.ops.new(tokens, n_heads, n_splits, 2),
            "out": out,
            "width": value_dim,
            "n_tiles": n_rows,
            "n_heads": n_heads,
            "n_splits": n_splits,
            "scale": scale,
            "cap": spec.score_cap,
        }
        if n_splits > 1:
            zeros = np.zeros(warps, np.uint32)
            fields["counters"] = self.ops.once(("counters", warps), lambda: self.ops.constant(zeros))
        self.by_warp(Kernel(source, "attend"), warps * n_splits, fields)


def cache_source(name: str, spec: CacheSpec, **macros: int) -> KernelSource:
    return KernelSource.of(
        f"kernels/{name}.cu",
        HEAD_DIM=max(spec.head_dim, spec.values.width),
        KEY_DIM=spec.head_dim,
        VALUE_DIM=spec.values.width,
        LATENT=int(spec.latent),
        KEY_ROW=f"Row{spec.keys.format.name}",
        VALUE_ROW=f"Row{spec.values.format.name}",
        KEY_ROTATION=spec.keys.rotation,
        VALUE_ROTATION=spec.values.rotation,
        **macros,
    )


def _cache_fields(cache: CudaCache) -> dict:
    return {"keys": cache.keys.buffer, "values": cache.values.buffer, "n_kv_heads": cache.spec.n_kv_heads}


def _tiles(batch: Batch, size: int) -> np.ndarray:
    """Each span cut into runs of tokens, as `Tile`s, and then empty ones up to one for each token."""
    tiles = [(first, min(size, rows.stop - first)) for rows in batch.span_rows() for first in rows[::size]]
    return np.array(tiles + [(0, 0)] * (batch.size - len(tiles)), np.int32)
