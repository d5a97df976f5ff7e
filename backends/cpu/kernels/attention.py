"""Attention over the paged cache, one page at a time, so that no row of scores is ever held whole.

A thread takes a few tokens of one sequence and one KV head. Each (token, query head) is a row with a running
softmax: the largest score so far, and the sums of weights and of weighted values relative to it. A page that
a row cannot see leaves it exactly as it was, so its result does not depend on which rows share its tile.

The running softmax starts afresh in each segment of the sequence, and segments are merged from first to last.
So one thread may take them all, or each thread one, and the bits are the same.

A page keeps keys as [Dh, PAGE_SIZE] and values as [PAGE_SIZE, Dh]. Both products then have one output per
lane, as in `matmul`. Counterpart: `ggml_flash_attn_ext`.
"""

import operator
from functools import reduce
from typing import Any

import numpy as np

from refllm.backends.batch import PAGE_SIZE
from refllm.backends.cpu.calls import kernel
from refllm.backends.cpu.kernels.pages import Stored, as_floats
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
    where,
    zeros,
)
from refllm.jit import inline, splice

TILE_TOKENS = 16
SEGMENT_PAGES = 4
FEW_ROWS, MANY_ROWS = 4, 8 if TIER.registers == 32 else 6
NO_SCORE = -1e38  # its weight is zero, but it is finite so that differences are not NaN

# A running softmax is one array: these words, and from MIXED on the weighted sum of values.
PEAK, TOTAL, RESCALE, MIXED = 0, 1, 2, 16

# A row of `pieces`. The result for its token i goes to `results[RESULT + i * STRIDE]`.
SPAN, TOKEN, N_TOKENS, FIRST_SEGMENT, STOP_SEGMENT, RESULT, STRIDE, PIECE_WORDS = range(8)


@simd
def add_outer(sums: Vec, left: Array, k: Vec, right: Array, column: Vec) -> Vec:
    """sums[r, c] += left[r, k] * right[k, column + c]"""
    stored = load(right[k], column)
    factors = stack([left[row].scalar(k) for row in range(len(sums))])
    return fma(factors, from_half(stored) if right.dtype == np.uint16 else stored, sums)


@simd
def fetch_vector(stored: Stored, page: Array, number: Vec) -> None:
    prefetch(page.view(np.uint8), number * stored.vector_bytes, stored.vector_bytes)


@simd
def store_rows(array: Array, column: Vec, tile: Vec) -> None:
    for row, values in enumerate(tile):
        store(array[row], column, values)


@simd
def rescaled_rows(running: Array, column: Vec, like: Vec) -> Vec:
    return stack([load(running[row], column) * running[row].scalar(RESCALE) for row in range(len(like))])


@simd
def update_softmax(scores: Array, running: Array, visible: Array, first_key: Vec) -> None:
    """Turn a page of one row's scores into weights, relative to the largest score so far."""
    parts = []
    for start in range(0, PAGE_SIZE, LANES):
        key = lane_numbers() + (first_key + start)
        seen = (key >= visible.scalar(0)) & (key < visible.scalar(1))
        parts.append(where(seen, load(scores, start), -np.inf))
    old_peak = running.scalar(PEAK)
    peak = maximum(old_peak, reduce(maximum, parts).max())
    weights, rescale = exp(stack(parts) - peak), exp(old_peak - peak)
    store(scores, 0, weights)
    store(running, PEAK, peak)
    store(running, TOTAL, fma(running.scalar(TOTAL), rescale, reduce(operator.add, weights).sum()))
    store(running, RESCALE, rescale)


@inline
def clear(running: np.ndarray) -> None:
    running[PEAK], running[TOTAL], running[RESCALE] = NO_SCORE, 0, 0
    for i in range(MIXED, len(running), LANES):
        store(running, i, zeros(1))


@inline
def merge(running: np.ndarray, later: np.ndarray) -> None:
    """Add a later segment's softmax to that of the earlier ones."""
    peak = max(running[PEAK], later[PEAK])
    old, new = exp(running[PEAK] - peak), exp(later[PEAK] - peak)
    running[PEAK], running[TOTAL] = peak, fma(running[TOTAL], old, later[TOTAL] * new)
    for i in range(MIXED, len(running), LANES):
        store(running, i, fma(load(running, i), old, load(later, i) * new))


