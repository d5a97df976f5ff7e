"""Table look-ups in every lane at once. Indices are the bytes or the halves of 32-bit lanes."""

from collections.abc import Iterable, Iterator

import numpy as np
from numba.core import cgutils

from refllm.backends.cpu.simd.array import Array
from refllm.backends.cpu.simd.memory import load, pin, store
from refllm.backends.cpu.simd.tier import HAS_AVX2, HAS_AVX512, HAS_NEON, LANES
from refllm.backends.cpu.simd.vector import (
    BUILDER,
    I32,
    Vec,
    constant,
    full,
    instruction,
    joined,
    llvm_type,
    regroup,
    stack,
    where,
)

HAS_SUM_TABLES = HAS_AVX2 and not HAS_AVX512  # a byte shuffle then serves all of a panel's 16 rows
DIGIT = 32  # a table has each sum as two bytes, low + DIGIT * high, which are small enough to add up
# Two words of 16 rows, ordered by byte, word and row. So each half of a register has a word to itself.
BY_BYTE = np.arange(128).reshape(2, 16, 4).transpose(2, 0, 1).ravel()


def look_up_sums(tables: Array, first: Array, second: Array) -> Vec:
    """For two words of two panels, add up the entries that a word's nibbles pick: int16 [2 panels, 32].

    The words are in the order BY_BYTE, and `tables` is [digit, nibble, byte, word, 16], with low digits and
    nibbles first. `load_sums` puts the result in order.
    """
    digits = full(2, 0, np.int8, lanes=64)  # a row has a register for each panel
    for byte in range(4):
        bits = joined(load(first, 8 * byte, 8), load(second, 8 * byte, 8))
        for nibble in range(2):
            own = stack([load(tables, 32 * (8 * digit + 4 * nibble + byte), 32) for digit in range(2)])
            indices = (bits >> 4 * nibble & 0x0F0F0F0F).view(np.int8)
            digits += instruction("llvm.x86.avx2.pshuf.b", np.int8, joined(own, own), stack([indices] * 2))
        digits = pin(digits)  # or additions are put off, and registers run out
    # From [digit, panel, word, half of the rows, row] to the order in which x86 interleaves two registers.
    pairs = regroup(digits, np.arange(128).reshape(2, 2, 2, 2, 8).transpose(1, 3, 2, 4, 0))
    weights = constant(np.resize(np.array([1, DIGIT], np.uint8), 64))
    return instruction("llvm.x86.avx2.pmadd.ub.sw", np.int16, stack([weights] * 2), pairs)


def load_sums(stored: Array, word: int) -> Vec:
    """One word's part of what `look_up_sums` gave: int32 [2 panels, 16 rows]."""
    low, high = (
        stack([load(stored, 32 * panel + 16 * half + 8 * word, 8) for panel in range(2)]) for half in range(2)
    )
    return joined(low.astype(np.int32), high.astype(np.int32))


def look_up_bytes(table: np.ndarray, indices: Vec) -> Vec:
    """Replace each byte, which must be below 16, by that entry of a table of 16 bytes."""
    table = table.astype(np.uint8)
    index = indices.view(np.uint8)
    if not (HAS_AVX2 or HAS_NEON):
        entries = [full(1, entry, np.uint8, index.lanes) for entry in table.tolist()]
        return _choose(entries, index, first_bit=0).view(np.uint32)
    x86_name = "llvm.x86.avx512.pshuf.b.512" if HAS_AVX512 else "llvm.x86.avx2.pshuf.b"
    name = "llvm.aarch64.neon.tbl1.v16i8" if HAS_NEON else x86_name
    tables = full(len(index), constant(np.resize(table, index.lanes)), np.uint8)
    return instruction(name, np.uint8, tables, index).view(np.uint32)


def look_up_pairs(table: np.ndarray, indices: Iterable[Vec]) -> Iterator[Vec]:
    """Replace each 16-bit half of each row by that entry of a uint16 table of a power of two in length."""
    if HAS_AVX512:
        return (_permute(table, row.view(np.uint16)) for row in indices)
    return _gather(table, stack(list(indices)))


def _permute(table: np.ndarray, index: Vec) -> Vec:
    """One instruction picks from two registers of the table. Trying every pair beats going to memory."""
    registers = [constant(np.tile(part, 2)) for part in table.reshape(-1, 32)]
    found = [
        instruction("llvm.x86.avx512.vpermi2var.hi.512", np.uint16, low, index, high)
        for low, high in zip(registers[::2], registers[1::2], strict=True)
    ]
    return _choose(found, index, first_bit=6).view(np.uint32)


def _choose(options: list[Vec], index: Vec, first_bit: int) -> Vec:
    """For each lane, the option that the bits of its index from `first_bit` up spell."""
    if len(options) == 1:
        return options[0]
    half = len(options) // 2
    low = _choose(options[:half], index, first_bit)
    high = _choose(options[half:], index, first_bit)
    return where((index & half << first_bit).equals(0), low, high)


def _gather(table: np.ndarray, indices: Vec) -> Iterator[Vec]:
    """A loop swaps indices for entries on the stack. Taking them from registers one by one costs far more."""
    builder = BUILDER.get()
    wide = table.astype(np.uint32)
    values = cgutils.create_constant_array(I32, np.concatenate([wide, wide << 16]).tolist())
    entries = Array(cgutils.global_constant(builder, "table", values), (2, len(table)), wide.dtype)
    slots = cgutils.alloca_once(builder, llvm_type(np.uint32, LANES), len(indices))
    rows = Array(slots, (len(indices), LANES), wide.dtype)
    store(rows, 0, indices)
    with cgutils.for_range(builder, I32(len(indices))) as loop:
        row = rows[Vec([loop.index], np.int32)]
        for lane in range(LANES):
            pair = row.scalar(lane)
            store(row, lane, entries[0].scalar(pair & 0xFFFF) | entries[1].scalar(pair >> 16))
    return (load(rows[number], 0) for number in range(len(indices)))
