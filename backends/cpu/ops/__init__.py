"""The launches of each op on the CPU."""

from refllm.backends.cpu.ops.products import ProductKernels
from refllm.backends.cpu.ops.rows import RowKernels
from refllm.backends.cpu.ops.sequences import SequenceKernels


class CpuKernels(RowKernels, ProductKernels, SequenceKernels):
    """Implements `backends.kernels.Kernels`."""
