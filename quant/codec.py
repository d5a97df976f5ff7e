"""Whole tensors to and from any format. Counterpart: `ggml_quantize_chunk` and a type's `to_float`.

Formats see only blocks. This module checks the input, and feeds them a few rows at a time so that
their temporary arrays stay in the processor's cache.
"""

import numpy as np
from numpy.typing import ArrayLike

from refllm.errors import InvalidInputError, UnsupportedError
from refllm.quant.format import Format, PackedTensor
from refllm.quant.registry import get_format

_CHUNK = 2**17  # weights encoded or decoded at a time
NO_SCALE_OVERFLOWS_BELOW = 256  # so smaller weights skip the overflow check
_HAVE_FAST_ROUNDING = [get_format(name) for name in ("F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1")]
_WORTH_COMPILING = 2**18  # weights; fewer are rounded without loading Numba


def quantize(
    array: ArrayLike, format: str | int | Format, importance: ArrayLike | None = None, name: str = ""
) -> PackedTensor:
    """Store `array` in a format. Blocks run along its last axis.

    `importance` (from an imatrix) weights each column's error: usually by the mean square of the input
    that the column multiplies. It is [in], or any shape that broadcasts to the array's, such as
    [experts, 1, in]. Formats with no `encode_weighted` ignore it. `name` appears in errors.
    """
    format = get_format(format)
    weights = np.asarray(array)
    label = name or "the tensor"
    if format.encode is None:
        raise UnsupportedError(f"refllm reads {format.name} but cannot write it")
    if weights.dtype.kind not in "fiub":
        raise InvalidInputError(f"{label} must hold real numbers, not {weights.dtype}")
    packed = PackedTensor(format, weights.shape, np.empty(format.nbytes(weights.shape), np.uint8), name)
    if importance is not None:
        importance = _checked_importance(importance, weights.shape, label)
    if not weights.size:
        return packed
    if (importance is None or format.encode_weighted is None) and _rounded_fast(packed, weights):
        return packed

    step = max(1, _CHUNK // weights.shape[-1])
    weights = np.atleast_2d(weights)
    blocks = packed.blocks.reshape(*weights.shape[:-1], -1)
    for matrix in np.ndindex(weights.shape[:-2]):
        for start in range(0, weights.shape[-2], step):
            rows = (*matrix, slice(start, start + step))
            encoded = _encode(format, weights[rows], None if importance is None else importance[rows], label)
            blocks[rows].view(np.uint8).reshape(-1)[:] = np.ascontiguousarray(encoded).view(np.uint8)
    return packed


def dequantize(packed: PackedTensor) -> np.ndarray:
    """The weights that a packed tensor stands for, as a new float32 array of its shape."""
    format = packed.format
    blocks = packed.blocks.reshape(-1)
    weights = np.empty((len(blocks), format.block_size), np.float32)
    step = max(1, _CHUNK // format.block_size)
    with np.errstate(invalid="ignore", over="ignore"):  # a damaged scale gives NaN, not a warning
        for start in range(0, len(blocks), step):
            weights[start : start + step] = format.decode(blocks[start : start + step])
    return weights.reshape(packed.shape)


def _rounded_fast(packed: PackedTensor, weights: np.ndarray) -> bool:
    """Whether a compiled encoder has filled `packed`. Weights that might overflow are left to `_encode`."""
    if (
        packed.format not in _HAVE_FAST_ROUNDING
        or weights.size < _WORTH_COMPILING
        or weights.dtype != np.float32
    ):
        return False
    from refllm.quant.fast_rounding import round_into  # loads Numba

    return round_into(packed, weights) <= NO_SCALE_OVERFLOWS_BELOW


def _encode(format: Format, rows: np.ndarray, importance: np.ndarray | None, label: str) -> np.ndarray:
    assert format.encode
    with np.errstate(all="ignore"):  # overflow is caught below, whichever step it happens in
        weights = np.ascontiguousarray(rows, np.float32).reshape(-1, format.block_size)
        largest = max(weights.max(), -weights.min())
        if not np.isfinite(largest):
            raise InvalidInputError(f"{label} holds {'NaN' if np.isnan(largest) else 'infinite'} weights")
        if importance is None or format.encode_weighted is None:
            blocks = format.encode(weights)
        else:
            blocks = format.encode_weighted(weights, np.ascontiguousarray(importance).reshape(weights.shape))
        if blocks.dtype != format.block or blocks.shape != weights.shape[:1]:
            raise InvalidInputError(
                f"{format.name}'s encoder must return {len(weights)} blocks of {format.block}, "
                f"not {blocks.shape} of {blocks.dtype}"
            )
        has_infinity = largest > NO_SCALE_OVERFLOWS_BELOW and not np.isfinite(format.decode(blocks)).all()
        if has_infinity or largest > format.overflow:
            raise InvalidInputError(
                f"{label} has weights as large as {largest:.3g}, which overflow {format.name}"
            )
    return blocks


def _checked_importance(importance: ArrayLike, shape: tuple[int, ...], label: str) -> np.ndarray:
    values = np.asarray(importance, np.float32)
    if not (np.isfinite(values) & (values >= 0)).all():
        raise InvalidInputError(f"the importance of {label} must be finite and not negative")
    try:
        return np.atleast_2d(np.broadcast_to(values, shape))
    except ValueError:
        raise InvalidInputError(
            f"the importance of {label} has shape {values.shape}; its {shape[-1]} columns need one value each"
        ) from None
