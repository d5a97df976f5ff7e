"""Repack a file's matrices into panels, which `formats/layout.py` describes."""

import ctypes
import logging
import math
import mmap
import threading
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from refllm.backends.cpu.executable import Executable, Launch
from refllm.backends.cpu.formats import layout_for
from refllm.backends.cpu.formats.converted import CONVERTED
from refllm.backends.cpu.formats.described import transcode
from refllm.backends.cpu.formats.layout import CpuLayout
from refllm.backends.cpu.kernels.repack import repack
from refllm.backends.cpu.pool import ThreadPool
from refllm.backends.cpu.simd import LANES
from refllm.backends.deferred import StackedTensor
from refllm.backends.memory import lazy_zeros
from refllm.backends.recording import Buffer, TapeTensor, ceil_div, round_up
from refllm.backends.table import HostTable
from refllm.quant import PackedTensor, dequantize, quantize

log = logging.getLogger(__name__)

SLICE_BYTES = 4 << 20  # of a matrix, which one thread repacks and then releases
HUGE_PAGE = 2 << 20  # reading one byte of a file may map this much of it
SLAB_BYTES = 256 << 20
MATRICES_AT_ONCE = 32  # Ctrl+C is noticed between such groups


class Slabs:
    """Memory for panels, cut from large blocks so that small matrices lie in huge pages too."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def take(self, *shape: int) -> np.ndarray:
        nbytes = math.prod(shape)
        if nbytes > len(self._free):
            self._free = lazy_zeros((max(nbytes, SLAB_BYTES),), np.uint8, huge_pages=True)
        taken = self._free[:nbytes]
        self._free = self._free[round_up(nbytes, 64) :]
        return taken.reshape(shape)


class RepackQueue:
    """Matrices wait here to be repacked together: a small one alone would keep only one thread busy."""

    def __init__(self, pool: ThreadPool) -> None:
        self.launches: list[Launch] = []
        self._pool = pool
        self._lock = threading.Lock()

    def flush(self) -> None:
        """A launch leaves the queue only when it has run, so an interrupted flush can be repeated."""
        with self._lock:
            while launches := self.launches[:MATRICES_AT_ONCE]:
                self._pool.run(Executable(launches).bind())
                del self.launches[: len(launches)]


@dataclass(eq=False)
class Addresses(Buffer):
    """A table of the addresses of some arrays, which it keeps alive."""

    arrays: list[np.ndarray] = field(default_factory=list)


class CpuMatrix(HostTable):
    """A matrix, or a stack of experts.

    A matrix joins the queue for repacking when a product is first recorded. An expert is repacked when a
    token first chooses it. If `streamed`, they stay in the mapped file, and products make their own panels.
    """

    def __init__(
        self, tensor: PackedTensor, rank: int, queue: RepackQueue, slabs: Slabs, streamed: bool, widens: bool
    ) -> None:
        super().__init__(tensor, rank, releases=not streamed)
        self.streamed = streamed
        self.n_panels = ceil_div(self.shape[-2], LANES)  # in each matrix
        self._widens = widens
        self._queue = queue
        self._slabs = slabs

    @cached_property
    def source(self) -> PackedTensor:
        """The tensor, in a format that the kernels can unpack."""
        if layout_for(self.tensor.format, self.shape[-1]):
            return self.tensor
        if transcoded := transcode(self.tensor):
            return transcoded
        _note_expansion(self.tensor.format.name)
        return quantize(dequantize(self.tensor), "F32", name=self.tensor.name)

    @cached_property
    def layout(self) -> CpuLayout:
        layout = layout_for(self.source.format, self.shape[-1])
        assert layout
        converted = CONVERTED.get(self.source.format)
        if not converted or self.streamed or (converted.uses_tables and len(self.shape) > 2):
            return layout
        if converted.block_bytes > layout.block_bytes:
            if not self._widens:
                return layout
            _note_widening(layout.name, converted.block_bytes / layout.block_bytes)
        return converted

    @property
    def n_blocks(self) -> int:
        """In a panel."""
        return self.shape[-1] // self.layout.block_size

    @property
    def panel_bytes(self) -> int:
        return self.n_blocks * self.layout.block_bytes

    @cached_property
    def sources(self) -> TapeTensor:
        """The address of each matrix's packed rows."""
        addresses = np.array([matrix.ctypes.data for matrix in self._matrices], np.int64)
        return TapeTensor(
            Addresses(addresses.nbytes, addresses, self._matrices), addresses.shape, addresses.dtype
        )

    @cached_property
    def panels(self) -> TapeTensor:
        """[matrices, streams, bytes]. They take no memory until `repacking` has filled them."""
        storage = self.layout.storage(self.n_panels * self.n_blocks)
        panels = TapeTensor.holding(self._slabs.take(len(self._matrices), *storage))
        if len(self.shape) == 2:
            self._queue.launches.append(self.repacking(_ONE_GEMM, panels))
        return panels

    def repacking(self, gemms: TapeTensor, panels: TapeTensor) -> Launch:
        """The launch that repacks those of the GEMMs' matrices that no product has used before."""
        sizes = self.shape[-2], self.n_blocks
        arguments = self.layout, self.sources, *sizes, gemms, panels, self._done, *self._releasing
        return Launch(repack, arguments, gemms.shape[0], self._done.shape[1], name="repack")

    @cached_property
    def _matrices(self) -> list[np.ndarray]:
        if isinstance(self.source, StackedTensor):
            return [matrix.data for matrix in self.source.matrices]
        return list(self.source.data.reshape(math.prod(self.shape[:-2]), -1))

    @cached_property
    def _done(self) -> TapeTensor:
        n_slices = min(ceil_div(self.n_panels * self.panel_bytes, SLICE_BYTES), self.n_panels)
        return TapeTensor.holding(np.zeros((len(self._matrices), n_slices), np.uint8))

    @cached_property
    def _releasing(self) -> tuple[int, int, TapeTensor]:
        """The last arguments of `repack`. Each slice releases the pages that reading it may have mapped."""
        n_slices = self._done.shape[1]
        ranges = np.zeros((len(self._matrices), n_slices, 2), np.int64)
        if not hasattr(mmap, "MADV_DONTNEED"):
            return 0, 0, TapeTensor.holding(ranges)
        first_rows = LANES * (self.n_panels * np.arange(n_slices + 1) // n_slices)
        bounds = first_rows * self.source.format.nbytes(self.shape[-1:])
        for matrix, own in zip(self._matrices, ranges, strict=True):
            first, last = _file_mapping_around(matrix)
            addresses = matrix.ctypes.data + bounds
            start = addresses[:-1] - HUGE_PAGE
            own[:, 0] = np.minimum(np.maximum(start - start % mmap.PAGESIZE, first), last)
            own[:, 1] = np.minimum(addresses[1:] + HUGE_PAGE, last) - own[:, 0]
        return _madvise_address() if ranges.any() else 0, mmap.MADV_DONTNEED, TapeTensor.holding(ranges)


_ONE_GEMM = TapeTensor.holding(np.array([[0, 0, 1]], np.int32))


@cache
def _madvise_address() -> int:
    return ctypes.cast(ctypes.CDLL(None).madvise, ctypes.c_void_p).value or 0


def _file_mapping_around(array: np.ndarray) -> tuple[int, int]:
    """The bounds of the read-only mapping that it views, or else none: other pages cannot be read back."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, mmap.mmap) or (whole := np.frombuffer(owner, np.uint8)).flags.writeable:
        return 0, 0
    return whole.ctypes.data, whole.ctypes.data + len(whole)


@cache
def _note_expansion(format_name: str) -> None:
    log.warning("the cpu backend has no kernel for %s, so it keeps those weights as F32", format_name)


@cache
def _note_widening(format_name: str, growth: float) -> None:
    log.info(
        "for speed, %s takes %.1f times its size; REFLLM_CPU_WIDEN=0 keeps it packed", format_name, growth
    )
