"""IQ1, IQ2 and IQ3: each lane looks up two entries of the codebook (grid), one in each 16-bit half.

An entry is a run of 8 or 4 weights. A grid has few distinct values, so a run fits in 16 bits as their
ranks: 8 of 2 bits, or 4 of 4 bits. A byte shuffle then turns a rank and a sign into a code.

The look-ups take most of the time, so each format has two routines: one that converts a block's indices to
ranks, and one that unpacks those. Where memory allows, the first runs only once, at load.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from refllm.backends.cpu.formats.converted import Convert, converts
from refllm.backends.cpu.formats.layout import Block, Group, WordField, each_byte, plane, unpack_codes
from refllm.backends.cpu.simd import LANES, Vec, from_half, look_up_bytes, look_up_pairs, stack
from refllm.quant.bits import HALF
from refllm.quant.grids import grid

# Reading these from the grids would slow every start. IQ3_XXS's is halved, as smaller codes multiply faster.
LARGEST = {"IQ2_XXS": 43, "IQ2_XS": 43, "IQ2_S": 43, "IQ3_XXS": 62 // 2, "IQ3_S": 15}
IQ1: dict[str, Any] = {"zero_point": 9, "max_code": 18, "stride": 4}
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


def runs(name: str, indices: Iterable[Vec]) -> Vec:
    return stack(list(look_up_pairs(ranked(name)[0], indices)))


def code_range(name: str) -> dict[str, Any]:
    return {"zero_point": LARGEST[name], "max_code": 2 * LARGEST[name]}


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
    magnitudes = np.resize(ranked(name)[1] * LARGEST[name] // ranked(name)[1].max(), 8)
    table = LARGEST[name] + np.concatenate([magnitudes, -magnitudes])
    return look_up_bytes(table, unpack_codes(ranks_and_signs, 4))


def two_signs(nibbles: Vec, first: int, second: int) -> Vec:
    """Whether each byte has a bit of these two masks, in the places where `signed_codes` wants signs."""
    return look_up_bytes((NIBBLES & first > 0) << 3 | (NIBBLES & second > 0) << 7, nibbles)


def odd(s: Vec) -> Vec:
    return 2 * s + 1


def top_nibbles(words: Iterable[Vec]) -> Vec:
    """One word of scales, from the top of eight."""
    return reduce(operator.or_, (word >> 28 << 4 * g for g, word in enumerate(words)))


def two_to_a_word(signs: list[Vec]) -> Vec:
    return stack([low | high << 4 for low, high in zip(signs[::2], signs[1::2], strict=True)])


def unpack_iq2(name: str, parts: int, block: Block) -> Iterator[Group]:
    """A word of ranks is 16 weights, and `parts` of them share a scale. A byte has 4 ranks, or 8 signs."""

    def codes(index: int) -> Vec:
        ranks = block.ranks[index]
        signs = plane(block.signs[index // 2], 4, index % 2)
        evens = signed_codes(name, ranks & each_byte(0x33) | two_signs(signs, 0b0001, 0b0100))
        odds = signed_codes(name, ranks >> 2 & each_byte(0x33) | two_signs(signs, 0b0010, 0b1000))
        return stack([evens[0], odds[0], evens[1], odds[1]])

    d = block.d / 8
    for g in range(16 // parts):
        yield Group(stack([codes(parts * g + i) for i in range(parts)]), d * odd(block.scales.bits(4 * g, 4)))


def iq2(name: str, group_size: int) -> Callable[[Convert], Convert]:
    fields = {"d": HALF, "scales": 128 // group_size, "signs": 32, "ranks": 64}
    unpack = partial(unpack_iq2, name, group_size // 16)
    return converts(
        name,
        unpack,
        fields,
        stride=4,
        group_size=group_size,
        long_loop=True,
        slow_to_unpack=True,
        **code_range(name),
    )


@iq2("IQ2_XXS", group_size=32)
def iq2_xxs(block: Block) -> dict[str, Vec]:
    ranks = runs("IQ2_XXS", (byte_pair(block.qs, 4 * g + i) for g in range(8) for i in (0, 1)))
    signs = [with_parity(halves(word, i, 7)) for word in block.qs[1::2] for i in (0, 14)]
    return {"ranks": ranks, "signs": two_to_a_word(signs), "scales": top_nibbles(block.qs[1::2])}


@iq2("IQ2_XS", group_size=16)
def iq2_xs(block: Block) -> dict[str, Vec]:
    ranks = runs("IQ2_XS", block.qs[:] & 511 * BOTH)
    return {"ranks": ranks, "signs": two_to_a_word(list(with_parity(block.qs[:] >> 9 & 127 * BOTH)))}


@iq2("IQ2_S", group_size=16)
def iq2_s(block: Block) -> dict[str, Vec]:
    indices = (byte_pair(block.qs, g) | halves(block.qh[g // 8], 4 * (g % 8), 2) << 8 for g in range(16))
    signs = [in_nibbles(byte_pair(block.qs, 16 + g)) for g in range(16)]
    return {"ranks": runs("IQ2_S", indices), "signs": two_to_a_word(signs)}


def unpack_iq3(name: str, unit: float, block: Block) -> Iterator[Group]:
    d = block.d * unit
    for g in range(8):
        yield Group(signed_codes(name, block.ranks[4 * g : 4 * g + 4]), d * odd(block.scales.bits(4 * g, 4)))


def iq3(name: str, unit: float) -> Callable[[Convert], Convert]:
    fields = {"d": HALF, "scales": 4, "ranks": 128}
    return converts(
        name, partial(unpack_iq3, name, unit), fields, stride=2, slow_to_unpack=True, **code_range(name)
    )


def with_signs(ranks: Vec, signs: Iterable[Vec]) -> Vec:
    """A word of signs goes with two of ranks. Each byte has two ranks, or four signs."""
    pairs = stack([bytes_of(word, [i, i, i + 1, i + 1]) for word in signs for i in (0, 2)]) & 0x0C03 * BOTH
    return ranks | two_signs(pairs, 0b0101, 0b1010)


@iq3("IQ3_XXS", unit=1 / 2)  # its grid is halved
def iq3_xxs(block: Block) -> dict[str, Vec]:
    ranks = runs("IQ3_XXS", (byte_pair(block.qs, i) for i in range(32)))
    signs = (with_parity(halves(word, i, 7)) for word in block.qs[16:] for i in (0, 14))
    return {"ranks": with_signs(ranks, signs), "scales": top_nibbles(block.qs[16:])}


@iq3("IQ3_S", unit=1)
def iq3_s(block: Block) -> dict[str, Vec]:
    indices = (byte_pair(block.qs, i) | halves(block.qh[i // 16], 2 * (i % 16), 1) << 8 for i in range(32))
    signs = (in_nibbles(byte_pair(block.signs, i)) for i in range(16))
    return {"ranks": with_signs(runs("IQ3_S", indices), signs)}


def iq1_codes(ranks: Vec, upwards: Vec) -> Vec:
    """Weights in eighths, counted from -9: a rank is worth 8, and the shift of ±1/8 is 2 or 0."""
    return unpack_codes(ranks, 2, to=3) | upwards


def unpack_iq1_s(block: Block) -> Iterator[Group]:
    d = block.d / 8
    for g in range(8):
        qh = block.qh.bits(16 * g, 16)
        upwards = (qh >> 15) - 1 & each_byte(2)
        yield Group(iq1_codes(block.ranks[2 * g : 2 * g + 2], upwards), d * odd(qh >> 12 & 7))


@converts("IQ1_S", unpack_iq1_s, {"d": HALF, "qh": 16, "ranks": 64}, **IQ1)
def iq1_s(block: Block) -> dict[str, Vec]:
    high_bits = (halves(block.qh[i // 4], 16 * (i // 2 % 2) + 6 * (i % 2), 3) for i in range(16))
    return {"ranks": runs("IQ1_S", (byte_pair(block.qs, i) | high << 8 for i, high in enumerate(high_bits)))}


def qh_byte(block: Block, g: int) -> Vec:
    """In all four bytes."""
    return bytes_of(block.qh[g // 4], [g % 4] * 4)


def unpack_iq1_m(block: Block) -> Iterator[Group]:
    quarters = [block.scales.bits(16 * i + 12, 4) << 4 * i for i in range(4)]
    d = from_half(reduce(operator.or_, quarters).astype(np.uint16)) / 8
    for g in range(16):
        upwards = ((qh_byte(block, g) & 0x80800808).view(np.uint8).equals(0).astype(np.uint8) * 2).view(
            np.uint32
        )
        s = block.scales.bits(16 * (g // 4) + 3 * (g % 4), 3)
        yield Group(iq1_codes(block.ranks[g], upwards), d * odd(s))


@converts("IQ1_M", unpack_iq1_m, {"scales": 8, "qh": 16, "ranks": 64}, group_size=16, long_loop=True, **IQ1)
def iq1_m(block: Block) -> dict[str, Vec]:
    high_bits = (qh_byte(block, g) & 0x0700 | qh_byte(block, g) >> 4 & 0x07000000 for g in range(16))
    return {"ranks": runs("IQ1_S", (byte_pair(block.qs, g) | high for g, high in enumerate(high_bits)))}
