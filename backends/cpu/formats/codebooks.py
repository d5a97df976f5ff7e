"""IQ1, IQ2 and IQ3: each lane looks up two runs of its grid at once, one in each 16-bit half.

A grid has few distinct values, so a run fits in 16 bits as their ranks: 8 of 2 bits, or 4 of 4 bits. A byte
shuffle then turns a rank and a sign into a code.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from refllm.backends.cpu.formats.layout import Block, Group, Words, each_byte, fields, unpacks
from refllm.backends.cpu.simd import Vec, from_half, look_up_bytes, look_up_pairs, stack
from refllm.quant.grids import grid

ZERO = 64  # no grid has a larger magnitude
BOTH = 0x00010001  # times a number, that number in both halves


@cache
def ranked(name: str) -> tuple[np.ndarray, np.ndarray]:
    """A grid's runs as packed ranks, and the value of each rank."""
    values, ranks = np.unique(grid(name), return_inverse=True)
    ranks = ranks.reshape(grid(name).shape)
    shifts = np.arange(0, 16, 16 // ranks.shape[1])
    return (ranks << shifts).sum(axis=1).astype(np.uint16), values.astype(int)


def halves(word: Vec, start: int, bits: int) -> Vec:
    """Two neighbouring fields of a word, one in each half."""
    pair, mask = word >> start, 2**bits - 1
    return pair & mask | pair << 16 - bits & mask << 16


def byte_pair(field: Words, index: int) -> Vec:
    return halves(field[index // 2], 16 * (index % 2), 8)


def with_parity(seven_bits: Vec) -> Vec:
    """Add the eighth sign to each half: the one that makes the number of minus signs even."""
    parity = seven_bits ^ seven_bits << 4
    parity ^= parity << 2
    parity ^= parity << 1
    return seven_bits | parity & 0x80 * BOTH


def spread(bits: Vec, steps: list[tuple[int, int]]) -> Vec:
    """Move bits apart by halving: each step shifts a copy left and keeps the bits of its mask."""
    for shift, mask in steps:
        bits = (bits | bits << shift) & mask
    return bits


def signed_codes(values: np.ndarray, ranks_and_signs: Vec) -> Vec:
    """Codes for bytes that hold a rank in bits 0 to 2 and a sign in bit 3."""
    magnitudes = np.resize(values, 8)
    return look_up_bytes(ZERO + np.concatenate([magnitudes, -magnitudes]), ranks_and_signs)


def iq2_codes(name: str, indices: Vec, signs: Vec) -> Vec:
    """16 weights from two runs of 8, each with a byte of signs."""
    table, values = ranked(name)
    ranks = look_up_pairs(table, indices)
    signs = spread(signs, [(4, each_byte(0x0F)), (2, each_byte(0x33)), (1, each_byte(0x55))])
    even = fields(ranks & each_byte(0x33) | signs << 3 & each_byte(0x88), 4)
    odd = fields(ranks >> 2 & each_byte(0x33) | signs << 1 & each_byte(0x88), 4)
    return signed_codes(values, stack([even[0], odd[0], even[1], odd[1]]))


def iq3_codes(name: str, indices: Vec, sign_byte: Vec) -> Vec:
    """8 weights from two runs of 4."""
    table, values = ranked(name)
    signs = spread(sign_byte, [(12, 0xF * BOTH), (6, each_byte(0x03)), (3, each_byte(0x11))])
    return signed_codes(values, fields(look_up_pairs(table, indices) | signs << 3, 4))


def iq1_codes(indices: Vec, upwards: Vec) -> Vec:
    """16 weights in eighths, counted from -9: a rank is worth 8, and the shift of ±1/8 is 2 or 0."""
    return fields(look_up_pairs(ranked("IQ1_S")[0], indices), 2, to=3) | upwards


def odd(s: Vec) -> Vec:
    return 2 * s + 1


@unpacks("IQ2_XXS", zero=ZERO, top=127, stride=4, slow_to_unpack=True)
def iq2_xxs(block: Block) -> Iterator[Group]:
    d = block.d / 8
    for g in range(8):
        indices, signs_and_s = block.qs[2 * g : 2 * g + 2]
        pairs = [(halves(indices, 16 * i, 8), with_parity(halves(signs_and_s, 14 * i, 7))) for i in range(2)]
        yield Group(stack([iq2_codes("IQ2_XXS", *pair) for pair in pairs]), d * odd(signs_and_s >> 28))


@unpacks("IQ2_XS", zero=ZERO, top=127, stride=4, group_size=16, slow_to_unpack=True)
def iq2_xs(block: Block) -> Iterator[Group]:
    d = block.d / 8
    for g, word in enumerate(block.qs):
        codes = iq2_codes("IQ2_XS", word & 511 * BOTH, with_parity(word >> 9 & 127 * BOTH))
        yield Group(codes, d * odd(block.scales.bits(4 * g, 4)))


@unpacks("IQ2_S", zero=ZERO, top=127, stride=4, group_size=16, slow_to_unpack=True)
def iq2_s(block: Block) -> Iterator[Group]:
    d = block.d / 8
    for g in range(16):
        indices = byte_pair(block.qs, g) | halves(block.qh[g // 8], 4 * (g % 8), 2) << 8
        codes = iq2_codes("IQ2_S", indices, byte_pair(block.qs, 16 + g))
        yield Group(codes, d * odd(block.scales.bits(4 * g, 4)))


@unpacks("IQ3_XXS", zero=ZERO, top=127, stride=2, slow_to_unpack=True)
def iq3_xxs(block: Block) -> Iterator[Group]:
    d = block.d / 4
    for g in range(8):
        signs_and_s = block.qs[16 + g]
        pairs = [with_parity(halves(signs_and_s, 14 * i, 7)) for i in range(2)]
        signs = [byte for pair in pairs for byte in (pair & 0xFF, pair >> 16)]
        codes = [iq3_codes("IQ3_XXS", byte_pair(block.qs, 4 * g + i), signs[i]) for i in range(4)]
        yield Group(stack(codes), d * odd(signs_and_s >> 28))


@unpacks("IQ3_S", zero=ZERO, top=127, stride=2, slow_to_unpack=True)
def iq3_s(block: Block) -> Iterator[Group]:
    d = block.d
    for g in range(8):
        codes = []
        for i in range(4 * g, 4 * g + 4):
            indices = byte_pair(block.qs, i) | halves(block.qh[i // 16], 2 * (i % 16), 1) << 8
            codes.append(iq3_codes("IQ3_S", indices, block.signs.bits(8 * i, 8)))
        yield Group(stack(codes), d * odd(block.scales.bits(4 * g, 4)))


@unpacks("IQ1_S", zero=9, top=18, stride=4, slow_to_unpack=True)
def iq1_s(block: Block) -> Iterator[Group]:
    d = block.d / 8
    for g in range(8):
        qh = block.qh.bits(16 * g, 16)
        upwards = (qh >> 15) - 1 & each_byte(2)
        indices = [byte_pair(block.qs, 2 * g + i) | halves(qh, 6 * i, 3) << 8 for i in range(2)]
        yield Group(stack([iq1_codes(pair, upwards) for pair in indices]), d * odd(qh >> 12 & 7))


@unpacks("IQ1_M", zero=9, top=18, stride=4, group_size=16, slow_to_unpack=True)
def iq1_m(block: Block) -> Iterator[Group]:
    quarters = [block.scales.bits(16 * i + 12, 4) << 4 * i for i in range(4)]
    d = from_half((quarters[0] | quarters[1] | quarters[2] | quarters[3]).astype(np.uint16)) / 8
    for g in range(16):
        qh = halves(block.qh[g // 4], 8 * (g % 4), 4)
        upwards = spread((qh ^ 8 * BOTH) >> 2 & 2 * BOTH, [(8, each_byte(2))])
        codes = iq1_codes(byte_pair(block.qs, g) | (qh & 7 * BOTH) << 8, upwards)
        yield Group(codes, d * odd(block.scales.bits(16 * (g // 4) + 3 * (g % 4), 3)))
