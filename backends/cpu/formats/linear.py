"""Q8_0, Q4_0, Q4_1, Q5_0 and Q5_1: a block is one group."""

from collections.abc import Iterator

from refllm.backends.cpu.formats.layout import Block, Group, each_byte, plane, unpacks
from refllm.backends.cpu.simd import Vec, stack


def nibbles(words: Vec) -> Vec:
    """The low halves of the bytes, then the high halves."""
    return stack([plane(words, 4, 0), plane(words, 4, 1)])


def five_bit_codes(block: Block) -> Vec:
    # The product holds four copies of four bits, 7 places apart, which puts a different bit in each byte.
    high = [block.qh.bits(4 * word, 4) * 0x02040810 & each_byte(0x10) for word in range(8)]
    return nibbles(block.qs[:]) | stack(high)


@unpacks("Q8_0", zero_point=128, max_code=255)
def q8_0(block: Block) -> Iterator[Group]:
    yield Group(block.qs[:] ^ each_byte(0x80), block.d)  # flipping the sign bit adds 128


@unpacks("Q4_0", zero_point=8, max_code=15)
def q4_0(block: Block) -> Iterator[Group]:
    yield Group(nibbles(block.qs[:]), block.d)


@unpacks("Q4_1", max_code=15, has_offset=True)
def q4_1(block: Block) -> Iterator[Group]:
    yield Group(nibbles(block.qs[:]), block.d, block.m)


@unpacks("Q5_0", zero_point=16, max_code=31)
def q5_0(block: Block) -> Iterator[Group]:
    yield Group(five_bit_codes(block), block.d)


@unpacks("Q5_1", max_code=31, has_offset=True)
def q5_1(block: Block) -> Iterator[Group]:
    yield Group(five_bit_codes(block), block.d, block.m)
