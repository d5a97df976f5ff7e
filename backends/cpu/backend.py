"""The two ways to run the CPU ops: one by one as they are called, or recorded once and then replayed."""

import logging
import math
import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from refllm.backends.batch import Batch
from refllm.backends.cache import CacheSpec
from refllm.backends.cpu.cache import CpuCache
from refllm.backends.cpu.ops import CpuOps
from refllm.backends.cpu.pool import Pool
from refllm.backends.cpu.profile import Profile
from refllm.backends.cpu.simd import TIER
from refllm.backends.cpu.tape import Launch, Tape
from refllm.backends.cpu.weights import CpuMatrix, Slabs, Stack
from refllm.backends.interface import Backend, Forward, Program
from refllm.backends.recording import AnyBatch, Buffer, Count, NeedsValues, Size, TapeTensor, upper_bound
from refllm.errors import InvalidInputError
from refllm.machine import usable_memory
from refllm.quant import PackedTensor

log = logging.getLogger(__name__)

T = TypeVar("T")
RESIDENT_SHARE = 0.85  # of memory; a larger model runs from its mapping


class CpuBackend(CpuOps, Backend):
    name = "cpu"
    rounds_activations = True
    batch_invariant = True

    def __init__(self, threads: int | None = None) -> None:
        super().__init__(threads)
        self.pool, self._slabs = Pool(self.threads), Slabs()
        self.streams_weights = False

    def describe(self) -> str:
        return f"{super().describe()}, {TIER.name}"

    def expect_weights(self, nbytes: int) -> None:
        if nbytes > RESIDENT_SHARE * usable_memory():
            log.warning("the model is too large for memory, so it runs from its file, more slowly")
            self.streams_weights = True

    def load_matrix(self, tensor: PackedTensor) -> CpuMatrix:
        return CpuMatrix(tensor, self.pool, self._slabs, self.streams_weights)

    def load_experts(self, tensor: PackedTensor) -> Stack:
        if len(tensor.shape) != 3 or 0 in tensor.shape:
            raise InvalidInputError(f"{tensor.name or 'a weight'} has shape {tensor.shape}, not [E, out, in]")
        return Stack(tensor, self.pool, self._slabs, self.streams_weights)

    def new_cache(self, spec: CacheSpec, n_pages: int) -> CpuCache:
        return CpuCache(spec, n_pages)

    def record(self, forward: Forward, max_tokens: int) -> Program:
        try:
            return Recording(self.pool, forward, max_tokens).replay
        except NeedsValues:  # it uses an op's NumPy default, or looks at the numbers itself
            log.info("this forward pass cannot be recorded, so it runs op by op, more slowly")
            return super().record(forward, max_tokens)

    def profile(self) -> Profile:
        return Profile(self.pool)

    def cancel(self) -> None:
        self.pool.cancel()

    def close(self) -> None:
        self.pool.close()
        self._slabs = Slabs()

    def from_numpy(self, array: np.ndarray) -> TapeTensor:
        if array.ndim < 2 or 0 in array.shape[1:]:
            raise InvalidInputError(f"activations need a row of values per token, not shape {array.shape}")
        return TapeTensor.holding(np.ascontiguousarray(array, np.float32), self)

    def to_numpy(self, x: TapeTensor) -> np.ndarray:
        assert x.buffer.array is not None
        return x.buffer.array.reshape(x.shape)

    def launch(self, *launches: Launch) -> None:
        self.pool.run(Tape(list(launches)).prepare()[0])

    def new(self, *shape: Size, dtype: DTypeLike = np.float32) -> TapeTensor:
        return TapeTensor.holding(np.empty(tuple(map(upper_bound, shape)), dtype), self)

    def count(self, batch: Batch, of: Callable[[Batch], int]) -> Size:
        return of(batch)

    def read(
        self, batch: Batch, fill: Callable[[Batch], np.ndarray], *shape: Size, dtype: DTypeLike = np.int32
    ) -> TapeTensor:
        return TapeTensor.holding(_filled(fill, shape, dtype, batch), self)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        return make()


class Recording(CpuOps):
    """Runs a forward pass on tensors that hold nothing, and keeps the launches as a tape."""

    def __init__(self, pool: Pool, forward: Forward, max_tokens: int) -> None:
        self._pool, self.threads, self._max_tokens = pool, pool.threads, max_tokens
        self._launches: list[Launch] = []
        self._remembered: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

        result = forward(self, AnyBatch())  # type: ignore[arg-type]
        self._result = result.buffer
        if not self._launches or self._result.fill:
            raise NeedsValues
        rows, rest = result.shape[0], result.shape[1:]
        self._result.fill = lambda batch: np.empty((rows.of(batch), *rest), np.float32)  # the caller keeps it
        self.tape = Tape(self._launches)
        # Their tensors point back here, which would delay freeing the weights.
        self._launches, self._remembered = [], {}

    def replay(self, batch: Batch) -> np.ndarray:
        if batch.size > self._max_tokens:
            raise InvalidInputError(f"the batch has {batch.size} tokens, but the limit is {self._max_tokens}")
        with self._lock:
            job, filled = self.tape.prepare(batch)
            self._pool.run(job, stages_at_a_time=max(1, 128 // batch.size))
        return filled[self._result]

    def from_numpy(self, array: np.ndarray) -> TapeTensor:
        raise NeedsValues

    def to_numpy(self, x: TapeTensor) -> np.ndarray:
        raise NeedsValues

    def launch(self, *launches: Launch) -> None:
        self._launches += launches

    def new(self, *shape: Size, dtype: DTypeLike = np.float32) -> TapeTensor:
        nbytes = math.prod(map(upper_bound, shape)) * np.dtype(dtype).itemsize
        return TapeTensor(Buffer(nbytes), shape, np.dtype(dtype), self)

    def count(self, batch: Batch, of: Callable[[Batch], int]) -> Size:
        self._expect_own(batch)
        return self.once(of, lambda: Count(of, self._max_tokens))

    def read(
        self, batch: Batch, fill: Callable[[Batch], np.ndarray], *shape: Size, dtype: DTypeLike = np.int32
    ) -> TapeTensor:
        return TapeTensor(Buffer(fill=partial(_filled, fill, shape, dtype)), shape, np.dtype(dtype), self)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._remembered:
            self._remembered[key] = make()
        return self._remembered[key]

    @staticmethod
    def _expect_own(batch: Batch) -> None:
        if not isinstance(batch, AnyBatch):
            raise NeedsValues


def _filled(
    fill: Callable[[Batch], np.ndarray], shape: tuple[Size, ...], dtype: DTypeLike, batch: Batch
) -> np.ndarray:
    """A kernel is told `shape`, and checks no index, so the array had better have it."""
    array = np.ascontiguousarray(fill(batch), dtype)
    assert array.shape == tuple(size if isinstance(size, int) else size.of(batch) for size in shape)
    return array
