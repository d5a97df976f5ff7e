"""Rows of a table, decoded from the mapped file as they are needed, so that the table is never copied."""

import numpy as np

from refllm.backends.batch import Batch
from refllm.errors import InvalidInputError
from refllm.quant import PackedTensor, dequantize

ROWS_BETWEEN_RELEASES = 64  # touching one row can map megabytes of the file


class HostTable:
    def __init__(self, tensor: PackedTensor, releases: bool = True) -> None:
        """Unless it `releases` them, the pages that were read stay in this process's memory."""
        if len(tensor.shape) != 2 or 0 in tensor.shape:
            raise InvalidInputError(f"{tensor.name or 'a weight'} has shape {tensor.shape}, not a matrix's")
        self.tensor, self.shape = tensor, tensor.shape
        self._releases, self._rows_read = releases, 0

    def look_up(self, batch: Batch) -> np.ndarray:
        """The batch's embeddings."""
        batch.check_input(*self.shape)
        return np.asarray(batch.embeddings) if batch.tokens is None else self.decode_rows(batch.tokens)

    def decode_rows(self, rows: np.ndarray) -> np.ndarray:
        decoded = np.empty((len(rows), self.shape[1]), np.float32)
        for start in range(0, len(rows), ROWS_BETWEEN_RELEASES):
            some = rows[start : start + ROWS_BETWEEN_RELEASES]
            decoded[start : start + len(some)] = dequantize(self.tensor.take_rows(some))
            self._rows_read += len(some)
            if self._rows_read >= ROWS_BETWEEN_RELEASES and self._releases:
                self.tensor.release(0, len(self.tensor.data))
                self._rows_read = 0
        return decoded
