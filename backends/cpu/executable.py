"""Compile kernel launches into tables that threads can replay without Python.

Three passes: fuse launches into parallel loops, find where threads must wait for each other, and place the
temporaries in one block of memory. Sizes and the addresses of a batch's arrays are patched in for each run.
"""

import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np
from numba import from_dtype, types

from refllm.backends.cpu.calls import Kernel, address_of
from refllm.backends.cpu.pool import Dispatch
from refllm.backends.cpu.replay import (
    FIRST_CALL,
    ITEMS,
    ITEMS_BEFORE,
    LAST_CALL,
    LOOP_WORDS,
    PHASE_END,
    WAIT_FOR,
)
from refllm.backends.cpu.simd import Static
from refllm.backends.cpu.slices import Slices
from refllm.backends.memory import lazy_zeros
from refllm.backends.recording import Buffer, Count, Size, TapeTensor, Workspace, place_buffers, upper_bound

MOST_PHASES_AHEAD = 8  # by which a loop may move up; its result takes memory from then on


@dataclass(frozen=True)
class Launch:
    """Call `kernel` for each of `rows * parts` work items."""

    kernel: Kernel
    arguments: tuple[Any, ...]
    rows: Size
    parts: int = 1
    chained: bool = False  # each item continues the same item of the launch before, on the same thread
    name: str = ""  # for profiles
    item_bytes: int = 0  # of weights that an item reads, for profiles
    needed: Size = 1  # if 0, the last launch of a chain is skipped

    @cached_property
    def argument_types(self) -> tuple[Any, ...]:
        return tuple(map(_numba_type, self.arguments))

    def buffers(self, written: bool = False) -> list[Buffer]:
        return [
            argument.buffer
            for position, argument in enumerate(self.arguments)
            if isinstance(argument, TapeTensor) and (position in self.kernel.written or not written)
        ]


@dataclass
class ParallelLoop:
    """Fused launches. Threads divide the items, and run all the launches for one item back to back."""

    launches: list[Launch] = field(default_factory=list)
    used: list[Buffer] = field(default_factory=list)
    touched: set[Hashable] = field(default_factory=set)  # these two hold the results of `_memory_of`
    written: set[Hashable] = field(default_factory=set)

    @property
    def name(self) -> str:
        kernels = dict.fromkeys(launch.kernel.function.__name__ for launch in self.launches)
        return self.launches[-1].name or " + ".join(kernels)

    @property
    def slices(self) -> Slices:
        """What all the launches allow."""
        lasts = [launch.arguments[-1] for launch in self.launches]
        if not all(isinstance(last, Slices) for last in lasts):
            return Slices(1, 1)
        return Slices(math.gcd(*(last.most for last in lasts)), lasts[0].threads)

    def conflicts_with(self, other: "ParallelLoop") -> bool:
        return not (self.written.isdisjoint(other.touched) and other.written.isdisjoint(self.touched))


def _memory_of(buffer: Buffer) -> Hashable:
    """Two buffers may hold one array, such as a layer's recurrent state."""
    return buffer if buffer.array is None else id(buffer.array)


def fuse(launches: Sequence[Launch]) -> list[ParallelLoop]:
    """Join neighbours that work token by token: a token goes through all of them while it is in cache."""
    loops: list[ParallelLoop] = []
    for launch in launches:
        last = loops[-1].launches[-1] if loops else None
        by_token = last and last.kernel.per_token and launch.kernel.per_token and last.rows == launch.rows
        if not (by_token or launch.chained):
            loops.append(ParallelLoop())
        loops[-1].launches.append(launch)
        buffers = launch.buffers()
        loops[-1].used += buffers
        loops[-1].touched.update(map(_memory_of, buffers))
        loops[-1].written.update(map(_memory_of, launch.buffers(written=True)))
    return loops


def group_phases(loops: list[ParallelLoop]) -> list[list[ParallelLoop]]:
    """Sets of independent loops, like the products for Q, K and V. Threads wait only between phases.

    A loop joins the earliest phase that it can, so a shared expert runs beside the routed ones.
    """
    phases: list[list[ParallelLoop]] = []
    for loop in loops:
        number = len(phases)
        earliest = max(0, number - MOST_PHASES_AHEAD)
        while number > earliest and not any(map(loop.conflicts_with, phases[number - 1])):
            number -= 1
        if number == len(phases):
            phases.append([])
        phases[number].append(loop)
    return phases


