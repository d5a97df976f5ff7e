"""Products with one matrix, and with experts."""

from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import numpy as np

from refllm.backends.cuda.compiler import MAX_EXPERTS, PANEL, TILE_OUT, TILE_TOKENS, Kernel, KernelSource
from refllm.backends.cuda.ops.base import THREADS, size_of
from refllm.backends.cuda.ops.rows import RowKernels
from refllm.backends.cuda.weights import CudaLayout, CudaMatrix
from refllm.backends.recording import TapeTensor, ceil_div, round_up, rows_of
from refllm.backends.router import MIN_WEIGHT_SUM, Router
from refllm.errors import UnsupportedError

ROUTE, ROUTE_BY, GROUP_BY_EXPERT, SCALE_EXPERTS, MIX = (
    Kernel(KernelSource.of("kernels/experts.cu"), name)
    for name in ("route", "route_by", "group_by_expert", "scale_experts", "mix")
)
SPLIT = Kernel(KernelSource.of("mma/split.cu"), "split")
FEW_TOKENS = 16  # up to here a tile would be mostly empty
TOKENS_AT_ONCE = 4  # in `matvec`, if there is more than one
FEW_CHOICES = 4  # up to this many tokens for each expert, on average, `matvec` does their products too
FEW_TOKENS_ROWS = 32  # of the matrix, in a block of `few_tokens`


class ProductKernels(RowKernels):
    def matmul(self, out: TapeTensor, x: TapeTensor, weight: CudaMatrix, bias: TapeTensor | None) -> None:
        layout = weight.layout
        kernel = product_kernel(layout, rows_of(x), self.verify("products", layout.format.name))
        fields = self._product_fields(kernel, out, x, weight, bias)
        if rows_of(x) > FEW_TOKENS:
            self._tiled(kernel, ceil_div(rows_of(x), TILE_TOKENS), fields)
        elif kernel.name == "few_tokens":
            self.launch(kernel, ceil_div(fields["n_out"], FEW_TOKENS_ROWS), THREADS, **fields)
        else:
            self._matvec(kernel, fields)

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
        fast = self.verify("experts", weights.layout.format.name)
        k = routing.shape[-1]
        n_choices = rows_of(x) * k
        one_by_one = n_choices <= FEW_CHOICES * n_experts
        kernel = product_kernel(weights.layout, 1 if one_by_one else TILE_TOKENS, fast)
        fields = self._product_fields(kernel, out, x, weights, bias)
        choices = {"routing": routing, "n_experts": n_experts, "top_k": k}
        if one_by_one:
            return self._matvec(kernel, fields | choices)
        n_tiles = n_choices // TILE_TOKENS + n_experts  # each expert's last may be partly empty

        def group() -> TapeTensor:
            tiles = self.ops.new(n_tiles, 1 + TILE_TOKENS, dtype=np.int32)
            self.launch(
                GROUP_BY_EXPERT, 1, 1024, tiles=tiles, n_tiles=n_tiles, n_choices=n_choices, **choices
            )
            return tiles

        fields["tiles"] = self.ops.once((routing.buffer, n_experts), group)
        return self._tiled(kernel, n_tiles, fields)

    def scale_experts(self, out: TapeTensor, y: TapeTensor, routing: TapeTensor, scales: TapeTensor) -> None:
        sizes = {"width": y.shape[-1], "top_k": routing.shape[-1], "n_experts": scales.shape[0]}
        self.by_value(SCALE_EXPERTS, out, y=y, routing=routing, scales=scales, **sizes)

    def mix(self, out: TapeTensor, y: TapeTensor, routing: TapeTensor) -> None:
        self.by_value(MIX, out, y=y, routing=routing, width=out.width, top_k=routing.shape[-1])

    def _product_fields(
        self, kernel: Kernel, out: TapeTensor, x: TapeTensor, weight: CudaMatrix, bias: TapeTensor | None
    ) -> dict[str, Any]:
        layout = weight.layout
        n_out, n_in = weight.shape[-2:]
        n_groups = ceil_div(n_in, layout.group_size)
        split = layout.is_float and kernel.name in ("few_tokens", "many_tokens")

        def prepare() -> TapeTensor:
            """Activations as the kernel reads them: int8, pairs of float16, or floats in whole groups."""
            prepared = x
            if not layout.is_float:
                prepared = self.ops.new(x.shape[0], x.width // 32, 48, dtype=np.uint8)  # sizeof(Rounded)
                self.pointwise("copy", x, rounded=prepared)
            elif split:
                runs = x.width // n_in * ceil_div(n_in, 32)
                prepared = self.ops.new(x.shape[0], runs, 144, dtype=np.uint8)  # sizeof(Split)
                blocks = ceil_div(4 * rows_of(x) * runs, THREADS)
                self.launch(SPLIT, blocks, THREADS, x=x, out=prepared, n_rows=size_of(x) // n_in, width=n_in)
            elif n_in % layout.group_size:
                prepared = self.ops.new(*x.shape[:-1], n_groups * layout.group_size)
                self.columns(prepared, x, 0)
            return prepared

        return {
            "weights": weight.panels,
            "x": self.ops.once((x.buffer, n_in, layout.is_float, split), prepare),
            "bias": bias,
            "out": out,
            "n_rows": size_of(out) // n_out,
            "n_out": n_out,
            "n_groups": n_groups,
            "rows_per_input": (out.width // n_out) // (x.width // n_in),  # k, if experts share their input
        }

    def _matvec(self, kernel: Kernel, fields: dict[str, Any]) -> None:
        tokens = int(dict(kernel.source.macros)["TOKENS"])
        blocks = ceil_div(fields["n_out"], PANEL) * ceil_div(fields["n_rows"], tokens)
        self.launch(kernel, blocks, THREADS, **fields)

    def _tiled(self, kernel: Kernel, n_tiles: int, fields: dict[str, Any]) -> None:
        blocks = ceil_div(fields["n_out"], TILE_OUT) * n_tiles
        threads = TILE_OUT if kernel.name == "many_tokens" else THREADS
        self.launch(kernel, blocks, threads, n_tiles=n_tiles, **fields)


def product_kernel(layout: CudaLayout, n_tokens: int, fast: Collection[str]) -> Kernel:
    """The best kernel for this many tokens, of the plain ones and these fast ones."""
    if n_tokens <= 1:
        return layout.kernel("matvec", TOKENS=1, AHEAD=layout.chunks_ahead if "matvec_ahead" in fast else 1)
    fits_tensor_cores = layout.format.name != "F32"  # they would round its weights
    if n_tokens <= FEW_TOKENS:
        if fits_tensor_cores and "few_tokens" in fast:
            return layout.mma_kernel("few_tokens", TOKENS=round_up(n_tokens, 8), AHEAD=layout.spans_ahead)
        return layout.kernel("matvec", TOKENS=TOKENS_AT_ONCE, AHEAD=1)
    if fits_tensor_cores and "many_tokens" in fast:
        return layout.mma_kernel("many_tokens")
    return layout.kernel("matmul")


def _supported(n_experts: int) -> int:
    if n_experts > MAX_EXPERTS:
        raise UnsupportedError(
            f"the cuda backend takes up to {MAX_EXPERTS} experts, not {n_experts}; -ngl 0 runs on the CPU"
        )
    return n_experts
