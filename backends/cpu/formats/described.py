"""Formats with no routine here, such as a user's own, that say how a block splits into codes and scales.

At load, such a tensor is transcoded into a plain format of the same codes: float32 scales, and then codes of
1, 2, 4 or 8 bits. One routine unpacks all of those, so the weights stay small and get the shared kernels.
"""

import hashlib
import math
from collections.abc import Iterator
from functools import cache

import numpy as np

from refllm.backends.cpu.formats.layout import GROUP, Block, Group, add_layout, plane
from refllm.backends.cpu.simd import dot_zero, look_up_bytes, stack
from refllm.errors import InvalidInputError
from refllm.quant import Format, PackedTensor
from refllm.quant.bits import layout, make_blocks, pack, per_group, unpack

_CHUNK = 2**18  # weights at a time


def transcode(tensor: PackedTensor) -> PackedTensor | None:
    """The same weights in a format that has a layout; None if the description does not allow it."""
    format = tensor.format
    if format.codes is None or format.codes.split is None or not tensor.data.size:
        return None
    blocks = tensor.blocks.reshape(-1)
    _, scales, *offsets = format.codes.split(blocks[:1])
    group_size = format.block_size // scales.size
    if (group_size != 16 and group_size % GROUP) or tensor.shape[-1] % GROUP:
        return None
    levels = np.array(format.codes.levels)
    plain = _plain_format(tuple(levels.tolist()), group_size, bool(offsets))
    bits = _code_bits(len(levels))
    stored = np.arange(len(levels)) if bits < 8 else levels + 128  # a byte is its own level

    result = PackedTensor(plain, tensor.shape, np.empty(plain.nbytes(tensor.shape), np.uint8), tensor.name)
    step = math.lcm(format.block_size, plain.block_size)
    step *= max(1, _CHUNK // step)
    for start in range(0, len(blocks) * format.block_size, step):
        part = blocks[start // format.block_size : (start + step) // format.block_size]
        codes, *floats = format.codes.split(part)
        codes = stored.astype(np.uint8)[codes].reshape(-1, plain.block_size)
        numbers = np.hstack([np.reshape(each, (len(codes), -1)) for each in floats])
        made = make_blocks(plain.block, scales=numbers, codes=pack(codes, bits, run=4 * bits).view("<u4"))
        if start == 0:
            _check_same(format, part, plain.decode(made))
        result.blocks.reshape(-1)[start // plain.block_size :][: len(made)] = made
    tensor.release(0, len(tensor.data))
    return result


def _check_same(format: Format, blocks: np.ndarray, transcoded: np.ndarray) -> None:
    weights = format.decode(blocks).ravel()
    if np.abs(transcoded.ravel() - weights).max() > 1e-5 * np.abs(weights).max():
        raise InvalidInputError(f"{format.name}'s `split` and `decode` give different weights")


def _code_bits(n_levels: int) -> int:
    return next(bits for bits in (1, 2, 4, 8) if n_levels <= 2**bits)


@cache
def _plain_format(levels: tuple[int, ...], group_size: int, has_offset: bool) -> Format:
    """Each 32 codes fill `bits` words, in runs, so that a bit plane of those words is consecutive codes."""
    bits = _code_bits(len(levels))
    block_size = max(group_size, GROUP)
    n_scales = block_size // group_size
    block = layout(scales=("<f4", (n_scales * (1 + has_offset),)), codes=("<u4", (block_size * bits // 32,)))
    table = np.array(levels if bits < 8 else range(-128, 128))  # the level of each stored code
    # The kernels multiply unsigned bytes: level + zero_point.
    zero_point = max(0, -int(table.min()))
    max_code = int(table.max()) + zero_point
    needs_table = not np.array_equal(table + zero_point, np.arange(len(table)))
    kernel_group = min(group_size, GROUP)

    def decode(blocks: np.ndarray) -> np.ndarray:
        codes = unpack(np.ascontiguousarray(blocks["codes"]).view(np.uint8), bits, run=4 * bits)
        mins = -blocks["scales"][:, n_scales:] if has_offset else None
        return per_group(table[codes], blocks["scales"][:, :n_scales], mins)

    def unpack_block(block: Block) -> Iterator[Group]:
        for start in range(0, block_size, GROUP):
            words = block.codes[start * bits // 32 : (start + GROUP) * bits // 32]
            codes = words if bits == 8 else stack([plane(words, bits, index) for index in range(8 // bits)])
            if needs_table:
                codes = look_up_bytes(np.resize(table + zero_point, 16), codes)
            for first in range(0, GROUP, kernel_group):
                index = (start + first) // group_size
                scale = block.scales[index].view(np.float32)
                offset = None
                if has_offset:  # the kernels then subtract no zero point, so the offset does
                    stored = block.scales[n_scales + index].view(np.float32)
                    offset = stored - scale * float(dot_zero(zero_point, max_code))
                yield Group(codes[first // 4 : (first + kernel_group) // 4], scale, offset)

    # Compiled kernels are cached under the name, so it must say everything that they depend on.
    name = f"plain_{hashlib.sha256(repr((table.tolist(), group_size, has_offset)).encode()).hexdigest()[:12]}"
    format = Format(name, 0, block_size, block, decode)
    add_layout(
        format,
        unpack_block,
        zero_point=zero_point,
        max_code=max_code,
        group_size=kernel_group,
        has_offset=has_offset,
    )
    return format
