"""Attention over the paged cache, one page at a time, so that no row of scores is ever held whole.

A thread takes a few tokens of one sequence and one KV head. Each (token, query head) is a row with a running
softmax: the largest score so far, and the sums of weights and of weighted values relative to it. A page that
a row cannot see leaves it exactly as it was, so its result does not depend on which rows share its tile.

A page keeps keys as [Dh, PAGE_SIZE] and values as [PAGE_SIZE, Dh]. Both products then have one output per
lane, as in `matmul`. Counterpart: `ggml_flash_attn_ext`.
"""

import operator
from functools import reduce

import numpy as np

from refllm.backends.batch import PAGE_SIZE
from refllm.backends.cpu.calls import kernel
from refllm.backends.cpu.kernels.matmul import zero_sums
from refllm.backends.cpu.simd import (
    LANES,
    TIER,
    Array,
    Vec,
    exp,
    fma,
    from_half,
    lane_numbers,
    load,
    load_part,
    maximum,
    prefetch,
    simd,
    stack,
    store,
    store_part,
    to_half,
    where,
)
from refllm.jit import inline

TILE_TOKENS = 16
FEW_ROWS, MANY_ROWS = 4, 8 if TIER.registers == 32 else 6
PEAK, TOTAL, RESCALE, STATE_WORDS = range(4)  # the running softmax of a row


def as_stored(x: Vec, cache: Array) -> Vec:
    return to_half(x) if cache.dtype == np.uint16 else x


@simd
def store_values(row: Array, start: Vec, x: Vec) -> None:
    store(row, start, as_stored(x, row))


@kernel(writes=["keys", "values", "converted"], per_token=True)
def store_kv(
    token: int,
    thread: int,
    k: np.ndarray,
    v: np.ndarray,
    slots: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    converted: np.ndarray,
) -> None:
    page, place = divmod(slots[token], PAGE_SIZE)
    for head in range(k.shape[1]):
        for i in range(0, k.shape[2], LANES):
            store_values(values[page, head, place], i, load_part(v[token, head], i))
            store_values(converted[token], i, load_part(k[token, head], i))
        for i in range(k.shape[2]):
            keys[page, head, i, place] = converted[token, i]


@simd
def add_outer(sums: Vec, left: Array, k: Vec, right: Array, column: Vec, ahead: Array) -> Vec:
    """sums[r, c] += left[r, k] * right[k, column + c], while fetching the same part of the next page."""
    stored = load(right[k], column)
    prefetch(ahead[k], column, LANES * right.dtype.itemsize)
    factors = stack([left[row].scalar(k) for row in range(len(sums))])
    return fma(factors, from_half(stored) if right.dtype == np.uint16 else stored, sums)


@simd
def store_rows(array: Array, column: Vec, tile: Vec) -> None:
    for row, values in enumerate(tile):
        store(array[row], column, values)


@simd
def rescaled_rows(array: Array, column: Vec, state: Array, like: Vec) -> Vec:
    return stack([load(array[row], column) * state[row].scalar(RESCALE) for row in range(len(like))])


@simd
def update_softmax(scores: Array, state: Array, visible: Array, first_key: Vec) -> None:
    """Turn a page of one row's scores into weights, relative to the largest score so far."""
    parts = []
    for start in range(0, PAGE_SIZE, LANES):
        key = lane_numbers() + (first_key + start)
        parts.append(
            where((key >= visible.scalar(0)) & (key < visible.scalar(1)), load(scores, start), -np.inf)
        )
    old_peak = state.scalar(PEAK)
    peak = maximum(old_peak, reduce(maximum, parts).max())
    weights, rescale = exp(stack(parts) - peak), exp(old_peak - peak)
    store(scores, 0, weights)
    store(state, PEAK, peak)
    store(state, TOTAL, fma(state.scalar(TOTAL), rescale, reduce(operator.add, weights).sum()))
    store(state, RESCALE, rescale)


@inline
def attend_page(
    zeros: Vec,
    queries: np.ndarray,
    state: np.ndarray,
    visible: np.ndarray,
    mixed: np.ndarray,
    scores: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    next_keys: np.ndarray,
    next_values: np.ndarray,
    first_key: int,
    rows: int,
) -> None:
    """Fold one page into the first `rows` rows. `zeros` has the height of a tile."""
    # Slots beyond the last visible key hold leftovers, and 0 * NaN would be NaN.
    count = min(PAGE_SIZE, visible[rows - 1, 1] - first_key)
    for column in range(0, count, LANES):
        sums = zeros
        for i in range(len(keys)):
            sums = add_outer(sums, queries, i, keys, column, next_keys)
        store_rows(scores, column, sums)
    for row in range(rows):
        update_softmax(scores[row], state[row], visible[row], first_key)
    for column in range(0, values.shape[1], LANES):
        sums = rescaled_rows(mixed, column, state, zeros)
        for i in range(count):
            sums = add_outer(sums, scores, i, values, column, next_values)
        store_rows(mixed, column, sums)


@kernel(writes=["out", "all_queries", "all_mixed", "all_state", "all_visible", "all_scores"])
def attend(
    item: int,
    thread: int,
    q: np.ndarray,
    scale: float,
    sinks: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    tiles: np.ndarray,
    key_ranges: np.ndarray,
    page_table: np.ndarray,
    out: np.ndarray,
    all_queries: np.ndarray,
    all_mixed: np.ndarray,
    all_state: np.ndarray,
    all_visible: np.ndarray,
    all_scores: np.ndarray,
) -> None:
    """A row of `tiles` is a span, a token and a count; a row of `key_ranges` is what one token may see."""
    kv_head, tile = divmod(item, len(tiles))
    span, first_token, n_tokens = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2]
    group = q.shape[1] // keys.shape[1]
    queries, mixed, state, visible = (
        all_queries[thread],
        all_mixed[thread],
        all_state[thread],
        all_visible[thread],
    )
    rows, scores = n_tokens * group, all_scores[thread]

    for row in range(rows + MANY_ROWS - 1):  # spare rows repeat the last, so that no tile works on garbage
        token, head = first_token + min(row, rows - 1) // group, kv_head * group + row % group
        for i in range(0, q.shape[2], LANES):
            store(queries[row], i, load_part(q[token, head], i) * scale)
            store(mixed[row], i, zero_sums(1))
        state[row, PEAK], state[row, TOTAL], state[row, RESCALE] = sinks[head], 1, 0
        visible[row, 0], visible[row, 1] = key_ranges[token, 0], key_ranges[token, 1]

    last_page = (visible[rows - 1, 1] - 1) // PAGE_SIZE
    for number in range(visible[0, 0] // PAGE_SIZE, last_page + 1):
        page, following = page_table[span, number], page_table[span, min(number + 1, last_page)]
        cached = (
            keys[page, kv_head],
            values[page, kv_head],
            keys[following, kv_head],
            values[following, kv_head],
        )
        row = 0
        while row < rows:
            tile_state = queries[row:], state[row:], visible[row:], mixed[row:], scores
            if rows - row > FEW_ROWS:
                attend_page(
                    zero_sums(MANY_ROWS), *tile_state, *cached, number * PAGE_SIZE, min(MANY_ROWS, rows - row)
                )
            else:
                attend_page(zero_sums(FEW_ROWS), *tile_state, *cached, number * PAGE_SIZE, rows - row)
            row += MANY_ROWS

    for row in range(rows):
        result = out[first_token + row // group, kv_head * group + row % group]
        for i in range(0, len(result), LANES):
            store_part(result, i, load(mixed[row], i) / state[row, TOTAL])
