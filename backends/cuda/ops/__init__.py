"""The ops on the GPU. Each checks its shapes, since kernels check nothing, and then launches kernels."""

from refllm.backends.cuda.ops.attention import AttentionOps
from refllm.backends.cuda.ops.products import ProductOps
from refllm.backends.cuda.ops.recurrent import RecurrentOps


class CudaOps(ProductOps, AttentionOps, RecurrentOps):
    """Whether a launch runs at once or goes on a tape is up to the subclass: see `backend.py`."""
