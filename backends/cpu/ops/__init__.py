"""The ops on the CPU. Each checks its shapes, since kernels check nothing, and then launches kernels."""

from refllm.backends.cpu.ops.products import ProductOps
from refllm.backends.cpu.ops.rows import RowOps
from refllm.backends.cpu.ops.sequences import SequenceOps


class CpuOps(RowOps, ProductOps, SequenceOps):
    """Whether a launch runs at once or goes on a tape is up to the subclass: see `backend.py`."""
