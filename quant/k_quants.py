"""K-quants: the scales are quantized too, which makes a scale for every 16 or 32 weights affordable.

A block (ggml's super-block) of 256 weights is cut into groups (sub-blocks). Each group has a small integer
scale `s`, and the block has one F16 `d` that multiplies them all. Q2_K, Q4_K and Q5_K give each group a
minimum `m` too, times `dmin`. Start reading at Q2_K, the plainest. search.py chooses the scales.
Counterpart: `dequantize_row_q4_K` and its neighbours in ggml-quants.c.
"""

from collections.abc import Callable

import numpy as np

from refllm.quant.bits import HALF, column, layout, make_blocks, pack, per_group, signed, unpack
from refllm.quant.format import Codes, Format
from refllm.quant.search import Fit, GroupScales, Levels


def _k_quant(
    name: str,
    type_id: int,
    block: np.dtype,
    decode: Callable,
    groups: GroupScales,
    store: Callable,
    bound: float,
) -> Format:
    """Each has 256 weights in a block, and one searching encoder, whose importance is optional."""
    encode = groups.encode
    codes = Codes(range(groups.levels.lowest, groups.levels.highest + 1), store=store, groups=groups)
    return Format(
        name, type_id, 256, block, decode, encode, encode_weighted=encode, searches=True, error_bound=bound,
        codes=codes,
    )  # fmt: skip


# Q2_K, 2.625 bits per weight, 16 groups of 16: weight = d * s * q - dmin * m, with q in 0..3.
#   scales  a byte per group: s in the low nibble, m in the high nibble
#   qs      2-bit codes in runs of 32


def _decode_q2_k(blocks: np.ndarray) -> np.ndarray:
    s, m = blocks["scales"] & 15, blocks["scales"] >> 4
    return per_group(unpack(blocks["qs"], 2, run=32), column(blocks["d"]) * s, column(blocks["dmin"]) * m)


def _pack_q2_k(fit: Fit) -> np.ndarray:
    blocks = make_blocks(
        Q2_K.block, d=fit.d, dmin=fit.dmin, scales=pack(np.hstack([fit.s, fit.m]), 4, run=16)
    )
    _store_q2_k(blocks, fit.codes)
    return blocks


def _store_q2_k(blocks: np.ndarray, codes: np.ndarray) -> None:
    blocks["qs"] = pack(codes, 2, run=32)


Q2_K = _k_quant(
    "Q2_K",
    10,
    layout(scales=16, qs=64, d=HALF, dmin=HALF),
    _decode_q2_k,
    GroupScales(16, Levels(0, 3), scale_levels=Levels(0, 15), pack=_pack_q2_k),
    _store_q2_k,
    bound=0.3,
)

# Q3_K, 3.4375 bits per weight, 16 groups of 16: weight = d * (s - 32) * (q - 4), with q in 0..7.
#   hmask   the third bit of each code, in runs of 32
#   qs      the low two bits, in runs of 32
#   scales  8 bytes with the low four bits of each s, then 4 bytes with the high two


def _decode_q3_k(blocks: np.ndarray) -> np.ndarray:
    s = unpack(blocks["scales"][:, :8], 4, run=8) | unpack(blocks["scales"][:, 8:], 2, run=4) << 4
    codes = unpack(blocks["qs"], 2, run=32) | unpack(blocks["hmask"], 1, run=32) << 2
    return per_group(signed(codes, zero=4), column(blocks["d"]) * signed(s, zero=32))


def _pack_q3_k(fit: Fit) -> np.ndarray:
    scales = np.hstack([pack(fit.s + 32, 4, run=8), pack((fit.s + 32) >> 4, 2, run=4)])
    blocks = make_blocks(Q3_K.block, d=fit.d, scales=scales)
    _store_q3_k(blocks, fit.codes)
    return blocks


def _store_q3_k(blocks: np.ndarray, codes: np.ndarray) -> None:
    blocks["qs"] = pack(codes, 2, run=32)
    blocks["hmask"] = pack(codes >> 2, 1, run=32)


Q3_K = _k_quant(
    "Q3_K",
    11,
    layout(hmask=32, qs=64, scales=12, d=HALF),
    _decode_q3_k,
    GroupScales(16, Levels(-4, 3), scale_levels=Levels(-32, 31), pack=_pack_q3_k),
    _store_q3_k,
    bound=0.16,
)

