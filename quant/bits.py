"""Helpers that all formats share: block layouts, bit packing, and rounding as llama.cpp rounds."""

from typing import Any

import numpy as np

HALF = "<f2"
_TINY = np.finfo(np.float32).tiny


def layout(**fields: Any) -> np.dtype:
    """A block's fields in file order, with no padding. A bare number means that many bytes."""
    return np.dtype(
        [(name, ("u1", kind) if isinstance(kind, int) else kind) for name, kind in fields.items()]
    )


def make_blocks(block: np.dtype, **fields: np.ndarray) -> np.ndarray:
    """Blocks [N] from an array [N, ...] for each field. A field that is left out holds zeros."""
    blocks = np.zeros(len(next(iter(fields.values()))), block)
    for name, values in fields.items():
        blocks[name] = values.reshape(blocks[name].shape)
    return blocks


def column(field: np.ndarray) -> np.ndarray:
    """One number per block as float32 [N, 1], ready to multiply its weights."""
    return field.astype(np.float32)[:, None]


def unpack(data: np.ndarray, bits: int, run: int = 1) -> np.ndarray:
    """Split bytes [N, B] into codes of `bits` bits, lowest bits first: uint8 [N, B * 8 / bits].

    Formats interleave their codes so that one shift and one mask extract a SIMD register of consecutive
    codes. Of every `run` bytes, the lowest bits hold `run` consecutive codes, the next bits the
    following `run`, and so on. With bits=4 and run=2, the bytes 0xCA 0xDB hold A, B, C, D.
    """
    runs = data.reshape(len(data), -1, run)
    planes = [(runs >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(planes, axis=2).reshape(len(data), -1)


def pack(codes: np.ndarray, bits: int, run: int = 1) -> np.ndarray:
    """The inverse of `unpack`. Only the lowest `bits` bits of each code are stored."""
    low = np.bitwise_and(codes.astype(np.uint8, copy=False), 2**bits - 1, order="C")
    if (bits, run) == (1, 1):
        return np.packbits(low, axis=1, bitorder="little")
    planes = transpose_runs(low.reshape(-1, 8 // bits * run), run)
    data = planes[0]
    for plane in range(1, 8 // bits):
        data |= planes[plane] * np.uint8(1 << plane * bits)  # NumPy has no SIMD left shift of bytes
    return data.reshape(len(codes), -1)


def transpose_runs(data: np.ndarray, run: int) -> np.ndarray:
    """Bytes [A, B * run] -> [B, A * run]. NumPy computes fast only on long rows."""
    return data.view(f"V{run}").T.copy().view(np.uint8)


def bit_fields(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The lowest `count` fields of `bits` bits from each of the words [N, W]: [N, W * count]."""
    shifts = np.arange(0, bits * count, bits, dtype=words.dtype)
    return ((words[:, :, None] >> shifts) & (2**bits - 1)).reshape(len(words), -1)


def words_of(fields: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The inverse of `bit_fields`, as 32-bit words."""
    shifts = np.arange(0, bits * count, bits, dtype=np.uint32)
    return (fields.astype(np.uint32).reshape(len(fields), -1, count) << shifts).sum(axis=2, dtype=np.uint32)


def signed(codes: np.ndarray, zero: int) -> np.ndarray:
    """Subtract the zero point, the code that stands for a weight of 0. The result is int8."""
    return codes.astype(np.int8) - np.int8(zero)


def per_group(values: np.ndarray, scales: np.ndarray, mins: np.ndarray | None = None) -> np.ndarray:
    """scale * value - min, where each of the scales [N, G] covers one of G equal groups of values [N, B]."""
    weights = values.reshape(*scales.shape, -1).astype(np.float32)
    weights *= scales[:, :, None]
    if mins is not None:
        weights -= mins[:, :, None]
    return weights.reshape(len(values), -1)


def weight_at(weights: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Weight `index[n]` of each block n: [N, 1]."""
    return weights.take(index + np.arange(0, weights.size, weights.shape[1]))[:, None]


def signed_absmax(weights: np.ndarray) -> np.ndarray:
    """Each block's first weight of the largest magnitude, with its sign: [N, 1]."""
    return weight_at(weights, np.abs(weights).argmax(axis=1)) + np.float32(0)  # adding 0 turns -0 into 0


def reciprocal(scales: np.ndarray) -> np.ndarray:
    """1 / scale, or 0 for a zero scale. llama.cpp multiplies by this; dividing would round differently."""
    with np.errstate(divide="ignore", over="ignore"):
        return np.where(np.abs(scales) >= _TINY, np.float32(1) / scales, np.float32(0))


def round_half_away(values: np.ndarray) -> np.ndarray:
    """C's `roundf`, as int8. NumPy's own rounding would send halves to the even side."""
    just_under_half = np.nextafter(np.float32(0.5), np.float32(0))
    nudged = np.copysign(just_under_half, values)
    nudged += values
    return nudged.astype(np.int8)
