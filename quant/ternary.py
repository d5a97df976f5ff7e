"""Ternary and binary formats, for models trained to have weights of -1, 0 and 1 (or ±1) times a scale.

They store such weights exactly. An ordinary model quantized to them produces nonsense.
Counterpart: the Q1_0, Q2_0, TQ1_0 and TQ2_0 routines of ggml-quants.c.
"""

from functools import reduce

import numpy as np

from refllm.quant.bits import (
    HALF,
    column,
    layout,
    make_blocks,
    pack,
    reciprocal,
    signed,
    signed_absmax,
    transpose_runs,
    unpack,
)
from refllm.quant.format import Format

# Q1_0, 1.125 bits per weight: weight = d if its bit is set, and -d if not.
#   qs  128 bits, in order


def _decode_q1_0(blocks: np.ndarray) -> np.ndarray:
    return column(blocks["d"]) * signed(2 * unpack(blocks["qs"], 1), zero=1)


def _encode_q1_0(weights: np.ndarray) -> np.ndarray:
    # The mean magnitude is the scale of least squared error. It is added up in llama.cpp's order.
    d = reduce(np.add, np.abs(weights).T) / np.float32(128)
    return make_blocks(Q1_0.block, d=d, qs=pack(weights >= 0, 1))


Q1_0 = Format(
    "Q1_0",
    41,
    128,
    layout(d=HALF, qs=16),
    _decode_q1_0,
    _encode_q1_0,
    error_bound=0.501,
    aliases=("Q1_0_g128",),
)


def _round_to_trits(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each block's largest magnitude, and codes 0, 1 and 2 for -1, 0 and 1 times that."""
    d = np.abs(signed_absmax(weights))
    scaled = weights * reciprocal(d)
    return d, (scaled > -0.5).view(np.uint8) + (scaled >= 0.5).view(np.uint8)


def _two_bit_format(
    name: str, type_id: int, block: np.dtype, run: int, aliases: tuple[str, ...] = ()
) -> Format:
    """weight = d * (q - 1), with q in 0..3. Encoders never write a 3, but it decodes as 2 * d."""

    def decode(blocks: np.ndarray) -> np.ndarray:
        return column(blocks["d"]) * signed(unpack(blocks["qs"], 2, run), zero=1)

    def encode(weights: np.ndarray) -> np.ndarray:
        d, codes = _round_to_trits(weights)
        return make_blocks(block, d=d, qs=pack(codes, 2, run))

    return Format(
        name, type_id, 4 * block["qs"].itemsize, block, decode, encode, error_bound=0.501, aliases=aliases
    )


# Q2_0, 2.25 bits per weight: 64 codes, in order.
Q2_0 = _two_bit_format("Q2_0", 42, layout(d=HALF, qs=16), run=1, aliases=("Q2_0_g64", "Q2_g64"))

# Q2_0_G128, 2.125 bits per weight: 128 codes, in order. It was published under Q2_0's id, so the reader
# tells the two apart by tensor size. PQ2_0 is the same layout with an id of its own.
Q2_0_G128 = _two_bit_format("Q2_0_G128", 42, layout(d=HALF, qs=32), run=1)
PQ2_0 = _two_bit_format("PQ2_0", 142, layout(d=HALF, qs=32), run=1)

# TQ2_0, 2.0625 bits per weight: 256 codes in runs of 32, and then the scale.
TQ2_0 = _two_bit_format("TQ2_0", 35, layout(qs=64, d=HALF), run=32)

# TQ1_0, 1.6875 bits per weight: weight = d * (q - 1), with q in 0..2. Five such digits fit in a byte,
# as 3^5 = 243. The byte is the base-3 fraction 0.abcde times 256, rounded up, so that reading needs no
# division: multiply by 3, and the next digit is what overflows.
#   qs  160 weights in runs of 32, then 80 in runs of 16
#   qh  the last 16 weights in runs of 4, only four to a byte

_PLACES = np.array([81, 27, 9, 3, 1], np.uint8)


def _unpack_trits(data: np.ndarray, digits: int) -> np.ndarray:
    planes = []
    for _ in range(digits):
        tripled = data.astype(np.uint16) * 3
        planes.append(tripled >> 8)
        data = tripled & 255
    return np.hstack(planes)


def _pack_trits(codes: np.ndarray, digits: int) -> np.ndarray:
    planes = transpose_runs(codes, codes.shape[1] // digits)
    planes *= _PLACES[:digits, None]
    in_243rds = planes.sum(axis=0, dtype=np.uint8).astype(np.uint16)
    return ((in_243rds * 256 + 242) // 243).reshape(len(codes), -1)


def _decode_tq1_0(blocks: np.ndarray) -> np.ndarray:
    qs = blocks["qs"]
    qh = blocks["qh"]
    codes = np.hstack([_unpack_trits(qs[:, :32], 5), _unpack_trits(qs[:, 32:], 5), _unpack_trits(qh, 4)])
    return column(blocks["d"]) * signed(codes, zero=1)


def _encode_tq1_0(weights: np.ndarray) -> np.ndarray:
    d, codes = _round_to_trits(weights)
    qs = np.hstack([_pack_trits(codes[:, :160], 5), _pack_trits(codes[:, 160:240], 5)])
    return make_blocks(TQ1_0.block, qs=qs, qh=_pack_trits(codes[:, 240:], 4), d=d)


TQ1_0 = Format("TQ1_0", 34, 256, layout(qs=48, qh=4, d=HALF), _decode_tq1_0, _encode_tq1_0, error_bound=0.501)
