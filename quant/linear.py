"""Linear block quantization: 32 weights share a scale `d`, and each keeps a small integer code `q`.

The "_0" formats are symmetric around zero. The "_1" formats are asymmetric: they also store `m`, the
block's smallest weight, and count up from there. Start reading at Q8_0. Round-to-nearest gives llama.cpp's
bytes; with an importance matrix (imatrix), the 4- and 5-bit encoders look for better scales in search.py.
Counterpart: `quantize_row_q4_0_ref` and its neighbours in ggml-quants.c.

A `Format` takes its name, ggml's type id, the weights in a block, and the block's byte layout; format.py
explains the rest. `Codes` is for error feedback, which replaces a block's codes and keeps its scale.
`column(d)` makes a scale for each block broadcast over its weights.
"""

from collections.abc import Callable

import numpy as np

from refllm.quant.bits import (
    HALF,
    column,
    layout,
    make_blocks,
    pack,
    reciprocal,
    round_half_away,
    signed,
    signed_absmax,
    unpack,
    weight_at,
)
from refllm.quant.format import Codes, Format
from refllm.quant.search import Levels, fit_blocks

# Q8_0, 8.5 bits per weight: weight = d * q, with q in -127..127.


def _decode_q8_0(blocks: np.ndarray) -> np.ndarray:
    return column(blocks["d"]) * blocks["qs"]


def _encode_q8_0(weights: np.ndarray) -> np.ndarray:
    d = np.abs(signed_absmax(weights)) / np.float32(127)
    return make_blocks(Q8_0.block, d=d, qs=round_half_away(weights * reciprocal(d)))


Q8_0 = Format("Q8_0", 8, 32, layout(d=HALF, qs=("i1", 32)), _decode_q8_0, _encode_q8_0, error_bound=0.0045)


def _low_bit(
    name: str, type_id: int, block: np.dtype, decode: Callable, encode: Callable, levels: range, bound: float
) -> Format:
    """A 4- or 5-bit format. Its one encoder takes the importance as an optional argument."""
    codes = Codes(levels, store=_store_codes)
    return Format(
        name, type_id, 32, block, decode, encode, encode_weighted=encode, error_bound=bound, codes=codes
    )


def _store_codes(blocks: np.ndarray, codes: np.ndarray) -> None:
    blocks["qs"] = pack(codes, 4, run=16)
    if "qh" in (blocks.dtype.names or ()):
        blocks["qh"] = pack(codes >> 4, 1)


def _quantize_symmetric(
    weights: np.ndarray, importance: np.ndarray | None, zero: int
) -> tuple[np.ndarray, np.ndarray]:
    """Scales and codes. `zero` is the zero point. With -8..7, the weight of largest magnitude maps to -8."""
    if importance is not None:
        fit = fit_blocks(weights, importance, Levels(-zero, zero - 1))
        return fit.d, fit.codes
    d = signed_absmax(weights) / np.float32(-zero)
    codes = (weights * reciprocal(d) + np.float32(zero + 0.5)).astype(np.uint8)
    return d, np.minimum(codes, 2 * zero - 1)


def _quantize_asymmetric(
    weights: np.ndarray, importance: np.ndarray | None, top: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Scales, minimums and codes, such that code 0 is the smallest weight and code `top` the largest."""
    if importance is not None:
        fit = fit_blocks(weights, importance, Levels(0, top))
        return fit.d, -fit.dmin, fit.codes
    m = weight_at(weights, weights.argmin(axis=1))
    d = (weight_at(weights, weights.argmax(axis=1)) - m) / np.float32(top)
    return d, m, ((weights - m) * reciprocal(d) + np.float32(0.5)).astype(np.uint8)


# Q4_0, 4.5 bits per weight: weight = d * (q - 8), with q in 0..15.
#   qs  weights 0-15 in the low nibbles, weights 16-31 in the high nibbles: two runs of 16


def _decode_q4_0(blocks: np.ndarray) -> np.ndarray:
    return column(blocks["d"]) * signed(unpack(blocks["qs"], 4, run=16), zero=8)


def _encode_q4_0(weights: np.ndarray, importance: np.ndarray | None = None) -> np.ndarray:
    d, codes = _quantize_symmetric(weights, importance, zero=8)
    return make_blocks(Q4_0.block, d=d, qs=pack(codes, 4, run=16))


Q4_0 = _low_bit("Q4_0", 2, layout(d=HALF, qs=16), _decode_q4_0, _encode_q4_0, range(-8, 8), bound=0.126)

# Q4_1, 5 bits per weight: weight = d * q + m, with q in 0..15, stored as in Q4_0.


def _decode_q4_1(blocks: np.ndarray) -> np.ndarray:
    return column(blocks["d"]) * unpack(blocks["qs"], 4, run=16) + column(blocks["m"])


def _encode_q4_1(weights: np.ndarray, importance: np.ndarray | None = None) -> np.ndarray:
    d, m, codes = _quantize_asymmetric(weights, importance, top=15)
    return make_blocks(Q4_1.block, d=d, m=m, qs=pack(codes, 4, run=16))


Q4_1 = _low_bit("Q4_1", 3, layout(d=HALF, m=HALF, qs=16), _decode_q4_1, _encode_q4_1, range(16), bound=0.069)

# Q5_0, 5.5 bits per weight: weight = d * (q - 16), with q in 0..31.
#   qh  the fifth bit of each code, in order
#   qs  the low four bits, as in Q4_0


def _five_bit_codes(blocks: np.ndarray) -> np.ndarray:
    return unpack(blocks["qs"], 4, run=16) | unpack(blocks["qh"], 1) << 4


def _decode_q5_0(blocks: np.ndarray) -> np.ndarray:
    return column(blocks["d"]) * signed(_five_bit_codes(blocks), zero=16)


def _encode_q5_0(weights: np.ndarray, importance: np.ndarray | None = None) -> np.ndarray:
    d, codes = _quantize_symmetric(weights, importance, zero=16)
    return make_blocks(Q5_0.block, d=d, qh=pack(codes >> 4, 1), qs=pack(codes, 4, run=16))


Q5_0 = _low_bit(
    "Q5_0", 6, layout(d=HALF, qh=4, qs=16), _decode_q5_0, _encode_q5_0, range(-16, 16), bound=0.063
)

# Q5_1, 6 bits per weight: weight = d * q + m, with q in 0..31, stored as in Q5_0.


def _decode_q5_1(blocks: np.ndarray) -> np.ndarray:
    return column(blocks["d"]) * _five_bit_codes(blocks) + column(blocks["m"])


def _encode_q5_1(weights: np.ndarray, importance: np.ndarray | None = None) -> np.ndarray:
    d, m, codes = _quantize_asymmetric(weights, importance, top=31)
    return make_blocks(Q5_1.block, d=d, m=m, qh=pack(codes >> 4, 1), qs=pack(codes, 4, run=16))


Q5_1 = _low_bit(
    "Q5_1", 7, layout(d=HALF, m=HALF, qh=4, qs=16), _decode_q5_1, _encode_q5_1, range(32), bound=0.034
)
