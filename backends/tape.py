"""Record a forward pass as a tape of kernel launches, by running it once on symbolic tensors.

A backend compiles the tape into what it can replay without Python, such as a CUDA graph. Counterparts:
`ggml_cgraph`, and tracing in torch.fx.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from refllm.backends.batch import Batch
from refllm.backends.gpu_program import InputNotKnown, WithoutInput
from refllm.backends.interface import Forward
from refllm.backends.kernel_ops import KernelOps, R, n_outputs, n_tokens
from refllm.backends.kernels import Kernels
from refllm.backends.recording import (
    Buffer,
    Count,
    Fill,
    Input,
    Size,
    TapeTensor,
    Workspace,
    nbytes_of,
    shape_for,
    upper_bound,
)
from refllm.backends.row_ops import RowOp, needed_for, select_first
from refllm.errors import InvalidInputError

Arrays = dict[Buffer, np.ndarray]
Download = Callable[[Buffer, np.ndarray], None]  # fills the array from the start of the buffer


class NotRecordable(Exception):
    """The forward pass looks at values, in an op's NumPy default or by itself, and a recording has none."""


class Record(Protocol):
    def __call__(self, max_tokens: int, max_outputs: int, /, has_tokens: bool = False) -> "Tape": ...


class Tape:
    """One forward pass of a `KernelBackend`, for batches of up to so many tokens and output rows.

    `has_tokens` promises batches of token ids, which a kernel can then embed. If one does, the tape
    `needs_tokens`. Any other tape takes batches of embeddings too.
    """

    def __init__(
        self,
        backend: Any,
        forward: Forward,
        max_tokens: int,
        max_outputs: int,
        has_tokens: bool = False,
        *,
        workspace: Workspace | None = None,
    ) -> None:
        self.workspace = workspace or Workspace()  # where a backend gets the memory for the temporaries
        self.needs_tokens = False
        self.launches: list[Any] = []
        self.inputs: list[Input] = []
        self.checks: dict[tuple, None] = {}  # an ordered set of (function, arguments)
        self.exports: list[tuple[TapeTensor, np.ndarray]] = []
        recorder_type = EarlySelectRecorder if backend.batch_invariant else Recorder
        recorder = recorder_type(self, backend, max_tokens, max_outputs, has_tokens)
        self.result = recorder.run(forward)
        vars(recorder).clear()  # tensors refer to it, and the cycle would delay freeing the weights
        wanted = [*(x for x, _ in self.exports), self.result]
        self.outputs = {x.buffer: x.shape for x in wanted if not isinstance(x.buffer, Input)}

    def play(self, batch: Batch, execute: Callable[[Batch, Arrays], None]) -> np.ndarray:
        """`execute` runs the launches. It gets a host array for each of the `inputs` and `outputs`."""
        arrays = self.read(batch)
        for buffer, shape in self.outputs.items():
            arrays[buffer] = np.empty(shape_for(batch, shape), np.float32)
        if self.launches:
            execute(batch, arrays)
        for x, into in self.exports:
            rows = arrays[x.buffer]
            into[: len(rows)] = rows.reshape(len(rows), *x.shape[1:])
        rows = arrays[self.result.buffer]
        return rows.reshape(len(rows), *self.result.shape[1:])

    # The parts of `play`, for a `GpuProgram`.

    def read(self, batch: Batch) -> Arrays:
        """Check the batch, and make an array for each of the `inputs`."""
        return _read(batch, self.checks, self.inputs)

    def read_ahead(self, batch: Batch) -> tuple[Arrays, "Unread"]:
        """As much of `read` as needs neither tokens nor embeddings, and what is left of it."""
        unread = Unread(batch.indices, [], [])
        partial_batch = WithoutInput(batch)
        arrays: Arrays = {}
        for function, arguments in self.checks:
            try:
                function(partial_batch, *arguments)
            except InputNotKnown:
                unread.checks.append((function, arguments))
        for buffer in self.inputs:
            try:
                arrays[buffer] = buffer.fill(partial_batch)
            except InputNotKnown:
                unread.inputs.append(buffer)
        return arrays, unread

    def download_exports(self, batch: Batch, download: Download) -> None:
        for x, into in self.exports:
            rows = downloaded(x, batch, download)
            into[: len(rows)] = rows


@dataclass
class Unread:
    """The checks and inputs that wait for a batch's tokens or embeddings."""

    indices: np.ndarray
    checks: list[tuple]
    inputs: list[Input]

    def belongs_to(self, batch: Batch) -> bool:
        """A copy of the batch that has another input still shares its arrays, and no other batch does."""
        return batch.indices is self.indices

    def read(self, batch: Batch) -> Arrays:
        return _read(batch, self.checks, self.inputs)


def check_size(batch: Batch, max_tokens: int) -> None:
    if batch.size > max_tokens:
        raise InvalidInputError(f"the batch has {batch.size} tokens, but the limit is {max_tokens}")


