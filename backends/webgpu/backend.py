"""A WebGPU adapter's kernels, memory and replay. Counterpart: ggml-webgpu."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal, Self

import numpy as np

from refllm.backends import self_check
from refllm.backends.cache import CacheSpec
from refllm.backends.gpu import GpuProfile
from refllm.backends.interface import Program
from refllm.backends.kernel_backend import KernelBackend
from refllm.backends.kernel_ops import KernelOps
from refllm.backends.recording import TapeTensor
from refllm.backends.state import StateShapes
from refllm.backends.tape import Tape
from refllm.backends.webgpu.adapters import adapters, describe, kind_of
from refllm.backends.webgpu.cache import WebGpuCache
from refllm.backends.webgpu.device import Device, DeviceBuffer
from refllm.backends.webgpu.launch import Launch, bind
from refllm.backends.webgpu.ops import WebGpuKernels
from refllm.backends.webgpu.profile import profiling
from refllm.backends.webgpu.replay import Replays
from refllm.backends.webgpu.shader import THREADS, kernel
from refllm.backends.webgpu.state import WebGpuState
from refllm.backends.webgpu.submission import ComputePass, Read
from refllm.backends.webgpu.weights import WebGpuMatrix, layout_for
from refllm.quant import PackedTensor


class WebGpuBackend(KernelBackend):
    """One adapter. With `checked` off, kernels are trusted without the self-check."""

    name = "webgpu"
    is_gpu = True

    def __init__(self, threads: int | None = None, gpu: int = 0, checked: bool = True) -> None:
        super().__init__(threads)
        self.device = Device(gpu)
        self._checked = checked
        self.verify("rows")

    @classmethod
    def devices(cls) -> list[str]:
        return [describe(adapter) for adapter in adapters()]

    @classmethod
    def device_kind(cls, index: int) -> Literal["discrete", "integrated", "software"]:
        return kind_of(adapters()[index])

    @classmethod
    def open_device(cls, index: int, threads: int | None = None, checked: bool = True) -> Self:
        return cls(threads, index, checked)

    @classmethod
    def weight_bytes(cls, tensor: PackedTensor) -> int:
        """A matrix becomes panels, and a vector float32."""
        return (
            layout_for(tensor.format).nbytes(tensor.shape) if len(tensor.shape) > 1 else 4 * tensor.shape[0]
        )

    def free_bytes(self) -> int:
        return self.device.free_bytes()

    def read_bandwidth(self) -> float:
        """The best run over half a gigabyte. It goes on for a while, as a GPU takes time to speed up."""
        loads = 16
        workgroup_bytes = 16 * THREADS * loads
        workgroups = min(self.device.max_bytes, 128 << 20) // workgroup_bytes
        sweep = kernel("sweep", "kernels/sweep", LOADS=loads)
        buffers = 8 * [self.allocate(workgroups * workgroup_bytes) for _ in range(4)]
        work = ComputePass(bind(self.device, [Launch(sweep, workgroups, data=data) for data in buffers], {}))
        seconds: list[float] = []
        while len(seconds) < 2 or sum(seconds) < 0.5:
            started = time.perf_counter()
            self.device.run(work)
            self.device.wait()
            seconds.append(time.perf_counter() - started)
        return sum(data.nbytes for data in buffers) / min(seconds)

    def profile(self) -> AbstractContextManager[GpuProfile]:
        return profiling(self.device)

    def describe(self) -> str:
        return f"webgpu, GPU {self.device.index}: {describe(self.device.adapter)}"

    def load_matrix(self, tensor: PackedTensor) -> WebGpuMatrix:
        return WebGpuMatrix(self.device, tensor, 2)

    def load_experts(self, tensor: PackedTensor) -> WebGpuMatrix:
        return WebGpuMatrix(self.device, tensor, 3)

    def load_vector(self, values: np.ndarray) -> TapeTensor:
        return self.constant(np.ascontiguousarray(values, np.float32))

    def new_cache(self, spec: CacheSpec, n_pages: int) -> WebGpuCache:
        return WebGpuCache(self.device, spec, n_pages)

    def new_state(self, spec: StateShapes, n_slots: int) -> WebGpuState:
        return WebGpuState(self.device, spec, n_slots)

    def kernels_for(self, ops: KernelOps) -> WebGpuKernels:
        return WebGpuKernels(ops, self.verify)

    def allocate(self, nbytes: int) -> DeviceBuffer:
        return DeviceBuffer(nbytes, memory=self.device.allocate(nbytes))

    def upload(self, array: np.ndarray) -> DeviceBuffer:
        return self.device.holding(array)

    def to_numpy(self, x: TapeTensor) -> np.ndarray:
        assert isinstance(x.buffer, DeviceBuffer)
        array = np.empty(x.shape, x.dtype)
        self.device.run(reads=[Read(array, x.buffer.memory)])
        return array

    def launch(self, *launches: Launch) -> None:
        self.device.run(ComputePass(bind(self.device, launches, {})))

    def compile(self, record: Callable[[int, int], Tape], max_tokens: int) -> Program:
        return Replays(self.device, self.verify, record, max_tokens)

    def verify(self, family: str, *variant: Any) -> None:
        """Make sure that these kernels give right answers on this GPU, once in a process."""
        if self._checked:
            index = self.device.index
            self_check.run_once(
                (self.name, index, family, *variant),
                self.devices()[index],
                lambda: WebGpuBackend(1, index, checked=False),
                lambda: self_check.FAMILIES[family](*variant),
            )

    def close(self) -> None:
        self.device.close()