class Executable:
    def __init__(
        self,
        launches: Sequence[Launch],
        per_batch: Collection[Buffer] = (),
        workspace: Workspace | None = None,
    ) -> None:
        """The buffers in `per_batch` are arrays that each run brings."""
        phases = group_phases(fuse(launches))
        loops = [loop for phase in phases for loop in phase]
        self.labels = [(loop.name, loop.launches[-1].item_bytes) for loop in loops]
        self._kept_alive = [loop.used for loop in loops]
        temporaries = [
            [one for loop in phase for one in loop.used if one.array is None and one not in per_batch]
            for phase in phases
        ]
        offsets, nbytes = place_buffers(temporaries)
        self._memory = (workspace or Workspace()).at_least(nbytes, lambda size: lazy_zeros((size,), np.uint8))
        start = self._memory.ctypes.data
        self._addresses = {buffer: start + offset for buffer, offset in offsets.items()}

        # One array holds the argument words of every call, and then three sizes for every loop.
        words: list[Any] = []
        sizes: list[Size] = []
        calls = []
        slice_count = cache(_slice_count)  # so that loops share variables
        for loop in loops:
            rows = loop.launches[0].rows
            n_slices = slice_count(rows, loop.slices)
            sizes += rows, n_slices, loop.launches[-1].needed
            for launch in loop.launches:
                calls.append((address_of(launch.kernel, launch.argument_types), 8 * len(words)))
                for argument in launch.arguments:
                    words += [n_slices] if isinstance(argument, Slices) else self._words(argument)
        words += sizes

        # A word that is a Count or a Buffer is a variable, which `bind` evaluates once and patches in.
        self._patched = np.array([i for i, word in enumerate(words) if isinstance(word, Count | Buffer)], int)
        variables = dict.fromkeys(words[i] for i in self._patched)
        self._variables = {variable: number for number, variable in enumerate(variables)}
        self._sources = np.array([self._variables[words[i]] for i in self._patched], int)
        self._values = np.array([0 if word in variables else word for word in words], np.int64)

        self._calls = np.array(calls, np.int64).reshape(-1, 2)
        self._calls[:, 1] += self._values.ctypes.data
        self._table = np.zeros((len(loops), LOOP_WORDS), np.int64)
        self._ends = np.cumsum([len(loop.launches) for loop in loops])
        self._table[1:, FIRST_CALL] = self._ends[:-1]
        self._parts = np.array([loop.launches[0].parts for loop in loops])
        lengths = np.array([len(phase) for phase in phases], int)
        self._phase_start = np.repeat(lengths.cumsum() - lengths, lengths)
        self._phase_last = np.repeat(lengths.cumsum() - 1, lengths)
        self._table_sizes = b""  # for which the table is filled

    def bind(self, batch: Any = None, arrays: Any = None) -> Dispatch:
        """Patch in a batch's sizes, and the addresses of its arrays."""
        values = [
            variable.of(batch) if isinstance(variable, Count) else arrays[variable].ctypes.data
            for variable in self._variables
        ]
        self._values[self._patched] = np.array(values, np.int64)[self._sources]
        sizes = self._values[-3 * len(self._table) :]
        if sizes.tobytes() != self._table_sizes:  # in decode they seldom change
            self._fill_table(sizes)
        return Dispatch(self._table, self._calls, self, arrays)

    def _fill_table(self, sizes: np.ndarray) -> None:
        self._table_sizes = b""  # in case of Ctrl+C
        rows, n_slices, needed = sizes.reshape(-1, 3).T
        self._table[:, LAST_CALL] = np.where(needed, self._ends, self._ends - 1)
        items = self._table[:, ITEMS] = rows * n_slices * self._parts
        ends = items.cumsum()
        self._table[:, ITEMS_BEFORE] = ends - items
        self._table[:, WAIT_FOR] = (ends - items)[self._phase_start]
        self._table[:, PHASE_END] = ends[self._phase_last]
        self._table_sizes = sizes.tobytes()

    def _words(self, argument: Any) -> Iterator[Any]:
        if isinstance(argument, TapeTensor):
            buffer = argument.buffer
            if buffer.array is not None:
                yield buffer.array.ctypes.data
            else:
                yield self._addresses.get(buffer, buffer)
            yield from argument.shape
        elif isinstance(argument, Integral):
            yield int(argument)
        elif isinstance(argument, Real):
            yield int(np.float64(argument).view(np.int64))


def _slice_count(rows: Size, slices: Slices) -> Size:
    """Rows are cut only when there are too few of them for the threads."""
    if isinstance(rows, int) or slices.most == 1 or slices.threads == 1:
        return slices.most if upper_bound(rows) < slices.threads else 1
    return Count(lambda batch: slices.most if rows.of(batch) < slices.threads else 1, slices.most)


def _numba_type(argument: Any) -> Any:
    if isinstance(argument, Slices):
        return types.int64
    if isinstance(argument, TapeTensor):
        return _array_type(argument.dtype, len(argument.shape))
    if isinstance(argument, Real):
        return types.int64 if isinstance(argument, Integral) else types.float64
    return Static(argument)


@cache
def _array_type(dtype: np.dtype, rank: int) -> Any:
    return types.Array(from_dtype(dtype), rank, "C")
