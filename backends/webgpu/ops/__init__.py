"""The launches of each op."""

from refllm.backends.webgpu.ops.attention import AttentionKernels
from refllm.backends.webgpu.ops.products import ProductKernels
from refllm.backends.webgpu.ops.recurrent import RecurrentKernels


class WebGpuKernels(ProductKernels, AttentionKernels, RecurrentKernels):
    """Implements `backends.kernels.Kernels`."""
