"""`Array`: what a C-contiguous Numba array looks like from inside a `@simd` function."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from refllm.backends.cpu.simd.vector import BUILDER, Operand, Vec, full, llvm_type


@dataclass(frozen=True)
class Array:
    """A pointer and a shape. Indices are not checked: the ops check shapes before any kernel runs."""

    data: Any
    shape: tuple[Operand, ...]
    dtype: np.dtype

    def __getitem__(self, index: Operand) -> "Array":
        """Index the first axis."""
        for size in self.shape[1:]:
            index = index * size
        return Array(self.pointer(index), self.shape[1:], self.dtype)

    def pointer(self, index: Operand, to: Any = None) -> Any:
        """The address of an element, counting through all axes."""
        builder = BUILDER.get()
        element = llvm_type(self.dtype)
        start = builder.bitcast(self.data, ir.PointerType(element))
        address = builder.gep(start, full(1, index, np.int64, lanes=0).rows, inbounds=False)
        return address if to is None else builder.bitcast(address, ir.PointerType(to))

    def scalar(self, index: Operand) -> Vec:
        return Vec([BUILDER.get().load(self.pointer(index), align=1)], self.dtype)

    def view(self, dtype: type | np.dtype, offset: Operand = 0) -> "Array":
        """The memory from element `offset` on, as a flat run of another type."""
        return Array(self.pointer(offset), (), np.dtype(dtype))
