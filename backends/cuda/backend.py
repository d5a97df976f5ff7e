"""The two ways to run the GPU ops: one by one as they are called, or recorded and replayed as a graph."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refllm.backends.batch import Batch
from refllm.backends.cache import CacheSpec
from refllm.backends.cuda import self_check
from refllm.backends.cuda.bandwidth import read_bandwidth
from refllm.backends.cuda.cache import CudaCache, CudaState
from refllm.backends.cuda.device import Device
from refllm.backends.cuda.launch import DeviceBuffer, Launch, as_call, memory_of
from refllm.backends.cuda.ops import CudaOps
from refllm.backends.cuda.ops.base import Fill, T
from refllm.backends.cuda.tape import Tapes, nbytes_of
from refllm.backends.cuda.weights import CudaExperts, CudaMatrix, upload_weights
from refllm.backends.interface import Backend, Forward, Program
from refllm.backends.recording import NeedsValues, Size, TapeTensor
from refllm.backends.state import StateSpec
from refllm.errors import InvalidInputError
from refllm.quant import PackedTensor


class CudaBackend(CudaOps, Backend):
    """One GPU. With `checked` off, kernels are trusted without the self-check."""

    name = "cuda"
    rounds_activations = True

    def __init__(self, threads: int | None = None, gpu: int = 0, checked: bool = True) -> None:
        super().__init__(threads)
        self.device, self._checked = Device(gpu), checked
        try:
            self.verify("rows")
        except BaseException:
            self.close()
            raise

    def describe(self) -> str:
        return f"cuda, GPU {self.device.index}: {self.device.name}, sm_{self.device.arch}"

    def read_bandwidth(self) -> float:
        return read_bandwidth(self.device)

    def load_matrix(self, tensor: PackedTensor) -> CudaMatrix:
        return CudaMatrix(tensor)

    def load_experts(self, tensor: PackedTensor) -> CudaExperts:
        return CudaExperts(tensor)

    def load_vector(self, values: np.ndarray) -> TapeTensor:
        return self._holding(np.ascontiguousarray(values, np.float32))

    def new_cache(self, spec: CacheSpec, n_pages: int) -> CudaCache:
        return CudaCache(self.device, spec, n_pages)

    def new_state(self, spec: StateSpec, n_slots: int) -> CudaState:
        return CudaState(self.device, spec, n_slots)

    def record(self, forward: Forward, max_tokens: int) -> Program:
        try:
            return Tapes(self, forward, max_tokens)
        except NeedsValues:  # it uses an op's NumPy default, or looks at the numbers itself
            return super().record(forward, max_tokens)

    def close(self) -> None:
        self.device.close()

    def from_numpy(self, array: np.ndarray) -> TapeTensor:
        if array.ndim < 2 or 0 in array.shape[1:]:
            raise InvalidInputError(f"activations need a row of values per token, not shape {array.shape}")
        return self._holding(np.ascontiguousarray(array, np.float32))

    def to_numpy(self, x: TapeTensor) -> np.ndarray:
        array = np.empty(x.shape, x.dtype)
        self.device.download(array, memory_of(x.buffer))
        return array

    def launch(self, launch: Launch) -> None:
        if launch.blocks:
            upload_weights(self.device, launch.buffers)
            self.device.run([as_call([launch])])

    def new(self, *shape: Size, dtype: DTypeLike = np.float32) -> TapeTensor:
        nbytes = nbytes_of(shape, dtype)
        return TapeTensor(
            DeviceBuffer(nbytes, memory=self.device.allocate(nbytes)), shape, np.dtype(dtype), self
        )

    def count(self, batch: Batch, of: Callable[[Batch], int]) -> Size:
        return of(batch)

    def read(
        self, batch: Batch, fill: Fill, *shape: Size, dtype: DTypeLike = np.int32, padding: int | None = 0
    ) -> TapeTensor:
        return self._holding(np.ascontiguousarray(fill(batch), dtype))

    def check(self, batch: Batch, method: Callable[[Batch, int], None], limit: int) -> None:
        method(batch, limit)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        return make()

    def verify(self, family: str, *variant: Any) -> None:
        if self._checked:
            device = self.device
            self_check.verify(device, lambda: CudaBackend(1, device.index, checked=False), family, *variant)

    def _holding(self, array: np.ndarray) -> TapeTensor:
        return TapeTensor(DeviceBuffer.holding(self.device, array), array.shape, array.dtype, self)