@splice
def attend_page(blank: Vec, rows: int, first_key: int, tile: Any, k_side: Any, v_side: Any) -> None:
    """Fold one page into a tile's first `rows` rows, and fetch the next. `blank` has the tile's height."""
    queries, running, visible, scores = tile
    (k_type, keys, next_keys), (v_type, values, next_values) = k_side, v_side
    # Slots beyond the last visible key hold leftovers, and 0 * NaN would be NaN.
    count = min(PAGE_SIZE, visible[rows - 1, 1] - first_key)
    for part in range(-(-count // LANES)):
        sums = blank
        for i in range(len(keys)):
            fetch_vector(k_type, next_keys, part * len(keys) + i)
            sums = add_outer(sums, queries, i, keys, part * LANES)
        store_rows(scores, part * LANES, sums)
    for row in range(rows):
        update_softmax(scores[row], running[row], visible[row], first_key)
    for part in range(values.shape[1] // LANES):
        sums = rescaled_rows(running, MIXED + part * LANES, blank)
        for i in range(count):
            fetch_vector(v_type, next_values, part * PAGE_SIZE + i)
            sums = add_outer(sums, scores, i, values, part * LANES)
        store_rows(running, MIXED + part * LANES, sums)


@kernel(
    writes=["results", "all_queries", "all_running", "all_visible", "all_scores", "all_keys", "all_values"]
)
def attend(
    item: int,
    thread: int,
    q: np.ndarray,
    scale: float,
    k_type: Any,
    keys: np.ndarray,
    v_type: Any,
    values: np.ndarray,
    pieces: np.ndarray,
    key_ranges: np.ndarray,
    page_table: np.ndarray,
    results: np.ndarray,
    all_queries: np.ndarray,
    all_running: np.ndarray,
    all_visible: np.ndarray,
    all_scores: np.ndarray,
    all_keys: np.ndarray,
    all_values: np.ndarray,
) -> None:
    """A row of `key_ranges` is what one token may see. The arrays named `all_` are scratch, by thread."""
    head, piece = item // len(pieces), pieces[item % len(pieces)]
    group, pages = q.shape[1] // keys.shape[1], page_table[piece[SPAN]]
    queries, running, visible = all_queries[thread], all_running[thread], all_visible[thread]
    rows = piece[N_TOKENS] * group

    for row in range(rows + MANY_ROWS - 1):  # spare rows repeat the last, so that no tile works on garbage
        token = piece[TOKEN] + min(row, rows - 1) // group
        for i in range(0, q.shape[2], LANES):
            store(queries[row], i, load_part(q[token, head * group + row % group], i) * scale)
        visible[row, 0], visible[row, 1] = key_ranges[token, 0], key_ranges[token, 1]
    first_page, last_page = visible[0, 0] // PAGE_SIZE, (visible[rows - 1, 1] - 1) // PAGE_SIZE

    for segment in range(piece[FIRST_SEGMENT], piece[STOP_SEGMENT]):
        for row in range(rows + MANY_ROWS - 1):
            clear(running[row])
        start = segment * SEGMENT_PAGES
        for number in range(max(start, first_page), min(start + SEGMENT_PAGES, last_page + 1)):
            page, following = pages[number], pages[min(number + 1, last_page)]
            k_side = k_type, as_floats(k_type, keys[page, head], all_keys[thread]), keys[following, head]
            v_side = (
                v_type,
                as_floats(v_type, values[page, head], all_values[thread]),
                values[following, head],
            )
            for row in range(0, rows, MANY_ROWS):
                tile, left = (queries[row:], running[row:], visible[row:], all_scores[thread]), rows - row
                if left > FEW_ROWS:
                    attend_page(
                        zeros(MANY_ROWS), min(MANY_ROWS, left), number * PAGE_SIZE, tile, k_side, v_side
                    )
                else:
                    attend_page(zeros(FEW_ROWS), left, number * PAGE_SIZE, tile, k_side, v_side)
        for row in range(rows):
            result = results[piece[RESULT] + row // group * piece[STRIDE], head * group + row % group]
            if segment == piece[FIRST_SEGMENT]:
                clear(result)
            merge(result, running[row])


@kernel(writes=["results", "out"], per_token=True)
def finish(
    token: int, thread: int, results: np.ndarray, owned: np.ndarray, sinks: np.ndarray, out: np.ndarray
) -> None:
    """Merge `results[owned[token] : owned[token + 1]]`, add the sink, and divide by the sum of the weights."""
    for head in range(out.shape[1]):
        running = results[owned[token], head]
        for later in range(owned[token] + 1, owned[token + 1]):
            merge(running, results[later, head])
        peak = max(running[PEAK], sinks[head])
        rescale = exp(running[PEAK] - peak)
        factor = rescale / fma(running[TOTAL], rescale, exp(sinks[head] - peak))
        for i in range(0, out.shape[2], LANES):
            store_part(out[token, head], i, load(running, MIXED + i) * factor)
