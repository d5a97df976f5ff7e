"""Round one strip of a matrix, with error feedback from column to column. Read feedback.py first.

How much can be chosen along the way depends on the format. A codebook rounds several weights at once, so
there is no feedback within its strips. Other formats keep their encoder's scales and get new codes. In a
K-quant, each group's scale is chosen only when its turn comes: a searched scale is good because the weights
happen to lie near its levels, and that luck is lost if feedback moves them afterwards.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from refllm.jit import jit
from refllm.quant.codec import NO_SCALE_OVERFLOWS_BELOW, dequantize, quantize
from refllm.quant.format import Format, PackedTensor
from refllm.quant.search import Fit, GroupScales, Levels, rough_fit
from refllm.quant.trials import nearest_integer

_PANEL = 32  # columns that are rounded in one call; the errors of earlier panels arrive by a matrix product
_RADIUS = 3  # of the scales and minimums that are tried around a group's rough ones
_RADIUS_WITHOUT_MINIMUM = 15


class Strip(NamedTuple):
    columns: slice
    from_earlier: np.ndarray  # [earlier columns, n]: the share of their errors that each column makes up for
    order: np.ndarray  # [n]: in which its columns are rounded
    factor: np.ndarray  # [n, n]: its own corner of C, in that order

    @property
    def carry(self) -> np.ndarray:
        """[i, j], in the order of rounding: the share of column j's error that column i makes up for."""
        return self.factor / self.factor.diagonal()[:, None]

    @property
    def costs(self) -> np.ndarray:
        """[n], as stored: of the part of each column's error that no later column can make up for."""
        return np.square(self.factor.diagonal())[np.argsort(self.order)]


def round_strip(targets: np.ndarray, strip: Strip, format: Format, name: str) -> PackedTensor:
    """`targets` [out, n] already make up for the earlier strips."""
    if format.codes is None or format.codes.store is None:
        whole_costs = np.square(strip.factor).sum(axis=0)[np.argsort(strip.order)]
        return quantize(targets, format, whole_costs, name)
    if format.codes.groups and np.abs(targets).max() <= NO_SCALE_OVERFLOWS_BELOW:  # `quantize` checks others
        fit = _fit_group_by_group(targets, strip, format.codes.groups, _stretch(format))
        return PackedTensor(format, targets.shape, format.codes.groups.pack(fit).view(np.uint8), name)
    packed = quantize(targets, format, strip.costs, name)
    # [out, n] -> [n, out], so that each column is contiguous.
    columns, scales, offsets = (each.T[strip.order] for each in (targets, *_scales_and_offsets(packed)))
    codes = np.empty(columns.shape, np.uint8)
    codes[strip.order] = _round_columns(columns, scales, offsets, strip.carry, format.codes.levels)
    format.codes.store(packed.blocks.reshape(-1), codes.T.reshape(-1, format.block_size))
    return packed


@cache
def _stretch(format: Format) -> np.float32:
    """Rounding for the least error shrinks the weights, by 1.3% in Q3_K, and unlike noise that adds up from
    layer to layer. Stretching them first adds noise, so only half of it is undone.
    """
    weights = np.random.default_rng(0).standard_normal(2**16, np.float32)
    shrinkage = 1 - dequantize(quantize(weights, format)) @ weights / (weights @ weights)
    return np.float32(1 + shrinkage / 2)


