"""Tensors that no file stores as such. Built-in backends read them in parts, and never make the whole."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from refllm.backends.hadamard import Hadamard
from refllm.quant import Format, PackedTensor, dequantize, get_format, quantize


class DeferredTensor(PackedTensor):
    """A subclass defines `take_rows`. The bytes of all rows are put together only if they are asked for."""

    def __init__(
        self, format: Format, shape: tuple[int, ...], name: str, release: Callable[[int, int], None]
    ) -> None:
        vars(self).update(format=format, shape=shape, name=name, release=release)  # the fields are frozen

    @cached_property
    def data(self) -> np.ndarray:
        return self.take_rows(slice(None)).data


class StackedTensor(DeferredTensor):
    """Experts [E, out, in] whose matrices, all of one format and shape, are stored apart."""

    def __init__(self, matrices: Sequence[PackedTensor], name: str) -> None:
        def release(start: int, stop: int) -> None:
            size = len(matrices[0].data)
            for number, matrix in enumerate(matrices):
                matrix.release(start - number * size, stop - number * size)

        super().__init__(matrices[0].format, (len(matrices), *matrices[0].shape), name, release)
        self.matrices = matrices

    def take_rows(self, rows: slice | np.ndarray) -> PackedTensor:
        n_matrices, n_out, n_in = self.shape
        owners, within = np.divmod(np.arange(n_matrices * n_out)[rows], n_out)
        data = np.empty((len(owners), self.format.nbytes((n_in,))), np.uint8)
        for owner in np.unique(owners):
            data[owners == owner] = self.matrices[owner].data.reshape(n_out, -1)[within[owners == owner]]
        return PackedTensor(self.format, (len(data), n_in), data.reshape(-1), self.name)


class UnrotatedTable(DeferredTensor):
    """In F32, the rows of an embedding table that is stored rotated."""

    def __init__(self, stored: PackedTensor, rotation: Hadamard) -> None:
        super().__init__(get_format("F32"), stored.shape, stored.name, stored.release)
        self.stored = stored
        self.rotation = rotation

    def take_rows(self, rows: slice | np.ndarray) -> PackedTensor:
        values = self.rotation.rotate_back(dequantize(self.stored.take_rows(rows)))
        return quantize(np.ascontiguousarray(values), "F32", name=self.name)
