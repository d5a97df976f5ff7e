"""The errors by which any GPU backend tells the engine what to do next."""

from refllm.errors import BackendError


class UnusableGpu(BackendError):
    """There is no GPU, or none that installing a package would make work. The CPU takes over."""


class OutOfGpuMemory(BackendError):
    """A GPU has too little free memory. With `-ngl auto`, the engine tries again with fewer layers."""


class SelfCheckFailed(BackendError):
    """A GPU gave a wrong answer. This is always an error."""


def size_text(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.1f} MiB"
