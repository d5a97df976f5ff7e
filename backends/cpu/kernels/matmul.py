"""x @ weight.T for every format. Counterpart: ggml-cpu's repacked gemv and gemm.

A work item is one panel (LANES rows of the matrix: see `formats/layout.py`), and computes those outputs for
every token. Quantized weights meet activations that `activations.py` has quantized to int8.

Decode, with few tokens, is bound by memory bandwidth: `multiply` unpacks weights in registers as they stream
by. Prefill is bound by arithmetic: the panel is expanded once into scratch memory, a byte for each weight,
and `multiply_many` reuses it from the CPU's cache. Either way each output is one SIMD lane that adds up its
groups from left to right, so a token's result has the same bits in any batch.

A `@simd` function is traced at compile time: its loops unroll, and its `if`s cost nothing.
"""

import math
from typing import Any

import numpy as np

from refllm.backends.cpu.calls import ceil_div, kernel
from refllm.backends.cpu.formats.layout import GROUP, SMALL_TILE, Block, CpuLayout, block_data
from refllm.backends.cpu.kernels.activations import SCALE, SUMS, Int8Format
from refllm.backends.cpu.simd import (
    CACHE_LINE,
    LANES,
    TIER,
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
from refllm.backends.cpu.simd.dot import SIGN_BITS, dot_halves, dot_magnitudes, to_stored_order
from refllm.backends.cpu.simd.memory import jump_ahead
from refllm.jit import inline, splice

# In bytes, over all streams. On a Zen 3, 8192 is 8% slower. On a server, 4096 is 15% slower, and none 25%.
PREFETCH_DISTANCE = 2048 if TIER.name == "avx2" else 8192


# Every product is a grouped GEMM. A row of `gemms` names one matrix of a stack, and a range of `row_map`.
# A row of `row_map` names a row of x, and the row of the result that it goes to. A plain product has a stack
# of one matrix; a mixture of experts has a GEMM for each chosen expert.
MATRIX, FIRST, STOP = range(3)
SOURCE, TARGET = range(2)


@simd
def row_offsets(array: Array, rows: Array, side: int, count: int) -> Vec:
    """Where a row map's next `count` SOURCE or TARGET rows start in `array`; the last repeats if need be."""
    last = full(1, rows.shape[0] - 1, np.int64, lanes=0)
    chosen = [rows[minimum(last, offset)].scalar(side) for offset in range(count)]
    return stack(chosen).astype(np.int64) * array.shape[1]


def prefetch_share(layout: CpuLayout, matrix: Array, start: Vec, share: int, n_shares: int) -> None:
    """A share of a block's worth of bytes, spread over all streams: a stream at a time is 10% slower."""
    n_lines = layout.streams * math.ceil(layout.block_bytes / layout.streams / CACHE_LINE)
    for number in range(n_lines * share // n_shares, n_lines * (share + 1) // n_shares):
        line, stream = divmod(number, layout.streams)
        prefetch(matrix[stream], start + line * CACHE_LINE)


@simd
def prefetch_in_turn(matrices: Array, number: Vec, turn: Vec, start: Vec) -> None:
    """Two cache lines, from one of the streams of a matrix."""
    prefetch(matrices[number][turn & matrices.shape[1] - 1], start, 2 * CACHE_LINE)


@simd
def add_block(
    sums: Vec,
    layout: CpuLayout,
    matrix: Array,
    first_block: Vec,
    index: Vec,
    x: Array,
    x_offsets: Vec,
    prefetch_at: Vec,
) -> Vec:
    """The inner loop: sums[t, r] += (block `index` of weight row r) . (the matching activations of token t)

    The panel starts at the matrix's `first_block`. Unless `prefetch_at` is False, a block's worth of bytes is
    prefetched too, from that byte of each stream on.
    """
    form = Int8Format.of(layout)
    if layout.is_float:
        n_groups = x_words = layout.block_size  # each weight is a group of its own
    else:
        n_groups = layout.block_size // layout.group_size
        x_words = layout.block_size // GROUP * form.block_words
    tokens = [x.view(x.dtype, offset).view(x.dtype, index * x_words) for offset in x_offsets]

    def x_word(offset: int) -> Vec:
        return stack([token.scalar(offset) for token in tokens])

    block = Block(layout, block_data(layout, matrix, first_block + index))
    for number, group in enumerate(layout.unpack(block)):
        if prefetch_at is not False:
            prefetch_share(layout, matrix, prefetch_at, number, n_groups)
        if layout.is_float:
            sums = fma(group, x_word(number), sums)
            if layout.streams > 1:
                sums = pin(sums)  # or the loads move up, and 8 tokens take a fifth longer
            continue
        x_block, position = divmod(number * layout.group_size, GROUP)
        if n_groups > 1 and position == 0:
            jump_ahead()
        start = x_block * form.block_words
        activations = words_for_dot(tokens, start + position // 4, len(group.codes))
        # The group's activations were summed in advance, for the zero point's or the offset's term.
        correction = start + SUMS + position // layout.group_size
        total = full(len(sums), x_word(correction) if layout.needs_correction else 0, np.int32)
        if form.splits_signs:
            flips = words_for_dot(tokens, start + form.flips + position // 4, len(group.codes))
            total = dot_magnitudes(total, group.codes, activations, flips)
        elif form.corrects_halves:
            total = dot_halves(total, group.codes, activations)
        else:
            total = dot(total, group.codes, activations, layout.max_code)
        sums = fma(total.astype(np.float32) * group.scale, x_word(start + SCALE).view(np.float32), sums)
        if group.offset is not None:
            sums = fma(group.offset, x_word(correction).view(np.float32), sums)
        sums = pin(sums)  # a compiler barrier: with all prefetches issued at once, Q4_K is 1.6 times slower
    return sums


@simd
def store_sums(out: Array, rows: Array, column: Vec, sums: Vec) -> None:
    """Write each token's LANES outputs to its row of the result."""
    for start, values in zip(row_offsets(out, rows, TARGET, len(sums)), sums, strict=True):
        store_part(Array(out.pointer(start), out.shape[1:], out.dtype), column, values)


@simd
def expand_block(layout: CpuLayout, matrix: Array, first_block: Vec, index: Vec, out: Array) -> None:
    """Write a block in the form of `layout.expanded`."""
    if layout.is_float:  # `multiply_many` reads floats as they are
        return
    data = block_data(layout, matrix, first_block + index)
    blocks = out.view(np.uint8, index * (layout.block_size // GROUP * layout.expanded.block_bytes))
    parts = GROUP // layout.group_size
    for number, group in enumerate(layout.unpack(Block(layout, data))):
        block = Block(layout.expanded, blocks.view(np.uint8, number // parts * layout.expanded.block_bytes))
        part = number % parts
        if part == 0:
            jump_ahead()
        n_words = len(group.codes)
        for word in range(0, n_words, 2):
            codes = group.codes[word : word + 2]
            if layout.expands_signed:
                codes = (codes.view(np.uint8) - layout.zero_point).view(np.uint32)
            elif layout.splits_signs:
                codes ^= SIGN_BITS
            store(block.memory("codes"), LANES * (part * n_words + word), to_stored_order(codes))
        store(block.memory("scales"), LANES * part, group.scale)
        if group.offset is not None:
            store(block.memory("scales"), LANES * (parts + part), group.offset)


@inline
def locate(item: int, gemms: np.ndarray, row_map: np.ndarray, n_out: int) -> tuple[int, int, np.ndarray]:
    """A work item's matrix, the number of its panel, and its part of the row map."""
    gemm, panel_number = divmod(item, ceil_div(n_out, LANES))
    return gemms[gemm, MATRIX], panel_number, row_map[gemms[gemm, FIRST] : gemms[gemm, STOP]]


@splice
def expand_panel(layout: Any, matrix: np.ndarray, first_block: int, n_blocks: int, out: np.ndarray) -> None:
    for index in range(n_blocks):
        expand_block(layout, matrix, first_block, index, out)


@splice
def multiply_tile(
    height: int,
    layout: Any,
    matrix: np.ndarray,
    first_block: int,
    n_blocks: int,
    x: np.ndarray,
    rows: np.ndarray,
    prefetch_at: int,
    step: int,
) -> Vec:
    """The sums of a packed panel for the first `height` tokens. Each block moves the prefetches a `step`."""
    sums = zeros(height)
    x_offsets = row_offsets(x, rows, SOURCE, height)
    for index in range(n_blocks):
        sums = add_block(sums, layout, matrix, first_block, index, x, x_offsets, prefetch_at + index * step)
    return sums


@kernel(writes=["out", "expanded"])
def multiply(
    item: int,
    thread: int,
    layout: Any,
    panels: np.ndarray,
    in_scratch: int,
    expanded: np.ndarray,
    n_blocks: int,
    x: np.ndarray,
    gemms: np.ndarray,
    row_map: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    """The product for a few tokens. For more, it only expands the panel, and `multiply_many` follows.

    `panels` is [matrices, streams, bytes], or with `in_scratch` a panel for each thread, as `expanded` is.
    """
    number, panel_number, rows = locate(item, gemms, row_map, out.shape[1])
    matrix = panels[thread if in_scratch else number]
    first_block = 0 if in_scratch else panel_number * n_blocks
    if len(rows) > layout.max_tokens_packed:
        expand_panel(layout, matrix, first_block, n_blocks, expanded[thread])
        return
    column = panel_number * LANES
    biases = load_part(bias[number], column)  # an empty bias reads as zeros

    # Prefetches move evenly along all streams. Loads take a whole block from one, and so run ahead of that.
    step = layout.block_bytes // layout.streams
    ahead = (first_block + layout.streams - 1) * step + PREFETCH_DISTANCE // layout.streams
    if len(rows) > SMALL_TILE:  # the passes for all tiles share the prefetching of the next panel
        ahead = (first_block + n_blocks) * step
        step //= ceil_div(len(rows), SMALL_TILE)
    for first in range(0, len(rows), SMALL_TILE):
        left = rows[first:]
        if len(left) == 1:
            single = multiply_tile(1, layout, matrix, first_block, n_blocks, x, left, ahead, step)
            store_sums(out, left, column, single + biases)
        elif len(left) == 2:
            pair = multiply_tile(2, layout, matrix, first_block, n_blocks, x, left, ahead, step)
            store_sums(out, left, column, pair + biases)
        else:
            tile = multiply_tile(SMALL_TILE, layout, matrix, first_block, n_blocks, x, left, ahead, step)
            store_sums(out, left, column, tile + biases)
        ahead += n_blocks * step


@kernel(writes=["out"])
def multiply_many(
    item: int,
    thread: int,
    layout: Any,
    panels: np.ndarray,
    in_scratch: int,
    packed: np.ndarray,
    min_tokens: int,
    n_blocks: int,
    x: np.ndarray,
    gemms: np.ndarray,
    row_map: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    """The product for many tokens. `layout` is a float or expanded one, so most formats share this kernel.

    Meanwhile it prefetches the next of the `packed` panels, which the next work item will expand.
    """
    number, panel_number, rows = locate(item, gemms, row_map, out.shape[1])
    if len(rows) < min_tokens:
        return
    matrix = panels[thread if in_scratch else number]
    first_block = 0 if in_scratch else panel_number * n_blocks
    biases = load_part(bias[number], panel_number * LANES)
    panel_bytes = packed.shape[2] // ceil_div(out.shape[1], LANES)  # in each stream
    ahead = (panel_number + 1) * panel_bytes
    step = ceil_div(panel_bytes, n_blocks * ceil_div(len(rows), layout.tile))
    for first in range(0, len(rows), layout.tile):
        sums = zeros(layout.tile)
        x_offsets = row_offsets(x, rows[first:], SOURCE, layout.tile)
        for index in range(n_blocks):
            prefetch_in_turn(packed, number, index, ahead)
            sums = add_block(sums, layout, matrix, first_block, index, x, x_offsets, False)
            ahead += step
        store_sums(out, rows[first:], panel_number * LANES, sums + biases)
