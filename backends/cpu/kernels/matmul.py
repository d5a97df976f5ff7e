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
    zeros,
)
from refllm.backends.cpu.simd.vector import Operand
from refllm.jit import inline

FEW = 4 if TIER.registers == 32 else 2  # tokens per tile, while unpacking needs registers too
SEVERAL = 2 * FEW  # the most tokens for which a panel is not expanded
LOOK_AHEAD = 4096  # bytes


# A share of a product is one matrix of the stack, and a range of `rows`, each of which pairs a row of x with
# a row of the result. A plain product has a stack of one; a mixture of experts has a share for each expert.
MATRIX, FIRST, STOP = range(3)
SOURCE, TARGET = range(2)


def tile_rows(array: Array, rows: Array, side: int, count: int) -> list[Array]:
    """The first `count` of these rows. A tile that overhangs them repeats the last, which does no harm."""
    last = rows.shape[0] - 1
    return [array[rows[minimum(last, offset)].scalar(side).astype(np.int64)] for offset in range(count)]


@simd
def add_block(sums: Vec, layout: Layout, panel: Array, index: Vec, x: Array, tile: Array, ahead: Vec) -> Vec:
    """sums[t, r] += (block `index` of row r) . (the matching activations of token t)"""
    data, rows = panel.view(np.uint8, index * layout.block_bytes), tile_rows(x, tile, SOURCE, len(sums))
    parts = layout.unpack(Block(layout, data))
    if layout.is_float:
        if ahead is not False:
            prefetch(panel, ahead, layout.block_bytes)
        for k, weights in enumerate(parts):
            sums = fma(weights, stack([row.scalar(index * layout.block_size + k) for row in rows]), sums)
        return sums

    records = [row.view(np.int32, index * (layout.block_size // GROUP * RECORD_WORDS)) for row in rows]
    n_groups, lines = layout.block_size // layout.group_size, -(-layout.block_bytes // 64)
    for number, group in enumerate(parts):
        if ahead is not False:
            first, last = (lines * n // n_groups for n in (number, number + 1))
            prefetch(panel, ahead + 64 * first, 64 * (last - first))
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
def store_sums(out: Array, tile: Array, column: Vec, sums: Vec) -> None:
    for row, values in zip(tile_rows(out, tile, TARGET, len(sums)), sums, strict=True):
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


@inline
def locate(item: int, shares: np.ndarray, rows: np.ndarray, n_out: int) -> tuple[int, int, np.ndarray]:
    """An item's matrix, panel and rows."""
    share, number = divmod(item, -(-n_out // LANES))
    return shares[share, MATRIX], number, rows[shares[share, FIRST] : shares[share, STOP]]


@kernel(writes=["panels"])
def interleave(
    item: int,
    thread: int,
    layout: Any,
    matrices: np.ndarray,
    shares: np.ndarray,
    panels: np.ndarray,
    scratch: int,
) -> None:
    """Make a panel of LANES rows, in its own place or in the thread's. The last row pads the last panel."""
    share, number = divmod(item, -(-matrices.shape[1] // LANES))
    if shares[share, FIRST] < shares[share, STOP]:
        matrix = matrices[shares[share, MATRIX]]
        panel = panels[0, thread] if scratch else panels[shares[share, MATRIX], number]
        for lane in range(LANES):
            row = matrix[min(number * LANES + lane, len(matrix) - 1)]
            for index in range(len(panel) // layout.block_bytes):
                copy_block(layout, row, index, panel, lane)


@kernel(writes=["out", "expanded"])
def multiply(
    item: int,
    thread: int,
    layout: Any,
    panels: np.ndarray,
    scratch: int,
    expanded: np.ndarray,
    x: np.ndarray,
    shares: np.ndarray,
    all_rows: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    """The product for a few tokens. For more, it only expands the panel, and `multiply_many` follows."""
    matrix, number, rows = locate(item, shares, all_rows, out.shape[1])
    panel = panels[0, thread] if scratch else panels[matrix, number]
    n_blocks, column = len(panel) // layout.block_bytes, number * LANES
    start = load_part(bias[matrix], column)  # an empty bias reads as zeros

    if len(rows) == 1:
        one = zeros(1)
        for index in range(n_blocks):
            one = add_block(one, layout, panel, index, x, rows, index * layout.block_bytes + LOOK_AHEAD)
        store_sums(out, rows, column, one + start)
    elif len(rows) <= SEVERAL:
        # The first pass finds the panel in the cache, because all passes over the one before fetched it.
        passes = -(-len(rows) // FEW)
        ahead, step = len(panel) if passes > 1 else LOOK_AHEAD, layout.block_bytes // max(passes, 1)
        for first in range(0, len(rows), FEW):
            few = zeros(FEW)
            for index in range(n_blocks):
                few = add_block(few, layout, panel, index, x, rows[first:], ahead)
                ahead += step
            store_sums(out, rows[first:], column, few + start)
    elif not layout.is_float:
        for index in range(n_blocks):
            expand_block(layout, panel, index, expanded[0, thread])


@kernel(writes=["out"])
def multiply_many(
    item: int,
    thread: int,
    layout: Any,
    panels: np.ndarray,
    scratch: int,
    x: np.ndarray,
    shares: np.ndarray,
    all_rows: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    """`layout` is a float or expanded one, so most formats share this kernel."""
    matrix, number, rows = locate(item, shares, all_rows, out.shape[1])
    if len(rows) <= SEVERAL:
        return
    panel = panels[0, thread] if scratch else panels[matrix, number]
    start = load_part(bias[matrix], number * LANES)
    for first in range(0, len(rows), layout.tile):
        many = zeros(layout.tile)
        for index in range(len(panel) // layout.block_bytes):
            many = add_block(many, layout, panel, index, x, rows[first:], False)
        store_sums(out, rows[first:], number * LANES, many + start)
