"""Compiled versions of the commonest rounding encoders, for large tensors. They give the same bytes.

Read linear.py and floats.py first: those are the definitions. NumPy makes a pass over memory for each
operator, and is slow along an axis as short as a block. Here a block is read once, and written in its place.
"""

import numpy as np

from refllm.jit import inline, jit
from refllm.quant.format import PackedTensor

_BLOCK = 32
_BATCH = 64  # blocks
_TINY = np.finfo(np.float32).tiny
_ZERO = np.float32(0)
_JUST_UNDER_HALF = np.nextafter(np.float32(0.5), _ZERO)
_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)
_LOW_BITS = np.uint64(0x0101010101010101)
_GATHER = np.uint64(0x0102040810204080)  # times this, the low bits of eight bytes meet in the top byte


def round_into(packed: PackedTensor, weights: np.ndarray) -> float:
    """Fill `packed` from float32 weights. Returns their largest magnitude, which may be NaN or infinite."""
    name = packed.format.name
    flat = np.ascontiguousarray(weights).reshape(-1).view()
    flat.flags.writeable = False  # or there would be two versions to compile
    out = packed.data.view(np.uint16)
    if name == "F16":
        largest = _round_f16(flat, out)
    elif name == "BF16":
        largest = _round_bf16(flat, out)
    elif name == "Q8_0":
        largest = _round_q8_0(flat.reshape(-1, _BLOCK), out.reshape(packed.blocks.size, -1))
    else:
        fields = packed.format.block.names or ()
        blocks = out.reshape(packed.blocks.size, -1)
        largest = _round_low_bit(flat.reshape(-1, _BLOCK), "qh" in fields, "m" in fields, blocks)
    return float(np.int32(largest).view(np.float32))


@jit
def _round_f16(weights: np.ndarray, out: np.ndarray) -> np.int32:
    largest = np.int32(0)
    for i in range(len(weights)):
        largest = max(largest, _magnitude_bits(weights[i]))
        out[i] = _half(weights[i])
    return largest


@jit
def _round_bf16(weights: np.ndarray, out: np.ndarray) -> np.int32:
    largest = np.int32(0)
    for i in range(len(weights)):
        largest = max(largest, _magnitude_bits(weights[i]))
        bits = _bits(weights[i])
        out[i] = np.int32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return largest


@jit
def _round_q8_0(weights: np.ndarray, out: np.ndarray) -> np.int32:
    largest = np.int32(0)
    codes = out.view(np.int8)
    for block in range(len(weights)):
        magnitude = np.int32(0)
        for i in range(weights.shape[1]):
            magnitude = max(magnitude, _magnitude_bits(weights[block, i]))
        largest = max(largest, magnitude)
        d = _float(magnitude) / np.float32(127)
        out[block, 0] = _half(d)
        inverse = _reciprocal(d)
        for i in range(weights.shape[1]):
            scaled = weights[block, i] * inverse
            codes[block, 2 + i] = np.int32(scaled + np.copysign(_JUST_UNDER_HALF, scaled))
    return largest


@jit
def _round_low_bit(weights: np.ndarray, five_bits: bool, has_minimum: bool, out: np.ndarray) -> np.int32:
    """Q4_0, Q4_1, Q5_0 or Q5_1. `out` holds a block as 16-bit words: d, perhaps m, perhaps qh, and qs.

    Each step runs over a batch of blocks, so that no block waits for its own division.
    """
    top = 31 if five_bits else 15
    zero = 0 if has_minimum else (top + 1) // 2
    largest = np.int32(0)
    lows, highs, inverses = np.empty((3, _BATCH), np.float32)
    codes = np.empty((_BATCH, _BLOCK), np.uint8)
    for start in range(0, len(weights), _BATCH):
        batch = weights[start : start + _BATCH]
        blocks = out[start : start + _BATCH]
        for n in range(len(batch)):
            low, high = _extremes(batch, n)
            largest = max(largest, _magnitude_bits(low), _magnitude_bits(high))
            if low == -high or (has_minimum and (low == 0 or high == 0)):
                low, high = _break_ties(batch[n], low, high, has_minimum)
            lows[n], highs[n] = low, high
        for n in range(len(batch)):
            if has_minimum:
                d = (highs[n] - lows[n]) / np.float32(top)
            else:
                d = ((highs[n] if highs[n] > -lows[n] else lows[n]) + _ZERO) / np.float32(-zero)
            inverses[n] = _reciprocal(d)
            highs[n] = d
        for n in range(len(batch)):
            blocks[n, 0] = _half(highs[n])
            if has_minimum:
                blocks[n, 1] = _half(lows[n])
        for n in range(len(batch)):
            m = lows[n] if has_minimum else _ZERO
            inverse = inverses[n]
            for i in range(batch.shape[1]):
                code = np.int32((batch[n, i] - m) * inverse + np.float32(zero + 0.5))
                codes[n, i] = min(code, np.int32(top))
        _store_codes(codes.view(np.uint64), five_bits, blocks)
    return largest


