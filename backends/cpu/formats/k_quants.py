"""Q2_K to Q6_K: each group's scale is a small integer times the block's `d`."""

from collections.abc import Iterator

import numpy as np

from refllm.backends.cpu.formats.layout import Block, Group, WordField, plane, unpacks
from refllm.backends.cpu.simd import Vec


def in_runs(field: WordField, bits: int, run: int, start: int, count: int, to: int = 0) -> Vec:
    """Codes `start` to `start + count` of a field packed in runs, as `refllm.quant.bits.unpack` explains."""
    run_number, position = divmod(start, run)
    stretch, index = divmod(run_number, 8 // bits)
    first = (stretch * run + position) // 4
    return plane(field[first : first + count // 4], bits, index, to)


@unpacks("Q2_K", max_code=3, group_size=16, has_offset=True)
def q2_k(block: Block) -> Iterator[Group]:
    d = block.d
    minus_dmin = -block.dmin
    for g in range(16):
        s = block.scales.bits(8 * g, 4)
        m = block.scales.bits(8 * g + 4, 4)
        yield Group(in_runs(block.qs, 2, 32, 16 * g, 16), d * s, minus_dmin * m)


@unpacks("Q3_K", zero_point=4, max_code=7, group_size=16)
def q3_k(block: Block) -> Iterator[Group]:
    d = block.d
    for g in range(16):
        low = block.scales.bits(8 * (g % 8) + 4 * (g // 8), 4)
        high = block.scales.bits(64 + 8 * (g % 4) + 2 * (g // 4), 2)
        codes = in_runs(block.qs, 2, 32, 16 * g, 16) | in_runs(block.hmask, 1, 32, 16 * g, 16, to=2)
        yield Group(codes, d * ((low | high << 4).view(np.int32) - 32))


def scales_and_offsets(block: Block) -> Iterator[tuple[Vec, Vec]]:
    """Q4_K's and Q5_K's 6-bit numbers, put together four at a time."""
    d = block.d
    minus_dmin = -block.dmin
    s_bytes, m_bytes, shared = block.scales[:]
    first = plane(s_bytes, 6, 0), plane(m_bytes, 6, 0)
    last = plane(s_bytes, 2, 3, to=4) | plane(shared, 4, 0), plane(m_bytes, 2, 3, to=4) | plane(shared, 4, 1)
    for s, m in (first, last):
        for shift in range(0, 32, 8):
            yield d * (s >> shift & 63), minus_dmin * (m >> shift & 63)


@unpacks("Q4_K", max_code=15, has_offset=True)
def q4_k(block: Block) -> Iterator[Group]:
    for g, (scale, offset) in enumerate(scales_and_offsets(block)):
        yield Group(in_runs(block.qs, 4, 32, 32 * g, 32), scale, offset)


@unpacks("Q5_K", max_code=31, has_offset=True)
def q5_k(block: Block) -> Iterator[Group]:
    for g, (scale, offset) in enumerate(scales_and_offsets(block)):
        codes = in_runs(block.qs, 4, 32, 32 * g, 32) | in_runs(block.qh, 1, 32, 32 * g, 32, to=4)
        yield Group(codes, scale, offset)


@unpacks("Q6_K", zero_point=32, max_code=63, group_size=16)
def q6_k(block: Block) -> Iterator[Group]:
    d = block.d
    for g in range(16):
        codes = in_runs(block.ql, 4, 64, 16 * g, 16) | in_runs(block.qh, 2, 32, 16 * g, 16, to=4)
        signed_byte = block.scales.bits(8 * g, 8).view(np.int32) << 24 >> 24
        yield Group(codes, d * signed_byte)
