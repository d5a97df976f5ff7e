"""Error feedback (GPTQ): round a matrix column by column, and let later columns make up for earlier errors.

What matters is not the weights' error E, but the outputs': E @ x. Its mean square is E @ H @ E.T, where H is
the mean of x @ x.T over real inputs. An imatrix is H's diagonal. The rest of H says which inputs rise and
fall together, and then an error in one column can be cancelled in another.

Write H = C.T @ C with C lower triangular. Entry i of C @ e, for a row e of E, then involves only columns 0 to
i, so rounding column i can bring it near zero, whatever the errors before it were.

Neighbouring columns share scales, so the matrix is taken in strips of whole blocks. A strip's weights first
make up for the earlier strips' errors, by one matrix product. Then strip_rounding.py rounds them.
llama.cpp has no counterpart, and reads the result as any file.
"""

import math

import numpy as np

from refllm.errors import InvalidInputError
from refllm.quant.codec import dequantize, quantize
from refllm.quant.format import Format, PackedTensor
from refllm.quant.registry import get_format
from refllm.quant.strip_rounding import Strip, round_strip

__all__ = ["ErrorFeedback", "takes_feedback"]

STRIP = 256  # columns
_FLOAT32_DAMPING = 1e-4  # keeps the Hessian positive definite despite rounding


def takes_feedback(format: Format) -> bool:
    return format.encode_weighted is not None or bool(format.codes and format.codes.store)


class ErrorFeedback:
    """Quantizes matrices whose inputs x have this `hessian` [in, in]: the mean of x @ x.T.

    A sample shows correlations that are only chance, and feedback would overfit them. `damping` is the share
    of itself that is added to the diagonal, which weakens them all. `fixed_inputs` [n, in] come up in
    every text, as an attention sink's do, so their x @ x.T are added to the Hessian with next to no damping.
    """

    def __init__(
        self, hessian: np.ndarray, damping: float = 0.3, fixed_inputs: np.ndarray | None = None
    ) -> None:
        if hessian.ndim != 2 or hessian.shape[0] != hessian.shape[1] or not np.isfinite(hessian).all():
            raise InvalidInputError(f"a Hessian must be square and finite; its shape is {hessian.shape}")
        self.importance = hessian.diagonal().astype(np.float32)
        floor = 0.01 * self.importance.mean() or 1  # for inputs that were never active
        self._diagonal = self.importance * (1 + damping) + floor
        self._hessian = hessian
        self._fixed = np.asarray(hessian[:0] if fixed_inputs is None else fixed_inputs, np.float32)
        if self._fixed.shape[1:] != hessian.shape[1:] or not np.isfinite(self._fixed).all():
            raise InvalidInputError(
                f"fixed inputs must be finite, with {len(hessian)} columns, not of shape {self._fixed.shape}"
            )
        self._diagonal += (1 + _FLOAT32_DAMPING) * np.square(self._fixed).sum(axis=0)
        self._strips: dict[tuple[int, int], list[Strip]] = {}

    def quantize(self, weights: np.ndarray, format: str | Format, name: str = "") -> PackedTensor:
        """As `refllm.quant.quantize`, for weights [out, in]."""
        format = get_format(format)
        weights = np.asarray(weights, np.float32)
        if weights.ndim != 2 or weights.shape[1] != len(self.importance):
            raise InvalidInputError(
                f"{name or 'the tensor'} has shape {weights.shape}; this Hessian is for a matrix with "
                f"{len(self.importance)} columns"
            )
        if not (takes_feedback(format) and weights.size):
            return quantize(weights, format, name=name)
        packed = PackedTensor(format, weights.shape, np.empty(format.nbytes(weights.shape), np.uint8), name)
        errors = np.empty_like(weights)  # of the strips, in the order in which they are rounded
        for strip in self.strips(format):
            done = len(strip.from_earlier)
            original = weights[:, strip.columns]
            part = round_strip(original + errors[:, :done] @ strip.from_earlier, strip, format, name)
            errors[:, done : done + len(strip.order)] = original - dequantize(part)
            first = strip.columns.start // format.block_size
            packed.blocks[:, first : first + part.blocks.shape[1]] = part.blocks
        return packed

    def strips(self, format: Format) -> list[Strip]:
        """In the order of rounding. They are made once: to share this object between threads, ask first."""
        width = math.lcm(STRIP, format.block_size)
        group_size = format.codes.groups.size if format.codes and format.codes.groups else 1
        key = width, group_size
        if key not in self._strips:
            self._strips[key] = _make_strips(self._hessian, self._fixed, self._diagonal, *key)
        return self._strips[key]


def _largest_first(sizes: np.ndarray, group_size: int) -> np.ndarray:
    """An order of the columns that keeps each group's together."""
    groups = sizes.reshape(-1, group_size)
    columns = np.argsort(-groups, kind="stable") + np.arange(0, len(sizes), group_size)[:, None]
    return columns[np.argsort(-groups.mean(axis=1), kind="stable")].ravel()


def _make_strips(
    hessian: np.ndarray, fixed: np.ndarray, diagonal: np.ndarray, width: int, group_size: int
) -> list[Strip]:
    # The columns with the largest inputs go first, while there are many others left to correct them.
    spans = [slice(start, start + width) for start in range(0, len(diagonal), width)]
    spans.sort(key=lambda span: -diagonal[span].mean())
    orders = [_largest_first(diagonal[span], group_size) for span in spans]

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
        rows += fixed[:, span].T @ fixed[:, columns[:stop]]
        np.fill_diagonal(rows[:, own], diagonal[span])
        rows -= factor[stop:, own].T @ factor[stop:, :stop]  # what the later strips account for
        backwards = start + order[::-1]  # NumPy factors into L @ L.T, and we need C.T @ C
        corner = np.flip(np.linalg.cholesky(rows[np.ix_(order[::-1], backwards)])).T.copy()
        inverse = np.linalg.inv(corner)[np.argsort(order)]
        factor[own, :start] = inverse.T @ rows[:, :start]
        strips.append(Strip(span, (inverse @ factor[own, :start]).T, order, corner))
        stop = start
    return strips[::-1]
