"""The i-quants IQ1, IQ2 and IQ3: vector quantization, which beats rounding each weight below four bits.

A code is an index into a fixed codebook (ggml's "grid") of runs of 8 or 4 weights. The IQ2 and IQ3 grids
hold magnitudes, and signs are stored apart. Every block has 256 weights, in groups with a small integer
scale `s`. codebook_search.py chooses the indices and scales.
Counterpart: `dequantize_row_iq2_xxs` and its neighbours in ggml-quants.c.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from refllm.quant.bits import HALF, bit_fields, column, layout, make_blocks, pack, per_group, unpack, words_of
from refllm.quant.format import Format
from refllm.quant.grids import grid

if TYPE_CHECKING:
    from refllm.quant.codebook_search import CodebookFit


def _i_quant(
    name: str, type_id: int, block: np.dtype, decode: Callable, encode: Callable, bound: float, **options: Any
) -> Format:
    """Each has one searching encoder, whose importance is optional."""
    options |= {"encode_weighted": encode, "searches": True, "error_bound": bound}
    return Format(name, type_id, 256, block, decode, encode, **options)


def _fit(name: str, weights: np.ndarray, importance: np.ndarray | None, **shape: Any) -> "CodebookFit":
    from refllm.quant.codebook_search import fit_codebook  # loads Numba

    return fit_codebook(name, weights, importance, **shape)


def _look_up(name: str, low: np.ndarray, high: np.ndarray | None = None) -> np.ndarray:
    """The grid's runs, end to end: int8 [N, 256]. `high` holds the bits of each index above the eighth."""
    index = low if high is None else low | high.astype(np.uint16) << 8
    return grid(name).take(index, axis=0).reshape(len(low), 256)


def _with_signs(magnitudes: np.ndarray, sign_bytes: np.ndarray) -> np.ndarray:
    """Negate the magnitudes whose bit is set."""
    return np.where(unpack(sign_bytes, 1), -magnitudes, magnitudes)


def _complete_signs(seven_bits: np.ndarray) -> np.ndarray:
    """Add the eighth sign, which is not stored: the encoder makes the number of minus signs even."""
    parity = seven_bits ^ seven_bits >> 4
    parity ^= parity >> 2
    parity ^= parity >> 1
    return (seven_bits | (parity & 1) << 7).astype(np.uint8)


def _seven_signs(fit: "CodebookFit") -> np.ndarray:
    return pack(fit.negative, 1) & 127


def _signs_and_s(fit: "CodebookFit") -> np.ndarray:
    """A 32-bit word for each group: four times 7 signs, and s in the top 4 bits."""
    return words_of(_seven_signs(fit), 7, count=4) | fit.s.astype("<u4") << 28


def _odd_scales(d: np.ndarray, s: np.ndarray, divisor: int = 1) -> np.ndarray:
    """d * (2s + 1) / divisor. With odd multipliers, no value of s is wasted on a scale of zero."""
    return column(d) * (2 * s + 1).astype(np.float32) / np.float32(divisor)


def _view(field: np.ndarray, word: str) -> np.ndarray:
    return np.ascontiguousarray(field).view(word)


# IQ2_XXS, 2.0625 bits per weight, 8 groups of 32: weight = ±d * (2s + 1) / 8 * grid value.
#   qs  two 32-bit words per group: four 8-bit indices; then four times 7 signs, and s in the top 4 bits


def _decode_iq2_xxs(blocks: np.ndarray) -> np.ndarray:
    words = _view(blocks["qs"], "<u4")
    indices = _view(words[:, 0::2], "u1")
    signs_and_s = words[:, 1::2]
    values = _with_signs(_look_up("IQ2_XXS", indices), _complete_signs(bit_fields(signs_and_s, 7, count=4)))
    return per_group(values, _odd_scales(blocks["d"], signs_and_s >> 28, 8))


def _encode_iq2_xxs(weights: np.ndarray, importance: np.ndarray | None = None) -> np.ndarray:
    fit = _fit("IQ2_XXS", weights, importance, group_size=32, max_s=15, divisor=8, even_signs=True)
    words = np.stack([words_of(fit.indices, 8, count=4), _signs_and_s(fit)], axis=2)
    return make_blocks(IQ2_XXS.block, d=fit.d, qs=words.view("<u2"))


IQ2_XXS = _i_quant("IQ2_XXS", 16, layout(d=HALF, qs=("<u2", 32)), _decode_iq2_xxs, _encode_iq2_xxs, bound=0.4)

