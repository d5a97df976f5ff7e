"""Attention over the paged cache, one segment of 256 keys at a time, so that no row of scores is held whole.

A thread takes a few tokens of one sequence and one KV head. Each (token, query head) is a row. A segment
gives a row a partial softmax: its largest score, and the sums of weights and of weighted values relative to
that. Keys that a row cannot see add exact zeros, so its result does not depend on its tile's other rows.

Segments are merged from first to last. One thread may take them all, or each thread one, and the bits are
the same.

A page keeps keys as [Dh, PAGE_SIZE] and values as [PAGE_SIZE, Dh]. Both products then have one output per
lane, as in `matmul`. Counterpart: `ggml_flash_attn_ext`.
"""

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
    load,
    load_part,
    maximum,
    prefetch,
    simd,
    stack,
    store,
    store_part,
    zeros,
)
from refllm.jit import inline, splice

TILE_TOKENS = 16
SEGMENT_PAGES = 4
FEW_ROWS, MANY_ROWS = 4, 8 if TIER.registers == 32 else 6
NO_SCORE = -1e38  # its weight is zero, but it is finite so that differences are not NaN

# A partial softmax is one array: these words, and from MIXED on the weighted sum of values.
PEAK, TOTAL, MIXED = 0, 1, 16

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
def load_rows(array: Array, column: Vec, like: Vec) -> Vec:
    return stack([load(array[row], column) for row in range(len(like))])


@simd
def largest(peaks: Vec, scores: Array) -> Vec:
    """Lane by lane, over a page."""
    for start in range(0, PAGE_SIZE, LANES):
        peaks = maximum(peaks, load(scores, start))
    return peaks


@simd
def exponentiate(totals: Vec, scores: Array, peaks: Vec) -> Vec:
    """Turn a page of scores into weights, and add them to `totals`."""
    for start in range(0, PAGE_SIZE, LANES):
        weights = exp(load(scores, start) - peaks.max())
        store(scores, start, weights)
        totals += weights
    return totals


@simd
def store_softmax(partial: Array, peaks: Vec, totals: Vec) -> None:
    store(partial, PEAK, peaks.max())
    store(partial, TOTAL, totals.sum())


