"""x @ weight.T for every format: a thread takes a panel, and computes its LANES outputs for every token.

With few tokens the limit is memory bandwidth, and weights are unpacked in registers as they stream by. With
many it is arithmetic, so the panel is unpacked once into scratch memory and then reused from the cache.
Either way each output is one lane that adds up its groups from left to right, so the bits are the same.
"""

from typing import Any

import numpy as np

from refllm.backends.cpu.calls import kernel
from refllm.backends.cpu.formats.layout import GROUP, Block, Layout
from refllm.backends.cpu.kernels.activations import MINUS_SUM, RECORD_WORDS, SCALE
from refllm.backends.cpu.simd import (
    LANES,
    TIER,
    Array,
    Vec,
    dot,
    fma,
    full,
    load_part,
    minimum,
    prefetch,
    simd,
    stack,
    store,
    store_part,
)
from refllm.backends.cpu.simd.vector import Operand

FEW = 4 if TIER.registers == 32 else 2  # tokens per tile, while unpacking needs registers too
LOOK_AHEAD = 4096  # bytes


@simd
def zero_sums(tokens: int) -> Vec:
    return full(tokens, 0.0)


def token_rows(array: Array, first: Vec, count: int) -> list[Array]:
    """The rows of a tile. One that overhangs the batch repeats the last token, which does no harm."""
    first = full(1, first, np.int64, lanes=0)
    return [array[minimum(first + offset, array.shape[0] - 1)] for offset in range(count)]


@simd
def add_block(sums: Vec, layout: Layout, panel: Array, index: Vec, x: Array, token: Vec, stream: bool) -> Vec:
    """sums[t, r] += (block `index` of row r) . (the matching activations of token t)"""
    data, rows = panel.view(np.uint8, index * layout.block_bytes), token_rows(x, token, len(sums))
    parts = layout.unpack(Block(layout, data))
    if layout.is_float:
        if stream:
            prefetch(data, LOOK_AHEAD, layout.block_bytes)
        for k, weights in enumerate(parts):
            sums = fma(weights, stack([row.scalar(index * layout.block_size + k) for row in rows]), sums)
        return sums

    records = [row.view(np.int32, index * (layout.block_size // GROUP * RECORD_WORDS)) for row in rows]
    n_groups, lines = layout.block_size // layout.group_size, -(-layout.block_bytes // 64)
    for number, group in enumerate(parts):
        if stream:
            first, last = (lines * n // n_groups for n in (number, number + 1))
            prefetch(data, LOOK_AHEAD + 64 * first, 64 * (last - first))
        record, position = divmod(number * layout.group_size, GROUP)

        def word(offset: int, start: int = record * RECORD_WORDS) -> Vec:
            return stack([row.scalar(start + offset) for row in records])

        minus_sum = word(MINUS_SUM if layout.group_size == GROUP else MINUS_SUM + 1 + position // 16)
        activations = [word(position // 4 + j) for j in range(len(group.codes))]
        product = dot(group.codes, activations, minus_sum, layout.zero, layout.top).astype(np.float32)
        product *= group.scale
        if group.offset is not None:
            product = fma(-group.offset, full(len(sums), minus_sum, np.int32).astype(np.float32), product)
        sums = fma(product, word(SCALE).view(np.float32), sums)
    return sums


@simd
def store_sums(out: Array, token: Vec, column: Vec, sums: Vec) -> None:
    for row, values in zip(token_rows(out, token, len(sums)), sums, strict=True):
        store_part(row, column, values)


@simd
def expand_block(layout: Layout, panel: Array, index: Vec, out: Array) -> None:
    """Write a block in the form of `layout.expanded`."""
    if layout.is_float:  # never reached, but Numba compiles both sides of the branch around it
        return
    data = panel.view(np.uint8, index * layout.block_bytes)
    prefetch(data, LOOK_AHEAD, layout.block_bytes)
    blocks = out.view(np.uint8, index * (layout.block_size // GROUP * layout.expanded.block_bytes))
    parts = GROUP // layout.group_size
    for number, group in enumerate(layout.unpack(Block(layout, data))):
        block = Block(layout.expanded, blocks.view(np.uint8, number // parts * layout.expanded.block_bytes))
        part = number % parts
        store(block.codes.data, LANES * part * len(group.codes), group.codes)
        store(block.scales.data, LANES * part, group.scale)
        if group.offset is not None:
            store(block.scales.data, LANES * (parts + part), group.offset)


@simd
def copy_block(layout: Layout, row: Array, index: Operand, panel: Array, lane: Operand) -> None:
    """Move one row's block to its place in a panel."""
    for offset, unit in layout.units():
        piece = row.view(unit, index * layout.block.itemsize + offset).scalar(0)
        store(panel.view(unit, index * layout.block_bytes + LANES * offset), lane, piece)


@kernel(writes=["panels"])
def interleave(
    item: int, thread: int, layout: Any, rows: np.ndarray, panels: np.ndarray, scratch: int
) -> None:
    """Make a panel of LANES rows, in its own place or in the thread's. The last row pads the last panel."""
    panel = panels[thread if scratch else item]
    for index in range(len(panel) // layout.block_bytes):
        for lane in range(LANES):
            copy_block(layout, rows[min(item * LANES + lane, len(rows) - 1)], index, panel, lane)


@kernel(writes=["out", "expanded"])
def matmul(
    item: int,
    thread: int,
    layout: Any,
    panels: np.ndarray,
    scratch: int,
    x: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
    expanded: np.ndarray,
) -> None:
    panel, column, tokens = panels[thread if scratch else item], item * LANES, len(x)
    n_blocks = len(panel) // layout.block_bytes
    start = load_part(bias, column)  # an empty bias reads as zeros

    if tokens == 1:
        one = zero_sums(1)
        for index in range(n_blocks):
            one = add_block(one, layout, panel, index, x, 0, True)
        store_sums(out, 0, column, one + start)
    elif tokens <= 2 * FEW:
        for token in range(0, tokens, FEW):
            few = zero_sums(FEW)
            for index in range(n_blocks):
                few = add_block(few, layout, panel, index, x, token, True)
            store_sums(out, token, column, few + start)
    else:
        if not layout.is_float:
            for index in range(n_blocks):
                expand_block(layout, panel, index, expanded[thread])
            panel, n_blocks = expanded[thread], n_blocks * layout.block_size // GROUP
        for token in range(0, tokens, layout.tile):
            many = zero_sums(layout.tile)
            for index in range(n_blocks):
                many = add_block(many, layout.expanded, panel, index, x, token, False)
            store_sums(out, token, column, many + start)
