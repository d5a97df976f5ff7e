"""The dot product of signed codes with 16-bit integers, for attention, where 8 bits would be too coarse.

A run of 32 numbers is multiplied in 8 steps. Step j takes the numbers j, j + 8, j + 16 and j + 24, since
packing those together needs no shuffle. They fill two words. With Arm's `sdot` one word has their high bytes
and one their low bytes, and each goes through `dot`. Elsewhere a word has two of the numbers.
"""

import operator
from collections.abc import Iterable
from functools import reduce

import numpy as np

from refllm.backends.cpu.simd.array import Array
from refllm.backends.cpu.simd.dot import HAS_SDOT, dot, words_for_dot
from refllm.backends.cpu.simd.memory import pin, store
from refllm.backends.cpu.simd.tier import HAS_AVX2, HAS_AVX512
from refllm.backends.cpu.simd.vector import Vec, broadcast, full, instruction, stack

STEPS = 8
RUN_WORDS = 2 * STEPS
LARGEST_INT16 = 127 * 256  # so that the high byte fits an int8 when it is rounded


def store_for_dot16(out: Array, start: int, x: Vec) -> None:
    """Write a run of int32, of magnitudes up to LARGEST_INT16, in the form that `dot16` reads."""
    if HAS_SDOT:
        planes = stack([x + 128 >> 8, x]) & 0xFF
        quarters = (planes.take(range(STEPS * i, STEPS * (i + 1))) << 8 * i for i in range(4))
        store(out, start, reduce(operator.or_, quarters))
    else:
        store(out, start, x.take(range(RUN_WORDS)) & 0xFFFF | x.take(range(RUN_WORDS, 2 * RUN_WORDS)) << 16)


def dot16(codes: Iterable[Vec], bits: int, runs: list[Array]) -> Vec:
    """The exact sum of code * x, for each run and lane: int32 [runs, LANES].

    `codes` has a vector for each step, whose lanes have four bytes. A code is the top `bits` of a byte.
    """
    total = full(len(runs), 0, np.int32)
    if HAS_SDOT:
        signed = stack(list(codes)).view(np.int8) >> 8 - bits
        unsigned = signed.view(np.uint32) ^ 0x80808080  # as `dot` takes them; it flips the bits back
        high = dot(total, unsigned, words_for_dot(runs, 0, STEPS), 255)
        return dot(high << 8, unsigned, words_for_dot(runs, STEPS, STEPS), 255)
    for step, code in enumerate(codes):
        for word, pairs in ((step, code.view(np.int16) << 8), (STEPS + step, code.view(np.int16))):
            widened = (pairs >> 16 - bits).view(np.int32)
            sums = (_add_pairs(old, widened, run.scalar(word)) for old, run in zip(total, runs, strict=True))
            total = stack([pin(new) for new in sums])  # or additions are put off, and registers run out
    return total


def _add_pairs(total: Vec, a: Vec, b: Vec) -> Vec:
    """total + the products of the two int16 halves of each lane."""
    a, b = (operand.view(np.int16) for operand in broadcast(a, b))
    if HAS_AVX2:
        name = "llvm.x86.avx512.pmaddw.d.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.wd"
        return total + instruction(name, np.int32, a, b)
    for half in (range(0, a.lanes, 2), range(1, a.lanes, 2)):
        total += a.take(half).astype(np.int32) * b.take(half).astype(np.int32)
    return total
