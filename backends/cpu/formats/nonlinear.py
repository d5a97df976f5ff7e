"""IQ4_NL, IQ4_XS, MXFP4 and NVFP4: a byte shuffle turns each 4-bit code into its value."""

from collections.abc import Iterator

import numpy as np

from refllm.backends.cpu.formats.layout import Block, Group, unpacks
from refllm.backends.cpu.formats.linear import nibbles
from refllm.backends.cpu.simd import from_half, full, look_up_bytes, where
from refllm.quant.grids import FP4_VALUES, IQ4_NL_VALUES

IQ4_CODES = IQ4_NL_VALUES.astype(int) + 128
FP4_CODES = FP4_VALUES + 16


@unpacks("IQ4_NL", zero_point=128, max_code=255)
def iq4_nl(block: Block) -> Iterator[Group]:
    yield Group(look_up_bytes(IQ4_CODES, nibbles(block.qs[:])), block.d)


@unpacks("IQ4_XS", zero_point=128, max_code=255)
def iq4_xs(block: Block) -> Iterator[Group]:
    d = block.d
    high = block.scales_h
    for g in range(8):
        s = block.scales_l.bits(4 * g, 4) | (high >> 2 * g & 3) << 4
        yield Group(
            look_up_bytes(IQ4_CODES, nibbles(block.qs[4 * g : 4 * g + 4])), d * (s.view(np.int32) - 32)
        )


@unpacks("MXFP4", zero_point=16, max_code=28)
def mxfp4(block: Block) -> Iterator[Group]:
    e = block.e
    subnormal = full(1, 1 << 21, np.uint32) << (e & 1)
    power_of_two = where(e < 2, subnormal, e - 1 << 23).view(np.float32)
    yield Group(look_up_bytes(FP4_CODES, nibbles(block.qs[:])), power_of_two)


@unpacks("NVFP4", zero_point=16, max_code=28, group_size=16)
def nvfp4(block: Block) -> Iterator[Group]:
    for g in range(4):
        byte = block.d.bits(8 * g, 8)
        half = where(byte.equals(0x7F), 0, (byte & 0x7F) << 7).astype(np.uint16)  # as for F8_E4M3
        yield Group(look_up_bytes(FP4_CODES, nibbles(block.qs[2 * g : 2 * g + 2])), from_half(half) * 128.0)
