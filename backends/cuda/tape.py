"""A forward pass as a CUDA graph. A step is one upload of the batch, one launch, and one download.

A graph freezes its grids and addresses. So a pass is recorded once for each of a few sizes, a batch is padded
to the next of them, and whatever else differs (positions, pages, lengths) is data in the upload.
"""

import math
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refllm.backends.batch import Batch
from refllm.backends.cuda.compiler import TILE_TOKENS
from refllm.backends.cuda.device import Device, Handle
from refllm.backends.cuda.fusion import fuse, schedule
from refllm.backends.cuda.launch import ALIGNMENT, DeviceBuffer, Launch, aligned, as_call, ceil_div, memory_of
from refllm.backends.cuda.ops import CudaOps
from refllm.backends.cuda.ops.base import Fill, T
from refllm.backends.cuda.weights import upload_weights
from refllm.backends.interface import Forward
from refllm.backends.recording import (
    AnyBatch,
    Buffer,
    Count,
    NeedsValues,
    Size,
    TapeTensor,
    n_outputs,
    n_tokens,
    place_buffers,
    upper_bound,
)
from refllm.errors import InvalidInputError

MAX_TAPES = 32  # for one forward pass; the one used longest ago makes room


def padded(size: int) -> int:
    """Powers of two, and then whole tiles, whose padding is free."""
    if size > TILE_TOKENS:
        return ceil_div(size, TILE_TOKENS) * TILE_TOKENS
    return size and 1 << (size - 1).bit_length()


@dataclass(eq=False)
class Input(Buffer):
    dtype: np.dtype = field(kw_only=True)
    padding: int | None = field(kw_only=True)


class Recording(CudaOps):
    """Runs a forward pass on tensors that hold nothing, and keeps the launches."""

    def __init__(self, eager: CudaOps, tokens: int, outputs: int) -> None:
        self.device, self._eager = eager.device, eager
        self._counts = {count.of: count for count in (Count(n_tokens, tokens), Count(n_outputs, outputs))}
        self._remembered: dict[Hashable, Any] = {}
        self.launches: list[Launch] = []
        self.inputs: list[Input] = []
        self.checks: dict[tuple[Callable[[Batch, int], None], int], None] = {}
        self.exports: list[tuple[TapeTensor, np.ndarray]] = []

    def from_numpy(self, array: np.ndarray) -> TapeTensor:
        raise NeedsValues

    def to_numpy(self, x: TapeTensor) -> np.ndarray:
        raise NeedsValues

    def export(self, x: TapeTensor, into: np.ndarray) -> None:
        self.exports.append((x, into))

    def launch(self, launch: Launch) -> None:
        if launch.blocks:
            self.launches.append(launch)

    def new(self, *shape: Size, dtype: DTypeLike = np.float32) -> TapeTensor:
        return TapeTensor(Buffer(nbytes_of(shape, dtype)), shape, np.dtype(dtype), self)

    def count(self, batch: Batch, of: Callable[[Batch], int]) -> Size:
        if not isinstance(batch, AnyBatch):
            raise NeedsValues
        return self._counts[of]

    def read(
        self, batch: Batch, fill: Fill, *shape: Size, dtype: DTypeLike = np.int32, padding: int | None = 0
    ) -> TapeTensor:
        self.inputs.append(Input(nbytes_of(shape, dtype), fill=fill, dtype=np.dtype(dtype), padding=padding))
        return TapeTensor(self.inputs[-1], shape, np.dtype(dtype), self)

    def check(self, batch: Batch, method: Callable[[Batch, int], None], limit: int) -> None:
        self.checks[method, limit] = None

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._remembered:
            self._remembered[key] = make()
        return self._remembered[key]

    def verify(self, family: str, *variant: Any) -> None:
        self._eager.verify(family, *variant)


