"""An NVIDIA GPU's kernels, memory and replay. Counterpart: ggml-cuda."""

from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np

from refllm.backends.cache import CacheSpec
from refllm.backends.cuda import installation, self_check
from refllm.backends.cuda.bandwidth import read_bandwidth
from refllm.backends.cuda.cache import CudaCache, CudaState
from refllm.backends.cuda.device import Device
from refllm.backends.cuda.fast_kernels import fast_kernels_for, switched_off
from refllm.backends.cuda.graph import GraphCache
from refllm.backends.cuda.launch import DeviceBuffer, Launch, as_call, memory_of
from refllm.backends.cuda.ops import CudaKernels
from refllm.backends.cuda.profile import profiling
from refllm.backends.cuda.weights import CudaMatrix, bytes_on_gpu, upload_weights
from refllm.backends.gpu import GpuProfile
from refllm.backends.interface import Program
from refllm.backends.kernel_backend import KernelBackend
from refllm.backends.kernel_ops import KernelOps
from refllm.backends.recording import TapeTensor
from refllm.backends.state import StateShapes
from refllm.backends.tape import Record
from refllm.quant import PackedTensor


class CudaBackend(KernelBackend):
    """One GPU. With `checked` off, kernels are trusted without the self-check."""

    name = "cuda"
    is_gpu = True
    rounds_activations = True

    def __init__(self, threads: int | None = None, gpu: int = 0, checked: bool = True) -> None:
        super().__init__(threads)
        self.device = Device(gpu)
        self._checked = checked
        try:
            self.fast_kernels = fast_kernels_for(self.device.arch)
            self.verify("rows")
        except BaseException:
            self.close()
            raise

    @classmethod
    def devices(cls) -> list[str]:
        return installation.describe_gpus()

    @classmethod
    def open_device(cls, index: int, threads: int | None = None, checked: bool = True) -> Self:
        return cls(threads, index, checked)

    @classmethod
    def weight_bytes(cls, tensor: PackedTensor) -> int:
        return bytes_on_gpu(tensor)

    def free_bytes(self) -> int:
        return self.device.free_bytes()

    def read_bandwidth(self) -> float:
        return read_bandwidth(self.device)

    def profile(self) -> AbstractContextManager[GpuProfile]:
        return profiling(self.device)

    def describe(self) -> str:
        without = f", without {', '.join(off)}" if (off := sorted(switched_off())) else ""
        return f"cuda, GPU {self.device.index}: {self.device.name}, sm_{self.device.arch}{without}"

    def load_matrix(self, tensor: PackedTensor) -> CudaMatrix:
        return CudaMatrix(tensor, 2, self.room_for_embeddings)

    def load_experts(self, tensor: PackedTensor) -> CudaMatrix:
        return CudaMatrix(tensor, 3)

    def load_vector(self, values: np.ndarray) -> TapeTensor:
        return self.constant(np.ascontiguousarray(values, np.float32))

    def new_cache(self, spec: CacheSpec, n_pages: int) -> CudaCache:
        return CudaCache(self.device, spec, n_pages)

    def new_state(self, spec: StateShapes, n_slots: int) -> CudaState:
        return CudaState(self.device, spec, n_slots)

    def kernels_for(self, ops: KernelOps) -> CudaKernels:
        return CudaKernels(ops, self.device, self.verify)

    def allocate(self, nbytes: int) -> DeviceBuffer:
        return DeviceBuffer(nbytes, memory=self.device.allocate(nbytes))

    def upload(self, array: np.ndarray) -> DeviceBuffer:
        return DeviceBuffer.holding(self.device, array)

    def to_numpy(self, x: TapeTensor) -> np.ndarray:
        array = np.empty(x.shape, x.dtype)
        self.device.download(array, memory_of(x.buffer))
        return array

    def launch(self, *launches: Launch) -> None:
        for launch in launches:
            upload_weights(self.device, launch.buffers)
            self.device.run([as_call([launch])])

    def compile(self, record: Record, max_tokens: int) -> Program:
        return GraphCache(self.device, record, max_tokens)

    def verify(self, family: str, *variant: Any) -> frozenset[str]:
        """Make sure that these kernels give right answers on this GPU. -> the fast ones among them to use"""
        if not self._checked:
            return self.fast_kernels
        return self_check.verify(self.device, self._open_unchecked, self.fast_kernels, family, *variant)

    def _open_unchecked(self, fast_kernels: frozenset[str]) -> "CudaBackend":
        backend = CudaBackend(1, self.device.index, checked=False)
        backend.fast_kernels = fast_kernels
        return backend

    def close(self) -> None:
        self.device.close()
