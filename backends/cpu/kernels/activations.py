"""Get a token's activations ready for a product, once for all the matrices that they will meet.

For quantized weights, each 32 activations become a record of 12 words: 32 int8 values, their float32 scale,
and minus the sums of all the values, of the first 16 and of the last 16. The sums let a product take care of
the weights' zero point and offset with no work per weight. Counterpart: `quantize_row_q8_1`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from refllm.backends.cpu.calls import kernel
from refllm.backends.cpu.formats.layout import GROUP
from refllm.backends.cpu.simd import Array, largest_magnitude, load, maximum, round_to_int, simd, store
from refllm.backends.cpu.simd.vector import Operand

SCALE, MINUS_SUM, RECORD_WORDS = 8, 9, 12


@simd
def quantize_group(x: Array, group: Operand, stride: int, out: Array) -> None:
    values, record = load(x, GROUP * group, GROUP), out.view(np.int32, RECORD_WORDS * group)
    peak = largest_magnitude(values)
    codes = round_to_int(values * (127.0 / maximum(peak, 1e-30)))
    order = np.arange(GROUP).reshape(-1, 4, stride).transpose(0, 2, 1).ravel().tolist()
    first, last = codes.take(range(16)).sum(), codes.take(range(16, 32)).sum()
    store(record, 0, codes.astype(np.int8).take(order))
    store(record, SCALE, peak * (1 / 127))
    for index, total in enumerate((first + last, first, last)):
        store(record, MINUS_SUM + index, -total)


@dataclass(frozen=True)
class Order:
    """Which order a layout wants the values in. Layouts that agree on it share one kernel and its result."""

    stride: int


@kernel(writes=["out"], per_token=True)
def quantize(token: int, thread: int, order: Any, x: np.ndarray, out: np.ndarray) -> None:
    """x is [T, parts, in]: a token has one part, or one for each of its experts."""
    for part in range(x.shape[1]):
        for group in range(x.shape[2] // GROUP):
            quantize_group(x[token, part], group, order.stride, out[token, part])
