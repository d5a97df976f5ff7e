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
_TINY = np.float32(1e-20)
_IQ4_STEPS = np.diff(IQ4_NL_VALUES).astype(np.float32)
_Q, _QQ, _R, _QR, _RR = range(5)  # rows of weighted sums, of levels q and residuals r


@jit
def best_candidates(
    weights: np.ndarray,  # [tiles, group size, LANES]
    costs: np.ndarray,  # the same: what a unit of squared error costs at each weight
    scales: np.ndarray,  # [candidates, tiles, LANES]
    offsets: np.ndarray,  # the same
    lowest: np.float32,
    highest: np.float32,
    iq4: bool,
    refit: bool,
    offset_limit: np.float32,
    best: np.ndarray,  # out [3, tiles, LANES]: scale, offset, and error (which must start at infinity)
) -> None:
    """Round each group to scale * level + offset for each candidate, and measure the error.

    The levels are the integers from `lowest` to `highest`, or IQ4's values. With `refit`, a candidate
    only decides the rounding, and is then replaced by the least-squares fit to the levels it chose.
    """
    sums = np.empty((5, LANES), np.float32)
    total_cost = np.empty(LANES, np.float32)
    inverse = np.empty(LANES, np.float32)
    for tile in range(weights.shape[0]):
        for lane in range(LANES):
            total_cost[lane] = 0
        for i in range(weights.shape[1]):
            for lane in range(LANES):
                total_cost[lane] += costs[tile, i, lane]

        for candidate in range(scales.shape[0]):
            scale, offset = scales[candidate, tile], offsets[candidate, tile]
            for lane in range(LANES):
                inverse[lane] = _divide(_ONE, scale[lane], abs(scale[lane]) > _TINY)
            for row in range(5):
                for lane in range(LANES):
                    sums[row, lane] = 0

            for i in range(weights.shape[1]):
                if iq4:
                    for lane in range(LANES):
                        x = weights[tile, i, lane]
                        q = _nearest_iq4(x * inverse[lane], lowest)
                        _add(sums, lane, costs[tile, i, lane], q, x - scale[lane] * q)
                else:
                    for lane in range(LANES):
                        x = weights[tile, i, lane] - offset[lane]
                        q = _nearest_integer(x * inverse[lane], lowest, highest)
                        _add(sums, lane, costs[tile, i, lane], q, x - scale[lane] * q)

            for lane in range(LANES):
                d_scale, d_offset = _least_squares(sums, lane, total_cost[lane], offset_limit - offset[lane])
                if not refit:
                    d_scale = d_offset = _ZERO
                error = sums[_RR, lane] - d_scale * sums[_QR, lane] - d_offset * sums[_R, lane]
                if error < best[2, tile, lane]:
                    best[0, tile, lane] = scale[lane] + d_scale
                    best[1, tile, lane] = offset[lane] + d_offset
                    best[2, tile, lane] = error


@inline
def _nearest_integer(x: np.float32, lowest: np.float32, highest: np.float32) -> np.float32:
    x = x if x > lowest else lowest
    return np.rint(x if x < highest else highest)


@inline
def _nearest_iq4(x: np.float32, level: np.float32) -> np.float32:
    """Climb from the lowest level, one step for each midpoint that x is above."""
    for step in range(15):
        level += _IQ4_STEPS[step] if x > IQ4_NL_MIDPOINTS[step] else _ZERO
    return level


@inline
def _add(sums: np.ndarray, lane: int, cost: np.float32, q: np.float32, r: np.float32) -> None:
    sums[_Q, lane] += cost * q
    sums[_QQ, lane] += cost * q * q
    sums[_R, lane] += cost * r
    sums[_QR, lane] += cost * q * r
    sums[_RR, lane] += cost * r * r


@inline
def _least_squares(
    sums: np.ndarray, lane: int, total_cost: np.float32, limit: np.float32
) -> tuple[np.float32, np.float32]:
    """Corrections that fit r = d_scale * q + d_offset. d_offset is 0 if over `limit` or if q is flat."""
    q, qq, r, qr = sums[_Q, lane], sums[_QQ, lane], sums[_R, lane], sums[_QR, lane]
    spread = total_cost * qq - q * q
    d_offset = _divide(qq * r - q * qr, spread, spread > np.float32(1e-4) * total_cost * qq)
    d_offset = d_offset if d_offset <= limit else _ZERO
    return _divide(qr - d_offset * q, qq, qq > _TINY), d_offset


@inline
def _divide(numerator: np.float32, denominator: np.float32, safe: bool) -> np.float32:
    return numerator / denominator if safe else _ZERO
