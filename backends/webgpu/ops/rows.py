"""The ops that treat each token alone, and what the launches of all ops share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refllm.backends.kernel_ops import KernelOps
from refllm.backends.recording import TapeTensor as T
from refllm.backends.recording import ceil_div, rows_of
from refllm.backends.webgpu.launch import Launch
from refllm.backends.webgpu.shader import FUNCTIONS, THREADS, Kernel, kernel


def row_kernel(name: str) -> Kernel:
    return kernel(name, "kernels/rows", "kernels/rope")


class RowKernels:
    def __init__(self, ops: KernelOps, verify: Callable[..., None]) -> None:
        self.ops = ops
        self.verify = verify

    def launch(self, kernel: Kernel, workgroups: int, /, **fields: Any) -> None:
        self.ops.launch(Launch(kernel, workgroups, **fields))

    def by_value(self, kernel: Kernel, out: T, /, **fields: Any) -> None:
        """Launch a kernel that has a thread for each value of its result."""
        size = rows_of(out) * out.width
        self.launch(kernel, ceil_div(size, THREADS), out=out, size=size, **{"width": out.shape[-1]} | fields)

    def add(self, out: T, x: T, y: T) -> None:
        self._pointwise("add", out, x, y)

    def scale(self, out: T, x: T, factor: float) -> None:
        self.by_value(row_kernel("scale"), out, x=x, factor=factor)

    def clamp(self, out: T, x: T, low: float, high: float) -> None:
        low, high = np.nan_to_num(
            np.array([low, high], np.float32)
        ).tolist()  # WGSL does not promise infinities
        self.by_value(row_kernel("clip_values"), out, x=x, low=low, high=high)

    def multiply(self, out: T, x: T, y: T) -> None:
        if x.shape == y.shape:
            self._pointwise("multiply", out, x, y)
        else:
            self.by_value(row_kernel("scale_rows"), out, x=x, y=y, repeats=out.width // x.width)

    def affine(self, out: T, x: T, weight: T | None, bias: T | None) -> None:
        self.by_value(row_kernel("affine"), out, x=x, weight=weight, bias=bias)

    def activate(self, out: T, x: T, kind: str) -> None:
        self._pointwise(f"activate_{kind}", out, x, x)

    def glu(self, out: T, gate: T, up: T, kind: str) -> None:
        self._pointwise(f"gate_{kind}", out, gate, up)

    def rms_norm(self, out: T, x: T, weight: T, eps: float) -> None:
        self.layer_norm(out, x, weight, None, eps)  # without a bias, the kernel leaves the mean in

    def layer_norm(self, out: T, x: T, weight: T, bias: T | None, eps: float) -> None:
        width = x.shape[-1]
        fields = {"x": x, "weight": weight, "bias": bias, "out": out, "width": width, "eps": eps}
        self.launch(row_kernel("normalize_rows"), rows_of(x) * x.width // width, **fields)

    def rope(self, out: T, x: T, cos_sin: T, neox: bool) -> None:
        fields = {"x": x, "cos_sin": cos_sin, "pairs": cos_sin.shape[2], "neox": neox, "n_heads": x.shape[1]}
        self.by_value(row_kernel("rope"), out, **fields)

    def columns(self, out: T, x: T, start: int) -> None:
        """If `out` is the wider, zeros fill it."""
        self.by_value(row_kernel("gather"), out, x=x, width_in=x.shape[-1], first_column=start)

    def select(self, out: T, x: T, wanted: T) -> None:
        self.by_value(row_kernel("gather"), out, x=x, indices=wanted, width=x.width, width_in=x.width)

    def concat(self, out: T, a: T, b: T) -> None:
        repeats = (b.width // b.shape[-1]) // (a.width // a.shape[-1])
        self.by_value(row_kernel("concat"), out, x=a, y=b, width_in=a.shape[-1], repeats=repeats)

    def hadamard(self, out: T, x: T, order: T, signs: T, block_size: int) -> None:
        self.verify("rotations")
        sizes = {"width": x.shape[-1], "block_size": block_size, "factor": block_size**-0.5}
        blocks = rows_of(x) * x.width // block_size
        self.launch(row_kernel("hadamard"), blocks, x=x, indices=order, weight=signs, out=out, **sizes)

    def _pointwise(self, function: str, out: T, x: T, y: T) -> None:
        self.by_value(row_kernel("pointwise"), out, x=x, y=y, function=FUNCTIONS[function])
