"""Writing and reading the KV cache: the Hadamard rotation, quantizing a head, and decoding a page."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.extending import overload

from refllm.backends.batch import PAGE_SIZE
from refllm.backends.cache import CACHE_TYPES, LARGEST_HALF
from refllm.backends.cpu.calls import ceil_div, kernel
from refllm.backends.cpu.simd import (
    LANES,
    Array,
    Vec,
    from_half,
    lane_numbers,
    largest_magnitude,
    load,
    load_part,
    maximum,
    minimum,
    round_to_int,
    simd,
    stack,
    store,
    to_half,
    transposed,
    where,
)

BLOCK = 32  # values that share a scale
SQUARE = LANES // 2  # the side of a tile that is transposed: a row is one register


@dataclass(frozen=True)
class CacheType:
    """A cache type, as part of a kernel's signature."""

    name: str
    transposed: bool = False  # whether a page has a column for each token, as keys do

    @property
    def is_quantized(self) -> bool:
        return CACHE_TYPES[self.name].block_size > 1

    @property
    def run(self) -> int:
        """How many values are encoded at a time."""
        return BLOCK if self.is_quantized else LANES

    @property
    def block_units(self) -> int:
        return CACHE_TYPES[self.name].block.itemsize // 2

    @property
    def vector_bytes(self) -> int:
        """What LANES values take, rounded up."""
        return int(np.ceil(LANES * CACHE_TYPES[self.name].bits_per_weight / 8))


@simd
def butterflies(x: Vec) -> Vec:
    """The steps of the Hadamard transform that stay within a vector."""
    for step in (2**power for power in range(LANES.bit_length() - 1)):
        partner = x.take([lane ^ step for lane in range(LANES)])
        x = where((lane_numbers() & step).equals(0), x + partner, partner - x)
    return x


@kernel(writes=["out"], per_token=True)
def rotate(token: int, thread: int, x: np.ndarray, size: int, out: np.ndarray) -> None:
    """Multiply each run of `size` values by the Hadamard matrix, in log2(size) passes."""
    row = out[token]
    step = LANES
    factor = 1 / np.sqrt(size)
    for i in range(0, len(row), LANES):
        store(row, i, butterflies(load(x[token], i) * factor))
    while step < size:
        for i in range(0, len(row), LANES):
            if not i & step:
                a, b = load(row, i), load(row, i + step)
                store(row, i, a + b)
                store(row, i + step, a - b)
        step *= 2


@simd
def encode_run(cache_type: CacheType, row: Array, index: Vec, out: Array) -> None:
    """The same bytes as the encoders of `refllm.quant` give."""
    if not cache_type.is_quantized:
        x = load_part(row, index * LANES)
        store(out, index * LANES, x if cache_type.name == "f32" else to_half(x))
        return
    x = minimum(maximum(load(row, index * BLOCK, BLOCK), -LARGEST_HALF), LARGEST_HALF)
    peak = largest_magnitude(x)
    d = peak / 127.0 if cache_type.name == "q8_0" else where(x.max() >= peak, peak, -peak) / -8.0
    x *= where(peak > 1e-30, 1.0 / d, 0.0)
    if cache_type.name == "q8_0":
        codes = _floor(maximum(x, -x) + 0.5)
        codes = where(x < 0.0, -codes, codes)
    else:
        codes = minimum(_floor(x + 8.5), 15)
        codes = codes.take(range(16)) | codes.take(range(16, 32)) << 4
    start = index * cache_type.block_units
    store(out, start, to_half(d))
    store(out.view(np.uint8, start + 1), 0, codes.astype(np.uint8))


def _floor(x: Vec) -> Vec:
    nearest = round_to_int(x)
    return where(x < nearest, nearest - 1, nearest)


@kernel(writes=["out"], per_token=True)
def encode(token: int, thread: int, cache_type: Any, x: np.ndarray, out: np.ndarray) -> None:
    for head in range(x.shape[1]):
        for index in range(ceil_div(x.shape[2], cache_type.run)):
            encode_run(cache_type, x[token, head], index, out[token, head])


