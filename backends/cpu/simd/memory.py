"""Moving vectors between arrays and registers."""

from typing import Any

import numpy as np
from llvmlite import binding, ir

from refllm.backends.cpu.simd.array import Array
from refllm.backends.cpu.simd.tier import HAS_AVX2, IS_ARM, IS_X86, LANES
from refllm.backends.cpu.simd.tracing import simd
from refllm.backends.cpu.simd.vector import (
    BUILDER,
    I32,
    Operand,
    Vec,
    call_intrinsic,
    full,
    lane_numbers,
    llvm_type,
    shuffle,
)

CACHE_LINE = 64


@simd
def zeros(height: int) -> Vec:
    """A tile of float32, to add up in."""
    return full(height, 0.0)


@simd
def load(array: Array, start: Operand, lanes: int = LANES) -> Vec:
    """One row of consecutive elements."""
    return Vec(
        [BUILDER.get().load(array.pointer(start, llvm_type(array.dtype, lanes)), align=1)], array.dtype
    )


@simd
def store(array: Array, start: Operand, x: Vec) -> None:
    """Write the rows of `x` one after another."""
    for number, row in enumerate(x.rows):
        BUILDER.get().store(row, array.pointer(start + number * max(x.lanes, 1), row.type), align=1)


@simd
def load_part(array: Array, start: Operand) -> Vec:
    """Like `load`, with zeros for what lies beyond the end of a one-dimensional float32 array."""
    builder = BUILDER.get()
    kind = llvm_type(np.float32, LANES)
    inside = array.shape[0] - start
    with builder.if_else(_fills_vector(inside), likely=True) as (all_inside, at_end):
        with all_inside:
            whole = load(array, start).rows[0], builder.block
        with at_end:
            operands = array.pointer(start, kind), I32(4), _mask(inside), kind(None)
            part = call_intrinsic(_masked("load"), kind, *operands), builder.block
    result = builder.phi(kind)
    result.add_incoming(*whole)
    result.add_incoming(*part)
    return Vec([result], np.float32)


@simd
def store_part(array: Array, start: Operand, x: Vec) -> None:
    """Store one row, less what would lie beyond the end of a one-dimensional float32 array."""
    (row,) = x.rows
    inside = array.shape[0] - start
    with BUILDER.get().if_else(_fills_vector(inside), likely=True) as (all_inside, at_end):
        with all_inside:
            store(array, start, x)
        with at_end:
            call_intrinsic(
                _masked("store"), ir.VoidType(), row, array.pointer(start, row.type), I32(4), _mask(inside)
            )


@simd
def prefetch(array: Array, start: Operand, nbytes: int = CACHE_LINE, level: int = 2) -> None:
    """Ask for memory that will be read soon, into the L1 or L2 cache. Any address is safe.

    L2 is the default because it can wait for more lines at once.
    """
    data = array.view(np.uint8, start)
    for offset in range(0, nbytes, CACHE_LINE):
        name = f"llvm.prefetch.{_pointer_suffix('i8')}"
        call_intrinsic(name, ir.VoidType(), data.pointer(offset), I32(0), I32(4 - level), I32(1))


def pin(x: Vec) -> Vec:
    """The same values, but the compiler must have them in registers here, before any later memory access."""
    if not (IS_X86 or IS_ARM):
        return x

    def pinned(register: Any) -> Any:
        constraints = "=w,0" if IS_ARM else "=v,0"
        return BUILDER.get().asm(
            ir.FunctionType(register.type, [register.type]), "", constraints, [register], True
        )

    half = x.lanes // 2
    halves = [x.take(range(start, start + half)).rows for start in (0, half)]
    return Vec([shuffle(pinned(a), pinned(b), range(x.lanes)) for a, b in zip(*halves, strict=True)], x.dtype)


def jump_ahead() -> None:
    """A jump to the next instruction, for long loop bodies.

    Once a Zen core has missed its cache of decoded instructions, it returns to it only at a taken branch.
    A jump for every 32 weights makes K-quants 10 to 25% faster.
    """
    if HAS_AVX2:
        binding.initialize_native_asmparser()
        BUILDER.get().asm(ir.FunctionType(ir.VoidType(), []), "jmp 1f\n1:", "", [], True)


def pin_address(array: Array) -> Array:
    """The same memory, with its address in one register, so that x86's loads need no index register."""
    if not IS_X86:
        return array
    kind = array.data.type
    pinned = BUILDER.get().asm(ir.FunctionType(kind, [kind]), "", "=r,0", [array.data], False)
    return Array(pinned, array.shape, array.dtype)


def _fills_vector(count: Operand) -> object:
    return (full(1, count, np.int64, lanes=0) >= LANES).rows[0]


def _mask(count: Operand) -> object:
    return (lane_numbers() < count).rows[0]


def _masked(action: str) -> str:
    return f"llvm.masked.{action}.v{LANES}f32.{_pointer_suffix(f'v{LANES}f32')}"


def _pointer_suffix(pointee: str) -> str:
    """Intrinsics' names spelled out what a pointer points to, until LLVM dropped typed pointers."""
    return "p0" if binding.llvm_version_info[0] >= 17 else f"p0{pointee}"