@inline
def _store_codes(codes: np.ndarray, five_bits: bool, blocks: np.ndarray) -> None:
    """Eight codes at a time, as the bytes of a word."""
    qs = blocks.shape[1] - 8
    for n in range(len(blocks)):
        for half in range(2):
            word = codes[n, half] & _NIBBLES | (codes[n, 2 + half] & _NIBBLES) << np.uint64(4)
            for part in range(4):
                blocks[n, np.uint64(qs + 4 * half + part)] = word >> np.uint64(16 * part)
            if five_bits:
                first, second = _fifth_bits(codes[n, 2 * half]), _fifth_bits(codes[n, 2 * half + 1])
                blocks[n, np.uint64(qs - 2 + half)] = first | second << np.uint64(8)


@inline
def _fifth_bits(codes: np.uint64) -> np.uint64:
    return (codes >> np.uint64(4) & _LOW_BITS) * _GATHER >> np.uint64(56)


@inline
def _extremes(weights: np.ndarray, block: int) -> tuple[np.float32, np.float32]:
    """LLVM vectorizes the minimum of integers but not of floats, so this compares the weights' bits."""
    low = np.int32(2**31 - 1)
    high = np.int32(-(2**31))
    for i in range(weights.shape[1]):
        key = _sortable(_bits(weights[block, i]))
        low = min(low, key)
        high = max(high, key)
    return _float(_sortable(low)), _float(_sortable(high))


@inline
def _break_ties(
    block: np.ndarray, low: np.float32, high: np.float32, has_minimum: bool
) -> tuple[np.float32, np.float32]:
    """The first weight counts: of two zeros with different signs, or of two of the largest magnitude."""
    for weight in block[::-1]:
        if not has_minimum and abs(weight) == abs(high):
            low = high = weight
        low = weight if weight == low else low
        high = weight if weight == high else high
    return low, high


@inline
def _half(value: np.float32) -> np.int32:
    """The bits of the nearest F16. Added to a power of two 2^13 times larger, a float keeps 10 bits."""
    magnitude = _magnitude_bits(value)
    exponent = max(np.int32(magnitude >> 23), np.int32(113))  # that of the smallest normal F16
    steps = _bits(_float(exponent + 13 << 23) + _float(magnitude)) & 0xFFF  # the leading 1 is among them
    return np.int32(_bits(value) >> 16 & 0x8000 | (exponent - 113 << 10) + steps)


@inline
def _reciprocal(scale: np.float32) -> np.float32:
    return np.float32(1) / scale if abs(scale) >= _TINY else _ZERO


@inline
def _sortable(bits: np.int32) -> np.int32:
    """Negative floats sort backwards until their other bits are flipped. It is its own inverse."""
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@inline
def _magnitude_bits(value: np.float32) -> np.int32:
    """They sort as magnitudes do, with NaN above infinity."""
    return np.int32(_bits(value) & 0x7FFFFFFF)


@inline
def _bits(value: np.float32) -> np.int32:
    return np.float32(value).view(np.int32)


@inline
def _float(bits: int | np.int32) -> np.float32:
    return np.int32(bits).view(np.float32)