@kernel(writes=["keys", "values"], per_token=True)
def put(
    token: int,
    thread: int,
    k: np.ndarray,
    v: np.ndarray,
    slots: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
) -> None:
    page, place = divmod(slots[token], PAGE_SIZE)
    for head in range(k.shape[1]):
        for i in range(keys.shape[2]):
            keys[page, head, i, place] = k[token, head, i]
        for i in range(values.shape[3]):
            values[page, head, place, i] = v[token, head, i]


@simd
def decode_keys(cache_type: CacheType, page: Array, block: Vec, column: Vec, out: Array) -> None:
    """One block of LANES keys. Each lane holds a unit of another token."""
    first = block * cache_type.block_units
    d = from_half(load(page[first], column))
    for number in range(cache_type.block_units - 1):
        unit = load(page[first + 1 + number], column).astype(np.int32)
        if cache_type.name == "q8_0":
            codes = {0: unit << 24 >> 24, 1: unit << 16 >> 24}
        else:
            codes = {n // 2 + 16 * (n % 2): (unit >> 4 * n & 15) - 8 for n in range(4)}
        for offset, code in codes.items():
            store(out[block * BLOCK + 2 * number + offset], column, d * code)


@simd
def decode_values(cache_type: CacheType, row: Array, block: Vec, out: Array) -> None:
    first = block * cache_type.block_units
    d = from_half(row.scalar(first))
    data = row.view(np.int8, first + 1)
    if cache_type.name == "q8_0":
        store(out, block * BLOCK, d * load(data, 0, BLOCK).astype(np.float32))
    else:
        pairs = load(data, 0, BLOCK // 2).astype(np.int32)
        for half in range(2):
            store(out, block * BLOCK + 16 * half, d * ((pairs >> 4 * half & 15) - 8).astype(np.float32))


def as_floats(cache_type: Any, page: np.ndarray, scratch: np.ndarray) -> np.ndarray:
    """The page if it holds floats, or else `scratch` with the page decoded into it. For compiled code."""
    raise NotImplementedError


@overload(as_floats, inline="always", strict=False)
def _as_floats_for(cache_type: Any, page: Any, scratch: Any) -> Any:
    def keys(cache_type: Any, page: np.ndarray, scratch: np.ndarray) -> np.ndarray:
        for block in range(len(scratch) // BLOCK):
            for column in range(0, PAGE_SIZE, LANES):
                decode_keys(cache_type, page, block, column, scratch)
        return scratch

    def values(cache_type: Any, page: np.ndarray, scratch: np.ndarray) -> np.ndarray:
        for place in range(PAGE_SIZE):
            for block in range(scratch.shape[1] // BLOCK):
                decode_values(cache_type, page[place], block, scratch[place])
        return scratch

    if not cache_type.value.is_quantized:
        return lambda cache_type, page, scratch: page
    return keys if cache_type.value.transposed else values


@simd
def transpose_square(keys: Array, first: Vec, dim: Vec, place: Vec, out: Array) -> None:
    """out[place + j, dim + i] = keys[first + dim + i, place + j]. Rows beyond the last repeat it."""
    last = keys.shape[0] - 1
    tile = stack([load(keys[minimum(first + dim + i, last)], place, SQUARE) for i in range(SQUARE)])
    for j, row in enumerate(transposed(from_half(tile) if keys.dtype == np.uint16 else tile)):
        store(out[place + j], dim, row)


def as_values(cache_type: Any, page: np.ndarray, width: int, scratch: np.ndarray) -> np.ndarray:
    """The page if it holds values. Of a page of keys, the last `width` rows, transposed into `scratch`."""
    raise NotImplementedError


@overload(as_values, inline="always", strict=False)
def _as_values_for(cache_type: Any, page: Any, width: Any, scratch: Any) -> Any:
    def latents(cache_type: Any, page: np.ndarray, width: int, scratch: np.ndarray) -> np.ndarray:
        for dim in range(0, ceil_div(width, LANES) * LANES, SQUARE):
            for place in range(0, PAGE_SIZE, SQUARE):
                transpose_square(page, len(page) - width, dim, place, scratch)
        return scratch

    return latents if cache_type.value.transposed else lambda cache_type, page, width, scratch: page
