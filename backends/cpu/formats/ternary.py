"""Q1_0, the Q2_0 family, TQ2_0 and TQ1_0: one scale for the whole block."""

from collections.abc import Iterator

import numpy as np

from refllm.backends.cpu.formats.converted import converts
from refllm.backends.cpu.formats.k_quants import in_runs
from refllm.backends.cpu.formats.layout import Block, Group, WordField, unpack_codes, unpacks
from refllm.backends.cpu.simd import Vec, stack
from refllm.backends.cpu.simd.tables import BY_BYTE, HAS_SUM_TABLES
from refllm.backends.cpu.simd.vector import regroup
from refllm.quant.bits import HALF


@unpacks("Q1_0", zero_point=1, max_code=2, stride=8)
def q1_0(block: Block) -> Iterator[Group]:
    d = block.d
    for word in block.qs:
        yield Group(unpack_codes(word, 1, to=1), d)


def reordered(words: WordField, order: np.ndarray) -> Iterator[Vec]:
    """The words, with the bytes of each two put in this order."""
    for first in range(0, len(words), 2):
        yield from regroup(words[first : first + 2].view(np.uint8), order).view(np.uint32)


def unpack_by_byte(block: Block) -> Iterator[Group]:
    d = block.d
    for word in reordered(block.qs, np.argsort(BY_BYTE)):
        yield Group(unpack_codes(word, 1, to=1), d)


if HAS_SUM_TABLES:
    # With one stream or four, look-ups are 15% slower.
    @converts("Q1_0", unpack_by_byte, {"d": HALF, "qs": 16}, uses_tables=True, streams=2)
    def q1_0_by_byte(block: Block) -> dict[str, Vec]:
        return {"qs": stack(list(reordered(block.qs, BY_BYTE)))}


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
        thirds = (fraction > 85 - 128).astype(np.uint8) + (fraction > 170 - 128).astype(np.uint8)
        yield thirds.view(np.uint32)
        fraction = fraction * 3


@unpacks("TQ1_0", zero_point=1, max_code=2, slow_to_unpack=True)
def tq1_0(block: Block) -> Iterator[Group]:
    d = block.d
    for codes in trits(block.qs[:8], 5):
        yield Group(codes, d)
    rest = stack([*trits(block.qs[8:], 5), *trits(block.qh[:], 4)])
    for start in range(0, 24, 8):
        yield Group(rest[start : start + 8], d)


@converts("TQ1_0", tq2_0, {"qs": 64, "d": HALF})
def tq1_0_as_tq2_0(block: Block) -> dict[str, Vec]:
    codes = [group.codes[:] for group in tq1_0(block)]
    return {
        "qs": stack([codes[g] | codes[g + 1] << 2 | codes[g + 2] << 4 | codes[g + 3] << 6 for g in (0, 4)])
    }