# Q4_K, 4.5 bits per weight, 8 groups of 32: weight = d * s * q - dmin * m, with q in 0..15.
#   scales  eight s and eight m of 6 bits each. With j in 0..3, and the high bits on the left:
#             byte j      top two bits of s[4 + j] | all of s[j]
#             byte 4 + j  top two bits of m[4 + j] | all of m[j]
#             byte 8 + j  low four of m[4 + j]     | low four of s[4 + j]
#   qs      4-bit codes in runs of 32


def _scales_and_mins(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    s_bytes, m_bytes, shared = np.split(blocks["scales"], 3, axis=1)
    s = np.hstack([s_bytes & 63, s_bytes >> 6 << 4 | shared & 15])
    m = np.hstack([m_bytes & 63, m_bytes >> 6 << 4 | shared >> 4])
    return column(blocks["d"]) * s, column(blocks["dmin"]) * m


def _pack_scales(fit: Fit) -> np.ndarray:
    s, m = fit.s.astype(np.uint8), fit.m.astype(np.uint8)
    shared = s[:, 4:] & 15 | m[:, 4:] << 4
    return np.hstack([s[:, :4] | s[:, 4:] >> 4 << 6, m[:, :4] | m[:, 4:] >> 4 << 6, shared])


def _decode_q4_k(blocks: np.ndarray) -> np.ndarray:
    return per_group(unpack(blocks["qs"], 4, run=32), *_scales_and_mins(blocks))


def _pack_q4_k(fit: Fit) -> np.ndarray:
    blocks = make_blocks(Q4_K.block, d=fit.d, dmin=fit.dmin, scales=_pack_scales(fit))
    _store_q4_k(blocks, fit.codes)
    return blocks


def _store_q4_k(blocks: np.ndarray, codes: np.ndarray) -> None:
    blocks["qs"] = pack(codes, 4, run=32)


Q4_K = _k_quant(
    "Q4_K",
    12,
    layout(d=HALF, dmin=HALF, scales=12, qs=128),
    _decode_q4_k,
    GroupScales(32, Levels(0, 15), scale_levels=Levels(0, 63), pack=_pack_q4_k),
    _store_q4_k,
    bound=0.07,
)

# Q5_K, 5.5 bits per weight: Q4_K with q in 0..31.
#   qh      the fifth bit of each code, in runs of 32


def _decode_q5_k(blocks: np.ndarray) -> np.ndarray:
    codes = unpack(blocks["qs"], 4, run=32) | unpack(blocks["qh"], 1, run=32) << 4
    return per_group(codes, *_scales_and_mins(blocks))


def _pack_q5_k(fit: Fit) -> np.ndarray:
    blocks = make_blocks(Q5_K.block, d=fit.d, dmin=fit.dmin, scales=_pack_scales(fit))
    _store_q5_k(blocks, fit.codes)
    return blocks


def _store_q5_k(blocks: np.ndarray, codes: np.ndarray) -> None:
    blocks["qs"] = pack(codes, 4, run=32)
    blocks["qh"] = pack(codes >> 4, 1, run=32)


Q5_K = _k_quant(
    "Q5_K",
    13,
    layout(d=HALF, dmin=HALF, scales=12, qh=32, qs=128),
    _decode_q5_k,
    GroupScales(32, Levels(0, 31), scale_levels=Levels(0, 63), pack=_pack_q5_k),
    _store_q5_k,
    bound=0.035,
)

# Q6_K, 6.5625 bits per weight, 16 groups of 16: weight = d * s * (q - 32), with q in 0..63.
#   ql      the low four bits of each code, in runs of 64
#   qh      the high two bits, in runs of 32
#   scales  a signed byte per group


def _decode_q6_k(blocks: np.ndarray) -> np.ndarray:
    codes = unpack(blocks["ql"], 4, run=64) | unpack(blocks["qh"], 2, run=32) << 4
    return per_group(signed(codes, zero=32), column(blocks["d"]) * blocks["scales"])


def _pack_q6_k(fit: Fit) -> np.ndarray:
    blocks = make_blocks(Q6_K.block, d=fit.d, scales=fit.s)
    _store_q6_k(blocks, fit.codes)
    return blocks


def _store_q6_k(blocks: np.ndarray, codes: np.ndarray) -> None:
    blocks["ql"] = pack(codes, 4, run=64)
    blocks["qh"] = pack(codes >> 4, 2, run=32)


Q6_K = _k_quant(
    "Q6_K",
    14,
    layout(ql=128, qh=64, scales=("i1", 16), d=HALF),
    _decode_q6_k,
    GroupScales(16, Levels(-32, 31), scale_levels=Levels(-128, 127), pack=_pack_q6_k),
    _store_q6_k,
    bound=0.02,
)