def _fit_group_by_group(targets: np.ndarray, strip: Strip, groups: GroupScales, stretch: np.float32) -> Fit:
    """The strip is one block wide, and its order keeps each group's columns together."""
    costs = strip.costs
    carry = strip.carry
    levels = range(groups.levels.lowest, groups.levels.highest + 1)
    fit = rough_fit(stretch * targets, np.broadcast_to(costs, targets.shape), groups)
    columns = targets.T[strip.order]  # [n, out]
    errors = np.empty_like(columns)
    for start in range(0, len(columns), groups.size):
        own = slice(start, start + groups.size)
        stored = strip.order[own]
        corrections = np.linalg.inv(carry[own, own]) @ (carry[own, :start] @ errors[:start])
        aims = stretch * (columns[own] + corrections)
        grid = _choose_scales(fit, stored[0] // groups.size, aims, costs[stored], groups)
        scales, offsets = (np.tile(each, (groups.size, 1)) for each in grid)
        codes = _round_columns(aims, scales, offsets, carry[own, own], levels)
        errors[own] = columns[own] - (scales * (codes + np.float32(levels.start)) + offsets)
        fit.codes[:, stored] = codes.T
    return fit


def _choose_scales(
    fit: Fit, group: int, weights: np.ndarray, costs: np.ndarray, groups: GroupScales
) -> tuple[np.ndarray, np.ndarray]:
    """Improve a group's s and m in `fit`, for its weights [size, out]. Returns scales and offsets [out]."""
    s = fit.s[:, group]
    m = fit.m[:, group]
    if groups.levels.lowest == 0:
        s_choices, m_choices = (_around(each, _RADIUS, groups.scale_levels) for each in (s, m))
    else:  # the levels are not symmetric, so the other sign may be better
        both_signs = s, -s.astype(np.float32)
        s_choices = np.vstack(
            [_around(each, _RADIUS_WITHOUT_MINIMUM, groups.scale_levels) for each in both_signs]
        )
        m_choices = _around(m, 0, groups.scale_levels)
    d = fit.d[:, 0]
    dmin = fit.dmin[:, 0]
    limits = np.float32(groups.levels.lowest), np.float32(groups.levels.highest)
    errors = np.zeros((len(s_choices), len(m_choices), len(s)), np.float32)
    _add_errors(weights, costs / costs.max(), d * s_choices, -dmin * m_choices, *limits, errors)
    best_s, best_m = np.divmod(errors.reshape(-1, len(s)).argmin(axis=0), len(m_choices))
    rows = np.arange(len(s))
    s[:] = s_choices[best_s, rows]
    m[:] = m_choices[best_m, rows]
    return d * s, -dmin * m


def _around(integers: np.ndarray, radius: int, levels: Levels) -> np.ndarray:
    """[out] -> [2 * radius + 1, out]"""
    steps = np.arange(-radius, radius + 1, dtype=np.float32)[:, None]
    return (integers + steps).clip(levels.lowest, levels.highest)


@jit
def _add_errors(
    weights: np.ndarray,  # [size, out]
    costs: np.ndarray,  # [size]
    scales: np.ndarray,  # [any, out]
    offsets: np.ndarray,  # [any, out]
    lowest: np.float32,
    highest: np.float32,
    errors: np.ndarray,  # out [scales, offsets, out]: of rounding with each pair
) -> None:
    n_rows = weights.shape[1]
    inverses = np.empty(n_rows, np.float32)
    for a in range(len(scales)):
        for row in range(n_rows):
            inverses[row] = np.float32(1) / scales[a, row] if scales[a, row] else np.float32(0)
        for b in range(len(offsets)):
            for i in range(len(weights)):
                cost = costs[i]
                for row in range(n_rows):
                    weight = weights[i, row] - offsets[b, row]
                    error = weight - scales[a, row] * nearest_integer(weight * inverses[row], lowest, highest)
                    errors[a, b, row] += cost * error * error


def _scales_and_offsets(packed: PackedTensor) -> tuple[np.ndarray, np.ndarray]:
    """Each weight's, found by decoding with all codes at the lowest level and then at the highest."""
    codes = packed.format.codes
    assert codes and codes.store
    blocks = packed.blocks.reshape(-1)
    ends = []
    for code in (np.argmin(codes.levels), np.argmax(codes.levels)):
        codes.store(blocks, np.full((len(blocks), packed.format.block_size), code, np.uint8))
        ends.append(dequantize(packed))
    scales = (ends[1] - ends[0]) / np.float32(max(codes.levels) - min(codes.levels))
    return scales, ends[0] - scales * np.float32(min(codes.levels))


def _round_columns(
    weights: np.ndarray, scales: np.ndarray, offsets: np.ndarray, carry: np.ndarray, levels: Sequence[int]
) -> np.ndarray:
    """The codes. All arrays but `carry` are [in, out]."""
    values = np.array(levels, np.float32)
    # The levels are integers, so the nearest one can change only at a multiple of 1/2.
    halves = np.arange(values.min(), values.max() + 0.5, 0.5) + 0.25
    nearest = np.abs(halves[:, None] - values).argmin(axis=1).astype(np.uint8)

    codes = np.empty(weights.shape, np.uint8)
    errors = np.empty_like(weights)
    for start in range(0, len(weights), _PANEL):
        panel = slice(start, start + _PANEL)
        targets = weights[panel] + carry[panel, :start] @ errors[:start]
        within = np.ascontiguousarray(carry[panel, panel])
        grid = scales[panel], offsets[panel], values, nearest
        _round_panel(weights[panel], targets, within, *grid, codes[panel], errors[panel])
    return codes


@jit
def _round_panel(
    weights: np.ndarray,
    targets: np.ndarray,  # the weights, plus what they must make up for
    carry: np.ndarray,
    scales: np.ndarray,
    offsets: np.ndarray,
    levels: np.ndarray,
    nearest: np.ndarray,  # the code for each half step above the lowest level
    codes: np.ndarray,  # out
    errors: np.ndarray,  # out
) -> None:
    n_columns, n_rows = weights.shape
    lowest = levels.min()
    for i in range(n_columns):
        for j in range(i):
            for row in range(n_rows):
                targets[i, row] += carry[i, j] * errors[j, row]
        for row in range(n_rows):
            scale = scales[i, row]
            level = (targets[i, row] - offsets[i, row]) / scale if scale else lowest
            code = nearest[int(min(max(2 * (level - lowest), 0), len(nearest) - 1))]
            codes[i, row] = code
            errors[i, row] = weights[i, row] - (scale * levels[code] + offsets[i, row])
