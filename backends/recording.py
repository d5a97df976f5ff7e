"""Symbolic tensors, for recording a forward pass once and replaying it: sizes and addresses come later."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from refllm.backends.batch import Batch
from refllm.errors import InvalidInputError

Fill: TypeAlias = Callable[[Batch], np.ndarray]
Block = TypeVar("Block")


@dataclass(frozen=True, eq=False)
class Count:
    """A dynamic size: it is read from each batch, as the number of tokens is."""

    of: Callable[[Batch], int]
    limit: int  # the most it can be, for which buffers are sized


Size: TypeAlias = int | Count


@dataclass(eq=False)
class Buffer:
    """A tensor's memory. With no `array` it is a temporary, which gets an address when a tape is compiled."""

    nbytes: int = 0
    array: np.ndarray | None = None


@dataclass(eq=False)
class Input(Buffer):
    """A buffer that the host fills from each batch."""

    fill: Fill = field(kw_only=True)
    padding: int | None = field(kw_only=True)  # for rows beyond the batch's; None if no kernel reads them


@dataclass(frozen=True)
class TapeTensor:
    buffer: Buffer
    shape: tuple[Any, ...]  # of Size
    dtype: np.dtype
    ops: Any = None  # whose `add` implements `+`

    @classmethod
    def holding(cls, array: np.ndarray) -> "TapeTensor":
        """A view of host memory."""
        assert array.flags.c_contiguous
        return cls(Buffer(array.nbytes, array), array.shape, array.dtype)

    @property
    def width(self) -> int:
        """The number of values in a row."""
        return math.prod(self.shape[1:])

    def reshape(self, rows: Size, *rest: int) -> "TapeTensor":
        """Regroup the values of each row. The rows stay, and may be given as -1."""
        if rows not in (-1, self.shape[0]) or min(rest, default=0) < 1 or math.prod(rest) != self.width:
            raise InvalidInputError(f"rows of shape {self.shape[1:]} cannot be reshaped to {(rows, *rest)}")
        return replace(self, shape=(self.shape[0], *rest))

    def __add__(self, other: "TapeTensor") -> "TapeTensor":
        return self.ops.add(self, other)


class Workspace:
    """Scratch memory, which programs can share if they run by turns and keep nothing there between runs."""

    def __init__(self) -> None:
        self._blocks: dict[str, tuple[int, Any]] = {}

    def at_least(self, nbytes: int, allocate: Callable[[int], Block], use: str = "temporaries") -> Block:
        """The last block for this use, if it is large enough. A program keeps the block that it was given."""
        if use not in self._blocks or self._blocks[use][0] < nbytes:
            self._blocks.pop(use, None)  # freed first, unless a program has it
            self._blocks[use] = nbytes, allocate(nbytes)
        return self._blocks[use][1]


def upper_bound(size: Size) -> int:
    return size.limit if isinstance(size, Count) else size


def rows_of(x: TapeTensor) -> int:
    """On a tape of fixed size, the rows beyond the batch's own are padding."""
    return upper_bound(x.shape[0])


def padded(size: int, tile: int) -> int:
    """The next size to record a tape for: powers of two, and then whole tiles, whose padding is free."""
    if size > tile:
        return round_up(size, tile)
    return 1 << (size - 1).bit_length() if size else 0


def shape_for(batch: Batch, shape: tuple[Size, ...]) -> tuple[int, ...]:
    return tuple([size.of(batch) if isinstance(size, Count) else size for size in shape])


def nbytes_of(shape: tuple[Size, ...], dtype: DTypeLike) -> int:
    return math.prod(map(upper_bound, shape)) * np.dtype(dtype).itemsize


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def place_buffers(uses: Sequence[Iterable[Buffer]], alignment: int = 128) -> tuple[dict[Buffer, int], int]:
    """Plan memory: an offset for each temporary, and the total size. Counterpart: `ggml_gallocr`.

    `uses` lists the temporaries of each launch. Each gets the lowest gap that is free for its lifetime.
    """
    last_use = {buffer: number for number, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []
    for number, buffers in enumerate(uses):
        live = [buffer for buffer in live if last_use[buffer] >= number]
        for buffer in buffers:
            if buffer not in offsets:
                offset = 0
                for other in sorted(live, key=offsets.__getitem__):
                    if offset + buffer.nbytes > offsets[other]:
                        offset = max(offset, round_up(offsets[other] + other.nbytes, alignment))
                offsets[buffer] = offset
                live.append(buffer)
    return offsets, max((offset + buffer.nbytes for buffer, offset in offsets.items()), default=0)
