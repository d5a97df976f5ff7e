"""IQ4_NL, IQ4_XS, MXFP4 and NVFP4: a byte shuffle turns each 4-bit code into its value."""

from collections.abc import Iterator

import numpy as np

from refllm.backends.cpu.formats.layout import Block, Group, unpacks
from refllm.backends.cpu.formats.linear import nibbles
from refllm.backends.cpu.simd import dot_zero, from_half, full, look_up_bytes, where
from refllm.backends.cpu.simd.dot import SIGN_BITS
from refllm.backends.cpu.simd.vector import LazyVec
from refllm.quant.grids import FP4_VALUES, IQ4_NL_VALUES

IQ4_CODES = IQ4_NL_VALUES.astype(int) + 128
FP4_CODES = FP4_VALUES + 16


def looked_up(table: np.ndarray, words: LazyVec) -> LazyVec:
    if dot_zero(128, table.max()) == 0:  # the product wants signed bytes, so let it cancel this flip
        return nibbles(words).map(lambda indices: look_up_bytes(table - 128, indices) ^ SIGN_BITS)
    return nibbles(words).map(lambda indices: look_up_bytes(table, indices))


@unpacks("IQ4_NL", zero_point=128, max_code=255)
def iq4_nl(block: Block) -> Iterator[Group]:
    yield Group(looked_up(IQ4_CODES, block.qs), block.d)


@unpacks("IQ4_XS", zero_point=128, max_code=255, long_loop=True)
def iq4_xs(block: Block) -> Iterator[Group]:
    d = block.d
    high = block.scales_h
    for g in range(8):
        s = block.scales_l.bits(4 * g, 4) | (high >> 2 * g & 3) << 4
        yield Group(looked_up(IQ4_CODES, block.qs.part(4 * g, 4)), d * (s.view(np.int32) - 32))


@unpacks("MXFP4", zero_point=16, max_code=28)
def mxfp4(block: Block) -> Iterator[Group]:
    e = block.e
    subnormal = full(1, 1 << 21, np.uint32) << (e & 1)
    power_of_two = where(e < 2, subnormal, e - 1 << 23).view(np.float32)
    yield Group(looked_up(FP4_CODES, block.qs), power_of_two)


@unpacks("NVFP4", zero_point=16, max_code=28, group_size=16)
def nvfp4(block: Block) -> Iterator[Group]:
    for g in range(4):
        byte = block.d.bits(8 * g, 8)
        half = where(byte.equals(0x7F), 0, (byte & 0x7F) << 7).astype(np.uint16)  # as for F8_E4M3
        yield Group(looked_up(FP4_CODES, block.qs.part(2 * g, 2)), from_half(half) * 128.0)
