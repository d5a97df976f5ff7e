"""What GPU backends have in common: the errors that tell the engine what to do next, and profiles."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from refllm.errors import BackendError
from refllm.quant import PackedTensor


class UnusableGpu(BackendError):
    """There is no GPU, or none that installing a package would make work. The CPU takes over."""


class OutOfGpuMemory(BackendError):
    """A GPU has too little free memory. With `-ngl auto`, the engine tries again with fewer layers."""


class SelfCheckFailed(BackendError):
    """A GPU gave a wrong answer. This is always an error."""


@dataclass
class GpuProfile:
    """A `KernelTimes` that counts launches too."""

    seconds: dict[str, float] = field(default_factory=dict)
    nbytes: Counter[str] = field(default_factory=Counter)
    launches: Counter[str] = field(default_factory=Counter)


def kernel_label(name: str, weights: Sequence[PackedTensor]) -> str:
    """A product's has its matrices, as "matvec Q4_0 3 of 4096x4096"."""
    shapes = Counter("x".join(map(str, tensor.shape)) for tensor in weights)
    sizes = ", ".join(f"{count} of {shape}" if count > 1 else shape for shape, count in shapes.items())
    formats = "+".join(dict.fromkeys(tensor.format.name for tensor in weights))
    return f"{name} {formats} {sizes}" if weights else name


def size_text(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.1f} MiB"
