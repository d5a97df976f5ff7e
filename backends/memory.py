"""Arrays that take memory only where they are written, so that a cache can be sized for the worst case."""

import contextlib
import ctypes
import math
import mmap
import sys
import weakref
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

# Linux refuses a mapping far beyond RAM unless told not to reserve swap for it.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)

# Windows does not overcommit: memory counts against RAM plus the page file once it is usable, written or not.
NEEDS_COMMIT = sys.platform == "win32"
_MEM_COMMIT, _MEM_RESERVE, _MEM_RELEASE, _READWRITE = 0x1000, 0x2000, 0x8000, 4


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
        raise _too_large(nbytes) from error
    advice = getattr(mmap, "MADV_HUGEPAGE" if huge_pages else "MADV_NOHUGEPAGE", None)
    if advice is not None:
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            mapping.madvise(advice)
    return np.frombuffer(mapping, dtype, count).reshape(shape)


def reserve_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like `lazy_zeros`, but on Windows only addresses: touching a row that is not committed is a crash."""
    if not NEEDS_COMMIT:
        return lazy_zeros(shape, dtype)
    count = math.prod(shape)
    nbytes = max(1, count * np.dtype(dtype).itemsize)
    address = nbytes <= sys.maxsize and _kernel32().VirtualAlloc(None, nbytes, _MEM_RESERVE, _READWRITE)
    if not address:
        raise _too_large(nbytes)
    memory = (ctypes.c_char * nbytes).from_address(address)
    release = weakref.finalize(memory, _kernel32().VirtualFree, address, 0, _MEM_RELEASE)
    release.atexit = False  # a daemon thread may still be writing
    return np.frombuffer(memoryview(memory), dtype, count).reshape(shape)


class CommittedRows:
    """The usable rows of some reserved arrays. Caches hand out low numbers first, so one count says which."""

    def __init__(self, *arrays: np.ndarray) -> None:
        self._arrays = arrays
        self._count = 0

    def include(self, rows: np.ndarray | int) -> None:
        if not NEEDS_COMMIT or (count := int(np.max(rows, initial=-1)) + 1) <= self._count:
            return
        for array in self._arrays:
            new = array[self._count : count]
            if new.size and not _kernel32().VirtualAlloc(
                new.ctypes.data, new.nbytes, _MEM_COMMIT, _READWRITE
            ):
                raise MemoryError("the cache cannot grow: RAM and the page file are full")
        self._count = count


def _too_large(nbytes: int) -> MemoryError:
    return MemoryError(f"cannot reserve {nbytes / 2**30:.1f} GiB; try a smaller context or batch")


@cache
def _kernel32() -> Any:
    library = ctypes.CDLL("kernel32")
    library.VirtualAlloc.restype = ctypes.c_void_p
    library.VirtualAlloc.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint32, ctypes.c_uint32]
    library.VirtualFree.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint32]
    return library
