"""Q2_K to Q6_K: each group's scale is a small integer times the block's `d`."""

from collections.abc import Iterator

import numpy as np

from refllm.backends.cpu.formats.converted import converts
from refllm.backends.cpu.formats.layout import Block, Group, WordField, each_byte, plane, unpacks
from refllm.backends.cpu.simd import Vec, stack
from refllm.backends.cpu.simd.vector import LazyVec, Rows
from refllm.quant.bits import HALF


def in_runs(field: WordField, bits: int, run: int, start: int, count: int, to: int = 0) -> LazyVec:
    """Codes `start` to `start + count` of a field packed in runs, as `refllm.quant.bits.unpack` explains."""
    run_number, position = divmod(start, run)
    stretch, index = divmod(run_number, 8 // bits)
    first = (stretch * run + position) // 4
    return field.part(first, count // 4).map(lambda word: plane(word, bits, index, to))


def signed_byte(words: Rows, index: int, bits: int = 8) -> Vec:
    """The low `bits` of a field's byte, in two's complement."""
    return words[index // 4].view(np.int32) << 32 - bits - 8 * (index % 4) >> 32 - bits


@unpacks("Q2_K", max_code=3, group_size=16, has_offset=True)
def q2_k(block: Block) -> Iterator[Group]:
    d = block.d
    minus_dmin = -block.dmin
    for g in range(16):
        s = block.scales.bits(8 * g, 4)
        m = block.scales.bits(8 * g + 4, 4)
        yield Group(in_runs(block.qs, 2, 32, 16 * g, 16), d * s, minus_dmin * m)


def q3_k_scales(block: Block) -> Vec:
    """Four words of signed 6-bit numbers, one in each byte. The file adds 32 to them."""
    words = [plane(block.scales[j % 2], 4, j // 2) | plane(block.scales[2], 2, j, to=4) for j in range(4)]
    return stack(words) ^ each_byte(32)


@unpacks("Q3_K", zero_point=4, max_code=7, group_size=16)
def q3_k(block: Block) -> Iterator[Group]:
    d = block.d
    scales = q3_k_scales(block)
    for g in range(16):
        codes = in_runs(block.qs, 2, 32, 16 * g, 16) | in_runs(block.hmask, 1, 32, 16 * g, 16, to=2)
        yield Group(codes, d * signed_byte(scales, g, bits=6))


def scales_and_offsets(block: Block) -> Iterator[tuple[Vec, Vec]]:
    """Q4_K's and Q5_K's 6-bit numbers, put together four at a time."""
    d = block.d
    minus_dmin = -block.dmin
    s_bytes, m_bytes, shared = block.scales[:]
    first = plane(s_bytes, 6, 0), plane(m_bytes, 6, 0)
    last = plane(s_bytes, 2, 3, to=4) | plane(shared, 4, 0), plane(m_bytes, 2, 3, to=4) | plane(shared, 4, 1)
    for s, m in (first, last):
        for shift in range(0, 32, 8):
            yield d * (s >> shift & 255), minus_dmin * (m >> shift & 255)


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
        yield Group(codes, d * signed_byte(block.scales, g))


# Q6_K and Q3_K split each code between two fields. At load they get a layout of the same size that does not.


def fourth_sextet(trio: Vec) -> Vec:
    return trio[0] >> 2 ^ trio[1] >> 4 ^ trio[2] >> 6


def unpack_sextets(field: LazyVec) -> LazyVec:
    """Three bytes hold four 6-bit numbers: one in the low bits of each, and one that mixes all three.

    That takes 9 instructions, where Q6_K's bit planes take 17. Q3_K decodes 1.7 times as fast.
    """

    def word(index: int) -> Vec:
        trio, place = divmod(index, 4)
        bits = field[3 * trio + place] if place < 3 else fourth_sextet(field[3 * trio : 3 * trio + 3])
        return bits & each_byte(63)

    return LazyVec(word, len(field) // 3 * 4)


def pack_sextets(four: Vec) -> Vec:
    """Each byte's top two bits are free, and are chosen so that the mix comes out as the fourth number."""
    missing = fourth_sextet(four) ^ four[3]
    return stack([four[place] | plane(missing, 2, 2 - place, to=6) for place in range(3)])


def unpack_q6_k_sextets(block: Block) -> Iterator[Group]:
    d = block.d
    for g in range(16):
        yield Group(unpack_sextets(block.codes).part(4 * g, 4), d * signed_byte(block.scales, g))


@converts("Q6_K", unpack_q6_k_sextets, {"codes": 192, "scales": 16, "d": HALF})
def q6_k_as_sextets(block: Block) -> dict[str, Vec]:
    return {"codes": stack([pack_sextets(group.codes[:]) for group in q6_k(block)])}


def unpack_q3_k_sextets(block: Block) -> Iterator[Group]:
    """A sextet is a scale, or two codes."""

    def split(pairs: Vec) -> LazyVec:
        return LazyVec(lambda j: plane(pairs[j // 2], 3, j % 2), 4)

    d = block.d
    scales = unpack_sextets(block.scales)[:]
    for g in range(16):
        yield Group(split(unpack_sextets(block.codes)[2 * g : 2 * g + 2]), d * signed_byte(scales, g, bits=6))


@converts("Q3_K", unpack_q3_k_sextets, {"codes": 96, "scales": 12, "d": HALF})
def q3_k_as_sextets(block: Block) -> dict[str, Vec]:
    codes = stack([group.codes[:] for group in q3_k(block)])
    pairs = codes[::2] | codes[1::2] << 3
    return {
        "codes": stack([pack_sextets(pairs[first : first + 4]) for first in range(0, len(pairs), 4)]),
        "scales": pack_sextets(q3_k_scales(block)),
    }
