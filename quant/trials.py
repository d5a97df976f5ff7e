"""The inner loop of the scale search: try candidate scales on groups of weights, and keep the best.

Each SIMD lane works on a different group, so the innermost loops have no sums across lanes and no
branches, and LLVM auto-vectorizes them. The loop is compute-bound: a tile stays in L1 throughout.
"""

import numpy as np

from refllm.jit import inline, jit
from refllm.quant.grids import IQ4_NL_MIDPOINTS, IQ4_NL_VALUES

LANES = 128

_ZERO = np.float32(0)
_ONE = np.float32(1)
TINY = np.float32(1e-20)
# The working rows lie at constant places in one array, so that LLVM can see that they do not overlap.
_WORK = 12 * LANES
_Q, _QQ, _R, _QR, _RR = range(0, 5 * LANES, LANES)  # weighted sums, of levels q and residuals r
_SCALE, _INVERSE, _OFFSET, _COST = range(5 * LANES, 9 * LANES, LANES)  # the candidate, and the sum of costs
_BEST_SCALE, _BEST_OFFSET, _BEST_ERROR = range(9 * LANES, _WORK, LANES)
_UNROLL = 4  # weights that are added to the sums while those are in registers

# Midpoints are multiples of 1/2, so twice a number, rounded up, decides its nearest level.
_IQ4_CODES = np.searchsorted(2 * IQ4_NL_MIDPOINTS, np.arange(-256, 257)).astype(np.uint8)
_IQ4_LEVELS = IQ4_NL_VALUES[_IQ4_CODES].astype(np.float32)


@jit
def fill_tiles(groups: np.ndarray, tiles: np.ndarray) -> None:
    """[groups, group size] -> [tiles, group size, LANES], padded with zeros."""
    for tile in range(len(tiles)):
        some = groups[tile * LANES : (tile + 1) * LANES]
        for i in range(tiles.shape[1]):
            for lane in range(len(some)):
                tiles[tile, i, lane] = some[lane, i]
            for lane in range(len(some), LANES):
                tiles[tile, i, lane] = 0


