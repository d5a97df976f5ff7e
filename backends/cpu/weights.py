"""Repack a file's matrices into panels, which `formats/layout.py` describes."""

import itertools
import logging
import math
from functools import cache, cached_property

import numpy as np

from refllm.backends.cpu.executable import Executable, Launch
from refllm.backends.cpu.formats import layout_for
from refllm.backends.cpu.formats.layout import CpuLayout
from refllm.backends.cpu.kernels.matmul import interleave
from refllm.backends.cpu.pool import ThreadPool
from refllm.backends.cpu.simd import LANES
from refllm.backends.memory import lazy_zeros
from refllm.backends.recording import TapeTensor, ceil_div, round_up
from refllm.backends.table import HostTable
from refllm.quant import PackedTensor, dequantize, quantize

log = logging.getLogger(__name__)

COPY_BYTES = 32 << 20  # the most of a tensor that is in memory twice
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


class CpuMatrix(HostTable):
    """A matrix, or a stack of experts. It is repacked into panels when a product first needs it.

    A `streamed` one stays in the mapped file, and each product makes its panels as it goes.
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
        _note_expansion(self.tensor.format.name)
        return quantize(dequantize(self.tensor), "F32", name=self.tensor.name)

    @cached_property
    def layout(self) -> CpuLayout:
        layout = layout_for(self.source.format, self.shape[-1])
        assert layout
        return layout

    @property
    def rows(self) -> np.ndarray:
        """The packed bytes, [matrices, out, bytes of a row]."""
        return self.source.data.reshape(math.prod(self.shape[:-2]), self.shape[-2], -1)

    @cached_property
    def panels(self) -> TapeTensor:
        n_matrices, n_out, row_bytes = self.rows.shape
        panels = self._slabs.take(n_matrices, self.n_panels, LANES * row_bytes)
        step = max(1, COPY_BYTES // panels.shape[2])
        one_gemm = np.array([[0, 0, 1]], np.int32)
        for matrix, first in itertools.product(range(n_matrices), range(0, self.n_panels, step)):
            rows = self.rows[matrix, first * LANES : (first + step) * LANES]
            part = panels[matrix, first : first + step]
            arrays = map(TapeTensor.holding, (rows[None], one_gemm, part[None]))
            self._pool.run(Executable([Launch(interleave, (self.layout, *arrays, False), len(part))]).bind())
            self.source.release(0, (matrix * n_out + first * LANES + len(rows)) * row_bytes)
        return TapeTensor.holding(panels)


@cache
def _note_expansion(format_name: str) -> None:
    log.warning("the cpu backend has no kernel for %s, so it keeps those weights as F32", format_name)
