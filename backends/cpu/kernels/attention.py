"""Paged flash attention: an online softmax over segments of 256 keys, so no row of scores is held whole.

A work item is a few tokens of one sequence and one KV head, with the query heads that share it (GQA).
Each (token, query head) is a row. A segment gives a row a partial softmax: its largest score, and the sums of
weights and of weighted values relative to that. Masked keys add exact zeros, so a row's result does not
depend on the other rows of its tile.

Segments are merged from first to last. One thread may take them all, or each thread one (split-KV), and the
bits are the same.

`page_products` has the two products. A latent cache (MLA) has only keys, and its values are transposed out of
them a page at a time. Counterpart: `ggml_flash_attn_ext`.
"""

from typing import Any

import numpy as np

from refllm.backends.batch import PAGE_SIZE
from refllm.backends.cpu.calls import ceil_div, kernel
from refllm.backends.cpu.kernels.page_products import MANY_ROWS, OUTPUT, add_values, round_query, score_page
from refllm.backends.cpu.kernels.pages import BLOCK, as_floats, as_values
from refllm.backends.cpu.kernels.rows import activated
from refllm.backends.cpu.simd import (
    LANES,
    Array,
    Vec,
    exp,
    fma,
    load,
    load_part,
    maximum,
    simd,
    store,
    store_part,
    zeros,
)
from refllm.backends.cpu.slices import own_slice
from refllm.jit import inline

TILE_TOKENS = 16
SEGMENT_PAGES = 4
NO_SCORE = -1e38  # its weight is zero, but it is finite so that differences are not NaN

# A partial softmax is one array: these words, and from OUTPUT on the weighted sum of values.
MAX_SCORE = 0
SUM_EXP = 1

# A row of `pieces`. The result for its token i goes to `results[RESULT + i * STRIDE]`.
# Its query heads are counted within the group that shares a KV head.
TOKEN, N_TOKENS, FIRST_SEGMENT, STOP_SEGMENT, RESULT, STRIDE, FIRST_HEAD, N_HEADS, PIECE_WORDS = range(9)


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


@inline
def cap_scores(scores: np.ndarray, cap: float) -> None:
    """Softcapping, of a page of scores."""
    for start in range(0, PAGE_SIZE, LANES):
        store(scores, start, activated("tanh", load(scores, start) / cap) * cap)


@simd
def store_softmax(partial: Array, peaks: Vec, totals: Vec) -> None:
    store(partial, MAX_SCORE, peaks.max())
    store(partial, SUM_EXP, totals.sum())