@inline
def soften(scores: np.ndarray, row: int, first: int, stop: int, partial: np.ndarray) -> None:
    """Make a row's weights from its scores, [pages, rows, PAGE_SIZE]. It sees keys `first` to `stop`."""
    n_keys = len(scores) * PAGE_SIZE
    for key in range(min(first, n_keys)):
        scores[key // PAGE_SIZE, row, key % PAGE_SIZE] = -np.inf
    for key in range(max(stop, 0), n_keys):
        scores[key // PAGE_SIZE, row, key % PAGE_SIZE] = -np.inf
    peaks, totals = zeros(1) + NO_SCORE, zeros(1)
    for page in range(len(scores)):
        peaks = largest(peaks, scores[page, row])
    for page in range(len(scores)):
        totals = exponentiate(totals, scores[page, row], peaks)
    store_softmax(partial, peaks, totals)


@inline
def clear(partial: np.ndarray) -> None:
    partial[PEAK], partial[TOTAL] = NO_SCORE, 0
    for i in range(MIXED, len(partial), LANES):
        store(partial, i, zeros(1))


@inline
def merge(partial: np.ndarray, later: np.ndarray) -> None:
    """Add a later segment's softmax to that of the earlier ones."""
    peak = max(partial[PEAK], later[PEAK])
    old, new = exp(partial[PEAK] - peak), exp(later[PEAK] - peak)
    partial[PEAK], partial[TOTAL] = peak, fma(partial[TOTAL], old, later[TOTAL] * new)
    for i in range(MIXED, len(partial), LANES):
        store(partial, i, fma(load(partial, i), old, load(later, i) * new))


@splice
def score_page(
    blank: Vec, queries: np.ndarray, keys: np.ndarray, count: int, scores: np.ndarray, ahead: Any
) -> None:
    """scores = queries @ keys, for as many rows as `blank` has. Meanwhile the page `ahead` is fetched."""
    for part in range(-(-count // LANES)):
        sums = blank
        for i in range(len(keys)):
            fetch_vector(ahead[0], ahead[1], part * len(keys) + i)
            sums = add_outer(sums, queries, i, keys, part * LANES)
        store_rows(scores, part * LANES, sums)


@splice
def mix_page(
    blank: Vec, weights: np.ndarray, values: np.ndarray, count: int, partial: np.ndarray, ahead: Any
) -> None:
    """partial += weights @ values. Slots from `count` on hold leftovers, and 0 * NaN would be NaN."""
    for part in range(values.shape[1] // LANES):
        sums = load_rows(partial, MIXED + part * LANES, blank)
        for i in range(count):
            fetch_vector(ahead[0], ahead[1], part * PAGE_SIZE + i)
            sums = add_outer(sums, weights, i, values, part * LANES)
        store_rows(partial, MIXED + part * LANES, sums)


@kernel(
    writes=["results", "all_queries", "all_partial", "all_visible", "all_scores", "all_keys", "all_values"]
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
    all_partial: np.ndarray,
    all_visible: np.ndarray,
    all_scores: np.ndarray,
    all_keys: np.ndarray,
    all_values: np.ndarray,
) -> None:
    """A row of `key_ranges` is what one token may see. The arrays named `all_` are scratch, by thread."""
    head, piece = item // len(pieces), pieces[item % len(pieces)]
    group, pages = q.shape[1] // keys.shape[1], page_table[piece[SPAN]]
    queries, partial, visible = all_queries[thread], all_partial[thread], all_visible[thread]
    rows = piece[N_TOKENS] * group

    for row in range(rows + MANY_ROWS - 1):  # spare rows repeat the last, so that no tile works on garbage
        token = piece[TOKEN] + min(row, rows - 1) // group
        for i in range(0, q.shape[2], LANES):
            store(queries[row], i, load_part(q[token, head * group + row % group], i) * scale)
        visible[row, 0], visible[row, 1] = key_ranges[token, 0], key_ranges[token, 1]
    stop_key = visible[rows - 1, 1]
    first_page, stop_page = visible[0, 0] // PAGE_SIZE, -(-stop_key // PAGE_SIZE)

    for segment in range(piece[FIRST_SEGMENT], piece[STOP_SEGMENT]):
        start, stop = max(segment * SEGMENT_PAGES, first_page), min((segment + 1) * SEGMENT_PAGES, stop_page)
        scores = all_scores[thread][: max(stop - start, 0)]
        for number in range(start, stop):
            page_keys = as_floats(k_type, keys[pages[number], head], all_keys[thread])
            count, out = min(PAGE_SIZE, stop_key - number * PAGE_SIZE), scores[number - start]
            its_values = v_type, values[pages[number], head]
            for row in range(0, rows, MANY_ROWS):
                if rows - row > FEW_ROWS:
                    score_page(zeros(MANY_ROWS), queries[row:], page_keys, count, out[row:], its_values)
                else:
                    score_page(zeros(FEW_ROWS), queries[row:], page_keys, count, out[row:], its_values)
        for row in range(rows + MANY_ROWS - 1):
            clear(partial[row])
        for row in range(rows):
            before = start * PAGE_SIZE
            soften(scores, row, visible[row, 0] - before, visible[row, 1] - before, partial[row])
        for number in range(start, stop):
            page_values = as_floats(v_type, values[pages[number], head], all_values[thread])
            count, weights = min(PAGE_SIZE, stop_key - number * PAGE_SIZE), scores[number - start]
            next_keys = k_type, keys[pages[min(number + SEGMENT_PAGES, stop_page - 1)], head]
            for row in range(0, rows, MANY_ROWS):
                if rows - row > FEW_ROWS:
                    mix_page(zeros(MANY_ROWS), weights[row:], page_values, count, partial[row:], next_keys)
                else:
                    mix_page(zeros(FEW_ROWS), weights[row:], page_values, count, partial[row:], next_keys)
        for row in range(rows):
            result = results[piece[RESULT] + row // group * piece[STRIDE], head * group + row % group]
            if segment == piece[FIRST_SEGMENT]:
                clear(result)
            merge(result, partial[row])


@kernel(writes=["results", "out"], per_token=True)
def finish(
    token: int, thread: int, results: np.ndarray, owned: np.ndarray, sinks: np.ndarray, out: np.ndarray
) -> None:
    """Merge `results[owned[token] : owned[token + 1]]`, add the sink, and divide by the total weight."""
    for head in range(out.shape[1]):
        partial = results[owned[token], head]
        for later in range(owned[token] + 1, owned[token + 1]):
            merge(partial, results[later, head])
        peak = max(partial[PEAK], sinks[head])
        rescale = exp(partial[PEAK] - peak)
        factor = rescale / fma(partial[TOTAL], rescale, exp(sinks[head] - peak))
        for i in range(0, out.shape[2], LANES):
            store_part(out[token, head], i, load(partial, MIXED + i) * factor)
