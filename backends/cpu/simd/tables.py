"""Table look-ups in every lane at once. Indices are the bytes or the halves of 32-bit lanes."""

import numpy as np
from numba.core import cgutils

from refllm.backends.cpu.simd.array import Array
from refllm.backends.cpu.simd.memory import spill
from refllm.backends.cpu.simd.tier import HAS_AVX2, HAS_AVX512, HAS_NEON
from refllm.backends.cpu.simd.vector import BUILDER, I32, Vec, constant, full, instruction, llvm_type, where


def look_up_bytes(table: np.ndarray, indices: Vec) -> Vec:
    """Replace each byte, which must be below 16, by that entry of a table of 16 bytes."""
    table, index = table.astype(np.uint8), indices.view(np.uint8)
    if not (HAS_AVX2 or HAS_NEON):
        entries = [full(1, entry, np.uint8, index.lanes) for entry in table.tolist()]
        return _choose(entries, index, first_bit=0).view(np.uint32)
    x86_name = "llvm.x86.avx512.pshuf.b.512" if HAS_AVX512 else "llvm.x86.avx2.pshuf.b"
    name = "llvm.aarch64.neon.tbl1.v16i8" if HAS_NEON else x86_name
    tables = full(len(index), constant(np.resize(table, index.lanes)), np.uint8)
    return instruction(name, np.uint8, tables, index).view(np.uint32)


def look_up_pairs(table: np.ndarray, indices: Vec) -> Vec:
    """Replace each 16-bit half of one row by that entry of a uint16 table, whose length is a power of two."""
    if not HAS_AVX512:
        return _gather(table, indices.view(np.uint16)).view(np.uint32)
    # One instruction picks from two registers of the table. Trying every pair beats going to memory.
    index = indices.view(np.uint16)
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
    low, high = _choose(options[:half], index, first_bit), _choose(options[half:], index, first_bit)
    return where((index & half << first_bit).equals(0), low, high)


def _gather(table: np.ndarray, indices: Vec) -> Vec:
    builder = BUILDER.get()
    stored = builder.module.__dict__.setdefault("tables", {})  # one copy per compiled function
    if (key := table.tobytes()) not in stored:
        values = cgutils.create_constant_array(llvm_type(table.dtype), table.tolist())
        stored[key] = cgutils.global_constant(builder, "table", values)
    entries, result = (
        Array(stored[key], (len(table),), table.dtype),
        llvm_type(table.dtype, indices.lanes)(None),
    )
    places = spill(indices)
    for lane in range(indices.lanes):
        result = builder.insert_element(result, entries.scalar(places.scalar(lane)).rows[0], I32(lane))
    return Vec([result], table.dtype)
