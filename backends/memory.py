"""Arrays that take memory only where they are written, so that a cache can be sized for the worst case."""

import contextlib
import math
import mmap
import sys

import numpy as np
from numpy.typing import DTypeLike

# Linux refuses a mapping far beyond RAM unless told not to reserve swap for it.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def lazy_zeros(shape: tuple[int, ...], dtype: DTypeLike, *, huge_pages: bool = False) -> np.ndarray:
    """A page-aligned array of zeros. Huge pages make long sweeps faster, but fill 2 MB at a time."""
    count = math.prod(shape)
    nbytes = max(1, count * np.dtype(dtype).itemsize)
    try:
        if sys.platform == "win32":
            mapping = mmap.mmap(-1, nbytes)
        else:
            mapping = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    except (OSError, OverflowError) as error:
        raise MemoryError(
            f"cannot reserve {nbytes / 2**30:.1f} GiB; try a smaller context or batch"
        ) from error
    advice = getattr(mmap, "MADV_HUGEPAGE" if huge_pages else "MADV_NOHUGEPAGE", None)
    if advice is not None:
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            mapping.madvise(advice)
    return np.frombuffer(mapping, dtype, count).reshape(shape)
