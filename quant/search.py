"""Scale search: how the K-quant and IQ4 encoders, and any encoder with an imatrix, choose scales.

The absmax scale puts a group's largest weight on the last level. A slightly different one often does
better, because the other weights happen to fall nearer their levels. So:

1. Try a spread of scales. Round with each, refit it to that rounding by least squares, keep the best.
2. Where scales are themselves small integers times `d`, try the integers around the ideal and keep the
   one whose rounding is really best, which is often not the nearest.

Counterpart: `make_qx_quants` and `make_qkx2_quants` in ggml-quants.c.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from refllm.quant.bits import reciprocal, signed_absmax
from refllm.quant.grids import IQ4_NL_VALUES


@dataclass(frozen=True)
class Levels:
    """The values that a code can stand for, before scaling: a range of integers, or IQ4's table."""

    lowest: int
    highest: int
    iq4: bool = False


IQ4_LEVELS = Levels(-127, 113, iq4=True)
_PLAIN_GROUP_SIZE = 16  # the one that fast_trials.py is compiled for
_RADIUS_WITHOUT_OFFSET = 2  # of the integer scales that step 2 tries


class Fit(NamedTuple):
    """weight = d * s * level - dmin * m. With one group to a block, s and m are 1."""

    codes: np.ndarray  # uint8 [N, block size]
    d: np.ndarray  # [N, 1]
    dmin: np.ndarray  # [N, 1]
    s: np.ndarray  # [N, groups]
    m: np.ndarray  # [N, groups]


@dataclass(frozen=True)
class GroupScales:
    """A block is cut into groups of `size` weights, whose scales and minimums are small integers."""

    size: int
    levels: Levels
    scale_levels: Levels
    pack: Callable[[Fit], np.ndarray]  # into blocks [N]

    def encode(self, weights: np.ndarray, importance: np.ndarray | None = None) -> np.ndarray:
        return self.pack(fit_groups(weights, importance, self.levels, self.size, self.scale_levels))


def fit_blocks(weights: np.ndarray, importance: np.ndarray | None, levels: Levels) -> Fit:
    """One F16 scale for each block, and an F16 minimum too if the levels start at 0."""
    groups = _Groups(weights, importance, weights.shape[1], levels)
    scales, offsets = (to_half(ideal) for ideal in groups.ideal_scales(offset_limit=np.inf))
    ones = np.ones(scales.shape, np.int8)
    return Fit(groups.codes(scales, offsets), scales, -offsets, ones, ones)


def fit_groups(
    weights: np.ndarray, importance: np.ndarray | None, levels: Levels, group_size: int, scale_levels: Levels
) -> Fit:
    """An integer scale for each group, and an integer minimum too if the levels start at 0."""
    if importance is None and group_size == _PLAIN_GROUP_SIZE and levels.lowest < 0 and not levels.iq4:
        return _fit_plain_groups(weights, levels, scale_levels)
    groups = _Groups(weights, importance, group_size, levels)
    scales, offsets = groups.ideal_scales(offset_limit=0)  # m is unsigned, so offsets cannot be positive
    # One weight can carry most of a group's importance, and more candidates bring a level closer to it:
    # on the worst of GPT-2's matrices, a radius of 3 cut Q5_K's weighted error by 7%.
    radius = (1 if importance is None else 3) if groups.has_offset else _RADIUS_WITHOUT_OFFSET
    d, s = _integers_around(scales, scale_levels, radius)
    dmin, m = _integers_around(-offsets, scale_levels, radius if groups.has_offset else 0)
    scales, offsets = groups.best(d * s[:, None], -dmin * m[None, :])  # every s with every m
    s, m = np.rint(scales * reciprocal(d)), np.rint(-offsets * reciprocal(dmin))
    return Fit(groups.codes(d * s, -dmin * m), d, dmin, s.astype(np.int8), m.astype(np.int8))


