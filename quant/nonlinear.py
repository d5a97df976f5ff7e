"""Non-linear four-bit formats: the 16 values are closer together near zero, where most weights are.

A code is an index into a table, which one byte-shuffle instruction can look up.
Counterpart: the IQ4 and FP4 routines of ggml-quants.c.
"""

import numpy as np

from refllm.quant.bits import (
    HALF,
    bit_fields,
    column,
    layout,
    make_blocks,
    pack,
    per_group,
    reciprocal,
    signed,
    signed_absmax,
    unpack,
)
from refllm.quant.floats import E4M3_VALUES, e4m3_codes
from refllm.quant.format import Codes, Format
from refllm.quant.grids import FP4_VALUES, IQ4_NL_VALUES
from refllm.quant.search import IQ4_LEVELS, Levels, fit_blocks, fit_groups


def _store_codes(blocks: np.ndarray, codes: np.ndarray) -> None:
    blocks["qs"] = pack(codes, 4, run=16)


_IQ4_CODES = Codes(IQ4_NL_VALUES.tolist(), store=_store_codes)

# IQ4_NL, 4.5 bits per weight: weight = d * IQ4_NL_VALUES[q], in the bytes of Q4_0.


def _decode_iq4_nl(blocks: np.ndarray) -> np.ndarray:
    return column(blocks["d"]) * IQ4_NL_VALUES[unpack(blocks["qs"], 4, run=16)]


def _encode_iq4_nl(weights: np.ndarray, importance: np.ndarray | None = None) -> np.ndarray:
    fit = fit_blocks(weights, importance, IQ4_LEVELS)
    return make_blocks(IQ4_NL.block, d=fit.d, qs=pack(fit.codes, 4, run=16))


IQ4_NL = Format(
    "IQ4_NL",
    20,
    32,
    layout(d=HALF, qs=16),
    _decode_iq4_nl,
    _encode_iq4_nl,
    encode_weighted=_encode_iq4_nl,
    searches=True,
    error_bound=0.08,
    codes=_IQ4_CODES,
)

# IQ4_XS, 4.25 bits per weight, 8 groups of 32: weight = d * (s - 32) * IQ4_NL_VALUES[q].
#   scales_h  the high two bits of each s, in order
#   scales_l  the low four bits, in order
#   qs        4-bit codes in runs of 16


def _decode_iq4_xs(blocks: np.ndarray) -> np.ndarray:
    s = unpack(blocks["scales_l"], 4) | bit_fields(blocks["scales_h"][:, None], 2, count=8) << 4
    return per_group(IQ4_NL_VALUES[unpack(blocks["qs"], 4, run=16)], column(blocks["d"]) * signed(s, zero=32))


def _encode_iq4_xs(weights: np.ndarray, importance: np.ndarray | None = None) -> np.ndarray:
    fit = fit_groups(weights, importance, IQ4_LEVELS, group_size=32, scale_levels=Levels(-32, 31))
    scales_h = pack((fit.s + 32) >> 4, 2).view("<u2")
    scales_l = pack(fit.s + 32, 4)
    qs = pack(fit.codes, 4, run=16)
    return make_blocks(IQ4_XS.block, d=fit.d, scales_h=scales_h, scales_l=scales_l, qs=qs)


IQ4_XS = Format(
    "IQ4_XS",
    23,
    256,
    layout(d=HALF, scales_h="<u2", scales_l=4, qs=128),
    _decode_iq4_xs,
    _encode_iq4_xs,
    encode_weighted=_encode_iq4_xs,
    searches=True,
    error_bound=0.08,
    codes=_IQ4_CODES,
)

# MXFP4, 4.25 bits per weight: weight = 2^(e - 128) * FP4_VALUES[q].
#   e   the scale is a power of two, so a byte is enough
#   qs  4-bit codes in runs of 16

_FP4_MIDPOINTS = (FP4_VALUES[:7] + FP4_VALUES[1:8]) / np.float32(2)


def _power_of_two(e: np.ndarray) -> np.ndarray:
    return np.ldexp(np.float32(1), e.astype(np.int32) - 128)


def _decode_mxfp4(blocks: np.ndarray) -> np.ndarray:
    return column(_power_of_two(blocks["e"])) * FP4_VALUES[unpack(blocks["qs"], 4, run=16)]


