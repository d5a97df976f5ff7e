"""Q8_0, Q4_0, Q4_1, Q5_0 and Q5_1: a block is one group."""

from collections.abc import Iterator

from refllm.backends.cpu.formats.layout import Block, Group, each_byte, plane, unpacks
from refllm.backends.cpu.simd.dot import SIGN_BITS
from refllm.backends.cpu.simd.vector import LazyVec


def nibbles(words: LazyVec) -> LazyVec:
    """The low halves of the bytes, then the high halves."""
    return LazyVec(lambda j: plane(words[j % len(words)], 4, j // len(words)), 2 * len(words))


def five_bit_codes(block: Block) -> LazyVec:
    # The product holds four copies of four bits, 7 places apart, which puts a different bit in each byte.
    high = LazyVec(lambda j: block.qh.bits(4 * j, 4) * 0x02040810 & each_byte(0x10), 8)
    return nibbles(block.qs) | high


@unpacks("Q8_0", zero_point=128, max_code=255)
def q8_0(block: Block) -> Iterator[Group]:
    yield Group(block.qs.map(lambda word: word ^ SIGN_BITS), block.d)


@unpacks("Q4_0", zero_point=8, max_code=15)
def q4_0(block: Block) -> Iterator[Group]:
    yield Group(nibbles(block.qs), block.d)


@unpacks("Q4_1", max_code=15, has_offset=True)
def q4_1(block: Block) -> Iterator[Group]:
    yield Group(nibbles(block.qs), block.d, block.m)


@unpacks("Q5_0", zero_point=16, max_code=31)
def q5_0(block: Block) -> Iterator[Group]:
    yield Group(five_bit_codes(block), block.d)


@unpacks("Q5_1", max_code=31, has_offset=True)
def q5_1(block: Block) -> Iterator[Group]:
    yield Group(five_bit_codes(block), block.d, block.m)
