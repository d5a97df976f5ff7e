"""IQ1, IQ2 and IQ3: each lane looks up two entries of the codebook (grid), one in each 16-bit half.

An entry is a run of 8 or 4 weights. A grid has few distinct values, so a run fits in 16 bits as their
ranks: 8 of 2 bits, or 4 of 4 bits. A byte shuffle then turns a rank and a sign into a code.
"""

from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np

from refllm.backends.cpu.formats.layout import Block, Group, WordField, each_byte, unpack_codes, unpacks
from refllm.backends.cpu.simd import LANES, Vec, from_half, look_up_bytes, look_up_pairs, stack
from refllm.quant.grids import grid

ZERO = 64  # no grid has a larger magnitude
BOTH = 0x00010001  # times a number, that number in both halves
NIBBLES = np.arange(16)
PARITY = np.array([nibble.bit_count() % 2 for nibble in range(16)])


@cache
def ranked(name: str) -> tuple[np.ndarray, np.ndarray]:
    """A grid's runs as packed ranks, and the value of each rank."""
    values, ranks = np.unique(grid(name), return_inverse=True)
    ranks = ranks.reshape(grid(name).shape)
    shifts = np.arange(0, 16, 16 // grid(name).shape[1])
    return (ranks << shifts).sum(axis=1).astype(np.uint16), values.astype(int)


def runs(name: str, indices: Iterable[Vec]) -> Iterator[Vec]:
    return look_up_pairs(ranked(name)[0], indices)


def halves(word: Vec, start: int, bits: int) -> Vec:
    """Two neighbouring fields of a word, one in each half."""
    pair = word >> start
    mask = 2**bits - 1
    return pair & mask | pair << 16 - bits & mask << 16


def bytes_of(word: Vec, order: list[int]) -> Vec:
    """These four bytes of each lane."""
    return word.view(np.uint8).take([4 * lane + i for lane in range(LANES) for i in order]).view(np.uint32)


def byte_pair(field: WordField, index: int) -> Vec:
    first = 2 * (index % 2)
    return bytes_of(field[index // 2], [first, first, first + 1, first + 1]) & 0xFF * BOTH


def in_nibbles(byte_in_each_half: Vec) -> Vec:
    return (byte_in_each_half | byte_in_each_half << 4) & each_byte(0x0F)


def with_parity(seven_bits: Vec) -> Vec:
    """The signs of both halves as nibbles, with the eighth that makes the number of minus signs even."""
    nibbles = in_nibbles(seven_bits)
    parity = look_up_bytes(PARITY << 3, (nibbles ^ nibbles << 8) & 0x0F00 * BOTH)
    return nibbles | parity


def signed_codes(name: str, ranks_and_signs: Vec) -> Vec:
    """Codes for nibbles that hold a rank in bits 0 to 2 and a sign in bit 3."""
    magnitudes = np.resize(ranked(name)[1], 8)
    return look_up_bytes(ZERO + np.concatenate([magnitudes, -magnitudes]), unpack_codes(ranks_and_signs, 4))


def two_signs(nibbles: Vec, first: int, second: int) -> Vec:
    """Whether each byte has a bit of these two masks, in the places where `signed_codes` wants signs."""
    return look_up_bytes((NIBBLES & first > 0) << 3 | (NIBBLES & second > 0) << 7, nibbles)


def iq2_codes(name: str, ranks: Vec, signs: Vec) -> Vec:
    """16 weights from two runs of 8. Each byte has four ranks, or four signs."""
    evens = signed_codes(name, ranks & each_byte(0x33) | two_signs(signs, 0b0001, 0b0100))
    odds = signed_codes(name, ranks >> 2 & each_byte(0x33) | two_signs(signs, 0b0010, 0b1000))
    return stack([evens[0], odds[0], evens[1], odds[1]])


def iq3_codes(name: str, ranks: Iterator[Vec], signs: Vec) -> Vec:
    """16 weights from the next four runs of 4. Each byte has two ranks, or four signs."""
    pairs = (bytes_of(signs, [i, i, i + 1, i + 1]) & 0x0C03 * BOTH for i in (0, 2))
    return stack([signed_codes(name, next(ranks) | two_signs(pair, 0b0101, 0b1010)) for pair in pairs])


def iq1_codes(ranks: Vec, upwards: Vec) -> Vec:
    """16 weights in eighths, counted from -9: a rank is worth 8, and the shift of ±1/8 is 2 or 0."""
    return unpack_codes(ranks, 2, to=3) | upwards


def odd(s: Vec) -> Vec:
    return 2 * s + 1


@unpacks("IQ2_XXS", zero_point=ZERO, max_code=127, stride=4, slow_to_unpack=True)
def iq2_xxs(block: Block) -> Iterator[Group]:
    d = block.d / 8
    ranks = runs("IQ2_XXS", (byte_pair(block.qs, 4 * g + i) for g in range(8) for i in (0, 1)))
    for g in range(8):
        signs_and_s = block.qs[2 * g + 1]
        codes = [iq2_codes("IQ2_XXS", next(ranks), with_parity(halves(signs_and_s, i, 7))) for i in (0, 14)]
        yield Group(stack(codes), d * odd(signs_and_s >> 28))


@unpacks("IQ2_XS", zero_point=ZERO, max_code=127, stride=4, group_size=16, slow_to_unpack=True)
def iq2_xs(block: Block) -> Iterator[Group]:
    d = block.d / 8
    for g, ranks in enumerate(runs("IQ2_XS", (word & 511 * BOTH for word in block.qs))):
        codes = iq2_codes("IQ2_XS", ranks, with_parity(block.qs[g] >> 9 & 127 * BOTH))
        yield Group(codes, d * odd(block.scales.bits(4 * g, 4)))


@unpacks("IQ2_S", zero_point=ZERO, max_code=127, stride=4, group_size=16, slow_to_unpack=True)
def iq2_s(block: Block) -> Iterator[Group]:
    d = block.d / 8
    indices = (byte_pair(block.qs, g) | halves(block.qh[g // 8], 4 * (g % 8), 2) << 8 for g in range(16))
    for g, ranks in enumerate(runs("IQ2_S", indices)):
        codes = iq2_codes("IQ2_S", ranks, in_nibbles(byte_pair(block.qs, 16 + g)))
        yield Group(codes, d * odd(block.scales.bits(4 * g, 4)))


@unpacks("IQ3_XXS", zero_point=ZERO, max_code=127, stride=2, slow_to_unpack=True)
def iq3_xxs(block: Block) -> Iterator[Group]:
    d = block.d / 4
    ranks = runs("IQ3_XXS", (byte_pair(block.qs, i) for i in range(32)))
    for g in range(8):
        signs_and_s = block.qs[16 + g]
        codes = [iq3_codes("IQ3_XXS", ranks, with_parity(halves(signs_and_s, i, 7))) for i in (0, 14)]
        yield Group(stack(codes), d * odd(signs_and_s >> 28))


@unpacks("IQ3_S", zero_point=ZERO, max_code=127, stride=2, slow_to_unpack=True)
def iq3_s(block: Block) -> Iterator[Group]:
    indices = (byte_pair(block.qs, i) | halves(block.qh[i // 16], 2 * (i % 16), 1) << 8 for i in range(32))
    d = block.d
    ranks = runs("IQ3_S", indices)
    for g in range(8):
        codes = [iq3_codes("IQ3_S", ranks, in_nibbles(byte_pair(block.signs, 2 * g + i))) for i in (0, 1)]
        yield Group(stack(codes), d * odd(block.scales.bits(4 * g, 4)))


@unpacks("IQ1_S", zero_point=9, max_code=18, stride=4, slow_to_unpack=True)
def iq1_s(block: Block) -> Iterator[Group]:
    high_bits = (halves(block.qh[i // 4], 16 * (i // 2 % 2) + 6 * (i % 2), 3) for i in range(16))
    indices = (byte_pair(block.qs, i) | high << 8 for i, high in enumerate(high_bits))
    d = block.d / 8
    ranks = runs("IQ1_S", indices)
    for g in range(8):
        qh = block.qh.bits(16 * g, 16)
        upwards = (qh >> 15) - 1 & each_byte(2)
        yield Group(stack([iq1_codes(next(ranks), upwards) for _ in range(2)]), d * odd(qh >> 12 & 7))


@unpacks("IQ1_M", zero_point=9, max_code=18, stride=4, group_size=16, slow_to_unpack=True)
def iq1_m(block: Block) -> Iterator[Group]:
    def qh(g: int) -> Vec:
        return bytes_of(block.qh[g // 4], [g % 4] * 4)

    quarters = [block.scales.bits(16 * i + 12, 4) << 4 * i for i in range(4)]
    d = from_half((quarters[0] | quarters[1] | quarters[2] | quarters[3]).astype(np.uint16)) / 8
    indices = (byte_pair(block.qs, g) | qh(g) & 0x0700 | qh(g) >> 4 & 0x07000000 for g in range(16))
    for g, ranks in enumerate(runs("IQ1_S", indices)):
        upwards = ((qh(g) & 0x80800808).view(np.uint8).equals(0).astype(np.uint8) * 2).view(np.uint32)
        yield Group(iq1_codes(ranks, upwards), d * odd(block.scales.bits(16 * (g // 4) + 3 * (g % 4), 3)))
