"""Writing the KV cache, and attending to it."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from refllm.backends.batch import Batch
from refllm.backends.cache import CacheSpec
from refllm.backends.cuda.cache import CudaCache
from refllm.backends.cuda.compiler import Kernel, KernelSource
from refllm.backends.cuda.ops.base import WARPS, CudaLauncher, team_size
from refllm.backends.kernels import VisibleKeys
from refllm.backends.recording import TapeTensor, round_up, rows_of

FEW_TOKENS = 16  # up to here most of a tensor core's queries would be padding, and split-KV does better
# Of `prompt_attention`: how many warps share a query, and the widest key and value that they then hold.
SHARES = {1: (192, 128), 2: (384, 256), 4: (576, 512)}
# Of the plain kernel.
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
        _, n_heads, value_dim = out.shape
        group = n_heads // spec.n_kv_heads
        fast = self.verify("attention", group, replace(spec, n_kv_heads=1, window=0, chunked=False))
        fields = _cache_fields(cache) | {
            "x": q,
            "ranges": keys.ranges,
            "page_table": keys.pages,
            "sinks": sinks,
            "out": out,
            "width": value_dim,
            "n_heads": n_heads,
            "scale": scale,
            "cap": spec.score_cap,
        }
        if "prompt_attention" in fast and rows_of(q) > FEW_TOKENS and (plan := prompt_plan(spec, group)):
            # Each token may be a sequence of its own, and so a tile. Blocks that get no tile end at once.
            blocks = rows_of(q) * n_heads // plan.heads
            self.launch(
                plan.kernel, blocks, 32 * WARPS, tiles=self.ops.token_tiles(batch, plan.tokens), **fields
            )
        else:
            self._attend_plainly(out, spec, batch, fields)

    def _attend_plainly(self, out: TapeTensor, spec: CacheSpec, batch: Batch, fields: dict[str, Any]) -> None:
        tokens, n_heads, value_dim = out.shape
        n_rows = rows_of(out)
        group = n_heads // spec.n_kv_heads

        # A warp takes several query heads of one KV head (GQA) and, in prefill, as many tokens as then fit.
        widest = max(spec.head_dim, value_dim)
        part = 8 * team_size(widest)
        n_queries = QUERIES if widest <= part else QUERIES // 2
        heads = _largest_divisor(group, n_queries)
        tile = n_queries // heads if n_rows >= MANY_TOKENS else 1
        warps = n_rows * n_heads // heads
        # Split-KV (flash-decoding): if the queries are too few to fill the GPU, warps divide the keys.
        n_splits = min(WARPS_TO_FILL * self.device.n_processors // warps, MAX_SPLITS) if tile == 1 else 1
        n_splits = max(n_splits, 1)

        source = cache_source("attention", spec, TOKENS=tile, HEADS=heads)
        fields = fields | {
            "tiles": self.ops.token_tiles(batch, tile),
            "sums": self.ops.new(tokens, n_heads, n_splits, round_up(value_dim, part)),
            "weights": self.ops.new(tokens, n_heads, n_splits, 2),
            "n_tiles": n_rows,
            "n_splits": n_splits,
        }
        if n_splits > 1:
            zeros = np.zeros(warps, np.uint32)
            fields["counters"] = self.ops.once(("counters", warps), lambda: self.ops.constant(zeros))
        self.by_warp(Kernel(source, "attend"), warps * n_splits, fields)


class PromptPlan(NamedTuple):
    """The tensor-core kernel for a cache, and the queries that one of its blocks owns."""

    kernel: Kernel
    tokens: int
    heads: int


def prompt_plan(spec: CacheSpec, group: int) -> PromptPlan | None:
    """None for heads that are too wide, and for float32, which the tensor cores would round."""
    fitting = [n for n, (key, value) in SHARES.items() if spec.head_dim <= key and spec.values.width <= value]
    if not fitting or "F32" in (spec.keys.format.name, spec.values.format.name):
        return None
    shares = min(fitting)
    n_queries = 16 * WARPS // shares
    heads = _largest_divisor(group, n_queries)
    macros = _cache_macros(spec) | {"HEAD_DIM": 32, "CAPPED": int(bool(spec.score_cap))}
    source = KernelSource.of("mma/prompt_attention.cu", **macros, HEADS=heads, SHARES=shares)
    return PromptPlan(Kernel(source, "prompt_attention"), n_queries // heads, heads)


def cache_source(name: str, spec: CacheSpec, **macros: int) -> KernelSource:
    return KernelSource.of(f"kernels/{name}.cu", **_cache_macros(spec), **macros)


def _cache_macros(spec: CacheSpec) -> dict[str, int | str]:
    return {
        "HEAD_DIM": max(spec.head_dim, spec.values.width),
        "KEY_DIM": spec.head_dim,
        "VALUE_DIM": spec.values.width,
        "LATENT": int(spec.latent),
        "KEY_ROW": f"Row{spec.keys.format.name}",
        "VALUE_ROW": f"Row{spec.values.format.name}",
        "KEY_ROTATION": spec.keys.rotation,
        "VALUE_ROTATION": spec.values.rotation,
    }


def _largest_divisor(number: int, most: int) -> int:
    return max(count for count in range(1, most + 1) if number % count == 0)


def _cache_fields(cache: CudaCache) -> dict:
    return {"keys": cache.keys.buffer, "values": cache.values.buffer, "n_kv_heads": cache.spec.n_kv_heads}
