"""One submission to the GPU's queue: a compute pass, and the copies that bring its results to the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import wgpu

from refllm.backends.recording import ceil_div
from refllm.backends.webgpu import native
from refllm.backends.webgpu.loss import LOST, guarded


class Read(NamedTuple):
    """A copy from the GPU into a contiguous array."""

    into: np.ndarray
    memory: Any
    offset: int = 0


class ComputePass:
    """Dispatches, in up to `n_parts` command buffers, since a driver kills one that keeps the screen waiting.

    Metal does not tell wgpu of that. So if there is a `mark`, each part ends by copying its first word.
    """

    def __init__(self, dispatches: list[native.Dispatch], n_parts: int = 1, mark: Any = None) -> None:
        self.dispatches = dispatches
        self._step = ceil_div(len(dispatches), n_parts) or 1
        self._mark = mark
        self._encoded: list[tuple[list[Any], Any]] = []

    def encode(self, gpu: Any) -> None:
        """Commands for the next run, and the buffer that will have their marks."""
        starts = range(0, len(self.dispatches), self._step)
        marks = _mappable(gpu, 4 * len(starts)) if self._mark and starts else None
        commands = []
        for number, start in enumerate(starts):
            encoder = gpu.create_command_encoder()
            native.encode(encoder.begin_compute_pass(), self.dispatches[start : start + self._step])
            if marks:
                encoder.copy_buffer_to_buffer(self._mark, 0, marks, 4 * number, 4)
            commands.append(encoder.finish())
        self._encoded.append((commands, marks))

    def take(self, gpu: Any) -> tuple[list[Any], Any]:
        if not self._encoded:
            self.encode(gpu)
        return self._encoded.pop()


def submit(gpu: Any, work: ComputePass | None, reads: Sequence[Read], again: bool) -> None:
    """WebGPU cannot replay commands, so work that will run `again` is encoded anew while the GPU is busy."""
    commands, marks = work.take(gpu) if work else ([], None)
    copies = gpu.create_command_encoder()
    results = [(_mappable(gpu, read.into.nbytes), read) for read in reads if read.into.size]
    for buffer, read in results:
        copies.copy_buffer_to_buffer(read.memory, read.offset, buffer, 0, buffer.size)
    commands.append(copies.finish())

    def submit_and_read() -> None:
        gpu.queue.submit(commands)
        if work and again:
            work.encode(gpu)
        if marks and not native.read_back(gpu, marks, np.empty(marks.size // 4, np.uint32)).all():
            raise wgpu.GPUError(LOST)
        for buffer, read in results:
            native.read_back(gpu, buffer, read.into)

    guarded(gpu, submit_and_read)


def _mappable(gpu: Any, nbytes: int) -> Any:
    """The host can map only a buffer that serves for nothing else."""
    return gpu.create_buffer(size=nbytes, usage=wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST)