def downloaded(x: TapeTensor, batch: Batch, download: Download) -> np.ndarray:
    array = np.empty(shape_for(batch, x.shape), np.float32)
    download(x.buffer, array)
    return array


def _read(batch: Batch, checks: Iterable[tuple], inputs: Iterable[Input]) -> Arrays:
    for function, arguments in checks:
        function(batch, *arguments)
    return {buffer: buffer.fill(batch) for buffer in inputs}


class Recorder(KernelOps):
    """The ops that a forward pass sees while it is recorded. They add to the tape, and compute nothing."""

    def __init__(self, tape: Tape, backend: Any, max_tokens: int, max_outputs: int, has_tokens: bool) -> None:
        self._tape = tape
        self._has_tokens = has_tokens
        self._backend = backend
        self._max_tokens = max_tokens
        self._results: dict[Hashable, Any] = {n_outputs: Count(n_outputs, max_outputs)}

    @property
    def kernels(self) -> Kernels:
        return self._backend.kernels_for(self)

    def run(self, forward: Forward) -> TapeTensor:
        return forward(self, _SymbolicBatch())  # type: ignore[arg-type]

    def from_numpy(self, array: np.ndarray) -> TapeTensor:
        raise NotRecordable

    def to_numpy(self, x: TapeTensor) -> np.ndarray:
        raise NotRecordable

    def export(self, x: TapeTensor, into: np.ndarray) -> None:
        if into.shape[1:] != x.shape[1:] or len(into) < upper_bound(x.shape[0]) or into.dtype != np.float32:
            raise InvalidInputError(f"rows of {x.shape[1:]} cannot be exported to {into.dtype} {into.shape}")
        self._tape.exports.append((x, into))

    def launch(self, *launches: Any) -> None:
        self._tape.launches += launches

    def new(self, *shape: Size, dtype: DTypeLike = np.float32) -> TapeTensor:
        return TapeTensor(Buffer(nbytes_of(shape, dtype)), shape, np.dtype(dtype), self)

    def constant(self, array: np.ndarray) -> TapeTensor:
        return self._backend.constant(array)

    def count(self, batch: Batch, of: Callable[[Batch], int], per_token: int = 1) -> Size:
        if not isinstance(batch, _SymbolicBatch):  # the forward pass made a batch of its own
            raise NotRecordable
        return self.once(of, lambda: Count(of, per_token * self._max_tokens))

    def read(
        self, batch: Batch, fill: Fill, *shape: Size, dtype: DTypeLike = np.int32, padding: int | None = 0
    ) -> TapeTensor:
        def checked_fill(batch: Batch) -> np.ndarray:
            array = np.ascontiguousarray(fill(batch), dtype)
            assert array.shape == shape_for(batch, shape)  # kernels trust this shape
            return array

        buffer = Input(nbytes_of(shape, dtype), fill=checked_fill, padding=padding)
        self._tape.inputs.append(buffer)
        return TapeTensor(buffer, shape, np.dtype(dtype), self)

    def takes_tokens(self, batch: Batch) -> bool:
        self._tape.needs_tokens = self._has_tokens
        return self._has_tokens

    def check(self, batch: Batch, function: Callable[..., None], *arguments: int) -> None:
        self._tape.checks[function, arguments] = None

    def once(self, key: Hashable, make: Callable[[], R]) -> R:
        if key not in self._results:
            self._results[key] = make()
        return self._results[key]


class EarlySelectRecorder(Recorder):
    """See `row_ops.py`. It is for backends on which the number of rows changes no result."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._waiting: list[RowOp] = []

    def run(self, forward: Forward) -> TapeTensor:
        result = super().run(forward)
        self._launch_waiting(needed_for([result], self._waiting))
        return result

    def export(self, x: TapeTensor, into: np.ndarray) -> None:
        self._launch_waiting(needed_for([x], self._waiting))
        super().export(x, into)

    def launch(self, *launches: Any) -> None:
        self._launch_waiting(self._waiting)
        super().launch(*launches)

    def select(self, x: TapeTensor, batch: Batch) -> TapeTensor:
        if x.shape[0] is not self.count(batch, n_tokens):
            return super().select(x, batch)  # which refuses it
        waiting, self._waiting = self._waiting, []
        select = partial(super().select, batch=batch)
        rows, moved = select_first(x, waiting, select, self.new, self.count(batch, n_outputs))
        self._waiting = waiting + moved  # the first stay, in case a later op wants all of their rows
        return rows

    def _by_row(self, shape: tuple[Size, ...], kernel: Any, *arguments: Any, **options: Any) -> TapeTensor:
        out = self.new(*shape)
        self._waiting.append(RowOp(partial(kernel, **options), out, arguments))
        return out

    def _launch_waiting(self, chosen: list[RowOp]) -> None:
        others = [op for op in self._waiting if op not in chosen]
        self._waiting = []  # since their kernels call `launch`
        for op in chosen:
            op.launch()
        self._waiting = others


class _SymbolicBatch:
    def __getattr__(self, name: str) -> Any:
        raise NotRecordable
