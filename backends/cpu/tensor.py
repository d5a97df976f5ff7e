"""Tensors as the `cpu` ops see them: a shape and a place in memory, either of which may be filled in later."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from refllm.backends.batch import Batch
from refllm.errors import InvalidInputError


@dataclass(frozen=True, eq=False)
class Count:
    """A size that is read from each batch, such as its number of tokens."""

    of: Callable[[Batch], int]
    limit: int  # the most it can be; it sizes the buffers


Size: TypeAlias = int | Count


@dataclass(eq=False)
class Buffer:
    """Memory. It is a given `array`, or made from each batch by `fill`, or else left for the tape to place."""

    nbytes: int = 0
    array: np.ndarray | None = None
    fill: Callable[[Batch], np.ndarray] | None = None


@dataclass(frozen=True)
class CpuTensor:
    buffer: Buffer
    shape: tuple[Any, ...]  # of Size
    dtype: np.dtype
    ops: Any = None  # who does `+`

    @classmethod
    def holding(cls, array: np.ndarray, ops: Any = None) -> "CpuTensor":
        assert array.flags.c_contiguous
        return cls(Buffer(array.nbytes, array), array.shape, array.dtype, ops)

    @property
    def width(self) -> int:
        """The number of values in a row."""
        return math.prod(self.shape[1:])

    def reshape(self, rows: Size, *rest: int) -> "CpuTensor":
        """Regroup the values of each row. The rows stay, and may be given as -1."""
        if rows not in (-1, self.shape[0]) or min(rest, default=0) < 1 or math.prod(rest) != self.width:
            raise InvalidInputError(f"rows of shape {self.shape[1:]} cannot be reshaped to {(rows, *rest)}")
        return replace(self, shape=(self.shape[0], *rest))

    def __add__(self, other: "CpuTensor") -> "CpuTensor":
        return self.ops.add(self, other)


def upper_bound(size: Size) -> int:
    return size.limit if isinstance(size, Count) else size