def _encode_mxfp4(weights: np.ndarray) -> np.ndarray:
    # This scales the largest magnitude to between 8 and 16. llama.cpp rounds the logarithm to F32 first.
    largest = np.maximum(_absmax(weights).astype(np.float64), 2.0**-125)
    e = np.floor(np.log2(largest).astype(np.float32)) + 125
    return make_blocks(MXFP4.block, e=e, qs=pack(_fp4_codes(weights / _power_of_two(e)), 4, run=16))


def _absmax(weights: np.ndarray) -> np.ndarray:
    """[N, 1]. Magnitudes sort as their bits do, and NumPy reduces runs of integers faster than short rows."""
    bits = np.abs(weights, dtype=np.float32).ravel().view(np.int32)
    starts = np.arange(0, bits.size, weights.shape[1])
    return np.maximum.reduceat(bits, starts).view(np.float32)[:, None]


def _fp4_codes(scaled: np.ndarray) -> np.ndarray:
    magnitudes = np.abs(scaled)
    codes = np.zeros(scaled.shape, np.uint8)
    for midpoint in _FP4_MIDPOINTS:
        codes += (magnitudes > midpoint).view(np.uint8)
    return codes | ((scaled < 0) & (codes > 0)).view(np.uint8) * np.uint8(8)


def _set_mxfp4_scale(blocks: np.ndarray, scales: np.ndarray) -> None:
    blocks["e"] = np.clip(np.rint(np.log2(np.abs(scales))) + 128, 0, 254)


MXFP4 = Format(
    "MXFP4",
    39,
    32,
    layout(e="u1", qs=16),
    _decode_mxfp4,
    _encode_mxfp4,
    error_bound=0.251,
    underflow=2**-125,
    set_scale=_set_mxfp4_scale,
    codes=Codes(FP4_VALUES.tolist(), store=_store_codes),
)

# NVFP4, 4.5 bits per weight, 4 groups of 16: weight = E4M3(d) / 2 * FP4_VALUES[q].
#   d   an 8-bit float per group. As in llama.cpp, the sign is ignored, 0x7F is 0 and 0xFF is 480
#   qs  4-bit codes in runs of 8

NVFP4_SCALES = np.abs(E4M3_VALUES) / np.float32(2)
NVFP4_SCALES[[0x7F, 0xFF]] = 0, 240


def _decode_nvfp4(blocks: np.ndarray) -> np.ndarray:
    return per_group(FP4_VALUES[unpack(blocks["qs"], 4, run=8)], NVFP4_SCALES[blocks["d"]])


def _set_nvfp4_scale(blocks: np.ndarray, scales: np.ndarray) -> None:
    variety = 0.75 + blocks["d"] / 512  # the random bytes give the four groups different scales
    blocks["d"] = e4m3_codes(np.clip(2 * np.abs(column(scales)) * variety, 2**-9, 448))


def _encode_nvfp4(weights: np.ndarray) -> np.ndarray:
    groups = weights.reshape(-1, 16)
    nearest = e4m3_codes(np.abs(signed_absmax(groups)) / np.float32(6))
    # Scales are coarse, above all the subnormal ones that small weights need, so the next is tried too.
    d = np.stack([nearest, nearest + 1]).clip(max=0x7E)
    codes = _fp4_codes(groups * reciprocal(NVFP4_SCALES[d]))
    errors = np.square(FP4_VALUES[codes] * NVFP4_SCALES[d] - groups).sum(axis=2, keepdims=True)
    is_next = errors[1] < errors[0]
    blocks = make_blocks(NVFP4.block, d=np.where(is_next, d[1], d[0]).reshape(-1, 4))
    _store_nvfp4(blocks, np.where(is_next, codes[1], codes[0]).reshape(weights.shape))
    return blocks


def _store_nvfp4(blocks: np.ndarray, codes: np.ndarray) -> None:
    blocks["qs"] = pack(codes, 4, run=8)


NVFP4 = Format(
    "NVFP4",
    40,
    64,
    layout(d=4, qs=32),
    _decode_nvfp4,
    _encode_nvfp4,
    error_bound=0.18,
    searches=True,
    underflow=2**-9,
    overflow=6 * 448,
    set_scale=_set_nvfp4_scale,
    codes=Codes(FP4_VALUES.tolist(), store=_store_nvfp4),
)
