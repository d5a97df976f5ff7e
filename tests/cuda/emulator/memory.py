"""Device memory that notices what lies outside it."""

import ctypes
import itertools
import mmap
import os
from functools import cache

import numpy as np

GUARD = 1 << 16
PAGE_NOACCESS = 1
_numbers = itertools.count()


@cache
def _system():
    return ctypes.CDLL("kernel32" if os.name == "nt" else None)


def _forbid_access(address):
    pages = ctypes.c_void_p(address), ctypes.c_size_t(GUARD)
    if os.name == "nt":
        assert _system().VirtualProtect(*pages, PAGE_NOACCESS, ctypes.byref(ctypes.c_ulong()))
    else:
        assert _system().mprotect(*pages, 0) == 0


class Allocation:
    """Between pages that fault, and flush with the upper ones. The slack on either side must not change."""

    def __init__(self, nbytes, gpu):
        self.nbytes, self.gpu = nbytes, gpu
        inside = -(-nbytes // GUARD) * GUARD
        whole = np.frombuffer(mmap.mmap(-1, inside + 2 * GUARD, access=mmap.ACCESS_COPY), np.uint8)
        stop, start = GUARD + inside, GUARD + (inside - nbytes) // 16 * 16
        self.address = whole.ctypes.data + start
        # A signalling NaN of its own, so that nothing copied or computed from other slack can pass for it.
        whole[max(GUARD, start - 256) : stop].view(np.uint32)[:] = 0xFF807C01 + next(_numbers) % 500
        whole[start : start + nbytes] = 0xFF  # NaN
        self._slack = whole[max(GUARD, start - 256) : start], whole[start + nbytes : stop]
        self._marks = [part.tobytes() for part in self._slack]
        for offset in (0, stop):
            _forbid_access(whole.ctypes.data + offset)

    def holds(self, address, nbytes):
        return self.address <= address and address + nbytes <= self.address + self.nbytes

    def intact(self):
        return [part.tobytes() for part in self._slack] == self._marks
