"""Writing the KV cache, and attending to it."""

from dataclasses import replace

from refllm.backends.batch import PAGE_SIZE, Batch
from refllm.backends.cache import CacheSpec, Encoding
from refllm.backends.kernels import VisibleKeys
from refllm.backends.recording import TapeTensor as T
from refllm.backends.recording import ceil_div, rows_of
from refllm.backends.self_check import PROMPT_TOKENS
from refllm.backends.webgpu.cache import WebGpuCache, quads_that_fit, row_words
from refllm.backends.webgpu.ops.rows import RowKernels
from refllm.backends.webgpu.shader import Kernel, kernel

MANY_TOKENS = 32  # from here on a batch is taken for a prompt, whose tokens share their keys
MAX_QUADS = 4
WORKGROUPS_TO_FILL = 512  # a large GPU; WebGPU does not say how large this one is
MAX_SPLITS = 32


class AttentionKernels(RowKernels):
    def store(self, cache: WebGpuCache, k: T, v: T | None, slots: T) -> None:
        for shard in cache.shard_fields():
            self.launch(
                cache_kernel("store", cache.spec), rows_of(k) * k.shape[1], x=k, v=v, slots=slots, **shard
            )

    def attend(
        self, out: T, q: T, cache: WebGpuCache, batch: Batch, keys: VisibleKeys, scale: float, sinks: T | None
    ) -> None:
        spec = cache.spec
        tokens, n_heads, value_dim = out.shape
        group = n_heads // spec.n_kv_heads
        self.verify("attention", group, replace(spec, n_kv_heads=1, window=0, chunked=False))

        # A workgroup takes several query heads of one KV head (GQA) and, in prefill, several tokens.
        n_queries = 4 * min(quads_that_fit(spec), MAX_QUADS)
        heads = max(count for count in range(1, n_queries + 1) if group % count == 0)
        tile = n_queries // heads if rows_of(q) >= MANY_TOKENS else 1
        # Split-KV (flash-decoding): if the queries are too few to fill the GPU, workgroups divide the pages.
        workgroups = rows_of(q) * n_heads // heads
        n_splits = min(WORKGROUPS_TO_FILL // workgroups, cache.n_pages, MAX_SPLITS)
        n_splits = max(n_splits, 1) if rows_of(q) < PROMPT_TOKENS else 1
        n_parts = n_splits * len(cache.shard_pages)
        parts = self.ops.new(tokens, n_heads, n_parts, value_dim + 1) if n_parts > 1 else out

        sink_vectors = 1 if sinks is None else ceil_div(n_heads, 4)
        attend = cache_kernel(
            "attend", spec, QUADS=ceil_div(tile * heads, 4), HEADS=heads, SINK_VECTORS=sink_vectors
        )
        fields = {
            "x": q,
            "tiles": self.ops.token_tiles(batch, tile),
            "ranges": keys.ranges,
            "page_table": keys.pages,
            "sinks": sinks,
            "out": parts,
            "n_heads": n_heads,
            "n_splits": n_splits,
            "n_parts": n_parts,
            "scale": scale,
            "cap": spec.score_cap,
        }
        for number, shard in enumerate(cache.shard_fields()):
            self.launch(attend, workgroups * n_splits, first_part=number * n_splits, **fields, **shard)
        if n_parts > 1:
            self.by_value(kernel("merge", "kernels/merge"), out, parts=parts, n_parts=n_parts)


def cache_kernel(name: str, spec: CacheSpec, **constants: int) -> Kernel:
    encodings = {"KEY": _encoding(spec.keys, "true"), "VALUE": _encoding(spec.values, "false")}
    files = f"kernels/{name}", "kernels/cache", "kernels/rope"
    return kernel(name, *files, PAGE_SIZE=PAGE_SIZE, LATENT=spec.latent, **encodings, **constants)


def _encoding(encoding: Encoding, is_key: str) -> str:
    bits = int(encoding.format.bits_per_weight)
    return f"Encoding({is_key}, {bits}, {encoding.width}, {encoding.rotation}, {row_words(encoding)})"