# IQ2_XS, 2.3125 bits per weight, 16 groups of 16: the same formula, with a grid of 512 runs.
#   qs      a word per run: a 9-bit index, then 7 signs
#   scales  4 bits per group, in order


def _decode_iq2_xs(blocks: np.ndarray) -> np.ndarray:
    values = _with_signs(_look_up("IQ2_XS", blocks["qs"] & 511), _complete_signs(blocks["qs"] >> 9))
    return per_group(values, _odd_scales(blocks["d"], unpack(blocks["scales"], 4), 8))


def _encode_iq2_xs(weights: np.ndarray, importance: np.ndarray | None = None) -> np.ndarray:
    fit = _fit("IQ2_XS", weights, importance, group_size=16, max_s=15, divisor=8, even_signs=True)
    qs = fit.indices | _seven_signs(fit).astype(np.uint16) << 9
    return make_blocks(IQ2_XS.block, d=fit.d, qs=qs, scales=pack(fit.s, 4))


IQ2_XS = _i_quant(
    "IQ2_XS", 17, layout(d=HALF, qs=("<u2", 32), scales=8), _decode_iq2_xs, _encode_iq2_xs, bound=0.4
)

# IQ2_S, 2.5625 bits per weight, 16 groups of 16: the same formula, with 1024 runs and all 8 signs.
#   qs      the low 8 bits of the 32 indices, then 32 bytes of signs
#   qh      the high 2 bits of each index, in order
#   scales  4 bits per group, in order


def _decode_iq2_s(blocks: np.ndarray) -> np.ndarray:
    low, signs = np.split(blocks["qs"], 2, axis=1)
    values = _with_signs(_look_up("IQ2_S", low, unpack(blocks["qh"], 2)), signs)
    return per_group(values, _odd_scales(blocks["d"], unpack(blocks["scales"], 4), 8))


def _encode_iq2_s(weights: np.ndarray, importance: np.ndarray | None = None) -> np.ndarray:
    fit = _fit("IQ2_S", weights, importance, group_size=16, max_s=15, divisor=8)
    qs = np.hstack([fit.indices & 255, pack(fit.negative, 1)])
    return make_blocks(IQ2_S.block, d=fit.d, qs=qs, qh=pack(fit.indices >> 8, 2), scales=pack(fit.s, 4))


IQ2_S = _i_quant("IQ2_S", 22, layout(d=HALF, qs=64, qh=8, scales=8), _decode_iq2_s, _encode_iq2_s, bound=0.4)

# IQ3_XXS, 3.0625 bits per weight, 8 groups of 32, runs of 4: weight = ±d * (2s + 1) / 4 * grid value.
#   qs  64 indices of 8 bits, then a 32-bit word per group with signs and s as in IQ2_XXS


def _decode_iq3_xxs(blocks: np.ndarray) -> np.ndarray:
    indices = blocks["qs"][:, :64]
    signs_and_s = _view(blocks["qs"][:, 64:], "<u4")
    values = _with_signs(_look_up("IQ3_XXS", indices), _complete_signs(bit_fields(signs_and_s, 7, count=4)))
    return per_group(values, _odd_scales(blocks["d"], signs_and_s >> 28, 4))


def _encode_iq3_xxs(weights: np.ndarray, importance: np.ndarray | None = None) -> np.ndarray:
    fit = _fit("IQ3_XXS", weights, importance, group_size=32, max_s=15, divisor=4, even_signs=True)
    return make_blocks(IQ3_XXS.block, d=fit.d, qs=np.hstack([fit.indices, _view(_signs_and_s(fit), "u1")]))


IQ3_XXS = _i_quant("IQ3_XXS", 18, layout(d=HALF, qs=96), _decode_iq3_xxs, _encode_iq3_xxs, bound=0.4)

# IQ3_S, 3.4375 bits per weight, 8 groups of 32, runs of 4: weight = ±d * (2s + 1) * grid value.
#   qs      the low 8 bits of the 64 indices
#   qh      the ninth bit of each, in order
#   signs   a bit per weight, in order
#   scales  4 bits per group, in order


def _decode_iq3_s(blocks: np.ndarray) -> np.ndarray:
    values = _with_signs(_look_up("IQ3_S", blocks["qs"], unpack(blocks["qh"], 1)), blocks["signs"])
    return per_group(values, _odd_scales(blocks["d"], unpack(blocks["scales"], 4)))


