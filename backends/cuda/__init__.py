"""The `cuda` backend: CUDA C that NVRTC compiles on first use, launched through CuPy.

Read `ops/` to see what each op launches, `kernels/matvec.cu` and `formats/linear.cuh` for a product, and
`tape.py` for how a forward pass becomes a CUDA graph. Importing this package loads neither CuPy nor a driver.
"""

from refllm.backends.cuda.backend import CudaBackend
from refllm.backends.cuda.device import OutOfGpuMemory
from refllm.backends.cuda.self_check import SelfCheckFailed

__all__ = ["CudaBackend", "OutOfGpuMemory", "SelfCheckFailed"]
