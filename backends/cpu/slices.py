"""With fewer tokens than threads, the kernels that work token by token cut each row into equal slices.

Otherwise decode would run them on one thread while all others wait. Slice i of a kernel's result must depend
only on slice i of the rows that it reads, so that a thread can take one slice through a run of fused kernels.
By the count of `benchmarks/scaling.py`, this cuts a 7B's serial work from 0.7% of a step to 0.1%.
"""

from dataclasses import dataclass

from refllm.jit import inline


@dataclass(frozen=True)
class Slices:
    """Stands for a kernel's last argument, `n_slices`, which is the same for all kernels that are fused."""

    most: int  # any divisor of this will do
    threads: int


@inline
def own_slice(item: int, n_slices: int, size: int) -> tuple[int, range]:
    """A work item's token, and its part of `range(size)`."""
    token, number = divmod(item, n_slices)
    length = size // n_slices
    return token, range(number * length, (number + 1) * length)
