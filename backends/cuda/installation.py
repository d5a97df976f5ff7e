"""Whether this machine has the software to use its GPU, and what to install if not."""

from importlib import metadata
from typing import Any

from refllm import machine
from refllm.backends.gpu import UnusableGpu
from refllm.errors import BackendError

OLDEST_ARCH = 61  # the first with dp4a
OLDEST_ARCH_OF_CUDA_13 = 75


def install_command() -> str:
    version, archs = machine.probe_gpus()
    newest = version >= 13000 and min(archs, default=0) >= OLDEST_ARCH_OF_CUDA_13
    return f"pip install 'refllm[cuda{13 if newest else 12}]'"


def nvrtc_install_command() -> str:
    """The extra of the CuPy that is here: the other would install a second CuPy over it."""
    for major in (12, 13):
        if any(metadata.distributions(name=f"cupy-cuda{major}x")):
            return f"pip install 'refllm[cuda{major}]'"
    return install_command()


def import_cupy() -> Any:
    """`cupy.cuda`, of which we use the modules `runtime`, `driver` and `nvrtc`."""
    try:
        import cupy.cuda
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name in ("cupy", "cupy.cuda")
        reason = "is not installed" if absent else f"cannot be loaded ({first_line(error)})"
        raise BackendError(f"there is a GPU, but CuPy {reason}; run: {install_command()}") from error
    return cupy.cuda


def gpu_architectures() -> list[int]:
    """One for each GPU. Raises `UnusableGpu`, with what to do about it, unless there is one."""
    version, archs = machine.probe_gpus()
    if not archs:
        raise UnusableGpu(machine.NO_GPU)
    if version < 12000:
        raise UnusableGpu(f"the NVIDIA driver has CUDA {version // 1000}; update it to one with 12 or later")
    return archs


def describe_gpus() -> list[str]:
    version, _ = machine.probe_gpus()
    driver = f"the driver has CUDA {version // 1000}.{version % 1000 // 10}"
    return [f"sm_{arch}; {driver}" for arch in gpu_architectures()]


def first_line(error: Exception) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip("= ")), type(error).__name__)
