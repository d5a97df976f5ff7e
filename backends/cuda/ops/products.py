"""Products with one matrix, and with experts."""

from dataclasses import asdict
from typing import Any

import numpy as np

from refllm.backends.cuda.compiler import MAX_EXPERTS, PANEL, TILE_OUT, TILE_TOKENS, Kernel, KernelSource
from refllm.backends.cuda.ops.base import THREADS, rows_of, size_of
from refllm.backends.cuda.ops.rows import RowKernels
from refllm.backends.cuda.weights import CudaLayout, CudaMatrix
from refllm.backends.recording import TapeTensor, ceil_div, round_up
from refllm.backends.router import MIN_WEIGHT_SUM, Router
from refllm.errors import UnsupportedError

ROUTE, ROUTE_BY, GROUP_BY_EXPERT, SCALE_EXPERTS, MIX = (
    Kernel(KernelSource.of("kernels/experts.cu"), name)
    for name in ("route", "route_by", "group_by_expert", "scale_experts", "mix")
)
FEW_TOKENS = 16  # up to here a tile would be mostly empty, and `matvec` does the product
TOKENS_AT_ONCE = 4  # in `matvec`, if there is more than one
FEW_CHOICES = 4  # up to this many tokens for each expert, on average, `matvec` does their products too


class ProductKernels(RowKernels):
    def matmul(self, out: TapeTensor, x: TapeTensor, weight: CudaMatrix, bias: TapeTensor | None) -> None:
        self.verify("products", weight.layout.format.name)
        fields = self._product_fields(out, x, weight, bias)
        if rows_of(x) > FEW_TOKENS:
            self._tiled(weight.layout, ceil_div(rows_of(x), TILE_TOKENS), fields)
        else:
            self._matvec(weight.layout, 1 if rows_of(x) == 1 else TOKENS_AT_ONCE, fields)

    def route(self, out: TapeTensor, scores: TapeTensor) -> None:
        threads = min(round_up(scores.width, 32), THREADS)
        sizes = {"n_experts": scores.width, "top_k": out.shape[-1]}
        self.launch(ROUTE, rows_of(out), threads, scores=scores, out=out, **sizes)

    def route_by(self, out: TapeTensor, scores: TapeTensor, router: Router, bias: TapeTensor | None) -> None:
        threads = min(round_up(scores.width, 32), THREADS)
        sizes = {"n_experts": _supported(scores.width), "top_k": out.shape[-1]}
        settings = asdict(router) | {"min_sum": MIN_WEIGHT_SUM}
        self.launch(ROUTE_BY, rows_of(out), threads, scores=scores, bias=bias, out=out, **sizes, **settings)

    def matmul_experts(
        self,
        out: TapeTensor,
        x: TapeTensor,
        weights: CudaMatrix,
        routing: TapeTensor,
        bias: TapeTensor | None,
    ) -> None:
        n_experts = _supported(weights.shape[0])
        self.verify("experts", weights.layout.format.name)
        k = routing.shape[-1]
        n_choices = rows_of(x) * k
        fields = self._product_fields(out, x, weights, bias)
        choices = {"routing": routing, "n_experts": n_experts, "top_k": k}
        if n_choices <= FEW_CHOICES * n_experts:
            return self._matvec(weights.layout, 1, fields | choices)
        n_tiles = n_choices // TILE_TOKENS + n_experts  # each expert's last may be partly empty

        def group() -> TapeTensor:
            tiles = self.ops.new(n_tiles, 1 + TILE_TOKENS, dtype=np.int32)
            self.launch(
                GROUP_BY_EXPERT, 1, 1024, tiles=tiles, n_tiles=n_tiles, n_choices=n_choices, **choices
            )
            return tiles

        fields["tiles"] = self.ops.once((routing.buffer, n_experts), group)
        return self._tiled(weights.layout, n_tiles, fields)

    def scale_experts(self, out: TapeTensor, y: TapeTensor, routing: TapeTensor, scales: TapeTensor) -> None:
        sizes = {"width": y.shape[-1], "top_k": routing.shape[-1], "n_experts": scales.shape[0]}
        self.by_value(SCALE_EXPERTS, out, y=y, routing=routing, scales=scales, **sizes)

    def mix(self, out: TapeTensor, y: TapeTensor, routing: TapeTensor) -> None:
        self.by_value(MIX, out, y=y, routing=routing, width=out.width, top_k=routing.shape[-1])

    def _product_fields(
        self, out: TapeTensor, x: TapeTensor, weight: CudaMatrix, bias: TapeTensor | None
    ) -> dict[str, Any]:
        layout = weight.layout
        n_out, n_in = weight.shape[-2:]
        n_groups = ceil_div(n_in, layout.group_size)

        def prepare() -> TapeTensor:
            """Activations as products read them: int8 for quantized weights, and else whole groups."""
            prepared = x
            if not layout.is_float:
                prepared = self.ops.new(x.shape[0], x.width // 32, 48, dtype=np.uint8)  # sizeof(Rounded)
                self.pointwise("copy", x, rounded=prepared)
            elif n_in % layout.group_size:
                prepared = self.ops.new(*x.shape[:-1], n_groups * layout.group_size)
                self.columns(prepared, x, 0)
            return prepared

        return {
            "weights": weight.panels,
            "x": self.ops.once((x.buffer, n_in, layout.is_float), prepare),
            "bias": bias,
            "out": out,
            "n_rows": size_of(out) // n_out,
            "n_out": n_out,
            "n_groups": n_groups,
            "rows_per_input": (out.width // n_out) // (x.width // n_in),  # k, if experts share their input
        }

    def _matvec(self, layout: CudaLayout, tokens: int, fields: dict[str, Any]) -> None:
        blocks = ceil_div(fields["n_out"], PANEL) * ceil_div(fields["n_rows"], tokens)
        self.launch(layout.kernel("matvec", TOKENS=tokens), blocks, THREADS, **fields)

    def _tiled(self, layout: CudaLayout, n_tiles: int, fields: dict[str, Any]) -> None:
        blocks = ceil_div(fields["n_out"], TILE_OUT) * n_tiles
        self.launch(layout.kernel("matmul"), blocks, THREADS, n_tiles=n_tiles, **fields)


def _supported(n_experts: int) -> int:
    if n_experts > MAX_EXPERTS:
        raise UnsupportedError(
            f"the cuda backend takes up to {MAX_EXPERTS} experts, not {n_experts}; -ngl 0 runs on the CPU"
        )
    return n_experts
