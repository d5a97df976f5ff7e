"""How the IQ1, IQ2 and IQ3 encoders choose scales and codebook entries.

The two steps are those of search.py, and "rounding" now means finding each run's nearest entry. Trying all
of up to 4,096 is slow. So each weight is first rounded by itself, to a point of the lattice that the entries
lie on, and only that point's nearest entries are tried.
Counterpart: `quantize_row_iq2_xxs_impl` and its neighbours in ggml-quants.c.
"""

import itertools
from functools import cache
from typing import NamedTuple

import numpy as np

from refllm.jit import inline, jit
from refllm.quant.bits import reciprocal
from refllm.quant.grids import grid
from refllm.quant.search import error_costs, to_half

NEAR = 64  # entries that are tried
_SPREAD = np.array([1, 0.88, 1.13, 0.76, 1.3], np.float32)[:, None]  # of scales, around a typical one
_LIMIT = 64  # no level is larger


class CodebookFit(NamedTuple):
    """weight = ±d * (2s + 1) / divisor * the entry of that index in the group's book"""

    indices: np.ndarray  # uint16 [N, runs]
    negative: np.ndarray  # bool [N, 256]
    books: np.ndarray  # uint8 [N, groups]
    s: np.ndarray  # uint8 [N, groups]
    d: np.ndarray  # [N, 1]


class _Neighbours(NamedTuple):
    n_levels: int  # that a coordinate of the lattice can have
    nearest_level: np.ndarray  # its number, for each interval between the integers from -_LIMIT to _LIMIT
    indices: np.ndarray  # uint16 [books, points, NEAR]
    entries: np.ndarray  # int8 [books, points, run, NEAR]


@cache
def _codebooks(name: str) -> np.ndarray:
    """int8 [books, entries, run]. The IQ1 formats' are in eighths, with their shift of ±1/8 applied."""
    if not name.startswith("IQ1"):
        return grid(name)[None]
    shifted = np.stack([8 * grid(name) + 1, 8 * grid(name) - 1])
    return shifted if name == "IQ1_S" else shifted.reshape(1, -1, 8)  # a shift for each group, or each run


@cache
def _magnitudes(name: str) -> np.ndarray:
    return np.unique(np.abs(_codebooks(name))).astype(np.float32)


@cache
def _neighbours(name: str) -> _Neighbours:
    books = _codebooks(name)
    levels = np.unique(grid(name)).astype(np.float32) * (8 if name.startswith("IQ1") else 1)
    points = np.array(list(itertools.product(levels, repeat=books.shape[2])))
    indices = np.empty((len(books), len(points), NEAR), np.uint16)
    for book, near in zip(books.astype(np.float32), indices, strict=True):
        for start in range(0, len(points), 256):
            distances = np.square(book).sum(axis=1) - 2 * points[start : start + 256] @ book.T
            # Ties go to the lower index, so that every NumPy gives the same table.
            keys = distances.astype(np.int64) * len(book) + np.arange(len(book))
            near[start : start + 256] = np.sort(np.partition(keys, NEAR)[:, :NEAR]) % len(book)
    entries = np.stack([book[near] for book, near in zip(books, indices, strict=True)])
    middles = np.arange(-_LIMIT, _LIMIT) + 0.5
    nearest_level = np.abs(middles[:, None] - levels).argmin(axis=1)
    return _Neighbours(len(levels), nearest_level, indices, np.ascontiguousarray(entries.swapaxes(2, 3)))


