"""From a list of kernel launches to a tape that threads can replay without Python.

Three passes: fuse launches into stages, find where threads must wait for each other, and give each
temporary a place in one block of memory. What differs between batches (sizes, and the addresses of the
batch's own arrays) is patched into the tape before each run. Counterparts: `ggml_cgraph`, `ggml_gallocr`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np
from numba import from_dtype, types

from refllm.backends.cpu.calls import Kernel, addresses_of
from refllm.backends.cpu.pool import Job
from refllm.backends.cpu.replay import FIRST_CALL, ITEMS, LAST_CALL, STAGE_WORDS, WAIT_FOR
from refllm.backends.cpu.simd import Static
from refllm.backends.memory import lazy_zeros
from refllm.backends.recording import Buffer, Count, Size, TapeTensor, place_buffers


@dataclass(frozen=True)
class Launch:
    """Call `kernel` for each of `rows * parts` items."""

    kernel: Kernel
    arguments: tuple[Any, ...]
    rows: Size
    parts: int = 1
    chained: bool = False  # each item continues the same item of the launch before, on the same thread
    name: str = ""  # for profiles, with the bytes of weights that an item reads
    item_bytes: int = 0
    needed: Size = 1  # if 0, the last launch of a chain is left out

    def buffers(self, written: bool) -> set[Buffer]:
        return {
            argument.buffer
            for position, argument in enumerate(self.arguments)
            if isinstance(argument, TapeTensor) and (position in self.kernel.written or not written)
        }


@dataclass
class Stage:
    """Launches that a thread runs back to back for one item."""

    launches: list[Launch]
    used: set[Buffer] = field(default_factory=set)
    written: set[Buffer] = field(default_factory=set)

    @property
    def name(self) -> str:
        kernels = dict.fromkeys(launch.kernel.function.__name__ for launch in self.launches)
        return self.launches[-1].name or " + ".join(kernels)


def fuse(launches: list[Launch]) -> list[Stage]:
    """Join neighbours that work token by token: a token goes through all of them while it is in cache."""
    stages: list[Stage] = []
    for launch in launches:
        last = stages[-1].launches[-1] if stages else None
        by_token = last and last.kernel.per_token and launch.kernel.per_token and last.rows == launch.rows
        if not (by_token or launch.chained):
            stages.append(Stage([]))
        stages[-1].launches.append(launch)
        stages[-1].used |= launch.buffers(written=False)
        stages[-1].written |= launch.buffers(written=True)
    return stages


def group_phases(stages: list[Stage]) -> list[list[Stage]]:
    """Runs of stages that need nothing from each other, like Q, K and V. Threads wait only between runs."""
    phases: list[list[Stage]] = []
    for stage in stages:
        if not phases or any(
            stage.used & other.written or stage.written & other.used for other in phases[-1]
        ):
            phases.append([])
        phases[-1].append(stage)
    return phases


def temporaries(phase: list[Stage]) -> list[Buffer]:
    arguments = (argument for stage in phase for launch in stage.launches for argument in launch.arguments)
    buffers = (argument.buffer for argument in arguments if isinstance(argument, TapeTensor))
    return [buffer for buffer in buffers if buffer.array is None and not buffer.fill]


class Tape:
    def __init__(self, launches: list[Launch]) -> None:
        phases = group_phases(fuse(launches))
        stages = [stage for phase in phases for stage in phase]
        self.labels = [(stage.name, stage.launches[-1].item_bytes) for stage in stages]
        self._kept_alive = [stage.used for stage in stages]
        self._offsets, nbytes = place_buffers([temporaries(phase) for phase in phases])
        self._memory = lazy_zeros((nbytes,), np.uint8)

        # One array holds every call's words, and then each stage's rows and whether it needs its last call.
        words: list[Any] = []
        starts, addresses = [], []
        for launch in launches:
            starts.append(len(words))
            caller, kernel = addresses_of(launch.kernel, tuple(map(_numba_type, launch.arguments)))
            addresses.append(caller)
            words += [kernel, *(word for argument in launch.arguments for word in self._words(argument))]
        words += [size for stage in stages for size in (stage.launches[0].rows, stage.launches[-1].needed)]

        self._patched = np.array([i for i, word in enumerate(words) if isinstance(word, Count | Buffer)], int)
        variables = {word: None for word in words if isinstance(word, Count | Buffer)}
        self._variables = {variable: number for number, variable in enumerate(variables)}
        self._sources = np.array([self._variables[words[i]] for i in self._patched], int)
        self._values = np.array([0 if word in variables else word for word in words], np.int64)

        self._calls = np.column_stack([addresses, self._values.ctypes.data + 8 * np.array(starts, np.int64)])
        self._table = np.zeros((len(stages), STAGE_WORDS), np.int64)
        self._ends = np.cumsum([len(stage.launches) for stage in stages])
        self._table[1:, FIRST_CALL] = self._ends[:-1]
        self._parts = np.array([stage.launches[0].parts for stage in stages])
        lengths = [len(phase) for phase in phases]
        self._phase_start = np.repeat(np.cumsum([0, *lengths[:-1]]), lengths)

    def prepare(self, batch: Any = None) -> tuple[Job, dict[Buffer, np.ndarray]]:
        """Patch the tape for a batch. Also returns the arrays that were made from it."""
        filled, values = {}, []
        for variable in self._variables:
            if isinstance(variable, Count):
                values.append(variable.of(batch))
            elif variable.fill:
                filled[variable] = np.ascontiguousarray(variable.fill(batch))
                values.append(filled[variable].ctypes.data)
        self._values[self._patched] = np.array(values, np.int64)[self._sources]
        rows, needed = self._values[-2 * len(self._table) :].reshape(-1, 2).T
        self._table[:, LAST_CALL] = self._ends - (needed == 0)
        items = self._table[:, ITEMS] = rows * self._parts
        self._table[:, WAIT_FOR] = (items.cumsum() - items)[self._phase_start]
        return Job(self._table, self._calls, self, filled), filled

    def _words(self, argument: Any) -> Iterator[Any]:
        if isinstance(argument, TapeTensor):
            buffer = argument.buffer
            if buffer.array is not None:
                yield buffer.array.ctypes.data
            else:
                yield buffer if buffer.fill else self._memory.ctypes.data + self._offsets[buffer]
            yield from argument.shape
        elif isinstance(argument, Real) and not isinstance(argument, Integral):
            yield int(np.float64(argument).view(np.int64))
        elif isinstance(argument, Integral):
            yield int(argument)


def _numba_type(argument: Any) -> Any:
    if isinstance(argument, TapeTensor):
        return types.Array(from_dtype(argument.dtype), len(argument.shape), "C")
    if isinstance(argument, Real):
        return types.int64 if isinstance(argument, Integral) else types.float64
    return Static(argument)