@inline
def partial_softmax(scores: np.ndarray, row: int, first: int, stop: int, partial: np.ndarray) -> None:
    """Make a row's weights from its scores, [pages, rows, PAGE_SIZE]. It sees keys `first` to `stop`."""
    n_keys = len(scores) * PAGE_SIZE
    for key in range(min(first, n_keys)):
        scores[key // PAGE_SIZE, row, key % PAGE_SIZE] = -np.inf
    for key in range(max(stop, 0), n_keys):
        scores[key // PAGE_SIZE, row, key % PAGE_SIZE] = -np.inf
    peaks = zeros(1) + NO_SCORE
    totals = zeros(1)
    for page in range(len(scores)):
        peaks = largest(peaks, scores[page, row])
    for page in range(len(scores)):
        totals = exponentiate(totals, scores[page, row], peaks)
    store_softmax(partial, peaks, totals)


@inline
def clear(partial: np.ndarray) -> None:
    partial[MAX_SCORE] = NO_SCORE
    partial[SUM_EXP] = 0
    for i in range(OUTPUT, len(partial), LANES):
        store(partial, i, zeros(1))


@inline
def merge(partial: np.ndarray, later: np.ndarray) -> None:
    """The online softmax's update: rescale two partial results to a common maximum, and add them."""
    peak = max(partial[MAX_SCORE], later[MAX_SCORE])
    old = exp(partial[MAX_SCORE] - peak)
    new = exp(later[MAX_SCORE] - peak)
    partial[MAX_SCORE] = peak
    partial[SUM_EXP] = fma(partial[SUM_EXP], old, later[SUM_EXP] * new)
    for i in range(OUTPUT, len(partial), LANES):
        store(partial, i, fma(load(partial, i), old, load(later, i) * new))


@kernel(
    writes=[
        "results",
        *(
            f"all_{name}"
            for name in ("queries", "partial", "visible", "scores", "rounded", "keys", "latents")
        ),
    ]
)
def attend(
    item: int,
    thread: int,
    q: np.ndarray,
    scale: float,
    cap: float,
    k_type: Any,
    keys: np.ndarray,
    v_type: Any,
    values: np.ndarray,
    value_dim: int,
    pieces: np.ndarray,
    key_ranges: np.ndarray,
    pages: np.ndarray,
    results: np.ndarray,
    all_queries: np.ndarray,
    all_partial: np.ndarray,
    all_visible: np.ndarray,
    all_scores: np.ndarray,
    all_rounded: np.ndarray,
    all_keys: np.ndarray,
    all_latents: np.ndarray,
) -> None:
    """`key_ranges` and `pages` are the `VisibleKeys`. The arrays named `all_` are scratch, by thread."""
    head = item // len(pieces)
    piece = pieces[item % len(pieces)]
    first_head = head * (q.shape[1] // keys.shape[1]) + piece[FIRST_HEAD]
    group = piece[N_HEADS]
    base = key_ranges[piece[TOKEN], 2]
    queries = all_queries[thread]
    partial = all_partial[thread]
    visible = all_visible[thread]
    rows = piece[N_TOKENS] * group

    for row in range(rows + MANY_ROWS - 1):  # spare rows repeat the last, so that no tile works on garbage
        token = piece[TOKEN] + min(row, rows - 1) // group
        for i in range(0, q.shape[2], LANES):
            store(queries[row], i, load_part(q[token, first_head + row % group], i) * scale)
        for block in range(q.shape[2] // BLOCK):
            round_query(k_type, queries[row], block)
        visible[row, 0] = key_ranges[token, 0]
        visible[row, 1] = key_ranges[token, 1]
    stop_key = visible[rows - 1, 1]
    first_page = visible[0, 0] // PAGE_SIZE
    stop_page = ceil_div(stop_key, PAGE_SIZE)

    for segment in range(piece[FIRST_SEGMENT], piece[STOP_SEGMENT]):
        start = max(segment * SEGMENT_PAGES, first_page)
        stop = min((segment + 1) * SEGMENT_PAGES, stop_page)
        scores = all_scores[thread][: max(stop - start, 0)]
        for number in range(start, stop):
            page_keys = keys[pages[base + number], head]
            count = min(PAGE_SIZE, stop_key - number * PAGE_SIZE)
            values_ahead = v_type, values[pages[base + number], head]
            score_page(k_type, queries[:rows], page_keys, count, scores[number - start], values_ahead)
        for row in range(rows + MANY_ROWS - 1):
            clear(partial[row])
        for row in range(rows):
            for page in range(len(scores) if cap else 0):
                cap_scores(scores[page, row], cap)
            before = start * PAGE_SIZE
            partial_softmax(scores, row, visible[row, 0] - before, visible[row, 1] - before, partial[row])
        for number in range(start, stop):
            decoded = as_floats(v_type, values[pages[base + number], head], all_keys[thread])
            page_values = as_values(v_type, decoded, value_dim, all_latents[thread])
            count = min(PAGE_SIZE, stop_key - number * PAGE_SIZE)
            weights = scores[number - start][:rows]
            keys_ahead = k_type, keys[pages[base + min(number + SEGMENT_PAGES, stop_page - 1)], head]
            add_values(v_type, weights, page_values, count, partial, keys_ahead, all_rounded[thread])
        for row in range(rows):
            result = results[piece[RESULT] + row // group * piece[STRIDE], first_head + row % group]
            if segment == piece[FIRST_SEGMENT]:
                clear(result)
            merge(result, partial[row])


@kernel(writes=["results", "out"], per_token=True)
def finish(
    item: int,
    thread: int,
    results: np.ndarray,
    starts: np.ndarray,
    sinks: np.ndarray,
    out: np.ndarray,
    n_slices: int,
) -> None:
    """Merge a token's partial results, add the attention sink, and divide by the sum of the weights."""
    token, heads = own_slice(item, n_slices, out.shape[1])
    for head in heads:
        partial = results[starts[token], head]
        for later in range(starts[token] + 1, starts[token + 1]):
            merge(partial, results[later, head])
        peak = max(partial[MAX_SCORE], sinks[head])
        rescale = exp(partial[MAX_SCORE] - peak)
        factor = rescale / fma(partial[SUM_EXP], rescale, exp(sinks[head] - peak))
        for i in range(0, out.shape[2], LANES):
            store_part(out[token, head], i, load(partial, OUTPUT + i) * factor)
