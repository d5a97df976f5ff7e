"""Float formats: widen each weight to float32."""

from collections.abc import Iterator

import numpy as np

from refllm.backends.cpu.formats.layout import Block, unpacks
from refllm.backends.cpu.simd import Vec, from_half, where


@unpacks("F32")
def f32(block: Block) -> Iterator[Vec]:
    for bits in block.values:
        yield bits.view(np.float32)


@unpacks("F16")
def f16(block: Block) -> Iterator[Vec]:
    yield from map(from_half, block.values)


@unpacks("BF16")
def bf16(block: Block) -> Iterator[Vec]:
    for bits in block.values:
        yield (bits.astype(np.uint32) << 16).view(np.float32)


@unpacks("F8_E4M3")
def f8_e4m3(block: Block) -> Iterator[Vec]:
    for byte in block.values:
        # Shifted into place, the bits spell a float16 that is 256 times too small, subnormals included.
        half = byte.view(np.int8).astype(np.int16) << 7 & ~0x4000
        yield from_half(where((half & 0x3F80).equals(0x3F80), 0x7E00, half).view(np.uint16)) * 256.0
