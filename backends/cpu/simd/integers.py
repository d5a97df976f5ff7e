"""Byte dot products and table look-ups: the operations for which each tier has instructions of its own.

All take 32-bit lanes and treat each as four bytes or two halves.
"""

import itertools
import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import binding
from numba.core import cgutils

from refllm.backends.cpu.simd.array import Array
from refllm.backends.cpu.simd.tier import IS_ARM, LANES, TIER
from refllm.backends.cpu.simd.vector import (
    BUILDER,
    I32,
    Vec,
    broadcast,
    call_intrinsic,
    constant,
    full,
    llvm_type,
    shuffle,
    where,
)

HAS_VNNI = "vnni" in TIER.name
HAS_SDOT = "dotprod" in TIER.features
HAS_AVX2 = "avx2" in TIER.features
HAS_AVX512 = TIER.register_bytes == 64


def dot(total: Vec, codes: Vec, x: Iterable[Vec], top: int) -> Vec:
    """total + the exact sum of code * x, for each token and lane: int32 [tokens, LANES].

    Lane r of `codes[j]` holds four codes of weight row r, from 0 to `top`. `x[j]` holds the four int8
    activations that go with them, one word per token. See `dot_zero` for codes above 127.
    """
    signed = top > 127 and not HAS_VNNI
    steps = (
        broadcast(code, word) for code, word in zip(codes ^ 0x80808080 if signed else codes, x, strict=True)
    )
    if HAS_VNNI:
        return reduce(lambda total, step: _vnni(total, *step), steps, total)
    if HAS_SDOT:
        return reduce(lambda total, step: _sdot(total, *step), steps, total)
    room = 32767 // (2 * min(top, 128) * 127)  # how many pair sums an int16 can hold
    while pair_sums := [_pair_products(*step, signed) for step in itertools.islice(steps, room)]:
        total += _widen_pairs(reduce(operator.add, pair_sums))
    return total


def dot_class(top: int) -> int:
    """Formats with the same class get the same instructions from `dot`."""
    return 0 if HAS_VNNI else top


def dot_zero(zero: int, top: int) -> int:
    """What is left of a zero point after `dot`. Only VNNI multiplies whole unsigned bytes; others take 128 off."""
    return zero - 128 if top > 127 and not HAS_VNNI else zero


def _sdot(total: Vec, codes: Vec, x: Vec) -> Vec:
    return _instruction(
        "llvm.aarch64.neon.sdot.v4i32.v16i8", np.int32, total, codes.view(np.int8), x.view(np.int8)
    )


def _vnni(total: Vec, codes: Vec, x: Vec) -> Vec:
    if binding.llvm_version_info[0] >= 22:  # earlier versions take the bytes as words
        codes, x = codes.view(np.uint8), x.view(np.int8)
    return _instruction(f"llvm.x86.avx512.vpdpbusd.{8 * TIER.register_bytes}", np.int32, total, codes, x)


def _pair_products(codes: Vec, x: Vec, signed: bool) -> Vec:
    """The products of bytes, with each two neighbours added: int16."""
    if not HAS_AVX2:
        a, b = codes.view(np.int16), x.view(np.int16)
        return (a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8)
    codes, x = codes.view(np.int8), x.view(np.int8)
    if signed:  # the instruction's first operand is unsigned, so move the signs to the second
        x = (
            where(codes < 0, -x, x)
            if HAS_AVX512
            else _instruction("llvm.x86.avx2.psign.b", np.int8, x, codes)
        )
        codes = where(codes < 0, -codes, codes)
    name = "llvm.x86.avx512.pmaddubs.w.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
    return _instruction(name, np.int16, codes, x)


def _widen_pairs(pairs: Vec) -> Vec:
    """Add the two int16 halves of each lane."""
    if not HAS_AVX2:
        words = pairs.view(np.int32)
        return (words << 16 >> 16) + (words >> 16)
    name = "llvm.x86.avx512.pmaddw.d.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.wd"
    return _instruction(name, np.int32, *broadcast(pairs, 1))


def look_up_bytes(table: np.ndarray, indices: Vec) -> Vec:
    """Replace each byte, which must be below 16, by that entry of a table of 16 bytes."""
    table, index = table.astype(np.uint8), indices.view(np.uint8)
    if not (HAS_AVX2 or IS_ARM):
        entries = [full(1, entry, np.uint8, index.lanes) for entry in table.tolist()]
        return _choose(entries, index, first_bit=0).view(np.uint32)
    x86_name = "llvm.x86.avx512.pshuf.b.512" if HAS_AVX512 else "llvm.x86.avx2.pshuf.b"
    name = "llvm.aarch64.neon.tbl1.v16i8" if IS_ARM else x86_name
    tables = full(len(index), constant(np.resize(table, index.lanes)), np.uint8)
    return _instruction(name, np.uint8, tables, index).view(np.uint32)


def look_up_pairs(table: np.ndarray, indices: Vec) -> Vec:
    """Replace each 16-bit half of one row by that entry of a uint16 table, whose length is a power of two."""
    if not HAS_AVX512:
        return _gather(table, indices & 0xFFFF) | _gather(table, indices >> 16) << 16
    # One instruction picks from two registers of the table. Trying every pair beats going to memory.
    index = indices.view(np.uint16)
    registers = [constant(np.tile(part, 2)) for part in table.reshape(-1, 32)]
    found = [
        _instruction("llvm.x86.avx512.vpermi2var.hi.512", np.uint16, low, index, high)
        for low, high in zip(registers[::2], registers[1::2], strict=True)
    ]
    return _choose(found, index, first_bit=6).view(np.uint32)


def _choose(options: list[Vec], index: Vec, first_bit: int) -> Vec:
    """For each lane, the option that the bits of its index from `first_bit` up spell."""
    if len(options) == 1:
        return options[0]
    half = len(options) // 2
    low, high = _choose(options[:half], index, first_bit), _choose(options[half:], index, first_bit)
    return where((index & half << first_bit).equals(0), low, high)


def _gather(table: np.ndarray, indices: Vec) -> Vec:
    builder = BUILDER.get()
    stored = builder.module.__dict__.setdefault("tables", {})  # one copy per compiled function
    if (key := table.tobytes()) not in stored:
        values = cgutils.create_constant_array(llvm_type(table.dtype), table.tolist())
        stored[key] = cgutils.global_constant(builder, "table", values)
    entries, result = Array(stored[key], (len(table),), table.dtype), llvm_type(np.uint32, LANES)(None)
    for lane in map(I32, range(LANES)):
        entry = entries.scalar(Vec([builder.extract_element(indices.rows[0], lane)], np.uint32))
        result = builder.insert_element(result, entry.astype(np.uint32).rows[0], lane)
    return Vec([result], np.uint32)


def _instruction(name: str, dtype: type, *operands: Vec) -> Vec:
    """Apply an instruction to the first register of each row, then to the second."""
    kind = llvm_type(dtype, TIER.register_bytes // np.dtype(dtype).itemsize)

    def on_half(pick: Callable[[int], range], rows: tuple[Any, ...]) -> Any:
        return call_intrinsic(name, kind, *(shuffle(row, row, pick(row.type.count)) for row in rows))

    results = []
    for rows in zip(*(operand.rows for operand in operands), strict=True):
        first, second = on_half(lambda n: range(n // 2), rows), on_half(lambda n: range(n // 2, n), rows)
        results.append(shuffle(first, second, range(2 * kind.count)))
    return Vec(results, dtype)
