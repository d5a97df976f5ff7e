"""Writing and reading the KV cache: the Hadamard rotation, quantizing a head, and finding a page's codes.

`cpu/cache.py` gives the layout of a page.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from refllm.backends.batch import PAGE_SIZE
from refllm.backends.cache import CACHE_TYPES, LARGEST_HALF
from refllm.backends.cpu.cache import CODE_SIGNS
from refllm.backends.cpu.calls import ceil_div, chooses, kernel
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
from refllm.backends.cpu.simd.dot16 import STEPS
from refllm.backends.cpu.simd.vector import Operand, full
from refllm.backends.cpu.slices import own_slice

BLOCK = 32  # values that share a scale
BLOCK_BITS = 5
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
    def code_bytes(self) -> int:
        """Of a block, which also has a 16-bit scale."""
        return 2 * (self.block_units - 1)

    @property
    def bits(self) -> int:
        """Of a code."""
        return 8 * self.code_bytes // BLOCK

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
def rotate(item: int, thread: int, x: np.ndarray, size: int, out: np.ndarray, n_slices: int) -> None:
    """Multiply each run of `size` values by the Hadamard matrix, in log2(size) passes."""
    token, own = own_slice(item, n_slices, x.shape[1])
    row = out[token]
    step = LANES
    factor = 1 / np.sqrt(size)
    for i in range(own.start, own.stop, LANES):
        store(row, i, butterflies(load(x[token], i) * factor))
    while step < size:
        for i in range(own.start, own.stop, LANES):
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
def encode(item: int, thread: int, cache_type: Any, x: np.ndarray, out: np.ndarray, n_slices: int) -> None:
    token, heads = own_slice(item, n_slices, x.shape[1])
    for head in heads:
        for index in range(ceil_div(x.shape[2], cache_type.run)):
            encode_run(cache_type, x[token, head], index, out[token, head])


@kernel(writes=["pages"], per_token=True)
def put_floats(
    item: int,
    thread: int,
    transposed: int,
    x: np.ndarray,
    slots: np.ndarray,
    pages: np.ndarray,
    n_slices: int,
) -> None:
    token, heads = own_slice(item, n_slices, x.shape[1])
    page, place = divmod(slots[token], PAGE_SIZE)
    for head in heads:
        if transposed:
            for i in range(pages.shape[2]):
                pages[page, head, i, place] = x[token, head, i]
        else:
            for i in range(x.shape[2]):
                pages[page, head, place, i] = x[token, head, i]


@kernel(writes=["pages"], per_token=True)
def put_blocks(
    item: int,
    thread: int,
    cache_type: Any,
    x: np.ndarray,
    slots: np.ndarray,
    pages: np.ndarray,
    n_slices: int,
) -> None:
    token, heads = own_slice(item, n_slices, x.shape[1])
    page, place = divmod(slots[token], PAGE_SIZE)
    for head in heads:
        for block in range(x.shape[2] // cache_type.block_units):
            put_block(cache_type, x[token, head], block, pages[page, head], place)


@simd
def put_block(cache_type: CacheType, row: Array, block: Vec, page: Array, place: Vec) -> None:
    first = block * cache_type.block_units
    store(page[first], place, row.scalar(first))
    words = _words(cache_type, page, block)
    codes = (
        load(row.view(np.uint8, first + 1), 0, cache_type.code_bytes) ^ CODE_SIGNS[cache_type.name.upper()]
    )
    if cache_type.transposed:
        for i in range(cache_type.code_bytes // 4):
            store(words[i], place, codes.view(np.uint32).take([i]))
    else:
        step = (place >> BLOCK_BITS) * STEPS + (place & STEPS - 1)
        byte = (place & BLOCK - 1) >> 3
        for i in range(cache_type.code_bytes):
            store(words[step].view(np.uint8, i), byte, codes.take([i]))


def scales(cache_type: CacheType, page: Array, block: Vec, place: Operand, lanes: int) -> Vec:
    """Of one block, for some tokens from `place` on."""
    return from_half(load(page[block * cache_type.block_units], place, lanes))


def key_codes(cache_type: CacheType, page: Array, block: Vec, place: Vec) -> Iterator[Vec]:
    """A block of LANES keys, for `dot16`. Each step has the next four columns of each key."""
    words = _words(cache_type, page, block)
    for step in range(STEPS):
        high_nibbles, row = divmod(step, cache_type.code_bytes // 4)
        codes = load(words[row], place).view(np.uint16)
        yield codes if high_nibbles else codes << 8 - cache_type.bits


def value_codes(cache_type: CacheType, page: Array, run: Vec, column: Vec) -> Iterator[Vec]:
    """LANES columns of a run of BLOCK values, for `dot16`."""
    words = _words(cache_type, page, column >> BLOCK_BITS)
    width = min(LANES, cache_type.code_bytes)
    # In q4_0, a block's columns i and i + 16 are the low and the high nibble of one byte.
    shifts = where((lane_numbers() + column & 16).equals(0), full(1, 8 - cache_type.bits, np.int32), 0)
    for step in range(STEPS):
        codes = load(words[run * STEPS + step], column & cache_type.code_bytes - 1, width)
        yield codes.take([lane % width for lane in range(LANES)]) << shifts


def _words(cache_type: CacheType, page: Array, block: Vec) -> Array:
    """The codes of a block, which follow its scales."""
    n_bytes = cache_type.code_bytes
    shape = (n_bytes // 4, PAGE_SIZE) if cache_type.transposed else (PAGE_SIZE // 4, n_bytes)
    return Array(page[block * cache_type.block_units + 1].data, shape, np.dtype(np.uint32))


@simd
def decode_keys(cache_type: CacheType, page: Array, block: Vec, place: Vec, out: Array) -> None:
    d = scales(cache_type, page, block, place, LANES)
    for i, codes in enumerate(key_codes(cache_type, page, block, place)):
        for byte in range(4):
            code = codes.view(np.int32) << 24 - 8 * byte >> 32 - cache_type.bits
            store(out[block * BLOCK + 4 * i + byte], place, d * code)


def as_floats(cache_type: Any, page: np.ndarray, scratch: np.ndarray) -> np.ndarray:
    """The page, unless it has quantized keys: then `scratch`, with them decoded. For compiled code."""
    raise NotImplementedError


@chooses(as_floats)
def _as_floats_for(cache_type: Any, page: Any, scratch: Any) -> Any:
    def keys(cache_type: Any, page: np.ndarray, scratch: np.ndarray) -> np.ndarray:
        for block in range(len(scratch) // BLOCK):
            for column in range(0, PAGE_SIZE, LANES):
                decode_keys(cache_type, page, block, column, scratch)
        return scratch

    decodes = cache_type.value.is_quantized and cache_type.value.transposed
    return keys if decodes else lambda cache_type, page, scratch: page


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


@chooses(as_values)
def _as_values_for(cache_type: Any, page: Any, width: Any, scratch: Any) -> Any:
    def latents(cache_type: Any, page: np.ndarray, width: int, scratch: np.ndarray) -> np.ndarray:
        for dim in range(0, ceil_div(width, LANES) * LANES, SQUARE):
            for place in range(0, PAGE_SIZE, SQUARE):
                transpose_square(page, len(page) - width, dim, place, scratch)
        return scratch

    return latents if cache_type.value.transposed else lambda cache_type, page, width, scratch: page