def fit_codebook(
    name: str,
    weights: np.ndarray,
    importance: np.ndarray | None,
    group_size: int,
    max_s: int,
    divisor: int,
    even_signs: bool = False,  # whether each 8 weights must have an even number of minus signs
) -> CodebookFit:
    n_blocks = len(weights)
    books = _codebooks(name).astype(np.float32)
    table = _neighbours(name)
    groups = weights.reshape(-1, group_size)
    magnitude = np.abs(groups).max(axis=1)
    x = groups * reciprocal(magnitude)[:, None]  # at magnitude 1, squares can neither overflow nor vanish
    if importance is not None:
        importance = importance.reshape(x.shape)
        # An entry can get a cheap weight wholly wrong, even its sign, so none may be too cheap.
        importance = importance + (importance * np.float32(0.06 / group_size)).sum(axis=1, keepdims=True)
    costs = error_costs(x, importance)
    negative = np.zeros(x.shape, bool)
    holds_magnitudes = not name.startswith("IQ1")
    if holds_magnitudes:
        negative = _even(x, costs) if even_signs else x < 0
        x = np.where(negative, -x, x)

    def best(scales: np.ndarray, refit: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        chosen = np.zeros(len(x), np.float32)
        book = np.zeros(len(x), np.uint8)
        indices = np.zeros((len(x), group_size // books.shape[2]), np.uint16)
        candidates = np.ascontiguousarray(scales.T, np.float32)
        _best_entries(x, costs, candidates, refit, *table, chosen, book, indices)
        return (chosen * magnitude).reshape(n_blocks, -1), book, indices

    typical = np.sqrt(np.square(x).mean(axis=1) / np.square(books).mean())
    # The largest weight on each top level, so that weights that are already quantized stay as they are.
    exact = np.ones(len(x)) / _magnitudes(name)[-3:, None]
    ideal, _, _ = best(np.vstack([typical * _SPREAD, exact]), refit=True)

    # Equal magnitudes fit only the first entry, which is all of the lowest level, and far from typical.
    is_flat = np.ptp(x, axis=1) == 0 if holds_magnitudes else np.zeros(len(x), bool)
    ideal = np.where(is_flat, magnitude / books[0, 0, 0], ideal.ravel()).reshape(ideal.shape)

    largest = ideal.max(axis=1, keepdims=True)
    d = to_half(largest * np.float32(divisor / (2 * max_s + 1)))
    unit = d / np.float32(divisor)
    steps = np.array([0, -1, 1], np.float32)[:, None, None] * (ideal != largest)
    s = (np.rint((ideal * reciprocal(unit) - 1) / 2) + steps).clip(0, max_s)
    scales, book, indices = best((unit * (2 * s + 1)).reshape(3, -1) * reciprocal(magnitude), refit=False)
    indices[is_flat] = 0
    scales = np.where(is_flat.reshape(ideal.shape), ideal, scales)
    s = np.rint((scales * reciprocal(unit) - 1) / 2).clip(0, max_s).astype(np.uint8)
    return CodebookFit(
        indices.reshape(n_blocks, -1), negative.reshape(weights.shape), book.reshape(s.shape), s, d
    )


def _even(x: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Where weights are negative; but in a run with an odd number, the cheapest gets the wrong sign."""
    negative = (x < 0).reshape(-1, 8)
    cheapest = (costs * np.abs(x)).reshape(-1, 8).argmin(axis=1)
    negative[np.arange(len(negative)), cheapest] ^= negative.sum(axis=1) % 2 == 1
    return negative.reshape(x.shape)


@jit
def _best_entries(
    x: np.ndarray,  # [groups, group size]
    costs: np.ndarray,  # the same
    scales: np.ndarray,  # [groups, candidates]
    refit: bool,  # whether a candidate is replaced by the least-squares fit to the entries that it chose
    n_levels: int,  # these four are `_Neighbours`
    nearest_level: np.ndarray,
    near_indices: np.ndarray,
    near_entries: np.ndarray,
    best_scale: np.ndarray,  # out [groups]
    best_book: np.ndarray,  # out [groups]
    best_indices: np.ndarray,  # out [groups, runs]
) -> None:
    """At scale s, an entry g misses by xx - 2 s xg + s s gg, where xg is the sum of cost * x * g, and so on.

    So the three sums serve all candidates. The first candidate decides which entries are near.
    """
    n_books, _, run, n_near = near_entries.shape
    n_runs = best_indices.shape[1]
    points = np.empty(n_runs, np.int64)
    chosen = np.empty(n_runs, np.int64)
    xx = np.empty(n_runs, np.float32)
    xg = np.empty((n_runs, n_near), np.float32)
    gg = np.empty((n_runs, n_near), np.float32)
    for group in range(len(x)):
        inverse = np.float32(1) / max(scales[group, 0], np.float32(1e-20))
        for r in range(n_runs):
            point = 0
            xx[r] = 0
            for i in range(r * run, (r + 1) * run):
                interval = min(max(x[group, i] * inverse + _LIMIT, 0), 2 * _LIMIT - 1)
                point = point * n_levels + nearest_level[int(interval)]
                xx[r] += costs[group, i] * x[group, i] * x[group, i]
            points[r] = point

        least = np.inf
        for book in range(n_books):
            for r in range(n_runs):
                for near in range(n_near):
                    xg[r, near] = gg[r, near] = 0
                for i in range(run):
                    weight = x[group, r * run + i]
                    cost = costs[group, r * run + i]
                    point = points[r]
                    for near in range(n_near):
                        g = np.float32(near_entries[book, point, i, near])
                        xg[r, near] += cost * g * weight
                        gg[r, near] += cost * g * g

            for candidate in range(scales.shape[1]):
                scale = scales[group, candidate]
                total_xg = total_gg = 0.0
                for r in range(n_runs):
                    chosen[r] = _nearest(xx[r], xg, gg, r, scale)
                    total_xg += xg[r, chosen[r]]
                    total_gg += gg[r, chosen[r]]
                fitted = max(total_xg / total_gg, 0.0) if refit and total_gg else scale
                error = fitted * (fitted * total_gg - 2 * total_xg)  # xx is the same for all
                if error < least:
                    least = error
                    best_scale[group] = fitted
                    best_book[group] = book
                    for r in range(n_runs):
                        best_indices[group, r] = near_indices[book, points[r], chosen[r]]


@inline
def _nearest(xx: np.float32, xg: np.ndarray, gg: np.ndarray, r: int, scale: np.float32) -> int:
    """Positive floats sort as their bits do. With the index in the lowest bits, argmin is a SIMD minimum."""
    least = np.int32(2**31 - 1)
    for near in range(xg.shape[1]):
        error = np.float32(xx + scale * (scale * gg[r, near] - np.float32(2) * xg[r, near]))
        least = min(least, np.int32(error.view(np.int32) & -NEAR | near))
    return int(least) & NEAR - 1
