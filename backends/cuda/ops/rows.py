"""The ops that treat each token alone."""

from typing import Any

from refllm.backends.cuda.compiler import Kernel, KernelSource, enumerators
from refllm.backends.cuda.ops.base import THREADS, CudaLauncher, size_of
from refllm.backends.recording import TapeTensor, ceil_div
from refllm.errors import UnsupportedError

POINTWISE, NORMALIZE, ROPE, GATHER = (
    Kernel(KernelSource.of("kernels/rows.cu"), name) for name in ("pointwise", "normalize", "rope", "gather")
)
SCALE_ROWS = Kernel(KernelSource.of("kernels/rows.cu"), "scale_rows")
CONCAT = Kernel(KernelSource.of("kernels/rows.cu"), "concat")
CLAMP = Kernel(KernelSource.of("kernels/rows.cu"), "clamp")
AFFINE = Kernel(KernelSource.of("kernels/rows.cu"), "affine")
HADAMARD = Kernel(KernelSource.of("kernels/hadamard.cu"), "hadamard")


def function_number(name: str) -> int:
    if (number := enumerators("kernels/functions.cuh").get(name.upper())) is None:
        raise UnsupportedError(f"the cuda backend has no function {name}")
    return number


def function_name(number: int) -> str:
    return list(enumerators("kernels/functions.cuh"))[number].lower()


class RowKernels(CudaLauncher):
    def add(self, out: TapeTensor, x: TapeTensor, y: TapeTensor) -> None:
        self.pointwise("add", x, y=y, out=out)

    def scale(self, out: TapeTensor, x: TapeTensor, factor: float) -> None:
        self.pointwise("multiply", x, constant=factor, out=out)

    def clamp(self, out: TapeTensor, x: TapeTensor, low: float, high: float) -> None:
        self.by_value(CLAMP, out, x=x, low=low, high=high)

    def multiply(self, out: TapeTensor, x: TapeTensor, y: TapeTensor) -> None:
        if x.shape == y.shape:
            self.pointwise("multiply", x, y=y, out=out)
        else:
            self.by_value(SCALE_ROWS, out, x=x, factors=y, width=x.shape[-1], repeats=out.width // x.width)

    def affine(
        self, out: TapeTensor, x: TapeTensor, weight: TapeTensor | None, bias: TapeTensor | None
    ) -> None:
        self.by_value(AFFINE, out, x=x, weight=weight, bias=bias, width=x.width)

    def activate(self, out: TapeTensor, x: TapeTensor, kind: str) -> None:
        self.pointwise(f"activate_{kind}", x, out=out)

    def glu(self, out: TapeTensor, gate: TapeTensor, up: TapeTensor, kind: str) -> None:
        self.pointwise(f"gate_{kind}", gate, y=up, out=out)

    def rms_norm(self, out: TapeTensor, x: TapeTensor, weight: TapeTensor, eps: float) -> None:
        self.layer_norm(out, x, weight, None, eps)  # without a bias, the kernel leaves the mean in

    def layer_norm(
        self, out: TapeTensor, x: TapeTensor, weight: TapeTensor, bias: TapeTensor | None, eps: float
    ) -> None:
        width = x.shape[-1]
        threads = min(32 * ceil_div(width, 8 * 32), 1024)
        fields = {"x": x, "weight": weight, "bias": bias, "out": out, "width": width, "eps": eps}
        self.launch(NORMALIZE, size_of(x) // width, threads, **fields)

    def rope(self, out: TapeTensor, x: TapeTensor, cos_sin: TapeTensor, neox: bool) -> None:
        sizes = {"n_heads": x.shape[1], "head_dim": x.shape[2], "pairs": cos_sin.shape[2]}
        self.by_value(ROPE, out, x=x, cos_sin=cos_sin, neox=int(neox), **sizes)

    def columns(self, out: TapeTensor, x: TapeTensor, start: int) -> None:
        """If `out` is the wider, zeros fill it."""
        self.by_value(GATHER, out, x=x, width_in=x.shape[-1], width_out=out.shape[-1], first_column=start)

    def concat(self, out: TapeTensor, a: TapeTensor, b: TapeTensor) -> None:
        sharing = (b.width // b.shape[-1]) // (a.width // a.shape[-1])
        self.by_value(CONCAT, out, a=a, b=b, width_a=a.shape[-1], width_b=b.shape[-1], sharing=sharing)

    def hadamard(
        self, out: TapeTensor, x: TapeTensor, order: TapeTensor, signs: TapeTensor, block_size: int
    ) -> None:
        self.verify("rotations")
        sizes = {"width": x.shape[-1], "block_size": block_size, "scale": block_size**-0.5}
        self.launch(
            HADAMARD, size_of(x) // block_size, THREADS, x=x, order=order, signs=signs, out=out, **sizes
        )

    def select(self, out: TapeTensor, x: TapeTensor, wanted: TapeTensor) -> None:
        self.by_value(GATHER, out, x=x, rows=wanted, width_in=x.width, width_out=x.width)

    def pointwise(self, function: str, x: TapeTensor, **fields: Any) -> None:
        blocks = ceil_div(size_of(x), 8 * THREADS)
        self.launch(
            POINTWISE, blocks, THREADS, x=x, width=size_of(x), function=function_number(function), **fields
        )
