"""Products of 1-bit weights and a few tokens, by look-up tables. Counterpart: T-MAC.

Four weights of ±1 can make only 16 sums of their four activations. Those are tabulated once for each token,
and one byte shuffle then looks up 32 nibbles, where a multiplication takes 32 bits. With AVX2, decode is 1.5
times as fast. The sums are exact, so the result has the same bits as `matmul.py`'s.
"""

import itertools
from typing import Any

import numpy as np

from refllm.backends.cpu.calls import kernel
from refllm.backends.cpu.formats.layout import Block, CpuLayout, block_data
from refllm.backends.cpu.kernels.activations import SCALE, Int8Format
from refllm.backends.cpu.kernels.matmul import (
    PREFETCH_DISTANCE,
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
    prefetch,
    simd,
    stack,
    store,
    store_part,
    zeros,
)
from refllm.backends.cpu.simd.tables import DIGIT, SUM_BIAS, look_up_sums
from refllm.backends.cpu.simd.vector import constant

MAX_TOKENS = 8  # the tables of more would not stay in the L2 cache
TABLE_BYTES = 4 * 64  # for a group of 32 activations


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
    sums = stack(halves) + SUM_BIAS
    digits = stack([sums & DIGIT - 1, sums >> DIGIT.bit_length() - 1])
    own = tables.view(np.int8, (group >> 1) * 2 * TABLE_BYTES + (group & 1) * 16)  # two groups take turns
    for number, (row, first) in enumerate(itertools.product(digits.astype(np.int8), range(0, 64, 16))):
        store(own, 32 * number, row.take(range(first, first + 16)))


@kernel(writes=["tables"], per_token=True)
def tabulate(token: int, thread: int, form: Any, x: np.ndarray, tables: np.ndarray) -> None:
    if len(x) <= len(tables):
        for group in range(tables.shape[1] // TABLE_BYTES):
            tabulate_group(form, x[token], group, tables[token])


@simd
def add_block(
    sums: Vec, layout: CpuLayout, matrix: Array, first_block: Vec, index: Vec, x: Array, tables: Array
) -> Vec:
    """`matmul.add_block` for one token."""
    data = block_data(layout, matrix, first_block + index)
    prefetch(data, PREFETCH_DISTANCE, layout.block_bytes)
    block = Block(layout, data)
    d = block.d
    for word in range(0, len(block.qs), 2):
        group = index * len(block.qs) + word
        for total in look_up_sums(tables.view(np.int8, group * TABLE_BYTES), block.qs[word : word + 2]):
            scale = x.scalar(group * Int8Format.of(layout).block_words + SCALE).view(np.float32)
            sums = fma(total.astype(np.float32) * d, scale, sums)
            group += 1
    return sums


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
    column = panel_number * LANES
    for row in rows:
        token = row[SOURCE]
        sums = zeros(1)
        for index in range(n_blocks):
            sums = add_block(sums, layout, panels[number], first_block, index, x[token], tables[token])
        store_part(out[row[TARGET]], column, sums + load_part(bias[number], column))