def _encode_iq3_s(weights: np.ndarray, importance: np.ndarray | None = None) -> np.ndarray:
    fit = _fit("IQ3_S", weights, importance, group_size=32, max_s=15, divisor=1)
    indices = {"qs": fit.indices & 255, "qh": pack(fit.indices >> 8, 1)}
    return make_blocks(IQ3_S.block, d=fit.d, signs=pack(fit.negative, 1), scales=pack(fit.s, 4), **indices)


IQ3_S = _i_quant(
    "IQ3_S", 21, layout(d=HALF, qs=64, qh=8, signs=32, scales=4), _decode_iq3_s, _encode_iq3_s, bound=0.3
)

# IQ1_S, 1.5625 bits per weight, 8 groups of 32: weight = d * (2s + 1) * (grid value ± 1/8).
# The grid has 2048 runs of -1, 0 and 1.
#   qs  the low 8 bits of the 32 indices
#   qh  a word per group: the high 3 bits of its four indices, 3 bits of s, and 1 bit for "minus 1/8"


def _shifted(values: np.ndarray, downwards: np.ndarray) -> np.ndarray:
    shifts = np.where(downwards, np.float32(-1 / 8), np.float32(1 / 8))
    return values + shifts.repeat(256 // shifts.shape[1], axis=1)


def _decode_iq1_s(blocks: np.ndarray) -> np.ndarray:
    qh = blocks["qh"]
    values = _shifted(_look_up("IQ1_S", blocks["qs"], bit_fields(qh, 3, count=4)), qh >> 15)
    return per_group(values, _odd_scales(blocks["d"], qh >> 12 & 7))


def _encode_iq1_s(weights: np.ndarray, importance: np.ndarray | None = None) -> np.ndarray:
    fit = _fit("IQ1_S", weights, importance, group_size=32, max_s=7, divisor=8)
    qh = words_of(fit.indices >> 8, 3, count=4) | fit.s.astype("<u4") << 12 | fit.books.astype("<u4") << 15
    return make_blocks(IQ1_S.block, d=fit.d, qs=fit.indices & 255, qh=qh)


IQ1_S = _i_quant("IQ1_S", 19, layout(d=HALF, qs=32, qh=("<u2", 8)), _decode_iq1_s, _encode_iq1_s, bound=0.6)

# IQ1_M, 1.75 bits per weight, 16 groups of 16: IQ1_S's formula and grid, with a shift for every run.
#   qs      the low 8 bits of the 32 indices
#   qh      4 bits per run, in order: the high 3 bits of its index, and 1 bit for "minus 1/8"
#   scales  four 16-bit words, each with four s of 3 bits. Their spare top 4 bits together are d

_NIBBLE_SHIFTS = np.array([0, 4, 8, 12], np.uint16)


def _decode_iq1_m(blocks: np.ndarray) -> np.ndarray:
    words = _view(blocks["scales"], "<u2")
    qh = unpack(blocks["qh"], 4)
    d = (words >> 12 << _NIBBLE_SHIFTS).sum(axis=1, dtype=np.uint16).view(np.float16)
    values = _shifted(_look_up("IQ1_M", blocks["qs"], qh & 7), qh >> 3)
    return per_group(values, _odd_scales(d, bit_fields(words, 3, count=4)))


def _set_iq1_m_scale(blocks: np.ndarray, scales: np.ndarray) -> None:
    d = scales.astype(np.float16).view(np.uint16)[:, None]
    blocks["scales"] = (_view(blocks["scales"], "<u2") & 0xFFF | d >> _NIBBLE_SHIFTS << 12).view(np.uint8)


def _encode_iq1_m(weights: np.ndarray, importance: np.ndarray | None = None) -> np.ndarray:
    fit = _fit("IQ1_M", weights, importance, group_size=16, max_s=7, divisor=8)  # an index includes the shift
    scales = words_of(fit.s, 3, count=4).astype("<u2").view(np.uint8)
    blocks = make_blocks(IQ1_M.block, qs=fit.indices & 255, qh=pack(fit.indices >> 8, 4), scales=scales)
    _set_iq1_m_scale(blocks, fit.d[:, 0])
    return blocks


IQ1_M = _i_quant(
    "IQ1_M",
    29,
    layout(qs=32, qh=16, scales=8),
    _decode_iq1_m,
    _encode_iq1_m,
    bound=0.6,
    set_scale=_set_iq1_m_scale,
)