def _fit_plain_groups(weights: np.ndarray, levels: Levels, scale_levels: Levels) -> Fit:
    """The same result in half the time, for groups of 16 with no minimum and no importance."""
    from refllm.quant import fast_trials, trials  # loads Numba

    groups = weights.reshape(-1, fast_trials.SIZE)
    limits = np.float32(levels.lowest), np.float32(levels.highest)
    scales = np.empty((len(weights), len(groups) // len(weights)), np.float32)
    fast_trials.ideal_scales(groups, _absmax_levels(levels).ravel(), *limits, scales.ravel())
    d, s = _integers_around(scales, scale_levels, _RADIUS_WITHOUT_OFFSET)
    fast_trials.best_scales(groups, (d * s).reshape(len(s), -1), *limits, scales.ravel())
    s = np.rint(scales * reciprocal(d))
    zeros = np.zeros_like(s)
    codes = np.empty(groups.shape, np.uint8)
    trials.nearest_codes(groups, reciprocal(d * s).ravel(), zeros.ravel(), *limits, False, codes)
    return Fit(codes.reshape(weights.shape), d, np.zeros_like(d), s.astype(np.int8), zeros.astype(np.int8))


def rough_fit(weights: np.ndarray, importance: np.ndarray, groups: GroupScales) -> Fit:
    """Step 1 alone, for a caller that does step 2 itself: the nearest integer scales, and no codes yet."""
    scales, offsets = _Groups(weights, importance, groups.size, groups.levels).ideal_scales(offset_limit=0)
    d, (s,) = _integers_around(scales, groups.scale_levels, radius=0)
    dmin, (m,) = _integers_around(-offsets, groups.scale_levels, radius=0)
    return Fit(np.zeros(weights.shape, np.uint8), d, dmin, s.astype(np.int8), m.astype(np.int8))


def _integers_around(ideal: np.ndarray, levels: Levels, radius: int) -> tuple[np.ndarray, np.ndarray]:
    """An F16 unit [N, 1] for values [N, groups], and multiples near each: [2 * radius + 1, N, groups]."""
    largest = signed_absmax(ideal)
    unit = to_half(largest / np.float32(levels.lowest or levels.highest))
    steps = np.array(sorted(range(-radius, radius + 1), key=abs), np.float32)[:, None, None]
    # The largest stays on the last level, so that encoding the decoded weights finds the same unit again.
    integers = np.rint(ideal * reciprocal(unit)) + steps * (ideal != largest)
    return unit, integers.clip(levels.lowest, levels.highest)


def to_half(values: np.ndarray) -> np.ndarray:
    """Round to F16. Subnormals are coarse, so round those away from zero, which clips no weight."""
    smallest = np.float32(2**-24)
    coarse = np.copysign(np.ceil(np.abs(values) / smallest - np.float32(0.01)) * smallest, values)
    return np.where(np.abs(values) < 2**-14, coarse, values).astype(np.float16).astype(np.float32)


def error_costs(groups: np.ndarray, importance: np.ndarray | None) -> np.ndarray:
    """What a unit of squared error costs at each weight. Axis 1 runs along a group."""
    # Errors in large weights cost a little more. With 0.1 for the 2, SmolLM2's KL in IQ4_XS is 15% worse.
    costs = np.square(groups)
    costs += 2 * costs.mean(axis=1, keepdims=True)
    np.sqrt(costs, out=costs)
    if importance is not None:
        relative = importance * reciprocal(importance.max(axis=1, keepdims=True))
        # Keep every cost above zero: the calibration text may just not have activated that input.
        relative += np.float32(0.02) * relative.mean(axis=1, keepdims=True)
        relative += np.float32(1e-6)
        costs *= relative
    return costs


class _Groups:
    """Blocks [N, block size] cut into groups, in trials.py's layout. Scales and offsets are [N, groups]."""

    def __init__(self, weights: np.ndarray, importance: np.ndarray | None, size: int, levels: Levels) -> None:
        from refllm.quant import trials  # loads Numba

        self.trials = trials
        self.levels = levels
        self.has_offset = levels.lowest == 0
        self.limits = np.float32(levels.lowest), np.float32(levels.highest), levels.iq4
        self.shape = len(weights), weights.shape[1] // size
        self.groups = weights.reshape(-1, size)
        self.tiles = self._tiled(self.groups)
        self.low, self.high = self.tiles.min(axis=1), self.tiles.max(axis=1)
        # Each group is searched at magnitude 1, where squares can neither overflow nor vanish.
        self.magnitude = np.maximum(self.high, -self.low)
        self.shrink = reciprocal(self.magnitude)
        self.tiles *= self.shrink[:, None]
        self.costs = error_costs(
            self.tiles, None if importance is None else self._tiled(importance.reshape(-1, size))
        )

    def ideal_scales(self, offset_limit: float) -> tuple[np.ndarray, np.ndarray]:
        """Step 1: each group's best scale and offset, as if both could be stored exactly."""
        low, high = (self._untiled(end) for end in (self.low, self.high))
        if self.has_offset:
            low = np.minimum(low, offset_limit)
            first, last = _end_levels(self.levels)
            scales = (high - low) / (last - first)
            return self.best(scales, low - scales * first, offset_limit)
        largest = np.where(high > -low, high, low)
        return self.best(largest / _absmax_levels(self.levels), np.zeros_like(largest), -np.inf)

    def best(
        self, scales: np.ndarray, offsets: np.ndarray, offset_limit: float | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best of the candidates [..., N, groups]. With `offset_limit`, each is first refitted."""
        pairs = _pairs(scales.shape[:-2], offsets.shape[:-2])
        tiles, costs = (each.reshape(len(each), -1) for each in (self.tiles, self.costs))
        candidates = self.shrink, self._lanes(scales), self._lanes(offsets), pairs
        refitting = offset_limit is not None, np.float32(offset_limit or 0)
        best = np.empty((2, *self.shrink.shape), np.float32)
        self.trials.best_candidates(tiles, costs, *candidates, *self.limits, *refitting, best)
        return self._untiled(best[0] * self.magnitude), self._untiled(best[1] * self.magnitude)

    def codes(self, scales: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        codes = np.empty(self.groups.shape, np.uint8)
        self.trials.nearest_codes(
            self.groups, reciprocal(scales).ravel(), offsets.ravel(), *self.limits, codes
        )
        return codes.reshape(self.shape[0], -1)

    def _lanes(self, values: np.ndarray) -> np.ndarray:
        """[..., N, groups] -> [candidates, tiles, LANES], padded with zeros."""
        flat = values.reshape(-1, self.shape[0] * self.shape[1])
        if spare := -flat.shape[1] % self.trials.LANES:
            flat = np.pad(flat, ((0, 0), (0, spare)))
        return flat.reshape(len(flat), -1, self.trials.LANES)

    def _tiled(self, groups: np.ndarray) -> np.ndarray:
        lanes = self.trials.LANES
        tiles = np.empty((math.ceil(len(groups) / lanes), groups.shape[1], lanes), np.float32)
        self.trials.fill_tiles(groups, tiles)
        return tiles

    def _untiled(self, lanes: np.ndarray) -> np.ndarray:
        return lanes.reshape(-1)[: self.shape[0] * self.shape[1]].reshape(self.shape)


@cache
def _pairs(*shapes: tuple[int, ...]) -> np.ndarray:
    """The flat indices of the entries that meet when arrays of two shapes are broadcast: [pairs, 2]."""
    indices = [np.arange(math.prod(shape)).reshape(shape) for shape in shapes]
    return np.stack(np.broadcast_arrays(*indices), axis=-1).reshape(-1, 2)


@cache
def _absmax_levels(levels: Levels) -> np.ndarray:
    """Where a group's largest weight might land: near either end, since a scale may be negative.

    The last few levels are themselves candidates, so weights that are already quantized stay as they are.
    """
    if levels.iq4:
        stretches = np.linspace(0.8, 1.25, 10)
        places = np.hstack(
            [IQ4_NL_VALUES[[0, -1, 1, -2]], levels.lowest * stretches, levels.highest * stretches]
        )
    else:
        inwards = (
            np.arange(-1, 9) if levels.lowest <= -32 else np.arange(-4, 9) * max(1 / 4, levels.lowest / -32)
        )
        places = np.hstack([levels.lowest + inwards, levels.highest - inwards[:-2]])
    return places.astype(np.float32)[:, None, None]


@cache
def _end_levels(levels: Levels) -> tuple[np.ndarray, np.ndarray]:
    """Where a group's smallest and largest weights might land, as pairs."""
    first, last = np.meshgrid([0, -0.3, 0.3, -0.6], levels.highest + np.array([0, -1, 1, 2, -2, -3, -6]) / 3)
    return first.astype(np.float32).reshape(-1, 1, 1), last.astype(np.float32).reshape(-1, 1, 1)
