"""Whether this machine has a GPU, and the software to use it."""

import ctypes
import sys
from functools import cache
from typing import Any

from refllm.errors import BackendError

OLDEST_ARCH = 61  # the first with dp4a
OLDEST_ARCH_OF_CUDA_13 = 75
_MAJOR, _MINOR = 75, 76  # the driver's numbers for the attributes of the compute capability


@cache
def probe_driver() -> tuple[int, list[int]]:
    """The driver's CUDA version, such as 13000, and each GPU's architecture, such as 75.

    It asks the driver itself, so a machine with no GPU never waits for CuPy to be imported.
    """
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0, []

    def ask(function: Any, *arguments: int) -> int:
        answer = ctypes.c_int()
        return 0 if function(ctypes.byref(answer), *arguments) else answer.value

    if driver.cuInit(0):
        return 0, []
    gpus = [ask(driver.cuDeviceGet, index) for index in range(ask(driver.cuDeviceGetCount))]
    attribute = driver.cuDeviceGetAttribute
    archs = [10 * ask(attribute, _MAJOR, gpu) + ask(attribute, _MINOR, gpu) for gpu in gpus]
    return ask(driver.cuDriverGetVersion), archs


def install_command() -> str:
    version, archs = probe_driver()
    newest = version >= 13000 and min(archs, default=0) >= OLDEST_ARCH_OF_CUDA_13
    return f"pip install 'refllm[cuda{13 if newest else 12}]'"


def import_cupy() -> Any:
    """`cupy.cuda`, of which we use the modules `runtime`, `driver` and `nvrtc`."""
    try:
        import cupy.cuda
    except ImportError as error:
        reason = "is not installed" if error.name == "cupy" else f"cannot be loaded ({first_line(error)})"
        raise BackendError(f"there is a GPU, but CuPy {reason}; run: {install_command()}") from error
    return cupy.cuda


def gpu_architectures() -> list[int]:
    """One for each GPU. Raises `BackendError`, with what to do about it, unless there is one."""
    version, archs = probe_driver()
    if not archs:
        raise BackendError("Metal is not supported" if sys.platform == "darwin" else "there is no usable GPU")
    if version < 12000:
        raise BackendError(f"the NVIDIA driver has CUDA {version // 1000}; update it to one with 12 or later")
    return archs


def first_line(error: Exception) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip("= ")), type(error).__name__)
