"""Products with one matrix, and with experts."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from typing import Any

from refllm.backends.recording import TapeTensor as T
from refllm.backends.recording import ceil_div, round_up, rows_of
from refllm.backends.router import MIN_WEIGHT_SUM, Router
from refllm.backends.webgpu.launch import Launch
from refllm.backends.webgpu.ops.rows import RowKernels
from refllm.backends.webgpu.shader import Kernel, kernel
from refllm.backends.webgpu.weights import GROUP, PANEL, Layout, WebGpuMatrix
from refllm.errors import UnsupportedError

TILE = 64  # tokens and outputs in a workgroup of `matmul`
FEW_TOKENS = 16  # up to here a tile would be mostly empty, and `matvec` does the product
TOKENS_AT_ONCE = 4  # in `matvec`, if there is more than one
FEW_CHOICES = 4  # up to this many tokens for each expert, on average, `matvec` does their products too
MAX_EXPERTS = 1024


@cache
def product_kernel(first: Layout, second: Layout, tokens: int) -> Kernel:
    """The loop that takes this many tokens at once, with a format plugged into each side."""
    name, constants = ("matmul", {"TILE": TILE}) if tokens == TILE else ("matvec", {"TOKENS": tokens})
    formats = (f"formats/{file}" for file in ("layout", first.file, second.file))
    glue = first.glue("first") + second.glue("second")
    files = "kernels/product", "kernels/routing", f"kernels/{name}", *formats
    return kernel(name, *files, glue=glue, PANEL=PANEL, **constants)


def expert_kernel(name: str) -> Kernel:
    return kernel(name, "kernels/experts", "kernels/routing", TILE=TILE, MAX_EXPERTS=MAX_EXPERTS)


class Product(Launch):
    """Fusion may give it a second matrix, so its kernel and its grid are settled last."""

    def __init__(self, matrix: WebGpuMatrix, tokens: int, batch_parts: int, /, **fields: Any) -> None:
        super().__init__(product_kernel(matrix.layout, matrix.layout, tokens), 0, **fields)
        self._batch_parts = batch_parts
        self.matrices = [matrix]
        self._tokens = tokens

    def parts(self) -> Iterator[Launch]:
        first, second = self.matrices[0], self.matrices[-1]
        paired = len(self.matrices) == 2
        side = TILE // 2 if self._tokens == TILE else PANEL
        kernel = product_kernel(first.layout, second.layout, self._tokens)
        for number, outputs in enumerate(first.shard_outputs):
            shard = {"weights": first.shards[number], "second_weights": second.shards[number]}
            place = {"first_output": outputs.start, "n_outputs": len(outputs), "paired": paired}
            workgroups = self._batch_parts * ceil_div(len(outputs), side if paired else 2 * side)
            yield from Launch(kernel, workgroups, **self.fields, **shard, **place).parts()


class ProductKernels(RowKernels):
    def matmul(self, out: T, x: T, weight: WebGpuMatrix, bias: T | None) -> None:
        self.verify("products", weight.layout.format.name)
        n_rows = rows_of(x)
        tokens = TILE if n_rows > FEW_TOKENS else TOKENS_AT_ONCE if n_rows > 1 else 1
        self._product(out, x, weight, bias, tokens, ceil_div(n_rows, tokens))

    def route(self, out: T, scores: T) -> None:
        self.route_by(out, scores, Router(), None)

    def route_by(self, out: T, scores: T, router: Router, bias: T | None) -> None:
        settings = asdict(router) | {"min_weight_sum": MIN_WEIGHT_SUM, "per_expert": bias}
        sizes = {"n_experts": _supported(scores.width), "top_k": out.shape[-1]}
        self.launch(expert_kernel("route"), rows_of(out), x=scores, out=out, **sizes, **settings)

    def matmul_experts(self, out: T, x: T, weights: WebGpuMatrix, routing: T, bias: T | None) -> None:
        self.verify("experts", weights.layout.format.name)
        n_experts = _supported(weights.shape[0])
        n_choices = rows_of(x) * routing.shape[-1]
        choices = {"routing": routing, "n_experts": n_experts, "top_k": routing.shape[-1]}
        if n_choices <= FEW_CHOICES * n_experts:
            return self._product(out, x, weights, bias, 1, n_choices, **choices)
        n_tiles = n_choices // TILE + n_experts  # each expert's last may be partly empty

        def group() -> T:
            tiles = self.ops.new(n_tiles, 1 + TILE)
            sizes = {"size": n_tiles * (1 + TILE), "n_choices": n_choices}
            self.launch(expert_kernel("group_by_expert"), 1, out=tiles, **sizes, **choices)
            return tiles

        tiles = self.ops.once((routing.buffer, n_experts), group)
        return self._product(out, x, weights, bias, TILE, n_tiles, routing=tiles)

    def scale_experts(self, out: T, y: T, routing: T, scales: T) -> None:
        choices = {"routing": routing, "n_experts": scales.shape[0], "top_k": routing.shape[-1]}
        self.by_value(expert_kernel("scale_experts"), out, x=y, per_expert=scales, **choices)

    def mix(self, out: T, y: T, routing: T) -> None:
        self.by_value(expert_kernel("mix_experts"), out, x=y, routing=routing, top_k=routing.shape[-1])

    def _product(
        self, out: T, x: T, matrix: WebGpuMatrix, bias: T | None, tokens: int, batch_parts: int, **fields: Any
    ) -> None:
        n_out, n_in = matrix.shape[-2:]
        padded = x
        if n_in % GROUP:
            padded = self.ops.new(*x.shape[:-1], round_up(n_in, GROUP))
            self.columns(padded, x, 0)
        fields |= {
            "x": padded,
            "bias_or_residual": bias,
            "out": out,
            "n_rows": rows_of(out) * out.width // n_out,
            "n_out": n_out,
            "n_in": padded.shape[-1],
            "rows_per_input": (out.width // n_out) // (x.width // n_in),
        }
        self.ops.launch(Product(matrix, tokens, batch_parts, **fields))


def _supported(n_experts: int) -> int:
    if n_experts > MAX_EXPERTS:
        raise UnsupportedError(
            f"the webgpu backend takes up to {MAX_EXPERTS} experts, not {n_experts}; -ngl 0 runs on the CPU"
        )
    return n_experts
