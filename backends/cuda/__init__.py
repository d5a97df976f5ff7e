"""The `cuda` backend: CUDA C that NVRTC compiles on first use, launched through CuPy.

Read `ops/` to see what each op launches, `kernels/matvec.cu` and `formats/linear.cuh` for a product, and
`graph.py` for how a tape becomes a CUDA graph. Importing this package loads neither CuPy nor a driver.
"""

from refllm.backends.cuda.backend import CudaBackend
from refllm.backends.gpu import OutOfGpuMemory, SelfCheckFailed

__all__ = ["CudaBackend", "OutOfGpuMemory", "SelfCheckFailed"]
