"""Formats with no blocks: each weight is a floating-point number with an exponent of its own.

They differ in how they split their bits between range (exponent) and precision (fraction, or mantissa).
Counterpart: the conversions in ggml-impl.h.
"""

import numpy as np

from refllm.quant.format import Format

# F32, 32 bits per weight: sign, 8 exponent bits, 23 fraction bits.


def _decode_ieee(blocks: np.ndarray) -> np.ndarray:
    return blocks.astype(np.float32)[:, None]


def _encode_f32(weights: np.ndarray) -> np.ndarray:
    return weights[:, 0]


F32 = Format("F32", 0, 1, np.dtype("<f4"), _decode_ieee, _encode_f32, error_bound=0, underflow=0)

# F16, 16 bits per weight: sign, 5 exponent bits, 10 fraction bits. The largest is 65504.


def _encode_f16(weights: np.ndarray) -> np.ndarray:
    return weights[:, 0].astype("<f2")


F16 = Format("F16", 1, 1, np.dtype("<f2"), _decode_ieee, _encode_f16, error_bound=2**-11, aliases=("FP16",))

# BF16, 16 bits per weight: the upper half of an F32, so all of its range but only 7 fraction bits.


def _decode_bf16(blocks: np.ndarray) -> np.ndarray:
    return (blocks.astype(np.uint32) << 16).view(np.float32)[:, None]


def _encode_bf16(weights: np.ndarray) -> np.ndarray:
    bits = weights[:, 0].view(np.uint32)
    is_odd = (bits >> 16) & 1
    return ((bits + 0x7FFF + is_odd) >> 16).astype("<u2")  # round to nearest, ties to even


BF16 = Format(
    "BF16", 30, 1, np.dtype("<u2"), _decode_bf16, _encode_bf16, error_bound=2**-8, underflow=2**-126
)

# F8_E4M3, 8 bits per weight: sign, 4 exponent bits E, 3 fraction bits M. The largest is 448.
#   weight = ±(1 + M / 8) * 2^(E - 7), or ±M / 512 when E is 0. With every bit of E and M set, it is NaN.

_E4M3_NAN = 0x7F


def _e4m3_values() -> np.ndarray:
    exponent, fraction = np.divmod(np.arange(128), 8)
    magnitudes = np.where(exponent == 0, fraction / 512, (1 + fraction / 8) * 2.0 ** (exponent - 7))
    magnitudes[_E4M3_NAN] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


E4M3_VALUES = _e4m3_values()


def _decode_f8(blocks: np.ndarray) -> np.ndarray:
    return E4M3_VALUES[blocks][:, None]


def e4m3_codes(values: np.ndarray) -> np.ndarray:
    """The nearest E4M3 numbers, or NaN for what is too large."""
    magnitudes = np.abs(values)
    exponent = np.frexp(np.maximum(magnitudes, np.float32(2**-6)))[1] - 1
    eighths = np.rint(np.ldexp(magnitudes, 3 - exponent))  # 16 eighths carry into the next exponent
    codes = np.minimum(8 * (exponent + 6) + eighths, _E4M3_NAN).astype(np.uint8)
    return codes | (np.signbit(values).astype(np.uint8) << 7)


def _encode_f8(weights: np.ndarray) -> np.ndarray:
    return e4m3_codes(weights[:, 0])


F8_E4M3 = Format("F8_E4M3", 43, 1, np.dtype("u1"), _decode_f8, _encode_f8, error_bound=2**-4, underflow=2**-6)
