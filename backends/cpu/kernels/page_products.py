"""Attention's two products for one page of the cache: queries @ keys, and weights @ values.

Both have one output per lane, as in `matmul`, and take the rows a tile at a time. Each prefetches the page
`ahead`, which is a cache type and an array.

A float page is multiplied in float. The codes of a quantized page stay integers, and the queries or weights
are rounded to 16 bits instead. With AVX2 that makes decode's attention 1.4 to 1.9 times as fast as converting
the codes to float, whether in registers or a page at a time.
"""

from functools import reduce
from typing import Any

import numpy as np

from refllm.backends.batch import PAGE_SIZE
from refllm.backends.cpu.calls import ceil_div, chooses
from refllm.backends.cpu.kernels.pages import (
    BLOCK,
    CacheType,
    key_codes,
    scales,
    value_codes,
)
from refllm.backends.cpu.simd import (
    LANES,
    TIER,
    Array,
    Vec,
    fma,
    from_half,
    largest_magnitude,
    load,
    maximum,
    prefetch,
    round_to_int,
    simd,
    stack,
    store,
    where,
    zeros,
)
from refllm.backends.cpu.simd.dot16 import LARGEST_INT16, RUN_WORDS, dot16, store_for_dot16
from refllm.backends.cpu.simd.vector import constant
from refllm.jit import splice

FEW_ROWS = 4
MANY_ROWS = 8 if TIER.registers == 32 else 6
OUTPUT = 16  # where the weighted sum of values starts in a row of `partial`


@simd
def add_outer(sums: Vec, left: Array, k: Vec, right: Array, column: Vec) -> Vec:
    """sums[r, c] += left[r, k] * right[k, column + c]"""
    row = load(right[k], column)
    factors = stack([left[r].scalar(k) for r in range(len(sums))])
    return fma(factors, from_half(row) if right.dtype == np.uint16 else row, sums)


@simd
def prefetch_vectors(cache_type: CacheType, page: Array, number: Vec, count: int) -> None:
    """The page's run `number` of so many vectors."""
    nbytes = count * cache_type.vector_bytes
    prefetch(page.view(np.uint8), number * nbytes, nbytes)


@simd
def store_rows(array: Array, column: Vec, tile: Vec) -> None:
    for row, values in enumerate(tile):
        store(array[row], column, values)


@simd
def load_rows(array: Array, column: Vec, like: Vec) -> Vec:
    return stack([load(array[row], column) for row in range(len(like))])


# Float pages.


@splice
def score_tile(
    zero_tile: Vec, queries: np.ndarray, keys: np.ndarray, count: int, scores: np.ndarray, ahead: Any
) -> None:
    for part in range(ceil_div(count, LANES)):
        sums = zero_tile
        for i in range(len(keys)):
            prefetch_vectors(ahead[0], ahead[1], part * len(keys) + i, 1)
            sums = add_outer(sums, queries, i, keys, part * LANES)
        store_rows(scores, part * LANES, sums)


