"""Matrices on their way from the file to panels."""

import logging
from functools import cache, cached_property

import numpy as np

from refllm.backends.batch import Batch
from refllm.backends.cpu.formats import layout_for
from refllm.backends.cpu.formats.layout import Layout
from refllm.backends.cpu.kernels.matmul import interleave
from refllm.backends.cpu.pool import Pool
from refllm.backends.cpu.simd import LANES
from refllm.backends.cpu.tape import Launch, Tape
from refllm.backends.cpu.tensor import CpuTensor
from refllm.backends.memory import lazy_zeros
from refllm.errors import InvalidInputError
from refllm.quant import PackedTensor, dequantize, quantize

log = logging.getLogger(__name__)

COPY_BYTES = 32 << 20  # the most of a tensor that is in memory twice
SLAB_BYTES = 256 << 20
ROWS_BETWEEN_RELEASES = 64  # touching one row can map megabytes of the file


class Slabs:
    """Memory for panels, cut from large blocks so that small matrices lie in huge pages too."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def take(self, rows: int, row_bytes: int) -> np.ndarray:
        nbytes = rows * row_bytes
        if nbytes > len(self._free):
            self._free = lazy_zeros((max(nbytes, SLAB_BYTES),), np.uint8, huge_pages=True)
        taken, self._free = self._free[:nbytes], self._free[-(-nbytes // 64) * 64 :]
        return taken.reshape(rows, row_bytes)


class CpuMatrix:
    """Panels are made when a product first needs them, so a table that is only looked up is never copied.

    A `streamed` matrix stays in the mapped file, and each product makes its panels as it goes.
    """

    def __init__(self, tensor: PackedTensor, pool: Pool, slabs: Slabs, streamed: bool) -> None:
        if len(tensor.shape) != 2 or 0 in tensor.shape:
            raise InvalidInputError(
                f"{tensor.name or 'a weight'} has shape {tensor.shape}, not that of a matrix"
            )
        self.tensor, self.shape, self.streamed = tensor, tensor.shape, streamed
        self.n_panels = -(-tensor.shape[0] // LANES)
        self._pool, self._slabs, self._rows_read = pool, slabs, 0

    @cached_property
    def source(self) -> PackedTensor:
        """The tensor, in a format that the kernels can unpack."""
        if layout_for(self.tensor.format, self.shape[1]):
            return self.tensor
        _note_expansion(self.tensor.format.name)
        return quantize(dequantize(self.tensor), "F32", name=self.tensor.name)

    @cached_property
    def layout(self) -> Layout:
        layout = layout_for(self.source.format, self.shape[1])
        assert layout
        return layout

    @property
    def rows(self) -> np.ndarray:
        return self.source.data.reshape(self.shape[0], -1)

    @cached_property
    def panels(self) -> CpuTensor:
        row_bytes = self.rows.shape[1]
        panels = self._slabs.take(self.n_panels, LANES * row_bytes)
        step = max(1, COPY_BYTES // panels.shape[1])
        for first in range(0, self.n_panels, step):
            rows, part = self.rows[first * LANES : (first + step) * LANES], panels[first : first + step]
            arguments = self.layout, CpuTensor.holding(rows), CpuTensor.holding(part), False
            self._pool.run(Tape([Launch(interleave, arguments, len(part))]).prepare()[0])
            self.source.release(0, (first * LANES + len(rows)) * row_bytes)
        return CpuTensor.holding(panels)

    def look_up(self, batch: Batch) -> np.ndarray:
        """The batch's embeddings, decoded from the file's own rows."""
        batch.check_input(*self.shape)
        if batch.tokens is None:
            assert batch.embeddings is not None
            return batch.embeddings
        embeddings = np.empty((batch.size, self.shape[1]), np.float32)
        for start in range(0, batch.size, ROWS_BETWEEN_RELEASES):
            tokens = batch.tokens[start : start + ROWS_BETWEEN_RELEASES]
            embeddings[start : start + len(tokens)] = dequantize(self.tensor.take_rows(tokens))
            self._rows_read += len(tokens)
            if self._rows_read >= ROWS_BETWEEN_RELEASES and not self.streamed:
                self.tensor.release(0, len(self.tensor.data))
                self._rows_read = 0
        return embeddings


@cache
def _note_expansion(format_name: str) -> None:
    log.warning("the cpu backend has no kernel for %s, so it keeps those weights as F32", format_name)
