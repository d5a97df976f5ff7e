"""One GPU's memory and queue."""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import wgpu

from refllm.backends.gpu import OutOfGpuMemory, UnusableGpu, size_text
from refllm.backends.recording import Buffer, round_up
from refllm.backends.webgpu import native
from refllm.backends.webgpu.adapters import adapters, first_process
from refllm.backends.webgpu.loss import LOST, guarded
from refllm.backends.webgpu.memory import free_bytes
from refllm.backends.webgpu.submission import ComputePass, Read, submit
from refllm.errors import BackendError

MAX_BUFFER_BYTES = 2 << 30  # shaders count bytes in 32 bits
TIMESTAMPS = "timestamp-query"  # the one feature that is asked for, if it is there; only profiles use it
# WebGPU's defaults for what the kernels use, so that one that needs more fails on every adapter.
LIMITS = {
    "max-storage-buffers-per-shader-stage": 8,
    "max-compute-workgroup-storage-size": 16384,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroups-per-dimension": 65535,
    "min-uniform-buffer-offset-alignment": 256,
}


@dataclass(eq=False)
class DeviceBuffer(Buffer):
    """Memory of its own on the GPU, as opposed to a temporary of a tape."""

    memory: Any = None


class DeviceLost(OutOfGpuMemory):
    """wgpu also gives a device up when an upload finds no memory, so fewer layers may help."""


@cache
def _connect(index: int, max_bytes: int) -> Any:
    """Backends on one adapter share a wgpu device, and so its compiled shaders."""
    limits = LIMITS | {"max-buffer-size": max_bytes, "max-storage-buffer-binding-size": max_bytes}
    features = [TIMESTAMPS] if TIMESTAMPS in adapters()[index].features else []
    try:
        return adapters()[index].request_device_sync(required_features=features, required_limits=limits)
    except RuntimeError as error:
        raise UnusableGpu(f"GPU {index} cannot be opened: {_cause(error)}") from error


class Device:
    def __init__(self, index: int) -> None:
        if not 0 <= index < len(adapters()):
            raise UnusableGpu(f"the webgpu backend finds no GPU {index}; on Linux it needs a Vulkan driver")
        self.index = index
        self.adapter = adapters()[index]
        limits = self.adapter.limits
        largest = min(limits["max-buffer-size"], limits["max-storage-buffer-binding-size"], MAX_BUFFER_BYTES)
        self.max_bytes = largest // 64 * 64  # of a buffer, so that a shader can bind all of it
        self._gpu = _connect(index, self.max_bytes)
        self._buffers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._placeholders: dict[bool, Any] = {}
        self.timed_run: Callable[[Sequence[native.Dispatch]], None] | None = None  # set by a profile

    @contextmanager
    def use(self, purpose: str = "a step") -> Iterator[Any]:
        """The wgpu device, with its errors turned into ours."""
        if not self._gpu:
            raise BackendError("the webgpu backend has been closed")
        if os.getpid() != first_process():
            raise BackendError("a GPU's driver does not survive a fork; start the process with spawn")
        try:
            yield self._gpu
        except wgpu.GPUError as error:
            if "Not enough memory" in str(error):  # wgpu reports it as a validation error
                raise OutOfGpuMemory(f"GPU {self.index} is out of memory for {purpose}") from error
            if LOST in str(error):
                _connect.cache_clear()  # the next backend gets a new one
                raise DeviceLost(
                    f"GPU {self.index} was lost, as happens when its driver runs out of memory or of time"
                ) from error
            raise BackendError(f"GPU {self.index} failed in {purpose}: {_cause(error)}") from error

    def allocate(self, nbytes: int, purpose: str = "a tensor") -> Any:
        """A buffer of zeros."""
        if nbytes > self.max_bytes:
            raise OutOfGpuMemory(
                f"GPU {self.index} takes buffers of up to {size_text(self.max_bytes)}, and {purpose} needs "
                f"{size_text(nbytes)}"
            )
        with self.use(purpose) as gpu:
            # A binding must hold at least one of its elements, the largest of which is a mat4x4f.
            buffer = gpu.create_buffer(
                size=round_up(nbytes or 1, 64), usage="STORAGE|UNIFORM|COPY_SRC|COPY_DST"
            )
        self._buffers.add(buffer)
        return buffer

    def holding(self, array: np.ndarray) -> DeviceBuffer:
        memory = self.allocate(array.nbytes)
        self.write(memory, array)
        return DeviceBuffer(array.nbytes, memory=memory)

    def placeholder(self, writable: bool) -> Any:
        """For a binding that a launch does not use. No dispatch may both read and write one buffer."""
        if writable not in self._placeholders:
            self._placeholders[writable] = self.allocate(4096)
        return self._placeholders[writable]

    def write(self, memory: Any, array: np.ndarray, offset: int = 0) -> None:
        """The array is copied at once, and reaches the buffer before the next submission runs."""
        if array.size:
            with self.use("an upload") as gpu:
                gpu.queue.write_buffer(memory, offset, np.ascontiguousarray(array))

    def move(self, memory: Any, source: int, target: int, nbytes: int) -> None:
        """Copy within a buffer, which WebGPU allows only by way of another."""
        between = self.allocate(nbytes, "copying a state")
        with self.commands() as encoder:
            encoder.copy_buffer_to_buffer(memory, source, between, 0, nbytes)
            encoder.copy_buffer_to_buffer(between, 0, memory, target, nbytes)

    @contextmanager
    def commands(self) -> Iterator[Any]:
        """An encoder, whose commands are submitted at the end."""
        with self.use() as gpu:
            encoder = gpu.create_command_encoder()
            yield encoder
            guarded(gpu, partial(gpu.queue.submit, [encoder.finish()]))

    def run(self, work: ComputePass | None = None, reads: Sequence[Read] = (), again: bool = False) -> None:
        """One submission. It waits for the GPU only if there is something to read."""
        if work and self.timed_run:
            self.timed_run(work.dispatches)
            work = None
        with self.use() as gpu:
            submit(gpu, work, reads, again)

    def wait(self) -> None:
        self.run(reads=[Read(np.empty(1, np.uint32), self.placeholder(writable=True))])

    def free_bytes(self) -> int:
        self.wait()  # buffers that were dropped are freed only then
        return free_bytes(self.adapter, sum(buffer.size for buffer in self._buffers))

    def close(self) -> None:
        for buffer in list(self._buffers):
            buffer.destroy()
        self._gpu = None


def _cause(error: Exception) -> str:
    """wgpu's messages end with it."""
    return str(error).strip().splitlines()[-1].strip()
