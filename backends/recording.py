"""What a backend needs to record a forward pass: tensors whose sizes and memory are filled in later."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from refllm.backends.batch import Batch
from refllm.errors import InvalidInputError


@dataclass(frozen=True, eq=False)
class Count:
    """A size that is read from each batch, such as its number of tokens."""

    of: Callable[[Batch], int]
    limit: int  # the most it can be; it sizes the buffers


Size: TypeAlias = int | Count


@dataclass(eq=False)
class Buffer:
    """Memory: a given `array`, or made from each batch by `fill`, or else left for the tape to place."""

    nbytes: int = 0
    array: np.ndarray | None = None
    fill: Callable[[Batch], np.ndarray] | None = None


@dataclass(frozen=True)
class TapeTensor:
    buffer: Buffer
    shape: tuple[Any, ...]  # of Size
    dtype: np.dtype
    ops: Any = None  # who does `+`

    @classmethod
    def holding(cls, array: np.ndarray, ops: Any = None) -> "TapeTensor":
        assert array.flags.c_contiguous
        return cls(Buffer(array.nbytes, array), array.shape, array.dtype, ops)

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


def upper_bound(size: Size) -> int:
    return size.limit if isinstance(size, Count) else size


class NeedsValues(Exception):
    """The forward pass wants numbers, and while it is being recorded there are none."""


class AnyBatch:
    def __getattr__(self, name: str) -> Any:
        raise NeedsValues


def n_tokens(batch: Batch) -> int:
    return batch.size


def n_outputs(batch: Batch) -> int:
    return len(batch.outputs)


def flat(x: TapeTensor) -> TapeTensor:
    return x.reshape(-1, x.width)


def expect_shape(user: str, x: TapeTensor, shape: tuple[Size, ...]) -> None:
    if x.shape != shape:
        wanted, found = ([size if isinstance(size, int) else "T" for size in s] for s in (shape, x.shape))
        raise InvalidInputError(f"{user} needs a tensor of shape {wanted}, not {found}")


def place_buffers(uses: Sequence[Iterable[Buffer]], alignment: int = 128) -> tuple[dict[Buffer, int], int]:
    """Offsets for temporaries, and their total size, given those that each moment uses.

    Each takes the lowest gap that is free from its first use to its last.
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
                        offset = max(offset, -(-(offsets[other] + other.nbytes) // alignment) * alignment)
                offsets[buffer] = offset
                live.append(buffer)
    return offsets, max((offset + buffer.nbytes for buffer, offset in offsets.items()), default=0)
