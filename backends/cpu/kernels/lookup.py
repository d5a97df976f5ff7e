"""Products of 1-bit weights and a few tokens, by look-up tables. Counterpart: T-MAC.

Four weights of ±1 can make only 16 sums of their four activations. Those are tabulated once for each token,
and one byte shuffle then looks up 32 nibbles, where a multiplication takes 32 bits. With AVX2, decode is
1.8 times as fast. The sums are exact, so the result has the same bits as `matmul.py`'s.

The tables are four times the size of a panel, so two panels share each load of them, which gains a fifth.
Weights of 2 bits would need twice the look-ups, and are no faster than by multiplying.
"""

import itertools
from typing import Any

import numpy as np

from refllm.backends.cpu.calls import ceil_div, kernel
from refllm.backends.cpu.formats.layout import GROUP, Block, CpuLayout, block_data
from refllm.backends.cpu.kernels.activations import SCALE, Int8Format
from refllm.backends.cpu.kernels.matmul import (
    SOURCE,
    TARGET,
    expand_panel,
    locate,
)
from refllm.backends.cpu.simd import (
    LANES,
    Array,
    Vec,
    fma,
    load,
    load_part,
    minimum,
    prefetch,
    simd,
    stack,
    store,
    store_part,
    zeros,
)
from refllm.backends.cpu.simd.tables import DIGIT, load_sums, look_up_sums
from refllm.backends.cpu.simd.vector import constant
from refllm.backends.cpu.slices import own_slice

MAX_TOKENS = 8  # the tables of more would not stay in the L2 cache
TABLE_BYTES = 4 * 64  # for a group of 32 activations
SUM_BYTES = 2 * LANES * 2  # for a group: an int16 for each row of two panels
WAITING_GROUPS = 8  # those of two blocks


@simd
def tabulate_group(form: Int8Format, x: Array, group: Vec, tables: Array) -> None:
    """Word j of an int8 block has the activations that meet bit j of each of the four bytes of weights."""
    values = x.view(np.int32, group * form.block_words).view(np.int8)
    entries = np.arange(64) % 16
    halves = []
    for first_bit in (0, 4):
        terms = [
            load(values, 4 * (first_bit + bit), 4).astype(np.int16).take(np.repeat(range(4), 16).tolist())
            * constant((2 * (entries >> bit & 1) - 1).astype(np.int16))
            for bit in range(4)
        ]
        halves.append(sum(terms[1:], terms[0]))
    sums = stack(halves)
    # Eight low digits make 0 to 248. One table trades 128 of that for high digits, so both sums fit an int8.
    trade = stack([constant(np.where(np.arange(64) < n, 128, 0).astype(np.int16)) for n in (16, 0)])
    digits = stack([(sums & DIGIT - 1) - trade, sums + trade >> DIGIT.bit_length() - 1])
    own = tables.view(np.int8, (group >> 1) * 2 * TABLE_BYTES + (group & 1) * 16)  # two groups take turns
    for number, (row, first) in enumerate(itertools.product(digits.astype(np.int8), range(0, 64, 16))):
        store(own, 32 * number, row.take(range(first, first + 16)))


@kernel(writes=["tables"], per_token=True)
def tabulate(item: int, thread: int, form: Any, x: np.ndarray, tables: np.ndarray, n_slices: int) -> None:
    if len(x) <= len(tables):
        token, groups = own_slice(item, n_slices, tables.shape[1] // TABLE_BYTES)
        for group in groups:
            tabulate_group(form, x[token], group, tables[token])


def blocks_at(layout: CpuLayout, matrix: Array, starts: Vec, index: Vec) -> list[Block]:
    """Of the two panels that begin at the blocks `starts`."""
    return [Block(layout, block_data(layout, matrix, start + index)) for start in starts]


def waiting_sums(scratch: Array, group: Vec) -> Array:
    """Where the integer sums of this even group and the next wait to be scaled, in a ring buffer."""
    return scratch.view(np.int16, (group & WAITING_GROUPS - 1) * SUM_BYTES)


@simd
def look_up_block(
    layout: CpuLayout, matrix: Array, starts: Vec, index: Vec, tables: Array, scratch: Array
) -> None:
    codes = [block.memory("qs") for block in blocks_at(layout, matrix, starts, index)]
    n_groups = layout.block_size // GROUP
    for word in range(0, n_groups, 2):
        group = index * n_groups + word
        words = (panel.view(np.uint32, word * LANES) for panel in codes)
        store(
            waiting_sums(scratch, group), 0, look_up_sums(tables.view(np.int8, group * TABLE_BYTES), *words)
        )


@simd
def add_block(
    sums: Vec, layout: CpuLayout, matrix: Array, starts: Vec, index: Vec, x: Array, scratch: Array
) -> Vec:
    """Scale what `look_up_block` found, as `matmul.add_block` does. `sums` has a row for each panel."""
    d = stack([block.d for block in blocks_at(layout, matrix, starts, index)])
    n_groups = layout.block_size // GROUP
    for word in range(n_groups):
        group = index * n_groups + word
        total = load_sums(waiting_sums(scratch, group - word % 2), word % 2)
        scale = x.scalar(group * Int8Format.of(layout).block_words + SCALE).view(np.float32)
        sums = fma(total.astype(np.float32) * d, scale, sums)
    return sums


@simd
def first_blocks(panel_number: Vec, n_panels: Vec, n_blocks: Vec) -> Vec:
    """Of a panel and the next. A last panel is paired with itself."""
    return stack([panel_number, minimum(panel_number + 1, n_panels - 1)]) * n_blocks


@simd
def prefetch_two_blocks(layout: CpuLayout, matrix: Array, number: Vec) -> None:
    for offset in range(2):
        prefetch(block_data(layout, matrix, number + offset), 0, layout.block_bytes)


@simd
def store_panels(out: Array, bias: Array, column: Vec, sums: Vec) -> None:
    for number, values in enumerate(sums):
        start = column + number * LANES
        store_part(out, start, values + load_part(bias, start))


@kernel(writes=["out", "expanded"])
def multiply(
    item: int,
    thread: int,
    layout: Any,
    panels: np.ndarray,
    tables: np.ndarray,
    expanded: np.ndarray,
    n_blocks: int,
    x: np.ndarray,
    gemms: np.ndarray,
    row_map: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    """Takes the place of `matmul.multiply`. A batch that has no tables goes on to `multiply_many`."""
    number, panel_number, rows = locate(item, gemms, row_map, out.shape[1])
    first_block = panel_number * n_blocks
    if len(x) > len(tables):
        expand_panel(layout, panels[number], first_block, n_blocks, expanded[thread])
        return
    if panel_number % 2:  # even items take two panels, which leaves odd ones nothing to do
        return
    matrix = panels[number]
    scratch = expanded[thread]
    starts = first_blocks(panel_number, ceil_div(out.shape[1], LANES), n_blocks)
    for row in rows:
        token = row[SOURCE]
        sums = zeros(2)
        # Scaling runs a block behind, so that its slow steps need not wait for the look-ups: a tenth faster.
        for index in range(n_blocks + 1):
            if index < n_blocks:
                prefetch_two_blocks(layout, matrix, first_block + 2 * (n_blocks + index))  # of the next pair
                look_up_block(layout, matrix, starts, index, tables[token], scratch)
            if index > 0:
                sums = add_block(sums, layout, matrix, starts, index - 1, x[token], scratch)
        store_panels(out[row[TARGET]], bias[number], panel_number * LANES, sums)
