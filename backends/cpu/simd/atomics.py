"""Atomic operations and spin-wait hints, on the elements of an int64 array."""

import numpy as np
from llvmlite import ir

from refllm.backends.cpu.simd.array import Array
from refllm.backends.cpu.simd.tier import IS_ARM, IS_X86
from refllm.backends.cpu.simd.tracing import simd
from refllm.backends.cpu.simd.vector import BUILDER, I32, Operand, Vec, call_intrinsic, full


@simd
def atomic_load(array: Array, index: Operand) -> Vec:
    return Vec([BUILDER.get().load_atomic(array.pointer(index), "seq_cst", 8)], np.int64)


@simd
def atomic_store(array: Array, index: Operand, value: Operand) -> None:
    BUILDER.get().store_atomic(_word(value), array.pointer(index), "seq_cst", 8)


@simd
def atomic_add(array: Array, index: Operand, amount: Operand) -> Vec:
    """Returns the value from before."""
    return Vec([BUILDER.get().atomic_rmw("add", array.pointer(index), _word(amount), "seq_cst")], np.int64)


@simd
def pause() -> None:
    """Tell the core that this is a waiting loop."""
    if IS_X86:
        call_intrinsic("llvm.x86.sse2.pause", ir.VoidType())
    elif IS_ARM:
        call_intrinsic("llvm.aarch64.hint", ir.VoidType(), I32(1))


@simd
def call_address(address: Vec, *arguments: Operand) -> None:
    """Call a C function that takes words or pointers."""
    words = [_word(argument) for argument in arguments]
    kind = ir.FunctionType(ir.VoidType(), [word.type for word in words])
    BUILDER.get().call(BUILDER.get().inttoptr(address.rows[0], ir.PointerType(kind)), words)


def _word(value: Operand) -> ir.Value:
    return full(1, value, np.int64, lanes=0).rows[0]
