"""Repack a file's matrices into panels, which `formats/layout.py` describes."""

import ctypes
import logging
import math
import mmap
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from refllm.backends.cpu.executable import Executable, Launch
from refllm.backends.cpu.formats import layout_for
from refllm.backends.cpu.formats.described import transcode
from refllm.backends.cpu.formats.layout import CpuLayout
from refllm.backends.cpu.kernels.matmul import repack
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


@dataclass(eq=False)
class Addresses(Buffer):
    """A table of the addresses of some arrays, which it keeps alive."""

    arrays: list[np.ndarray] = field(default_factory=list)


class CpuMatrix(HostTable):
    """A matrix, or a stack of experts.

    A matrix is repacked into panels when a product is first recorded, and an expert when a token first
    chooses it. If `streamed`, they stay in the mapped file, and each product makes its panels as it goes.
    """

    def __init__(
        self, tensor: PackedTensor, rank: int, pool: ThreadPool, slabs: Slabs, streamed: bool
    ) -> None:
        super().__init__(tensor, rank, releases=not streamed)
        self.streamed = streamed
        self.n_panels = ceil_div(self.shape[-2], LANES)  # in each matrix
        self._pool = pool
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
        return layout

    @property
    def panel_bytes(self) -> int:
        return LANES * self.source.format.nbytes(self.shape[-1:])

    @cached_property
    def sources(self) -> TapeTensor:
        """The address of each matrix's packed rows."""
        addresses = np.array([matrix.ctypes.data for matrix in self._matrices], np.int64)
        return TapeTensor(
            Addresses(addresses.nbytes, addresses, self._matrices), addresses.shape, addresses.dtype
        )

    @cached_property
    def panels(self) -> TapeTensor:
        """[matrices, panels, bytes]. Those of experts take no memory until `repacking` has filled them."""
        panels = TapeTensor.holding(self._slabs.take(len(self._matrices), self.n_panels, self.panel_bytes))
        if len(self.shape) == 2:
            one_gemm = TapeTensor.holding(np.array([[0, 0, 1]], np.int32))
            self._pool.run(Executable([self.repacking(one_gemm, panels)]).bind())
        return panels

    def repacking(self, gemms: TapeTensor, panels: TapeTensor) -> Launch:
        """The launch that repacks those of the GEMMs' matrices that no product has used before."""
        arguments = self.layout, self.sources, self.shape[-2], gemms, panels, self._done, *self._releasing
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
        bounds = self.n_panels * np.arange(n_slices + 1) // n_slices * self.panel_bytes
        ranges = np.zeros((len(self._matrices), n_slices, 2), np.int64)
        if hasattr(mmap, "MADV_DONTNEED"):
            for matrix, own in zip(self._matrices, ranges, strict=True):
                start = matrix.ctypes.data + bounds[:-1] - HUGE_PAGE
                stop = matrix.ctypes.data + bounds[1:] + HUGE_PAGE
                start, stop = np.clip([start - start % mmap.PAGESIZE, stop], *_file_mapping_around(matrix))
                own[:] = np.stack([start, stop - start], axis=1)
        if not ranges.any():
            return 0, 0, TapeTensor.holding(ranges)
        madvise = ctypes.cast(ctypes.CDLL(None).madvise, ctypes.c_void_p).value or 0
        return madvise, mmap.MADV_DONTNEED, TapeTensor.holding(ranges)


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
