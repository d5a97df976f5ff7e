"""Error feedback (GPTQ): round a matrix column by column, and let later columns make up for earlier errors.

What matters is not the weights' error E, but the outputs': E @ x. Its mean square is E @ H @ E.T, where H is
the mean of x @ x.T over real inputs. An imatrix is H's diagonal. The rest of H says which inputs rise and
fall together, and then an error in one column can be cancelled in another.

Write H = R @ R.T with R upper triangular. Entry i of E @ R then involves only columns 0 to i, so rounding
column i can bring it near zero, whatever the errors before it were. The scales stay those that the format's
own encoder chose, and only the codes change. llama.cpp has no counterpart, and reads the result as any file.
"""

from collections.abc import Sequence

import numpy as np

from refllm.errors import InvalidInputError
from refllm.jit import jit
from refllm.quant.codec import dequantize, quantize
from refllm.quant.format import Format, PackedTensor
from refllm.quant.registry import get_format

__all__ = ["ErrorFeedback", "takes_feedback"]

PANEL = 32  # columns that are rounded in one call; the errors of earlier panels arrive by a matrix product


def takes_feedback(format: Format) -> bool:
    return bool(format.codes and format.codes.store)


class ErrorFeedback:
    """Quantizes matrices whose inputs x have this `hessian` [in, in]: the mean of x @ x.T.

    A sample shows correlations that are only chance, and feedback would overfit them. `damping` is the share
    of itself that is added to the diagonal, which weakens them all.
    """

    def __init__(self, hessian: np.ndarray, damping: float = 0.3) -> None:
        if hessian.ndim != 2 or hessian.shape[0] != hessian.shape[1] or not np.isfinite(hessian).all():
            raise InvalidInputError(f"a Hessian must be square and finite; its shape is {hessian.shape}")
        self.importance = hessian.diagonal().astype(np.float32)
        # The columns with the largest inputs go first, while there are many others left to correct them.
        self.order = np.argsort(-self.importance, kind="stable")

        backwards = self.order[::-1]  # Cholesky gives a lower triangle, and reversed that is an upper one
        damped = hessian[np.ix_(backwards, backwards)].astype(np.float32, copy=False)
        floor = 0.01 * self.importance.mean() or 1  # for inputs that were never active
        np.fill_diagonal(damped, damped.diagonal() * (1 + damping) + floor)
        factor = np.linalg.cholesky(damped)[::-1, ::-1]  # R
        # carry[i, j] is the share of column j's error that column i makes up for.
        self.carry = np.ascontiguousarray((factor / factor.diagonal()).T)

    def quantize(self, weights: np.ndarray, format: str | Format, name: str = "") -> PackedTensor:
        """As `refllm.quant.quantize` for weights [out, in]. Without `Codes.store`, only the imatrix acts."""
        format = get_format(format)
        packed = quantize(weights, format, self.importance, name)
        if format.codes is None or format.codes.store is None:
            return packed
        scales, offsets = _scales_and_offsets(packed)
        columns, scales, offsets = map(self._in_order, (weights, scales, offsets))
        codes = np.empty(weights.shape[::-1], np.uint8)
        codes[self.order] = _round_columns(columns, scales, offsets, self.carry, format.codes.levels)
        format.codes.store(packed.blocks.reshape(-1), codes.T.reshape(-1, format.block_size))
        return packed

    def _in_order(self, array: np.ndarray) -> np.ndarray:
        """[out, in] -> [in, out], so that each column is contiguous."""
        return np.ascontiguousarray(array.T[self.order], np.float32)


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
    for start in range(0, len(weights), PANEL):
        panel = slice(start, start + PANEL)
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
