"""Panels: the one arrangement of weights that the kernels read.

A panel is LANES rows of a matrix, still packed, with their blocks interleaved: the first 4-byte word of
every row's block, then the second, and so on (a field smaller than a word keeps its size). One vector load
therefore fetches the same word of all rows, each into a lane of its own. A format's routine reads as if it
unpacked a single row, and no sum ever crosses lanes. Counterpart: ggml-cpu's repack.cpp.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from refllm.backends.cpu.simd import LANES, TIER, Array, Vec, dot_class, dot_zero, from_half, load, stack
from refllm.quant import Format, get_format

GROUP = 32  # activations that share a scale
ROOMY = TIER.registers == 32


@dataclass(frozen=True)
class Group:
    """32 or 16 consecutive weights of each row: weight = scale * (code - zero) + offset."""

    codes: Vec  # [8 or 4, LANES], four unsigned bytes in a lane
    scale: Vec
    offset: Vec | None = None


@dataclass(frozen=True, repr=False)
class Layout:
    """What the shared kernels need to know about a format."""

    name: str
    block: np.dtype
    block_size: int
    unpack: Callable[[Any], Iterator[Any]]  # Block -> its Groups, or for a float format its weights
    zero: int = 0
    top: int = 0  # the largest code; 0 for a float format
    stride: int = 1  # how many weights apart the four codes of a lane are; see `fields`
    group_size: int = GROUP
    has_offset: bool = False
    slow_to_unpack: bool = False

    def __repr__(self) -> str:
        return f"{self.name}_{self.block_size}"

    @property
    def fields(self) -> dict[str, tuple]:
        return dict(self.block.fields or ())

    @property
    def is_float(self) -> bool:
        return self.top == 0

    @property
    def dot_zero(self) -> int:
        return dot_zero(self.zero, self.top)

    @property
    def block_bytes(self) -> int:
        """Of a whole panel's block."""
        return LANES * self.block.itemsize

    @property
    def tile(self) -> int:
        """The most tokens whose sums stay in registers. An integer product needs two sets of them."""
        return (12 if ROOMY else 6) if self.is_float else (6 if ROOMY else 3)

    @property
    def small_tile(self) -> int:
        """The same, while unpacking needs registers too."""
        return 4 if ROOMY or self.is_float else 2

    @property
    def most_without_expanding(self) -> int:
        """Up to this many tokens, unpacking again for each tile costs less than a copy in scratch memory."""
        return self.small_tile * (2 if self.slow_to_unpack or self.is_float else 8 if ROOMY else 4)

    def units(self) -> Iterator[tuple[int, np.dtype]]:
        """The offset and type of each piece of a block that stays together."""
        for kind, offset, *_ in self.fields.values():
            size = kind.base.itemsize if self.is_float else min(kind.itemsize, 4)
            for start in range(offset, offset + kind.itemsize, size):
                yield start, np.dtype(f"u{size}")

    @cached_property
    def expanded(self) -> "Layout":
        """The same weights with a byte per code and float32 scales: bigger, but nothing left to unpack."""
        if self.is_float:
            return self
        parts = GROUP // self.group_size
        block = np.dtype(
            [("scales", "<u4", (parts * (1 + self.has_offset),)), ("codes", "<u4", (GROUP // 4,))]
        )

        def unpack(block: Block) -> Iterator[Group]:
            words = self.group_size // 4
            for part in range(parts):
                offset = block.scales[parts + part].view(np.float32) if self.has_offset else None
                codes = block.codes[part * words : (part + 1) * words]
                yield Group(codes, block.scales[part].view(np.float32), offset)

        name = f"expanded_{dot_class(self.top)}_{self.group_size}_{self.has_offset}"
        return replace(self, name=name, block=block, block_size=GROUP, unpack=unpack)


class Block:
    """One block of a panel. `block.d` is that field of every row, as a float if it is one."""

    def __init__(self, layout: Layout, data: Array) -> None:
        self._layout, self._data = layout, data

    def __getattr__(self, name: str) -> Any:
        kind, offset, *_ = self._layout.fields[name]
        if self._layout.is_float or kind.itemsize >= 4:
            unit = np.dtype(f"u{kind.base.itemsize if self._layout.is_float else 4}")
            return Words(self._data.view(unit, LANES * offset), kind.itemsize // unit.itemsize)
        small = load(self._data.view(np.dtype(f"u{kind.itemsize}"), LANES * offset), 0)
        return from_half(small) if kind.kind == "f" else small.astype(np.uint32)


class Words:
    """A field of 32-bit words. They are loaded when indexed, so that few registers are in use at a time."""

    def __init__(self, data: Array, count: int) -> None:
        self.data, self.count = data, count

    def __getitem__(self, index: int | slice) -> Vec:
        chosen = range(self.count)[index]
        return stack([load(self.data, LANES * i) for i in ([chosen] if isinstance(chosen, int) else chosen)])

    def bits(self, start: int, count: int) -> Vec:
        """An unsigned number that starts at this bit of the field, and lies within one word."""
        return self[start // 32] >> start % 32 & 2**count - 1


def each_byte(value: int) -> int:
    return value * 0x01010101


def plane(words: Vec, bits: int, index: int, to: int = 0) -> Vec:
    """The `index`-th field of `bits` bits from every byte, moved to start at bit `to`."""
    shift = bits * index - to
    return (words >> shift if shift >= 0 else words << -shift) & each_byte(2**bits - 1 << to)


def fields(words: Vec, bits: int, to: int = 0) -> Vec:
    """Every code of words that pack them in order, a byte each.

    One shift and mask frees codes that are 8 / bits apart, not neighbours. Rather than reorder them, the
    layout declares that `stride`, and the activations are stored in the same order.
    """
    return stack([plane(word, bits, index, to) for word in words for index in range(8 // bits)])


_LAYOUTS: dict[Format, Layout] = {}


def unpacks(*names: str, **properties: Any) -> Callable[[Callable[[Any], Iterator[Any]]], Any]:
    """Register the routine that unpacks a block of these formats, with the fields of `Layout`."""

    def register(unpack: Callable[[Any], Iterator[Any]]) -> Any:
        for format in map(get_format, names):
            _LAYOUTS[format] = Layout(format.name, format.block, format.block_size, unpack, **properties)
        return unpack

    return register


def layout_for(format: Format, row_length: int) -> Layout | None:
    layout = _LAYOUTS.get(format)
    if layout is None or not layout.is_float:
        return layout
    run = 8 if row_length % 8 == 0 else 1  # float formats have no blocks, but the loops like some
    return replace(layout, block=np.dtype([("values", format.block, (run,))]), block_size=run)
