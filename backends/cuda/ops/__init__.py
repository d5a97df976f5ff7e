"""The launches of each op on the GPU."""

from refllm.backends.cuda.ops.attention import AttentionKernels
from refllm.backends.cuda.ops.inputs import CudaInputKernels
from refllm.backends.cuda.ops.products import ProductKernels
from refllm.backends.cuda.ops.recurrent import RecurrentKernels


class CudaKernels(ProductKernels, AttentionKernels, RecurrentKernels, CudaInputKernels):
    """Implements `backends.kernels.Kernels`."""
