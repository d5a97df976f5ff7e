"""Get a token's activations ready for a product, once for all the matrices that they will meet.

For quantized weights, each 32 activations become a record: 32 int8 values, their float32 scale, and a word
for each group of weights that they cover. That word lets a product take care of the weights' zero point or
offset with no work per weight. It is -zero * the sum of the int8 values or, for a format with offsets, the
sum of what they stand for. Counterpart: `quantize_row_q8_1`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from refllm.backends.cpu.calls import kernel
from refllm.backends.cpu.formats.layout import GROUP
from refllm.backends.cpu.simd import Array, Vec, largest_magnitude, load, maximum, round_to_int, simd, store

SCALE, SUMS = 8, 9  # places in a record, in words


def record_words(group_size: int) -> int:
    return SUMS + GROUP // group_size


@dataclass(frozen=True)
class Record:
    """What a layout wants of the activations. Layouts that agree on it share one kernel."""

    stride: int
    group_size: int
    has_offset: bool


@simd
def quantize_group(form: Record, zero: Vec, x: Array, group: Vec, out: Array) -> None:
    values, record = load(x, GROUP * group, GROUP), out.view(np.int32, record_words(form.group_size) * group)
    peak = largest_magnitude(values)
    codes, scale = round_to_int(values * (127.0 / maximum(peak, 1e-30))), peak * (1 / 127)
    order = np.arange(GROUP).reshape(-1, 4, form.stride).transpose(0, 2, 1).ravel().tolist()
    store(record, 0, codes.astype(np.int8).take(order))
    store(record, SCALE, scale)
    for index, start in enumerate(range(0, GROUP, form.group_size)):
        total = codes.take(range(start, start + form.group_size)).sum()
        store(record, SUMS + index, scale * total if form.has_offset else total * -zero)


@kernel(writes=["out"], per_token=True)
def quantize(token: int, thread: int, form: Any, zero: int, x: np.ndarray, out: np.ndarray) -> None:
    """x is [T, parts, in]: a token has one part, or one for each of its experts."""
    for part in range(x.shape[1]):
        for group in range(x.shape[2] // GROUP):
            quantize_group(form, zero, x[token, part], group, out[token, part])