@jit
def best_candidates(
    weights: np.ndarray,  # [tiles, group size * LANES]
    costs: np.ndarray,  # the same: what a unit of squared error costs at each weight
    shrink: np.ndarray,  # [tiles, LANES]: what the weights were multiplied by, as candidates will be
    scales: np.ndarray,  # [any, tiles, LANES]
    offsets: np.ndarray,  # [any, tiles, LANES]
    candidates: np.ndarray,  # [candidates, 2]: the index of a scale and of an offset
    lowest: np.float32,
    highest: np.float32,
    iq4: bool,
    refit: bool,
    offset_limit: np.float32,
    best: np.ndarray,  # out [2, tiles, LANES]: scale and offset
) -> None:
    """Round each group to scale * level + offset for each candidate, and measure the error.

    The levels are the integers from `lowest` to `highest`, or IQ4's values. With `refit`, a candidate
    only decides the rounding, and is then replaced by the least-squares fit to the levels it chose.
    """
    work = np.empty(_WORK, np.float32)
    levels = np.empty(weights.shape[1], np.float32)
    indices = np.empty(weights.shape[1], np.uint32)
    for tile in range(len(weights)):
        x = weights[tile]
        cost = costs[tile]
        work[_COST:_BEST_SCALE] = 0
        work[_BEST_SCALE:] = np.inf
        for i in range(len(x) // LANES):
            for lane in range(LANES):
                work[_COST + lane] += cost[i * LANES + lane]

        for candidate in range(len(candidates)):
            which_scale, which_offset = candidates[candidate, 0], candidates[candidate, 1]
            for lane in range(LANES):
                scale = scales[which_scale, tile, lane] * shrink[tile, lane]
                work[_SCALE + lane] = scale
                work[_INVERSE + lane] = divide(_ONE, scale, abs(scale) > TINY)
                work[_OFFSET + lane] = offsets[which_offset, tile, lane] * shrink[tile, lane]
            if iq4:
                _round_to_iq4(work, x, indices, levels)
            else:
                _round_to_integers(work, x, lowest, highest, levels)
            if lowest == 0:  # with a constant flag, each call is compiled to a loop with no needless work
                _add_up(work, x, cost, levels, True)
                _keep_if_better(work, refit, offset_limit, True)
            else:
                _add_up(work, x, cost, levels, False)
                _keep_if_better(work, refit, offset_limit, False)

        for lane in range(LANES):
            best[0, tile, lane] = work[_BEST_SCALE + lane]
            best[1, tile, lane] = work[_BEST_OFFSET + lane]


@inline
def _round_to_integers(
    work: np.ndarray, weights: np.ndarray, lowest: np.float32, highest: np.float32, levels: np.ndarray
) -> None:
    for i in range(len(weights) // LANES):
        for lane in range(LANES):
            scaled = (weights[i * LANES + lane] - work[_OFFSET + lane]) * work[_INVERSE + lane]
            levels[i * LANES + lane] = nearest_integer(scaled, lowest, highest)


@inline
def _round_to_iq4(work: np.ndarray, weights: np.ndarray, indices: np.ndarray, levels: np.ndarray) -> None:
    for i in range(len(weights) // LANES):
        for lane in range(LANES):
            indices[i * LANES + lane] = _iq4_index(weights[i * LANES + lane] * work[_INVERSE + lane])
    for at in range(len(levels)):  # apart, or the look-up would keep the loop above from being vectorized
        levels[at] = _IQ4_LEVELS[indices[at]]


@inline
def _add_up(
    work: np.ndarray, weights: np.ndarray, costs: np.ndarray, levels: np.ndarray, has_offset: bool
) -> None:
    for index in range(_Q, _RR + LANES):
        work[index] = 0
    for part in range(len(weights) // (_UNROLL * LANES)):
        for lane in range(LANES):
            scale = work[_SCALE + lane]
            offset = work[_OFFSET + lane] if has_offset else _ZERO
            sum_q, sum_r = work[_Q + lane], work[_R + lane]
            sum_qq, sum_qr, sum_rr = work[_QQ + lane], work[_QR + lane], work[_RR + lane]
            for i in range(_UNROLL):
                at = np.uint64((part * _UNROLL + i) * LANES + lane)
                q = levels[at]
                r = weights[at] - offset - scale * q
                sum_q += costs[at] * q
                sum_r += costs[at] * r
                sum_qq += costs[at] * q * q
                sum_qr += costs[at] * q * r
                sum_rr += costs[at] * r * r
            work[_QQ + lane], work[_QR + lane], work[_RR + lane] = sum_qq, sum_qr, sum_rr
            if has_offset:
                work[_Q + lane], work[_R + lane] = sum_q, sum_r


@inline
def _keep_if_better(work: np.ndarray, refit: bool, offset_limit: np.float32, has_offset: bool) -> None:
    """With `refit`, first find the corrections that fit r = d_scale * q + d_offset, by least squares."""
    for lane in range(LANES):
        q, qq, r, qr = work[_Q + lane], work[_QQ + lane], work[_R + lane], work[_QR + lane]
        d_offset = _ZERO
        if has_offset:  # it stays 0 if q is flat, or if the offset would pass its limit
            cost = work[_COST + lane]
            spread = cost * qq - q * q
            d_offset = divide(qq * r - q * qr, spread, refit & (spread > np.float32(1e-4) * cost * qq))
            d_offset = d_offset if d_offset <= offset_limit - work[_OFFSET + lane] else _ZERO
        d_scale = divide(qr - d_offset * q, qq, refit & (qq > TINY))
        error = work[_RR + lane] - d_scale * qr - d_offset * r
        candidate = work[_SCALE + lane] + d_scale, work[_OFFSET + lane] + d_offset, error
        best = work[_BEST_SCALE + lane], work[_BEST_OFFSET + lane], work[_BEST_ERROR + lane]
        winner = candidate if error < best[2] else best
        work[_SCALE + lane], work[_OFFSET + lane], work[_RR + lane] = winner
    for lane in range(LANES):  # in one loop these would become masked stores, which are slow on AMD's AVX2
        work[_BEST_SCALE + lane] = work[_SCALE + lane]
        work[_BEST_OFFSET + lane] = work[_OFFSET + lane]
        work[_BEST_ERROR + lane] = work[_RR + lane]


@jit
def nearest_codes(
    groups: np.ndarray,  # [groups, group size]
    inverses: np.ndarray,  # [groups]: of the scales
    offsets: np.ndarray,  # [groups]
    lowest: np.float32,
    highest: np.float32,
    iq4: bool,
    codes: np.ndarray,  # out, as `groups`: the number of the nearest level, counting from 0
) -> None:
    for group in range(len(groups)):
        offset = offsets[group]
        inverse = inverses[group]
        if iq4:
            for i in range(groups.shape[1]):
                codes[group, i] = _IQ4_CODES[_iq4_index((groups[group, i] - offset) * inverse)]
        else:
            for i in range(groups.shape[1]):
                level = nearest_integer((groups[group, i] - offset) * inverse, lowest, highest)
                codes[group, i] = np.int32(level - lowest)


@inline
def nearest_integer(x: np.float32, lowest: np.float32, highest: np.float32) -> np.float32:
    x = x if x > lowest else lowest
    return np.rint(x if x < highest else highest)


@inline
def _iq4_index(x: np.float32) -> np.uint32:
    twice = x + x
    twice = twice if twice > np.float32(-256) else np.float32(-256)
    twice = twice if twice < np.float32(256) else np.float32(256)
    return np.uint32(np.int32(np.ceil(twice) + np.float32(256)))


@inline
def divide(numerator: np.float32, denominator: np.float32, safe: bool) -> np.float32:
    return numerator / denominator if safe else _ZERO
