"""The `webgpu` backend: WGSL shaders that wgpu runs through Metal, Vulkan or Direct3D 12.

Read `backend.py` first, then `ops/` for what each op launches, `kernels/matvec.wgsl` and
`formats/linear.wgsl` for a product, and `replay.py` for how a tape becomes one submission.
"""

from refllm.backends.webgpu.backend import WebGpuBackend

__all__ = ["WebGpuBackend"]
