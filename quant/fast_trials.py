"""trials.py's loop for one case: Q3_K and Q6_K without an importance. It chooses exactly the same scales.

With groups of 16 and no offset, a candidate's whole trial fits in registers. And the costs and candidates are
made here a tile at a time, since NumPy's arrays of them took longer to allocate and fill than to search.
"""

import numpy as np

from refllm.jit import inline, jit
from refllm.quant.trials import LANES, TINY, divide, nearest_integer

SIZE = 16  # of a group

_ZERO = np.float32(0)
_ONE = np.float32(1)
_SMALLEST_NORMAL = np.finfo(np.float32).tiny
# Rows of one working array, as in trials.py.
_WEIGHTS = 0
_COSTS = SIZE * LANES
_FIRST = 2 * SIZE * LANES
_WORK = _FIRST + 9 * LANES
_LARGEST, _SHRINK, _SCALE, _INVERSE, _QQ, _QR, _RR, _BEST_SCALE, _BEST_ERROR = range(_FIRST, _WORK, LANES)


@jit
def ideal_scales(
    groups: np.ndarray,  # [groups, SIZE]
    places: np.ndarray,  # the levels on which to try each group's largest weight
    lowest: np.float32,
    highest: np.float32,
    best: np.ndarray,  # out [groups]: refitted by least squares
) -> None:
    work = np.zeros(_WORK, np.float32)
    for start in range(0, len(groups), LANES):
        _load_tile(work, groups[start : start + LANES])
        for place in places:
            for lane in range(LANES):
                _set_scale(work, lane, work[_LARGEST + lane] / place)
            _try_scales(work, lowest, highest, True)
        _store_best(work, best[start : start + LANES])


@jit
def best_scales(
    groups: np.ndarray,  # [groups, SIZE]
    scales: np.ndarray,  # [candidates, groups]
    lowest: np.float32,
    highest: np.float32,
    best: np.ndarray,  # out [groups]
) -> None:
    work = np.zeros(_WORK, np.float32)
    for start in range(0, len(groups), LANES):
        _load_tile(work, groups[start : start + LANES])
        for candidate in range(len(scales)):
            some = scales[candidate, start : start + LANES]
            for lane in range(len(some)):
                _set_scale(work, lane, some[lane])
            _try_scales(work, lowest, highest, False)
        _store_best(work, best[start : start + LANES])


@inline
def _load_tile(work: np.ndarray, groups: np.ndarray) -> None:
    """Each group at magnitude 1, and its `error_costs`. Spare lanes keep what they held."""
    flat = groups.reshape(-1)
    for lane in range(len(groups)):
        for i in range(SIZE):
            work[_WEIGHTS + i * LANES + lane] = flat[lane * SIZE + i]
    for lane in range(LANES):
        low = high = work[_WEIGHTS + lane]
        for i in range(1, SIZE):
            weight = work[_WEIGHTS + i * LANES + lane]
            low = weight if weight < low else low
            high = weight if weight > high else high
        largest = high if high > -low else low
        work[_LARGEST + lane] = largest
        work[_SHRINK + lane] = divide(_ONE, abs(largest), abs(largest) >= _SMALLEST_NORMAL)
        work[_BEST_SCALE + lane] = np.inf
        work[_BEST_ERROR + lane] = np.inf
    for lane in range(LANES):
        total = _ZERO
        for i in range(SIZE):
            weight = work[_WEIGHTS + i * LANES + lane] * work[_SHRINK + lane]
            work[_WEIGHTS + i * LANES + lane] = weight
            total += weight * weight
        twice_the_mean = np.float32(2) * (total / np.float32(SIZE))
        for i in range(SIZE):
            weight = work[_WEIGHTS + i * LANES + lane]
            work[_COSTS + i * LANES + lane] = np.sqrt(weight * weight + twice_the_mean)


@inline
def _set_scale(work: np.ndarray, lane: int, scale: np.float32) -> None:
    scale *= work[_SHRINK + lane]
    work[_SCALE + lane] = scale
    work[_INVERSE + lane] = divide(_ONE, scale, abs(scale) > TINY)


@inline
def _try_scales(work: np.ndarray, lowest: np.float32, highest: np.float32, refit: bool) -> None:
    """The sums get a loop to themselves, or they would spill from their registers."""
    for lane in range(LANES):
        qq = qr = rr = _ZERO  # weighted sums, of levels q and residuals r
        for i in range(SIZE):
            weight = work[_WEIGHTS + i * LANES + lane]
            cost = work[_COSTS + i * LANES + lane]
            q = nearest_integer(weight * work[_INVERSE + lane], lowest, highest)
            r = weight - work[_SCALE + lane] * q
            qq += cost * q * q
            qr += cost * q * r
            rr += cost * r * r
        work[_RR + lane] = rr
        if refit:
            work[_QQ + lane] = qq
            work[_QR + lane] = qr
    for lane in range(LANES):
        candidate = work[_SCALE + lane], work[_RR + lane]
        if refit:
            correction = divide(work[_QR + lane], work[_QQ + lane], work[_QQ + lane] > TINY)
            candidate = candidate[0] + correction, candidate[1] - correction * work[_QR + lane]
        best = work[_BEST_SCALE + lane], work[_BEST_ERROR + lane]
        work[_SCALE + lane], work[_RR + lane] = candidate if candidate[1] < best[1] else best
    for lane in range(LANES):  # apart, as in trials.py, to avoid masked stores
        work[_BEST_SCALE + lane] = work[_SCALE + lane]
        work[_BEST_ERROR + lane] = work[_RR + lane]


@inline
def _store_best(work: np.ndarray, best: np.ndarray) -> None:
    for lane in range(len(best)):
        best[lane] = work[_BEST_SCALE + lane] * abs(work[_LARGEST + lane])
