"""What the launches of all ops share."""

import math
from collections.abc import Callable
from typing import Any

from refllm.backends.cuda.compiler import Kernel
from refllm.backends.cuda.device import Device
from refllm.backends.cuda.launch import Launch
from refllm.backends.kernel_ops import KernelOps
from refllm.backends.recording import TapeTensor, ceil_div, upper_bound

THREADS = 256
WARPS = 4  # in a block of the kernels that work in teams


class CudaLauncher:
    """On a tape, kernels see the upper bound of each size. Rows beyond the batch's own are padding."""

    def __init__(self, ops: KernelOps, device: Device, verify: Callable[..., frozenset[str]]) -> None:
        """`verify` runs the self-check of a family of kernels, and gives the fast ones that may be used."""
        self.ops = ops
        self.device = device
        self.verify = verify

    def launch(self, kernel: Kernel, blocks: int, threads: int, /, **fields: Any) -> None:
        if blocks:
            self.ops.launch(Launch(kernel, blocks, threads, **fields))

    def by_value(self, kernel: Kernel, out: TapeTensor, /, **fields: Any) -> None:
        """Launch a kernel that has a thread for each value of its result."""
        self.launch(kernel, ceil_div(size_of(out), THREADS), THREADS, out=out, size=size_of(out), **fields)

    def by_warp(self, kernel: Kernel, warps: int, fields: dict[str, Any]) -> None:
        self.launch(kernel, ceil_div(warps, WARPS), 32 * WARPS, **fields)


def size_of(x: TapeTensor) -> int:
    return math.prod(map(upper_bound, x.shape))


def team_size(head_dim: int) -> int:
    """The lanes that hold a head, as in `teams.cuh`."""
    return next((lanes for lanes in (4, 8, 16) if head_dim <= 8 * lanes), 32)