@splice
def add_value_tile(
    zero_tile: Vec, weights: np.ndarray, values: np.ndarray, count: int, partial: np.ndarray, ahead: Any
) -> None:
    """Slots from `count` on hold leftovers, and 0 * NaN would be NaN."""
    for part in range((partial.shape[1] - OUTPUT) // LANES):
        sums = load_rows(partial, OUTPUT + part * LANES, zero_tile)
        for i in range(count):
            prefetch_vectors(ahead[0], ahead[1], part * PAGE_SIZE + i, 1)
            sums = add_outer(sums, weights, i, values, part * LANES)
        store_rows(partial, OUTPUT + part * LANES, sums)


def score_floats(
    k_type: Any, queries: np.ndarray, keys: np.ndarray, count: int, scores: np.ndarray, ahead: Any
) -> None:
    for row in range(0, len(queries), MANY_ROWS):
        if len(queries) - row > FEW_ROWS:
            score_tile(zeros(MANY_ROWS), queries[row:], keys, count, scores[row:], ahead)
        else:
            score_tile(zeros(FEW_ROWS), queries[row:], keys, count, scores[row:], ahead)


def add_floats(
    v_type: Any,
    weights: np.ndarray,
    values: np.ndarray,
    count: int,
    partial: np.ndarray,
    ahead: Any,
    rounded: np.ndarray,
) -> None:
    for row in range(0, len(weights), MANY_ROWS):
        if len(weights) - row > FEW_ROWS:
            add_value_tile(zeros(MANY_ROWS), weights[row:], values, count, partial[row:], ahead)
        else:
            add_value_tile(zeros(FEW_ROWS), weights[row:], values, count, partial[row:], ahead)


# Quantized pages.


def round_to_16_bits(runs: Vec, out: Array) -> None:
    """Write rows of BLOCK floats as the runs of `dot16`, and after them the one scale that they share."""
    peak = largest_magnitude(reduce(maximum, runs.view(np.int32) & 0x7FFFFFFF))
    for number, run in enumerate(round_to_int(runs * (LARGEST_INT16 / maximum(peak, 1e-30)))):
        store_for_dot16(out.view(np.int32), number * RUN_WORDS, run)
    store(out, len(runs) * RUN_WORDS, peak * (1 / LARGEST_INT16))


@simd
def round_query(k_type: CacheType, query: Array, block: Vec) -> None:
    """In place, if the keys are quantized."""
    if k_type.is_quantized:
        run = query.view(np.float32, block * BLOCK)
        neighbours_in_one_step = np.arange(BLOCK).reshape(-1, 4).T.ravel().tolist()
        round_to_16_bits(load(run, 0, BLOCK).take(neighbours_in_one_step), run)


@simd
def score_block(
    height: int, k_type: CacheType, queries: Array, keys: Array, block: Vec, column: Vec, scores: Array
) -> None:
    """Add one block's part to the scores of LANES keys."""
    runs = [queries[row].view(np.float32, block * BLOCK) for row in range(height)]
    total = dot16(key_codes(k_type, keys, block, column), k_type.bits, [run.view(np.int32) for run in runs])
    factors = scales(k_type, keys, block, column, LANES) * stack([run.scalar(RUN_WORDS) for run in runs])
    store_rows(scores, column, fma(total, factors, load_rows(scores, column, total)))


@simd
def value_scales(v_type: CacheType, values: Array, block: Vec, count: Vec) -> Vec:
    """Of a page, in runs. Slots from `count` on hold leftovers, and get zeros."""
    places = stack([constant(run) for run in np.arange(PAGE_SIZE, dtype=np.int32).reshape(-1, BLOCK)])
    d = stack([scales(v_type, values, block, start, BLOCK) for start in range(0, PAGE_SIZE, BLOCK)])
    return where(places < count, d, 0.0)


@simd
def round_weights(weights: Array, d: Vec, out: Array) -> None:
    """Each value has its own scale, so that goes into its weight."""
    round_to_16_bits(d * stack([load(weights, start, BLOCK) for start in range(0, PAGE_SIZE, BLOCK)]), out)


@simd
def add_value_run(
    height: int, v_type: CacheType, rounded: Array, values: Array, run: Vec, column: Vec, partial: Array
) -> None:
    """Add LANES columns of a run of BLOCK values."""
    runs = [rounded[row].view(np.int32, run * RUN_WORDS) for row in range(height)]
    total = dot16(value_codes(v_type, values, run, column), v_type.bits, runs)
    factors = stack([rounded[row].scalar(PAGE_SIZE // 2) for row in range(height)])
    store_rows(partial, OUTPUT + column, fma(total, factors, load_rows(partial, OUTPUT + column, total)))


def score_codes(
    k_type: Any, queries: np.ndarray, keys: np.ndarray, count: int, scores: np.ndarray, ahead: Any
) -> None:
    n_blocks = len(keys) // k_type.block_units
    for row in range(0, len(queries), FEW_ROWS):
        tile = queries[row : row + FEW_ROWS]
        out = scores[row:]
        for part in range(ceil_div(count, LANES)):
            store_rows(out, part * LANES, zeros(FEW_ROWS))
            for block in range(n_blocks):
                prefetch_vectors(ahead[0], ahead[1], part * n_blocks + block, BLOCK)
                # Low tiles gain q4_0 about 5% with 3 query heads to a KV head, and 30% with 1.
                if len(tile) == 4:
                    score_block(4, k_type, tile, keys, block, part * LANES, out)
                elif len(tile) == 3:
                    score_block(3, k_type, tile, keys, block, part * LANES, out)
                else:
                    score_block(2, k_type, tile, keys, block, part * LANES, out)


def add_codes(
    v_type: Any,
    weights: np.ndarray,
    values: np.ndarray,
    count: int,
    partial: np.ndarray,
    ahead: Any,
    rounded: np.ndarray,
) -> None:
    for row in range(0, len(weights), FEW_ROWS):
        tile = weights[row : row + FEW_ROWS]
        out = partial[row:]
        for block in range(len(values) // v_type.block_units):
            d = value_scales(v_type, values, block, count)
            for i in range(len(tile)):
                round_weights(tile[i], d, rounded[i])
            for part in range(block * BLOCK // LANES, (block + 1) * BLOCK // LANES):
                for run in range(ceil_div(count, BLOCK)):
                    prefetch_vectors(ahead[0], ahead[1], part * (PAGE_SIZE // BLOCK) + run, BLOCK)
                    if len(tile) == 4:
                        add_value_run(4, v_type, rounded, values, run, part * LANES, out)
                    elif len(tile) == 3:
                        add_value_run(3, v_type, rounded, values, run, part * LANES, out)
                    else:
                        add_value_run(2, v_type, rounded, values, run, part * LANES, out)


# Each cache type is compiled with only its own products.


def score_page(
    k_type: Any, queries: np.ndarray, keys: np.ndarray, count: int, scores: np.ndarray, ahead: Any
) -> None:
    """scores = queries @ keys, for the first `count` keys. Both arrays need spare rows to fill a tile."""
    raise NotImplementedError


@chooses(score_page)
def _score_page_for(k_type: Any, queries: Any, keys: Any, count: Any, scores: Any, ahead: Any) -> Any:
    return score_codes if k_type.value.is_quantized else score_floats


def add_values(
    v_type: Any,
    weights: np.ndarray,
    values: np.ndarray,
    count: int,
    partial: np.ndarray,
    ahead: Any,
    rounded: np.ndarray,
) -> None:
    """partial += weights @ values, likewise. `rounded` is scratch, [FEW_ROWS, PAGE_SIZE]."""
    raise NotImplementedError


@chooses(add_values)
def _add_values_for(
    v_type: Any, weights: Any, values: Any, count: Any, partial: Any, ahead: Any, rounded: Any
) -> Any:
    return add_codes if v_type.value.is_quantized and not v_type.value.transposed else add_floats
