"""`Vec`: a few rows of SIMD lanes, with NumPy's operators and broadcasting.

A `Vec` exists only while a kernel is being compiled. It holds no numbers, but the LLVM values that will
hold them, and `a + b` appends an addition to the function under construction.
"""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import DTypeLike

from refllm.backends.cpu.simd.tier import LANES, TIER

BUILDER: ContextVar[Any] = ContextVar("the LLVM IRBuilder that instructions go to")
Operand: TypeAlias = "Vec | int | float"

I32 = ir.IntType(32)


def llvm_type(dtype: DTypeLike, lanes: int = 0) -> Any:
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        element = {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
    else:
        element = ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return ir.VectorType(element, lanes) if lanes else element


def call_intrinsic(name: str, result: Any, *args: Any) -> Any:
    builder = BUILDER.get()
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _arithmetic(signed: str, unsigned: str = "", floating: str = "", swap: bool = False) -> Any:
    """An operator that emits the instruction for its operands' kind of number."""

    def operator(self: "Vec", other: Operand) -> "Vec":
        a, b = broadcast(other, self) if swap else broadcast(self, other)
        emit = getattr(BUILDER.get(), {"f": floating, "u": unsigned or signed}.get(a.dtype.kind, signed))
        return Vec([emit(x, y) for x, y in zip(a.rows, b.rows, strict=True)], a.dtype)

    return operator


def _comparison(symbol: str) -> Any:
    def operator(self: "Vec", other: Operand) -> "Vec":
        a, b = broadcast(self, other)
        emit = getattr(
            BUILDER.get(), {"f": "fcmp_ordered", "i": "icmp_signed"}.get(a.dtype.kind, "icmp_unsigned")
        )
        return Vec([emit(symbol, x, y) for x, y in zip(a.rows, b.rows, strict=True)], np.bool_)

    return operator


class Vec:
    """Shape [len(rows), lanes]. With no lanes, each row is a scalar that spreads over any number of them."""

    def __init__(self, rows: Sequence[Any], dtype: DTypeLike) -> None:
        self.rows = list(rows)
        self.dtype = np.dtype(dtype)
        self.lanes: int = getattr(self.rows[0].type, "count", 0)

    __add__ = __radd__ = _arithmetic("add", floating="fadd")
    __mul__ = __rmul__ = _arithmetic("mul", floating="fmul")
    __sub__ = _arithmetic("sub", floating="fsub")
    __rsub__ = _arithmetic("sub", floating="fsub", swap=True)
    __truediv__ = _arithmetic("", floating="fdiv")
    __rtruediv__ = _arithmetic("", floating="fdiv", swap=True)
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals = _comparison("==")

    def __neg__(self) -> "Vec":
        return 0 - self

    def __len__(self) -> int:
        return len(self.rows)

    def __bool__(self) -> bool:
        raise TypeError("a Vec has no value while a kernel is compiled; use where()")

    def __getitem__(self, rows: int | slice) -> "Vec":
        return Vec(self.rows[rows] if isinstance(rows, slice) else [self.rows[rows]], self.dtype)

    def __iter__(self) -> Iterator["Vec"]:
        return (Vec([row], self.dtype) for row in self.rows)

    def astype(self, dtype: DTypeLike) -> "Vec":
        """Convert each number. (For floats to integers there is `round_to_int`.)"""
        old = self.dtype
        new = np.dtype(dtype)
        if old.kind == new.kind == "f":
            instruction = "fpext" if new.itemsize > old.itemsize else "fptrunc"
        elif old.kind == "f":
            raise TypeError(f"{old} cannot be converted to {new}; see round_to_int")
        elif new.kind == "f":
            instruction = "sitofp" if old.kind == "i" else "uitofp"
        elif new.itemsize > old.itemsize or old.kind == "b":
            instruction = "sext" if old.kind == "i" else "zext"
        else:
            instruction = "trunc"
        emit = getattr(BUILDER.get(), instruction)  # each does nothing if the type is already right
        return Vec([emit(row, llvm_type(new, self.lanes)) for row in self.rows], new)

    def view(self, dtype: DTypeLike) -> "Vec":
        """The same bits as another type, in more or fewer lanes."""
        kind = llvm_type(dtype, self.lanes * self.dtype.itemsize // np.dtype(dtype).itemsize)
        return Vec([BUILDER.get().bitcast(row, kind) for row in self.rows], dtype)

    def take(self, lanes: Sequence[int]) -> "Vec":
        """These lanes of each row, in this order."""
        return Vec([shuffle(row, row, lanes) for row in self.rows], self.dtype)

    def reduce(self, combine: Callable[["Vec", "Vec"], "Vec"]) -> "Vec":
        """Fold each row in half until a scalar is left. The order is fixed, so float sums repeat exactly."""
        x = self
        while x.lanes > 1:
            x = combine(x.take(range(x.lanes // 2)), x.take(range(x.lanes // 2, x.lanes)))
        return Vec([BUILDER.get().extract_element(row, I32(0)) for row in x.rows], x.dtype)

    def sum(self) -> "Vec":
        return self.reduce(lambda a, b: a + b)

    def max(self) -> "Vec":
        return self.reduce(maximum)


class LazyVec:
    """Rows that are loaded or computed only when indexed, so that few registers are in use at a time."""

    def __init__(self, row: Callable[[int], Vec], count: int) -> None:
        self._row = row
        self.count = count

    def __getitem__(self, index: int | slice) -> Vec:
        chosen = range(self.count)[index]
        return stack([self._row(i) for i in ([chosen] if isinstance(chosen, int) else chosen)])

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Vec]:
        return map(self._row, range(self.count))

    def __or__(self, other: "LazyVec") -> "LazyVec":
        return LazyVec(lambda index: self[index] | other[index], self.count)

    def part(self, first: int, count: int) -> "LazyVec":
        return LazyVec(lambda index: self[first + index], count)

    def map(self, function: Callable[[Vec], Vec]) -> "LazyVec":
        return LazyVec(lambda index: function(self[index]), self.count)


Rows: TypeAlias = Vec | LazyVec


def shuffle(a: Any, b: Any, lanes: Sequence[int]) -> Any:
    return BUILDER.get().shuffle_vector(a, b, _lane_list(tuple(lanes)))


@cache
def _lane_list(lanes: tuple[int, ...]) -> Any:
    """A kernel has thousands of shuffles, of a few kinds, and a constant is slow to make and to print."""
    return ir.VectorType(I32, len(lanes))(list(lanes))


def joined(left: Vec, right: Vec) -> Vec:
    """Rows of twice as many lanes."""
    pairs = zip(left.rows, right.rows, strict=True)
    return Vec([shuffle(a, b, range(2 * left.lanes)) for a, b in pairs], left.dtype)


def regroup(two_rows: Vec, order: np.ndarray) -> Vec:
    """Like `take`, with the lanes counted through both rows."""
    first, second = two_rows.rows
    return Vec([shuffle(first, second, half.tolist()) for half in order.reshape(2, -1)], two_rows.dtype)


def instruction(name: str, dtype: type, *operands: Vec) -> Vec:
    """Apply an instruction to the first register of each row, then to the second."""
    kind = llvm_type(dtype, TIER.register_bytes // np.dtype(dtype).itemsize)

    def on_half(pick: Callable[[int], range], rows: tuple[Any, ...]) -> Any:
        return call_intrinsic(name, kind, *(shuffle(row, row, pick(row.type.count)) for row in rows))

    results = []
    for rows in zip(*(operand.rows for operand in operands), strict=True):
        first = on_half(lambda n: range(n // 2), rows)
        second = on_half(lambda n: range(n // 2, n), rows)
        results.append(shuffle(first, second, range(2 * kind.count)))
    return Vec(results, dtype)


def constant(values: np.ndarray) -> Vec:
    """One row, known while compiling."""
    return Vec([llvm_type(values.dtype, len(values))(values.tolist())], values.dtype)


def lane_numbers() -> Vec:
    return constant(np.arange(LANES, dtype=np.int32))


def full(height: int, value: Operand, dtype: DTypeLike = np.float32, lanes: int = LANES) -> Vec:
    """`value` in every place of a [height, lanes] tile."""
    dtype = np.dtype(dtype)
    if not isinstance(value, Vec):
        value = Vec([llvm_type(dtype)(float(value) if dtype.kind == "f" else int(value))], dtype)
    rows = value.rows if value.dtype == dtype else value.astype(dtype).rows
    if lanes and not value.lanes:
        blank = llvm_type(dtype, 1)(ir.Undefined)
        rows = [shuffle(BUILDER.get().insert_element(blank, row, I32(0)), blank, [0] * lanes) for row in rows]
    return Vec(rows * height if len(rows) == 1 else rows, dtype)


def broadcast(*operands: Operand) -> list[Vec]:
    """Give operands one shape, and the type of the widest; among equals a float's, then the first's."""
    vectors = [operand for operand in operands if isinstance(operand, Vec)]
    lead = max(vectors, key=lambda vector: (vector.lanes, vector.dtype.kind == "f"))
    return [full(max(map(len, vectors)), operand, lead.dtype, lead.lanes) for operand in operands]


def stack(parts: Sequence[Vec]) -> Vec:
    return Vec([row for part in parts for row in part.rows], parts[0].dtype)


def transposed(tile: Vec) -> Vec:
    """Of a square tile. Each round interleaves the upper rows with the lower ones."""
    size = len(tile)
    pairs = [lane + offset for lane in range(size) for offset in (0, size)]
    rows = tile.rows
    for _ in range(size.bit_length() - 1):
        partners = zip(rows[: size // 2], rows[size // 2 :], strict=True)
        rows = [shuffle(a, b, lanes) for a, b in partners for lanes in (pairs[:size], pairs[size:])]
    return Vec(rows, tile.dtype)


def where(condition: Vec, yes: Operand, no: Operand) -> Vec:
    """`yes` where the condition holds, and `no` elsewhere. One of the two must be a `Vec`."""
    a, b = broadcast(yes, no)
    height = max(len(a), len(condition))
    lanes = max(a.lanes, condition.lanes)
    choices = (full(height, part, part.dtype, lanes).rows for part in (condition, a, b))
    return Vec([BUILDER.get().select(*rows) for rows in zip(*choices, strict=True)], a.dtype)


def maximum(a: Vec, b: Operand) -> Vec:
    """A NaN in `a` stays."""
    return where(a < b, b, a)


def minimum(a: Vec, b: Operand) -> Vec:
    """A NaN in `a` stays."""
    return where(a > b, b, a)
