"""Q1_0, the Q2_0 family, TQ2_0 and TQ1_0: one scale for the whole block."""

from collections.abc import Iterator

import numpy as np

from refllm.backends.cpu.formats.k_quants import in_runs
from refllm.backends.cpu.formats.layout import Block, Group, unpack_codes, unpacks
from refllm.backends.cpu.simd import Vec, stack


@unpacks("Q1_0", zero_point=1, max_code=2, stride=8)
def q1_0(block: Block) -> Iterator[Group]:
    d = block.d
    for word in block.qs:
        yield Group(unpack_codes(word, 1, to=1), d)


@unpacks("Q2_0", "Q2_0_G128", "PQ2_0", zero_point=1, max_code=3, stride=4)
def q2_0(block: Block) -> Iterator[Group]:
    d = block.d
    for word in range(0, block.qs.count, 2):
        yield Group(unpack_codes(block.qs[word : word + 2], 2), d)


@unpacks("TQ2_0", zero_point=1, max_code=3)
def tq2_0(block: Block) -> Iterator[Group]:
    d = block.d
    for start in range(0, 256, 32):
        yield Group(in_runs(block.qs, 2, 32, start, 32), d)


def trits(words: Vec, count: int) -> Iterator[Vec]:
    """The base-3 digits of each byte's fraction: which third it lies in, and then the same for the rest."""
    fraction = words.view(np.int8) ^ -128  # less a half, since AVX2 compares signed bytes only
    for _ in range(count):
        yield ((fraction > 85 - 128).astype(np.uint8) + (fraction > 170 - 128).astype(np.uint8)).view(
            np.uint32
        )
        fraction = fraction * 3


@unpacks("TQ1_0", zero_point=1, max_code=2, slow_to_unpack=True)
def tq1_0(block: Block) -> Iterator[Group]:
    d = block.d
    for codes in trits(block.qs[:8], 5):
        yield Group(codes, d)
    rest = stack([*trits(block.qs[8:], 5), *trits(block.qh[:], 4)])
    for start in range(0, 24, 8):
        yield Group(rest[start : start + 8], d)
