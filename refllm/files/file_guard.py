"""Notice a model file that is overwritten or truncated while its tensors are mapped.

A mapping shows the file's current bytes, so `cp other.gguf model.gguf` would change the weights, and reading
past a new end would kill the process with SIGBUS. A forward pass therefore checks the file's size and
modification time first. On Linux it also holds a read lease, which makes a writer wait for the pass to end.
"""

import mmap
import os
import signal
import sys
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

import numpy as np

from refllm.errors import BackendError
from refllm.quant import PackedTensor

if sys.platform == "linux":
    import fcntl

_WRITER_DELAY = 0.1  # seconds for a writer that has just opened the file to truncate it


class WatchedMapping(mmap.mmap):
    """A read-only mapping of a whole file. It follows the file through renames, which are harmless."""

    def __new__(cls, path: Path, descriptor: int) -> Self:
        return super().__new__(cls, descriptor, 0, access=mmap.ACCESS_READ)

    def __init__(self, path: Path, descriptor: int) -> None:
        self._path = path
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = (len(self), os.fstat(descriptor).st_mtime_ns)
        self._had_writer = False

    def check(self) -> None:
        status = os.fstat(self._descriptor)
        if (status.st_size, status.st_mtime_ns) != self._stamp:
            raise BackendError(f"{self._path} changed after it was loaded; load the model again")

    def take_lease(self, undo: ExitStack) -> None:
        """Only the file's owner or root gets one, and only while nobody has the file open for writing."""
        if sys.platform != "linux":
            return
        undo.callback(self._drop_lease)
        try:
            # A waiting writer is announced by a signal. The default, SIGIO, is fatal; SIGURG is ignored.
            fcntl.fcntl(self._descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            self._had_writer = False
        except BlockingIOError:
            if not self._had_writer:
                time.sleep(_WRITER_DELAY)
            self._had_writer = True
        except OSError:
            pass

    def _drop_lease(self) -> None:
        with suppress(OSError):
            fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


class FileGuard:
    """Guards the files that these tensors are mapped from."""

    def __init__(self, tensors: Iterable[PackedTensor]) -> None:
        owners = (_owner(tensor.data) for tensor in tensors)
        self._mappings = {owner for owner in owners if isinstance(owner, WatchedMapping)}

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """The block reads the bytes that were loaded, or else `BackendError` is raised."""
        with ExitStack() as undo:
            for mapping in self._mappings:
                mapping.take_lease(undo)
                mapping.check()
            yield
            self.check()  # without a lease, it may have changed meanwhile

    def check(self) -> None:
        for mapping in self._mappings:
            mapping.check()


def _owner(array: object) -> object:
    """The object whose memory an array views."""
    while isinstance(array, np.ndarray):
        array = array.base
    return array.obj if isinstance(array, memoryview) else array
