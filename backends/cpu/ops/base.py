"""What the launches of all ops share."""

from collections.abc import Callable
from typing import Any

from refllm.backends.cpu.calls import Kernel
from refllm.backends.cpu.executable import Launch
from refllm.backends.cpu.slices import Slices
from refllm.backends.kernel_ops import KernelOps
from refllm.backends.recording import Count, Size, TapeTensor

SLICE_WIDTH = 256  # values; a work item for fewer would cost more than it saves


class CpuLauncher:
    def __init__(self, ops: KernelOps, threads: int) -> None:
        self.ops = ops
        self.threads = threads

    def derive(self, size: Size, rule: Callable[[int, int], int], constant: int) -> Size:
        """`rule(size, constant)` for a size that may be dynamic. The rule must be monotonic in the size."""
        if isinstance(size, int):
            return rule(size, constant)
        derived = Count(lambda batch: rule(size.of(batch), constant), rule(size.limit, constant))
        return self.ops.once((size, rule, constant), lambda: derived)

    def slices(self, count: int) -> Slices:
        """For a kernel whose rows have so many independent parts."""
        return Slices(count, self.threads)

    def column_slices(self, x: TapeTensor) -> Slices:
        """For a kernel that treats each value alone."""
        return self.slices(1 if x.width % SLICE_WIDTH else x.width // SLICE_WIDTH)

    def by_token(self, kernel: Kernel, first: TapeTensor, *others: Any) -> None:
        """Launch a kernel with one work item for each row of its first argument."""
        self.ops.launch(Launch(kernel, (first, *others), first.shape[0]))


def flat(x: TapeTensor) -> TapeTensor:
    return x.reshape(-1, x.width)


def in_parts(x: TapeTensor) -> TapeTensor:
    """As [T, parts, last axis]. A part is a head, or the input of one expert."""
    return x.reshape(-1, x.width // x.shape[-1], x.shape[-1])
