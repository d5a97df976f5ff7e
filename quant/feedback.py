"""Error feedback (GPTQ): round a matrix column by column, and let later columns make up for earlier errors.

What matters is not the weights' error E, but the outputs': E @ x. Its mean square is E @ H @ E.T, where H is
the mean of x @ x.T over real inputs. An imatrix is H's diagonal. The rest of H says which inputs rise and
fall together, and then an error in one column can be cancelled in another.

Write H = C.T @ C with C lower triangular. Entry i of C @ e, for a row e of E, then involves only columns 0 to
i, so rounding column i can bring it near zero, whatever the errors before it were.

Neighbouring columns share scales, so the matrix is taken in strips of whole blocks. The format's own encoder
chooses a strip's scales, for weights that already make up for the earlier strips. Then, if its codes can be
chosen one by one (not so in IQ1 to IQ3), they are chosen again, to make up for errors within the strip too.
llama.cpp has no counterpart, and reads the result as any file.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refllm.errors import InvalidInputError
from refllm.jit import jit
from refllm.quant.codec import dequantize, quantize
from refllm.quant.format import Format, PackedTensor
from refllm.quant.registry import get_format

__all__ = ["ErrorFeedback", "takes_feedback"]

STRIP = 256  # columns
_PANEL = 32  # columns that are rounded in one call; the errors of earlier panels arrive by a matrix product


def takes_feedback(format: Format) -> bool:
    return format.encode_weighted is not None or bool(format.codes and format.codes.store)


class Strip(NamedTuple):
    columns: slice
    from_earlier: np.ndarray  # [earlier columns, n]: the share of their errors that each column makes up for
    order: np.ndarray  # [n]: in which its columns are rounded
    factor: np.ndarray  # [n, n]: its own corner of C, in that order


class ErrorFeedback:
    """Quantizes matrices whose inputs x have this `hessian` [in, in]: the mean of x @ x.T.

    A sample shows correlations that are only chance, and feedback would overfit them. `damping` is the share
    of itself that is added to the diagonal, which weakens them all.
    """

    def __init__(self, hessian: np.ndarray, damping: float = 0.3) -> None:
        if hessian.ndim != 2 or hessian.shape[0] != hessian.shape[1] or not np.isfinite(hessian).all():
            raise InvalidInputError(f"a Hessian must be square and finite; its shape is {hessian.shape}")
        self.importance = hessian.diagonal().astype(np.float32)
        floor = 0.01 * self.importance.mean() or 1  # for inputs that were never active
        self._diagonal = self.importance * (1 + damping) + floor
        self._hessian = hessian
        self._strips: dict[int, list[Strip]] = {}

    def quantize(self, weights: np.ndarray, format: str | Format, name: str = "") -> PackedTensor:
        """As `refllm.quant.quantize`, for weights [out, in]."""
        format = get_format(format)
        weights = np.asarray(weights, np.float32)
        if weights.ndim != 2 or weights.shape[1] != len(self.importance):
            raise InvalidInputError(
                f"{name or 'the tensor'} has shape {weights.shape}; this Hessian is for a matrix with "
                f"{len(self.importance)} columns"
            )
        if not takes_feedback(format):
            return quantize(weights, format, name=name)
        packed = PackedTensor(format, weights.shape, np.empty(format.nbytes(weights.shape), np.uint8), name)
        errors = np.empty_like(weights)  # of the strips, in the order in which they are rounded
        for strip in self.strips(format):
            done = len(strip.from_earlier)
            original = weights[:, strip.columns]
            part = _round_strip(original + errors[:, :done] @ strip.from_earlier, strip, format, name)
            errors[:, done : done + len(strip.order)] = original - dequantize(part)
            first = strip.columns.start // format.block_size
            packed.blocks[:, first : first + part.blocks.shape[1]] = part.blocks
        return packed

    def strips(self, format: Format) -> list[Strip]:
        """In the order of rounding. They are made once: to share this object between threads, ask first."""
        width = math.lcm(STRIP, format.block_size)
        if width not in self._strips:
            self._strips[width] = _make_strips(self._hessian, self._diagonal, width)
        return self._strips[width]


def _make_strips(hessian: np.ndarray, diagonal: np.ndarray, width: int) -> list[Strip]:
    # The columns with the largest inputs go first, while there are many others left to correct them.
    spans = [slice(start, start + width) for start in range(0, len(diagonal), width)]
    spans.sort(key=lambda span: -diagonal[span].mean())
    orders = [np.argsort(-diagonal[span], kind="stable") for span in spans]

    # Cholesky's method, a strip at a time from the last. `np.linalg.cholesky` on the whole would hold three
    # copies in float64, each of 0.5 GB for 8,192 inputs.
    columns = np.concatenate([np.arange(len(diagonal))[span] for span in spans])
    factor = np.zeros(hessian.shape, np.float32)  # C below the corners; a strip's columns are as stored
    strips = []
    stop = len(columns)
    for span, order in zip(spans[::-1], orders[::-1], strict=True):
        start = stop - len(order)
        own = slice(start, stop)
        rows = hessian[span].take(columns[:stop], axis=1).astype(np.float32, copy=False)
        np.fill_diagonal(rows[:, own], diagonal[span])
        rows -= factor[stop:, own].T @ factor[stop:, :stop]  # what the later strips account for
        backwards = start + order[::-1]  # NumPy factors into L @ L.T, and we need C.T @ C
        corner = np.flip(np.linalg.cholesky(rows[np.ix_(order[::-1], backwards)])).T.copy()
        inverse = np.linalg.inv(corner)[np.argsort(order)]
        factor[own, :start] = inverse.T @ rows[:, :start]
        strips.append(Strip(span, (inverse @ factor[own, :start]).T, order, corner))
        stop = start
    return strips[::-1]


def _round_strip(targets: np.ndarray, strip: Strip, format: Format, name: str) -> PackedTensor:
    costs = np.empty(len(strip.order), np.float32)  # of the errors that no later column can make up for
    if format.codes is None or format.codes.store is None:
        costs[strip.order] = np.square(strip.factor).sum(axis=0)
        return quantize(targets, format, costs, name)
    diagonal = strip.factor.diagonal()
    costs[strip.order] = np.square(diagonal)
    packed = quantize(targets, format, costs, name)
    # [out, n] -> [n, out], so that each column is contiguous.
    columns, scales, offsets = (each.T[strip.order] for each in (targets, *_scales_and_offsets(packed)))
    codes = np.empty(columns.shape, np.uint8)
    carry = strip.factor / diagonal[:, None]  # [i, j]: the share of column j's error that i makes up for
    codes[strip.order] = _round_columns(columns, scales, offsets, carry, format.codes.levels)
    format.codes.store(packed.blocks.reshape(-1), codes.T.reshape(-1, format.block_size))
    return packed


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