class Tape:
    """The launches for one size of batch, and where their buffers lie in a workspace: inputs first."""

    def __init__(self, eager: CudaOps, forward: Forward, tokens: int, outputs: int) -> None:
        recording = Recording(eager, tokens, outputs)
        result = forward(recording, AnyBatch())  # type: ignore[arg-type]
        self._device, self._checks = eager.device, list(recording.checks)
        self._results = [(x.buffer, x.shape, into) for x, into in [*recording.exports, (result, None)]]
        kept = [buffer for buffer, _, _ in self._results]
        self.steps = schedule(fuse(recording.launches, kept))
        uses = [[buffer for launch in step for buffer in launch.buffers] for step in self.steps] + [kept]
        self.buffers = [buffer for used in uses for buffer in used]

        # The page table is rarely full, so it goes last, and the upload stops where it does.
        self._inputs = sorted(recording.inputs, key=lambda buffer: buffer.padding is None)
        self._offsets: dict[Buffer, int] = {}
        start = 0
        for buffer in self._inputs:
            self._offsets[buffer], start = start, start + aligned(buffer.nbytes)
        temporaries = [[one for one in used if not isinstance(one, DeviceBuffer | Input)] for used in uses]
        offsets, nbytes = place_buffers(temporaries, ALIGNMENT)
        self._offsets |= {buffer: start + offset for buffer, offset in offsets.items()}
        self.input_bytes, self.nbytes = start, start + nbytes
        self._graph: Handle | None = None
        recording.__dict__.clear()  # its tensors refer back to it, and would keep the cache alive

    def capture(self, workspace: Handle) -> None:
        self._workspace = workspace
        calls = [as_call(step, self._place) for step in self.steps]
        self._graph = self._device.capture(calls) if calls else None

    def run(self, batch: Batch, staging: np.ndarray) -> np.ndarray:
        for method, limit in self._checks:
            method(batch, limit)
        stop = 0
        for buffer in self._inputs:
            assert buffer.fill
            values, start = buffer.fill(batch).ravel(), self._offsets[buffer]
            room = staging[start : start + buffer.nbytes].view(buffer.dtype)
            if len(values) > len(room):
                raise InvalidInputError("a sequence of this batch lists more pages than the cache has")
            room[: len(values)] = values
            if buffer.padding is not None:
                room[len(values) :] = buffer.padding
            stop = start + (values.size * room.itemsize if buffer.padding is None else buffer.nbytes)
        self._device.upload(self._workspace, staging[:stop], wait=False)
        if self._graph:
            self._device.replay(self._graph)
        for result, (rows, *rest), into in self._results:
            found = np.empty((rows.of(batch) if isinstance(rows, Count) else rows, *rest), np.float32)
            self._device.download(found, self._place(result))
            if into is not None:
                into[: len(found)] = found
        return found

    def _place(self, buffer: Buffer) -> Handle:
        return self._workspace.at(self._offsets[buffer]) if buffer in self._offsets else memory_of(buffer)


class Tapes:
    """A forward pass for batches of any size. Its tapes share one workspace, as only one runs at a time."""

    def __init__(self, eager: CudaOps, forward: Forward, max_tokens: int) -> None:
        self._eager, self._forward, self._max_tokens = eager, forward, max_tokens
        self._tapes: dict[tuple[int, int], Tape] = {}
        self._workspace: Handle | None = None
        self._nbytes, self._staging, self._lock = 0, np.empty(0, np.uint8), threading.Lock()
        self.tape_for(max_tokens, 1)  # so that a model that does not fit fails now
        self.tape_for(1, 1)

    def __call__(self, batch: Batch) -> np.ndarray:
        if batch.size > self._max_tokens:
            raise InvalidInputError(f"the batch has {batch.size} tokens, but the limit is {self._max_tokens}")
        with self._lock:
            return self.tape_for(batch.size, len(batch.outputs)).run(batch, self._staging)

    def tape_for(self, tokens: int, outputs: int) -> Tape:
        sizes = min(padded(tokens), self._max_tokens), min(padded(outputs), self._max_tokens)
        self._tapes[sizes] = tape = self._tapes.pop(sizes, None) or self._record(*sizes)
        if len(self._tapes) > MAX_TAPES:
            del self._tapes[next(iter(self._tapes))]
        return tape

    def _record(self, tokens: int, outputs: int) -> Tape:
        device: Device = self._eager.device
        tape = Tape(self._eager, self._forward, tokens, outputs)
        upload_weights(device, tape.buffers)
        if self._workspace is None or tape.nbytes > self._nbytes:  # as when many tokens' logits are wanted
            self._tapes, self._workspace = {}, None  # their graphs point into the old one
            self._workspace = device.allocate(tape.nbytes, f"a batch of {tokens} tokens (see -b)")
            self._nbytes = tape.nbytes
        if tape.input_bytes > len(self._staging):
            self._staging = np.zeros(tape.input_bytes, np.uint8)
        tape.capture(self._workspace)
        return tape


def nbytes_of(shape: tuple[Size, ...], dtype: DTypeLike) -> int:
    return math.prod(map(upper_bound, shape)) * np.dtype(dtype).itemsize
