"""x @ weight.T for every format: a thread takes a panel, and computes its LANES outputs for every token.

With few tokens the limit is memory bandwidth, and weights are unpacked in registers as they stream by. With
many it is arithmetic, so the panel is unpacked once into scratch memory and then reused from the cache.
Either way each output is one lane that adds up its groups from left to right, so the bits are the same.
"""

from typing import Any

import numpy as np

from refllm.backends.cpu.calls import kernel
from refllm.backends.cpu.formats.layout import GROUP, Block, Layout
from refllm.backends.cpu.kernels.activations import SCALE, SUMS, record_words
from refllm.backends.cpu.simd import (
    CACHE_LINE,
    LANES,
    Array,
    Vec,
    dot,
    fma,
    full,
    load_part,
    minimum,
    pin,
    prefetch,
    simd,
    stack,
    store,
    store_part,
    words_for_dot,
    zeros,
)
from refllm.backends.cpu.simd.vector import Operand
from refllm.jit import inline

LOOK_AHEAD = 8192  # bytes; half as far is 15% slower on a server, and no prefetching 25%
TWO_LINES = 2 * CACHE_LINE


# A share of a product is one matrix of the stack, and a range of `rows`, each of which pairs a row of x with
# a row of the result. A plain product has a stack of one; a mixture of experts has a share for each expert.
MATRIX, FIRST, STOP = range(3)
SOURCE, TARGET = range(2)


@simd
def tile_starts(array: Array, rows: Array, side: int, count: int) -> Vec:
    """Where the first `count` of these rows start. A tile that overhangs them repeats the last."""
    last = full(1, rows.shape[0] - 1, np.int64, lanes=0)
    chosen = [rows[minimum(last, offset)].scalar(side) for offset in range(count)]
    return stack(chosen).astype(np.int64) * array.shape[1]


@simd
def add_block(sums: Vec, layout: Layout, panel: Array, index: Vec, x: Array, starts: Vec, ahead: Vec) -> Vec:
    """sums[t, r] += (block `index` of row r) . (the matching activations of token t)

    Meanwhile as many bytes as a block has are fetched, from `ahead` in the panel on, unless that is False.
    """
    parts = layout.unpack(Block(layout, panel.view(np.uint8, index * layout.block_bytes)))
    per_record = 1 if layout.is_float else record_words(layout.group_size)
    per_block = layout.block_size // (1 if layout.is_float else GROUP) * per_record
    rows = [x.view(x.dtype, start).view(x.dtype, index * per_block) for start in starts]
    n_parts = layout.block_size // (1 if layout.is_float else layout.group_size)
    lines = -(-layout.block_bytes // CACHE_LINE)

    def words(offset: int) -> Vec:
        return stack([row.scalar(offset) for row in rows])

    for number, part in enumerate(parts):
        if ahead is not False:
            first, last = (CACHE_LINE * (lines * n // n_parts) for n in (number, number + 1))
            prefetch(panel, ahead + first, last - first)
        if layout.is_float:
            sums = fma(part, words(number), sums)
            continue
        record, position = divmod(number * layout.group_size, GROUP)
        start = record * per_record
        activations = words_for_dot(rows, start + position // 4, len(part.codes))
        correction = words(start + SUMS + position // layout.group_size)
        total = full(len(sums), 0 if layout.has_offset else correction, np.int32)
        product = dot(total, part.codes, activations, layout.top).astype(np.float32) * part.scale
        sums = fma(product, words(start + SCALE).view(np.float32), sums)
        if part.offset is not None:
            sums = fma(part.offset, correction.view(np.float32), sums)
        sums = pin(sums)  # or all of a block's prefetches come at once, and stall: 1.6x on Q4_K
    return sums


@simd
def store_sums(out: Array, rows: Array, column: Vec, sums: Vec) -> None:
    for start, values in zip(tile_starts(out, rows, TARGET, len(sums)), sums, strict=True):
        store_part(Array(out.pointer(start), out.shape[1:], out.dtype), column, values)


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
    biases = load_part(bias[matrix], column)  # an empty bias reads as zeros

    if len(rows) == 1:
        one, first_x = zeros(1), tile_starts(x, rows, SOURCE, 1)
        for index in range(n_blocks):
            one = add_block(one, layout, panel, index, x, first_x, index * layout.block_bytes + LOOK_AHEAD)
        store_sums(out, rows, column, one + biases)
    elif len(rows) <= layout.most_without_expanding:
        # The first pass finds the panel in the cache, because all passes over the one before fetched it.
        passes = -(-len(rows) // layout.small_tile)
        ahead, step = len(panel) if passes > 1 else LOOK_AHEAD, layout.block_bytes // max(passes, 1)
        for first in range(0, len(rows), layout.small_tile):
            few, starts = zeros(layout.small_tile), tile_starts(x, rows[first:], SOURCE, layout.small_tile)
            for index in range(n_blocks):
                few = add_block(few, layout, panel, index, x, starts, ahead)
                ahead += step
            store_sums(out, rows[first:], column, few + biases)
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
    packed: np.ndarray,
    fewest: int,
    x: np.ndarray,
    shares: np.ndarray,
    all_rows: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    """`layout` is a float or expanded one, so most formats share this kernel.

    Meanwhile the next of the `packed` panels is fetched, so that no time goes to waiting for it.
    """
    matrix, number, rows = locate(item, shares, all_rows, out.shape[1])
    if len(rows) < fewest:
        return
    panel = panels[0, thread] if scratch else panels[matrix, number]
    n_blocks, biases = len(panel) // layout.block_bytes, load_part(bias[matrix], number * LANES)
    ahead = (matrix * packed.shape[1] + number + 1) * packed.shape[2]
    step = packed.shape[2] // (n_blocks * -(-len(rows) // layout.tile))
    for first in range(0, len(rows), layout.tile):
        many, starts = zeros(layout.tile), tile_starts(x, rows[first:], SOURCE, layout.tile)
        for index in range(n_blocks):
            prefetch(packed, ahead, TWO_LINES)
            many = add_block(many, layout, panel, index, x, starts, False)
            ahead += step
        store_sums(out, rows[first:], number * LANES, many + biases)
