"""Matrices on their way from the file to panels."""

import itertools
import logging
import math
from functools import cache, cached_property

import numpy as np

from refllm.backends.cpu.formats import layout_for
from refllm.backends.cpu.formats.layout import Layout
from refllm.backends.cpu.kernels.matmul import interleave
from refllm.backends.cpu.pool import Pool
from refllm.backends.cpu.simd import LANES
from refllm.backends.cpu.tape import Launch, Tape
from refllm.backends.memory import lazy_zeros
from refllm.backends.recording import TapeTensor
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
        taken, self._free = self._free[:nbytes], self._free[-(-nbytes // 64) * 64 :]
        return taken.reshape(shape)


class Stack:
    """Matrices [E, out, in]. Their panels are made when a product first needs them.

    A `streamed` stack stays in the mapped file, and each product makes its panels as it goes.
    """

    def __init__(self, tensor: PackedTensor, pool: Pool, slabs: Slabs, streamed: bool) -> None:
        self.tensor, self.shape, self.streamed = tensor, (1, *tensor.shape)[-3:], streamed
        self.n_panels = -(-self.shape[1] // LANES)  # in each matrix
        self._pool, self._slabs = pool, slabs

    @cached_property
    def source(self) -> PackedTensor:
        """The tensor, in a format that the kernels can unpack."""
        if layout_for(self.tensor.format, self.shape[2]):
            return self.tensor
        _note_expansion(self.tensor.format.name)
        return quantize(dequantize(self.tensor), "F32", name=self.tensor.name)

    @cached_property
    def layout(self) -> Layout:
        layout = layout_for(self.source.format, self.shape[2])
        assert layout
        return layout

    @property
    def rows(self) -> np.ndarray:
        return self.source.data.reshape(*self.shape[:2], -1)

    @cached_property
    def panels(self) -> TapeTensor:
        n_matrices, n_out, row_bytes = self.rows.shape
        panels = self._slabs.take(n_matrices, self.n_panels, LANES * row_bytes)
        step = max(1, COPY_BYTES // panels.shape[2])
        for matrix, first in itertools.product(range(n_matrices), range(0, self.n_panels, step)):
            rows = self.rows[matrix, first * LANES : (first + step) * LANES]
            part = panels[matrix, first : first + step]
            arrays = map(TapeTensor.holding, (rows[None], np.array([[0, 0, 1]], np.int32), part[None]))
            self._pool.run(Tape([Launch(interleave, (self.layout, *arrays, False), len(part))]).prepare()[0])
            self.source.release(0, (matrix * n_out + first * LANES + len(rows)) * row_bytes)
        return TapeTensor.holding(panels)


class CpuMatrix(HostTable):
    def __init__(self, tensor: PackedTensor, pool: Pool, slabs: Slabs, streamed: bool) -> None:
        super().__init__(tensor, releases=not streamed)
        self.stack = Stack(tensor, pool, slabs, streamed)


@cache
def _note_expansion(format_name: str) -> None:
    log.warning("the cpu backend has no kernel for %s, so it keeps those weights as F32", format_name)
