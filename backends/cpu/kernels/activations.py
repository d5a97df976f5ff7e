"""Quantize a token's activations to int8, once for all the matrices that they will meet.

Each 32 activations become an int8 block: 32 values, their float32 scale, and a correction word for each group
of weights that they cover. With it a product handles the weights' zero point or offset with no work per
weight. It is -zero_point * the sum of the int8 values or, for a format with offsets, the sum of the
activations that they stand for. Counterpart: `quantize_row_q8_1`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from refllm.backends.cpu.calls import ceil_div, kernel
from refllm.backends.cpu.formats.layout import GROUP, CpuLayout
from refllm.backends.cpu.simd import Array, Vec, largest_magnitude, load, maximum, round_to_int, simd, store
from refllm.backends.cpu.slices import own_slice

# Offsets in an int8 block, in 32-bit words.
SCALE = 8
SUMS = 9


@dataclass(frozen=True)
class Int8Format:
    """How a weight format needs its activations. Formats that agree on it share one quantized copy."""

    stride: int
    group_size: int
    has_offset: bool
    splits_signs: bool  # the values are magnitudes, and words of flips follow: see `dot_magnitudes`
    corrects_halves: bool  # a correction is two int16: see `dot_halves`

    @classmethod
    def of(cls, layout: CpuLayout) -> "Int8Format":
        return cls(
            layout.stride, layout.group_size, layout.has_offset, layout.splits_signs, layout.corrects_halves
        )

    @property
    def flips(self) -> int:
        return SUMS + GROUP // self.group_size

    @property
    def block_words(self) -> int:
        return self.flips + (GROUP // 4 if self.splits_signs else 0)


@simd
def quantize_group(form: Int8Format, zero: Vec, x: Array, group: Vec, out: Array) -> None:
    values = load(x, GROUP * group, GROUP)
    block = out.view(np.int32, form.block_words * group)
    peak = largest_magnitude(values)
    codes = round_to_int(values * (127.0 / maximum(peak, 1e-30)))
    scale = peak * (1 / 127)
    order = np.arange(GROUP).reshape(-1, 4, form.stride).transpose(0, 2, 1).ravel().tolist()
    store(block, 0, (maximum(codes, -codes) if form.splits_signs else codes).astype(np.int8).take(order))
    store(block, SCALE, scale)
    terms = codes if form.has_offset else codes * -zero
    if form.splits_signs:  # a weight's code becomes w, or for a negative activation -w - 1
        store(block, form.flips, (codes >> 31).astype(np.int8).take(order))
        terms += maximum(-codes, 0)
    for index, start in enumerate(range(0, GROUP, form.group_size)):
        if form.corrects_halves:
            places = np.reshape(order[start : start + form.group_size], (-1, 2, 2))  # [word, half, byte]
            low, high = (terms.take(places[:, half].ravel().tolist()).sum() for half in (0, 1))
            store(block, SUMS + index, low & 0xFFFF | high << 16)
        else:
            total = terms.take(range(start, start + form.group_size)).sum()
            store(block, SUMS + index, scale * total if form.has_offset else total)


@kernel(writes=["out"], per_token=True)
def quantize(
    item: int, thread: int, form: Any, zero: int, x: np.ndarray, out: np.ndarray, n_slices: int
) -> None:
    """x is [T, parts, in]: a token has one part, or one for each of its experts."""
    n_groups = x.shape[2] // GROUP
    token, own = own_slice(item, n_slices, x.shape[1] * n_groups)
    for part in range(own.start // n_groups, ceil_div(own.stop, n_groups)):
        before = part * n_groups
        for group in range(max(own.start - before, 0), min(own.stop - before, n_groups)):
            quantize_group(form, zero, x[token, part], group, out[token, part])
