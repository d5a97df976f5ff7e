"""Repacked weights: the interleaved layout that the matmul kernels read. Counterpart: ggml-cpu's repack.cpp.

A panel is LANES rows of a matrix, where LANES is the number of 32-bit lanes in a SIMD vector (16 with AVX2,
where a vector is two registers). The rows stay quantized, but their blocks are interleaved: the first 4-byte
word of every row's block, then the second, and so on (a smaller field keeps its size). One load fetches the
same word of all rows, each into a lane of its own, and no sum ever crosses lanes.

A core's hardware prefetcher follows several runs of addresses at once. So the blocks of a matrix, panel after
panel, are dealt out in turn to a few streams, which lie far apart in memory: see `block_data`.

Each format has one routine that unpacks a block into codes, the stored integers, and their scales. It reads
as if it unpacked a single row. `linear.py`, in this folder, has the simplest.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from refllm.backends.cpu.simd import LANES, TIER, Array, Vec, dot_class, dot_zero, from_half, load, stack
from refllm.backends.cpu.simd.dot import (
    HAS_SDOT,
    HAS_VNNI,
    SIGN_BITS,
    stored_word,
    wants_halves,
    wants_magnitudes,
)
from refllm.backends.cpu.simd.memory import pin_address
from refllm.backends.cpu.simd.tier import HAS_AVX2
from refllm.backends.cpu.simd.vector import LazyVec, Rows
from refllm.backends.recording import ceil_div
from refllm.quant import Format, get_format

GROUP = 32  # activations that share a scale when they are quantized to int8
HAS_32_REGISTERS = TIER.registers == 32
STREAMS = 4 if HAS_AVX2 else 1  # a power of two; a Zen 3 core reads 28 GB/s from four, and 20 GB/s from one
SMALL_TILE = 4  # tokens that share an unpacking in registers; in Q4_K, 1.3 times as fast as two tiles of 2


@dataclass(frozen=True)
class Group:
    """A sub-block of 32 or 16 weights in each row: weight = scale * (code - zero_point) + offset."""

    codes: Rows  # [8 or 4, LANES], four unsigned bytes in a lane
    scale: Vec
    offset: Vec | None = None


@dataclass(frozen=True, repr=False)
class CpuLayout:
    """What the shared kernels need to know about a format."""

    name: str
    block: np.dtype  # one row's block, as the file has it
    block_size: int  # weights in a block
    unpack: Callable[[Any], Iterator[Any]]  # Block -> its Groups, or for a float format its weights
    zero_point: int = 0
    max_code: int = 0  # 0 for a float format
    stride: int = 1  # how many weights apart the four codes of a lane are; see `unpack_codes`
    group_size: int = GROUP  # weights that share a scale
    has_offset: bool = False  # whether a group has a minimum too, as in Q4_1
    slow_to_unpack: bool = False
    long_loop: bool = False  # whether a block times SMALL_TILE tokens outgrows a µop cache, with AVX2
    streams: int = STREAMS
    # A layout that is converted at load has the file's layout, and a routine: see `converted.py`.
    source: "CpuLayout | None" = None
    convert: Callable[[Any], dict[str, Vec]] | None = None
    uses_tables: bool = False  # whether few tokens go to `kernels/lookup.py`

    def __repr__(self) -> str:
        return f"{self.name}_{self.block_size}"

    @property
    def fields(self) -> dict[str, tuple]:
        return dict(self.block.fields or ())

    @property
    def is_float(self) -> bool:
        return self.max_code == 0

    @property
    def in_file(self) -> "CpuLayout":
        return self.source or self

    @property
    def splits_signs(self) -> bool:
        """Whether products use `dot_magnitudes`, whose correction takes the place of an offset's."""
        return wants_magnitudes(self.max_code) and not self.has_offset

    @property
    def dot_zero(self) -> int:
        """The zero point that is left to subtract after this processor's int8 dot product."""
        return dot_zero(self.zero_point, self.max_code)

    @property
    def needs_correction(self) -> bool:
        """Whether a product's integer sums start from the activations' correction word, and not from 0."""
        return not self.has_offset and bool(self.dot_zero or self.splits_signs)

    @property
    def corrects_halves(self) -> bool:
        """Whether products use `dot_halves`."""
        largest = max(self.zero_point, self.max_code - self.zero_point)
        return self.needs_correction and wants_halves(largest, self.group_size)

    @property
    def expands_signed(self) -> bool:
        """Arm multiplies signed bytes, so `expanded` can subtract the zero point once for all tokens."""
        return HAS_SDOT and not self.has_offset

    @property
    def block_bytes(self) -> int:
        """Of a whole panel's block."""
        return LANES * self.block.itemsize

    @property
    def tile(self) -> int:
        """The register tile: the most tokens whose sums fit. A quantized product has int and float sums."""
        if self.is_float:
            return 12 if HAS_32_REGISTERS else 6
        if HAS_32_REGISTERS:
            return 6
        return 3 if HAS_VNNI else 4  # the fourth gains up to 20%, though float sums then wait on the stack

    @property
    def max_tokens_packed(self) -> int:
        """Up to this many tokens, unpacking again for each tile is cheaper than making `expanded`."""
        if self.is_float:
            return 8
        if self.long_loop and TIER.name == "avx2":
            return 2  # 8 tokens are then 1.3 to 1.5 times as fast in IQ4_XS and IQ1_M
        if self.slow_to_unpack:
            return 8 if HAS_32_REGISTERS else 4
        return 32 if HAS_32_REGISTERS else 8

    def storage(self, n_blocks: int) -> tuple[int, int]:
        """The shape of the bytes that hold so many blocks."""
        return self.streams, ceil_div(n_blocks, self.streams) * self.block_bytes

    def unit(self, kind: np.dtype) -> np.dtype:
        """The piece of a field that interleaving moves as a whole."""
        return np.dtype(f"u{kind.base.itemsize if self.is_float else min(kind.itemsize, 4)}")

    def units(self) -> Iterator[tuple[int, np.dtype]]:
        """The offset and type of each such piece of a block."""
        for kind, offset, *_ in self.fields.values():
            unit = self.unit(kind)
            yield from ((start, unit) for start in range(offset, offset + kind.itemsize, unit.itemsize))

    @cached_property
    def expanded(self) -> "CpuLayout":
        """The same weights with a byte per code and float32 scales: bigger, but nothing left to unpack."""
        if self.is_float:
            return self
        parts = GROUP // self.group_size
        n_scales = 2 * parts if self.has_offset else parts  # the offsets follow the scales
        block = np.dtype([("scales", "<u4", (n_scales,)), ("codes", "<u4", (GROUP // 4,))])

        def word_of(block: Block, first: int, index: int) -> Vec:
            word = stored_word(block.codes, first + index)
            return word ^ SIGN_BITS if self.splits_signs else word

        def unpack(block: Block) -> Iterator[Group]:
            words = self.group_size // 4
            for part in range(parts):
                offset = block.scales[parts + part].view(np.float32) if self.has_offset else None
                codes = LazyVec(partial(word_of, block, part * words), words)
                yield Group(codes, block.scales[part].view(np.float32), offset)

        like = replace(self, zero_point=0, max_code=127) if self.expands_signed else self
        traits = self.group_size, self.has_offset, like.needs_correction, like.corrects_halves
        name = "_".join(map(str, ("expanded", dot_class(like.max_code), *traits)))
        return replace(like, name=name, block=block, block_size=GROUP, unpack=unpack, streams=1)


def block_data(layout: CpuLayout, matrix: Array, number: Vec) -> Array:
    """The bytes of a block. `matrix` is [streams, bytes], and `number` counts through all of its panels."""
    shift = layout.streams.bit_length() - 1
    stream = matrix[number & layout.streams - 1]
    return pin_address(stream.view(np.uint8, (number >> shift) * layout.block_bytes))


class Block:
    """One block of a panel. `block.d` is that field of every row, as a float if it is one."""

    def __init__(self, layout: CpuLayout, data: Array) -> None:
        self._layout = layout
        self._data = data

    def __getattr__(self, name: str) -> Any:
        kind = self._layout.fields[name][0]
        words = self.raw(name)
        if self._layout.is_float or kind.itemsize >= 4:
            return words
        return from_half(words[0]) if kind.kind == "f" else words[0].astype(np.uint32)

    def raw(self, name: str) -> "WordField":
        data = self.memory(name)
        count = self._layout.fields[name][0].itemsize // data.dtype.itemsize
        return WordField(lambda index: load(data, LANES * index), count)

    def memory(self, name: str) -> Array:
        kind, offset, *_ = self._layout.fields[name]
        return self._data.view(self._layout.unit(kind), LANES * offset)


class WordField(LazyVec):
    """A field of 32-bit words, which are loaded when indexed."""

    def bits(self, start: int, count: int) -> Vec:
        """An unsigned number that starts at this bit of the field, and lies within one word."""
        return self[start // 32] >> start % 32 & 2**count - 1


def each_byte(value: int) -> int:
    """A 32-bit word with this value in all four bytes."""
    return value * 0x01010101


def plane(words: Vec, bits: int, index: int, to: int = 0) -> Vec:
    """A bit plane: the `index`-th field of `bits` bits from every byte, moved to start at bit `to`."""
    shift = bits * index - to
    return (words >> shift if shift >= 0 else words << -shift) & each_byte(2**bits - 1 << to)


def unpack_codes(words: Vec, bits: int, to: int = 0) -> Vec:
    """Unpack codes that are stored in order, `bits` bits each, into a byte each.

    One shift and mask extracts every (8 / bits)-th code, not neighbours. Rather than reorder them, the layout
    declares that `stride`, and the activations are quantized in the same order.
    """
    return stack([plane(word, bits, index, to) for word in words for index in range(8 // bits)])


_LAYOUTS: dict[Format, CpuLayout] = {}


def add_layout(format: Format, unpack: Callable[[Any], Iterator[Any]], **properties: Any) -> None:
    _LAYOUTS[format] = CpuLayout(format.name, format.block, format.block_size, unpack, **properties)


def unpacks(*names: str, **properties: Any) -> Callable[[Callable[[Any], Iterator[Any]]], Any]:
    """Register the routine that unpacks a block of these formats, with the fields of `CpuLayout`."""

    def register(unpack: Callable[[Any], Iterator[Any]]) -> Any:
        for format in map(get_format, names):
            add_layout(format, unpack, **properties)
        return unpack

    return register


def layout_for(format: Format, row_length: int) -> CpuLayout | None:
    layout = _LAYOUTS.get(format)
    if layout is None or not layout.is_float:
        return layout
    run = 8 if row_length % 8 == 0 else 1  # floats have no blocks; runs of 8 unroll the inner loop
    return replace(layout, block=np.dtype([("values", format.block, (run,))]), block_size=run)
