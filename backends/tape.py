"""Record a forward pass as a tape of kernel launches, by running it once on symbolic tensors.

A backend compiles the tape into what it can replay without Python, such as a CUDA graph. Counterparts:
`ggml_cgraph`, and tracing in torch.fx.
"""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refllm.backends.batch import Batch
from refllm.backends.interface import Forward
from refllm.backends.kernel_ops import KernelOps, R, n_outputs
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
from refllm.errors import InvalidInputError

Arrays = dict[Buffer, np.ndarray]


class NotRecordable(Exception):
    """The forward pass looks at values, in an op's NumPy default or by itself, and a recording has none."""


class Tape:
    """One forward pass of a `KernelBackend`, for batches of up to so many tokens and output rows."""

    def __init__(
        self,
        backend: Any,
        forward: Forward,
        max_tokens: int,
        max_outputs: int,
        *,
        workspace: Workspace | None = None,
    ) -> None:
        self.workspace = workspace or Workspace()  # where a backend gets the memory for the temporaries
        self.launches: list[Any] = []
        self.inputs: list[Input] = []
        self.checks: dict[tuple, None] = {}  # an ordered set of (function, arguments)
        self.exports: list[tuple[TapeTensor, np.ndarray]] = []
        recorder = Recorder(self, backend, max_tokens, max_outputs)
        self._result = forward(recorder, _SymbolicBatch())  # type: ignore[arg-type]
        vars(recorder).clear()  # tensors refer to it, and the cycle would delay freeing the weights
        wanted = [*(x for x, _ in self.exports), self._result]
        self.outputs = {x.buffer: x.shape for x in wanted if not isinstance(x.buffer, Input)}

    def play(self, batch: Batch, execute: Callable[[Batch, Arrays], None]) -> np.ndarray:
        """`execute` runs the launches. It gets a host array for each of the `inputs` and `outputs`."""
        for function, arguments in self.checks:
            function(batch, *arguments)
        arrays: Arrays = {buffer: buffer.fill(batch) for buffer in self.inputs}
        for buffer, shape in self.outputs.items():
            arrays[buffer] = np.empty(shape_for(batch, shape), np.float32)
        if self.launches:
            execute(batch, arrays)
        for x, into in self.exports:
            rows = arrays[x.buffer]
            into[: len(rows)] = rows.reshape(len(rows), *x.shape[1:])
        rows = arrays[self._result.buffer]
        return rows.reshape(len(rows), *self._result.shape[1:])


class Recorder(KernelOps):
    """The ops that a forward pass sees while it is recorded. They add to the tape, and compute nothing."""

    def __init__(self, tape: Tape, backend: Any, max_tokens: int, max_outputs: int) -> None:
        self._tape = tape
        self._backend = backend
        self._max_tokens = max_tokens
        self._results: dict[Hashable, Any] = {n_outputs: Count(n_outputs, max_outputs)}

    @property
    def kernels(self) -> Kernels:
        return self._backend.kernels_for(self)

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

    def check(self, batch: Batch, function: Callable[..., None], *arguments: int) -> None:
        self._tape.checks[function, arguments] = None

    def once(self, key: Hashable, make: Callable[[], R]) -> R:
        if key not in self._results:
            self._results[key] = make()
        return self._results[key]


class _SymbolicBatch:
    def __getattr__(self, name: str) -> Any:
        raise NotRecordable
