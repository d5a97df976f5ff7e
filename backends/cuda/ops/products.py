"""Products with one matrix, and with experts."""

from typing import Any

import numpy as np

from refllm.backends.cuda.compiler import MAX_EXPERTS, PANEL, TILE_OUT, TILE_TOKENS, Kernel, Source
from refllm.backends.cuda.launch import Launch, ceil_div
from refllm.backends.cuda.ops.base import rows_of, size_of
from refllm.backends.cuda.ops.rows import THREADS, RowOps
from refllm.backends.cuda.weights import CudaExperts, CudaMatrix, Layout, Panels, layout_for
from refllm.backends.recording import TapeTensor, expect_shape
from refllm.errors import InvalidInputError, UnsupportedError

ROUTE, GROUP_BY_EXPERT, MIX = (
    Kernel(Source.of("kernels/experts.cu"), name) for name in ("route", "group_by_expert", "mix")
)
FEW_TOKENS = 16  # up to here a tile would be mostly empty, and `matvec` does the product
TOKENS_AT_ONCE = 4  # in `matvec`, if there is more than one
FEW_CHOICES = 4  # for each expert, on average: likewise


class ProductOps(RowOps):
    def matmul(self, x: TapeTensor, weight: CudaMatrix, bias: TapeTensor | None = None) -> TapeTensor:
        (n_out, n_in), layout, n_rows = weight.shape, layout_for(weight.tensor.format), rows_of(x)
        expect_shape(f"a product with {weight.tensor.name or 'a matrix'}", x, (x.shape[0], n_in))
        if bias is not None:
            expect_shape("a bias", bias, (n_out,))
        self.verify("products", layout.format.name)
        out = self.new(x.shape[0], n_out)
        job = self._job(x, weight.panels, bias, out)
        if n_rows > FEW_TOKENS:
            self._tiled(layout, ceil_div(n_rows, TILE_TOKENS), job)
        else:
            self._by_panel(layout, 1 if n_rows == 1 else TOKENS_AT_ONCE, job)
        return out

    def route(self, scores: TapeTensor, k: int) -> TapeTensor:
        n_experts = scores.width
        if not 1 <= k <= n_experts:
            raise InvalidInputError(f"cannot choose {k} of {n_experts} experts")
        out, threads = self.new(scores.shape[0], 2, k), min(32 * ceil_div(n_experts, 32), THREADS)
        self.launch(
            Launch(ROUTE, rows_of(out), threads, scores=scores, out=out, n_experts=n_experts, top_k=k)
        )
        return out

    def matmul_experts(
        self, x: TapeTensor, weights: CudaExperts, routing: TapeTensor, bias: TapeTensor | None = None
    ) -> TapeTensor:
        (n_experts, n_out, n_in), tokens, k = weights.shape, x.shape[0], routing.shape[-1]
        shared, layout = len(x.shape) == 2, layout_for(weights.panels.tensor.format)
        expect_shape("the routing", routing, (tokens, 2, k))
        expect_shape("a product with experts", x, (tokens, n_in) if shared else (tokens, k, n_in))
        if bias is not None:
            expect_shape("the experts' bias", bias, (n_experts, n_out))
        if n_experts > MAX_EXPERTS:
            raise UnsupportedError(
                f"the cuda backend takes up to {MAX_EXPERTS} experts, not {n_experts}; -ngl 0 runs on the CPU"
            )
        self.verify("experts", layout.format.name)
        out, n_choices = self.new(tokens, k, n_out), rows_of(x) * k
        job = self._job(x, weights.panels, bias, out) | {"rows_per_input": k if shared else 1}
        choosing = {"routing": routing, "n_experts": n_experts, "top_k": k}
        if n_choices <= FEW_CHOICES * n_experts:
            self._by_panel(layout, 1, job | choosing)
            return out
        n_tiles = n_choices // TILE_TOKENS + n_experts  # each expert's last may be partly empty

        def group() -> TapeTensor:
            tiles = self.new(n_tiles, 1 + TILE_TOKENS, dtype=np.int32)
            sizes = {"n_tiles": n_tiles, "n_choices": n_choices}
            self.launch(Launch(GROUP_BY_EXPERT, 1, 1024, tiles=tiles, **sizes, **choosing))
            return tiles

        self._tiled(layout, n_tiles, job | {"tiles": self.once((routing.buffer, n_experts), group)})
        return out

    def mix(self, y: TapeTensor, routing: TapeTensor) -> TapeTensor:
        tokens, k, width = routing.shape[0], routing.shape[-1], y.shape[-1]
        expect_shape("the routing", routing, (tokens, 2, k))
        expect_shape("mix", y, (tokens, k, width))
        return self.by_value(MIX, self.new(tokens, width), y=y, routing=routing, width=width, top_k=k)

    def _job(
        self, x: TapeTensor, weights: Panels, bias: TapeTensor | None, out: TapeTensor
    ) -> dict[str, Any]:
        layout, n_in, n_out = layout_for(weights.tensor.format), x.shape[-1], out.shape[-1]
        n_groups = ceil_div(n_in, layout.group_size)

        def prepare() -> TapeTensor:
            if not layout.is_float:
                return self.round_to_int8(x)
            return self.padded_columns(x, 0, n_groups * layout.group_size) if n_in % layout.group_size else x

        return {
            "weights": weights,
            "x": self.once((x.buffer, n_in, layout.is_float), prepare),
            "bias": bias,
            "out": out,
            "n_rows": size_of(out) // n_out,
            "n_out": n_out,
            "n_groups": n_groups,
            "rows_per_input": 1,
        }

    def _by_panel(self, layout: Layout, tokens: int, job: dict[str, Any]) -> None:
        blocks = ceil_div(job["n_out"], PANEL) * ceil_div(job["n_rows"], tokens)
        self.launch(Launch(layout.kernel("matvec", TOKENS=tokens), blocks, THREADS, **job))

    def _tiled(self, layout: Layout, n_tiles: int, job: dict[str, Any]) -> None:
        blocks = ceil_div(job["n_out"], TILE_OUT) * n_tiles
        self.launch(Launch(layout.kernel("matmul"), blocks, THREADS, n_tiles=n_tiles, **job))
