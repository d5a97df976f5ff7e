"""A weight as the host sees it: rows are decoded from the mapped file on demand, so it is never copied."""

import numpy as np

from refllm.backends.batch import Batch
from refllm.errors import InvalidInputError
from refllm.quant import PackedTensor, dequantize

ROWS_BETWEEN_RELEASES = 64  # touching one row can map megabytes of the file


class HostTable:
    """A matrix [out, in], or with `rank` 3 a stack of experts. It serves embeddings and NumPy's ops."""

    embeds_on_device = False  # True if `InputKernels.embed` is to look up its rows

    def __init__(self, tensor: PackedTensor, rank: int = 2, releases: bool = True) -> None:
        """Unless it `releases` them, the pages that were read stay in this process's memory."""
        if len(tensor.shape) != rank or 0 in tensor.shape:
            wanted = "a matrix's" if rank == 2 else "[E, out, in]"
            raise InvalidInputError(f"{tensor.name or 'a weight'} has shape {tensor.shape}, not {wanted}")
        self.tensor = tensor
        self.shape = tensor.shape
        self.take_rows = tensor.take_rows
        self._releases = releases
        self._rows_read = 0

    def look_up(self, batch: Batch) -> np.ndarray:
        """The batch's embeddings."""
        batch.check_input(*self.shape)
        return np.asarray(batch.embeddings) if batch.tokens is None else self.decode_rows(batch.tokens)

    def decode_rows(self, rows: np.ndarray) -> np.ndarray:
        decoded = np.empty((len(rows), self.shape[1]), np.float32)
        for start in range(0, len(rows), ROWS_BETWEEN_RELEASES):
            some = rows[start : start + ROWS_BETWEEN_RELEASES]
            decoded[start : start + len(some)] = dequantize(self.take_rows(some))
            self._rows_read += len(some)
            if self._rows_read >= ROWS_BETWEEN_RELEASES and self._releases:
                self.tensor.release(0, self.tensor.format.nbytes(self.shape))
                self._rows_read = 0
        return decoded
