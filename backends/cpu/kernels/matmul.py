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
from refllm.backends.cpu.formats.layout import GROUP, Block, CpuLayout
from refllm.backends.cpu.kernels.activations import SCALE, SUMS, Int8Format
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
from refllm.backends.cpu.simd.dot import dot_magnitudes, to_stored_order
from refllm.jit import inline

PREFETCH_DISTANCE = 8192  # bytes; on a server, half of this is 15% slower, and no prefetching 25%
TWO_LINES = 2 * CACHE_LINE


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


@simd
def add_block(
    sums: Vec, layout: CpuLayout, panel: Array, index: Vec, x: Array, x_offsets: Vec, prefetch_at: Vec
) -> Vec:
    """The inner loop: sums[t, r] += (block `index` of weight row r) . (the matching activations of token t)

    It also prefetches a block's worth of the panel from byte `prefetch_at` on, unless that is False.
    """
    form = Int8Format.of(layout)
    if layout.is_float:
        n_groups = x_words = layout.block_size  # each weight is a group of its own
    else:
        n_groups = layout.block_size // layout.group_size
        x_words = layout.block_size // GROUP * form.block_words
    tokens = [x.view(x.dtype, offset).view(x.dtype, index * x_words) for offset in x_offsets]
    lines = math.ceil(layout.block_bytes / CACHE_LINE)

    def x_word(offset: int) -> Vec:
        return stack([token.scalar(offset) for token in tokens])

    block = Block(layout, panel.view(np.uint8, index * layout.block_bytes))
    for number, group in enumerate(layout.unpack(block)):
        if prefetch_at is not False:
            first, last = (CACHE_LINE * (lines * n // n_groups) for n in (number, number + 1))
            prefetch(panel, prefetch_at + first, last - first)
        if layout.is_float:
            sums = fma(group, x_word(number), sums)
            continue
        x_block, position = divmod(number * layout.group_size, GROUP)
        start = x_block * form.block_words
        activations = words_for_dot(tokens, start + position // 4, len(group.codes))
        # The group's activations were summed in advance, for the zero point's or the offset's term.
        correction = x_word(start + SUMS + position // layout.group_size)
        total = full(len(sums), correction if layout.needs_correction else 0, np.int32)
        if form.splits_signs:
            flips = words_for_dot(tokens, start + form.flips + position // 4, len(group.codes))
            total = dot_magnitudes(total, group.codes, activations, flips)
        else:
            total = dot(total, group.codes, activations, layout.max_code)
        sums = fma(total.astype(np.float32) * group.scale, x_word(start + SCALE).view(np.float32), sums)
        if group.offset is not None:
            sums = fma(group.offset, correction.view(np.float32), sums)
        sums = pin(sums)  # a compiler barrier: with all prefetches issued at once, Q4_K is 1.6 times slower
    return sums


@simd
def store_sums(out: Array, rows: Array, column: Vec, sums: Vec) -> None:
    """Write each token's LANES outputs to its row of the result."""
    for start, values in zip(row_offsets(out, rows, TARGET, len(sums)), sums, strict=True):
        store_part(Array(out.pointer(start), out.shape[1:], out.dtype), column, values)


@simd
def expand_block(layout: CpuLayout, panel: Array, index: Vec, out: Array) -> None:
    """Write a block in the form of `layout.expanded`."""
    if layout.is_float:  # never reached, but Numba compiles both sides of the branch around it
        return
    data = panel.view(np.uint8, index * layout.block_bytes)
    prefetch(data, PREFETCH_DISTANCE, layout.block_bytes)
    blocks = out.view(np.uint8, index * (layout.block_size // GROUP * layout.expanded.block_bytes))
    parts = GROUP // layout.group_size
    for number, group in enumerate(layout.unpack(Block(layout, data))):
        block = Block(layout.expanded, blocks.view(np.uint8, number // parts * layout.expanded.block_bytes))
        part = number % parts
        codes = group.codes
        if layout.expands_signed:
            codes = (codes.view(np.uint8) - layout.zero_point).view(np.uint32)
        store(block.memory("codes"), LANES * part * len(codes), to_stored_order(codes))
        store(block.memory("scales"), LANES * part, group.scale)
        if group.offset is not None:
            store(block.memory("scales"), LANES * (parts + part), group.offset)


@inline
def locate(item: int, gemms: np.ndarray, row_map: np.ndarray, n_out: int) -> tuple[int, int, np.ndarray]:
    """A work item's matrix, the number of its panel, and its part of the row map."""
    gemm, panel_number = divmod(item, ceil_div(n_out, LANES))
    return gemms[gemm, MATRIX], panel_number, row_map[gemms[gemm, FIRST] : gemms[gemm, STOP]]


@kernel(writes=["out", "expanded"])
def multiply(
    item: int,
    thread: int,
    layout: Any,
    panels: np.ndarray,
    in_scratch: int,
    expanded: np.ndarray,
    x: np.ndarray,
    gemms: np.ndarray,
    row_map: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    """The product for a few tokens. For more, it only expands the panel, and `multiply_many` follows.

    `panels` is [matrices, panels, bytes], or with `in_scratch` one panel for each thread, as `expanded` is.
    """
    matrix, panel_number, rows = locate(item, gemms, row_map, out.shape[1])
    panel = panels[0, thread] if in_scratch else panels[matrix, panel_number]
    n_blocks = len(panel) // layout.block_bytes
    column = panel_number * LANES
    biases = load_part(bias[matrix], column)  # an empty bias reads as zeros

    if len(rows) == 1:
        single = zeros(1)
        x_offset = row_offsets(x, rows, SOURCE, 1)
        for index in range(n_blocks):
            prefetch_at = index * layout.block_bytes + PREFETCH_DISTANCE
            single = add_block(single, layout, panel, index, x, x_offset, prefetch_at)
        store_sums(out, rows, column, single + biases)
    elif len(rows) <= layout.max_tokens_packed:
        # A tile is as many tokens as fit the registers. The passes for all tiles prefetch the next panel.
        passes = ceil_div(len(rows), layout.small_tile)
        prefetch_at = len(panel) if passes > 1 else PREFETCH_DISTANCE
        step = layout.block_bytes // max(passes, 1)
        for first in range(0, len(rows), layout.small_tile):
            tile = zeros(layout.small_tile)
            x_offsets = row_offsets(x, rows[first:], SOURCE, layout.small_tile)
            for index in range(n_blocks):
                tile = add_block(tile, layout, panel, index, x, x_offsets, prefetch_at)
                prefetch_at += step
            store_sums(out, rows[first:], column, tile + biases)
    elif not layout.is_float:
        for index in range(n_blocks):
            expand_block(layout, panel, index, expanded[0, thread])


@kernel(writes=["out"])
def multiply_many(
    item: int,
    thread: int,
    layout: Any,
    panels: np.ndarray,
    in_scratch: int,
    packed: np.ndarray,
    min_tokens: int,
    x: np.ndarray,
    gemms: np.ndarray,
    row_map: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    """The product for many tokens. `layout` is a float or expanded one, so most formats share this kernel.

    Meanwhile it prefetches the next of the `packed` panels, which the next work item will expand.
    """
    matrix, panel_number, rows = locate(item, gemms, row_map, out.shape[1])
    if len(rows) < min_tokens:
        return
    panel = panels[0, thread] if in_scratch else panels[matrix, panel_number]
    n_blocks = len(panel) // layout.block_bytes
    biases = load_part(bias[matrix], panel_number * LANES)
    prefetch_at = (matrix * packed.shape[1] + panel_number + 1) * packed.shape[2]
    step = packed.shape[2] // (n_blocks * ceil_div(len(rows), layout.tile))
    for first in range(0, len(rows), layout.tile):
        sums = zeros(layout.tile)
        x_offsets = row_offsets(x, rows[first:], SOURCE, layout.tile)
        for index in range(n_blocks):
            prefetch(packed, prefetch_at, TWO_LINES)
            sums = add_block(sums, layout, panel, index, x, x_offsets, False)
            prefetch_at += step
        store_sums(out, rows[first:], panel_number * LANES, sums + biases)
