"""Time for each kernel, by timestamp queries. WebGPU stamps only passes, so each dispatch gets its own."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from refllm.backends.gpu import GpuProfile, kernel_label
from refllm.backends.webgpu import native
from refllm.backends.webgpu.device import TIMESTAMPS, Device
from refllm.backends.webgpu.launch import Launch
from refllm.backends.webgpu.ops.products import Product
from refllm.backends.webgpu.submission import Read
from refllm.backends.webgpu.weights import WebGpuMatrix
from refllm.errors import UnsupportedError

MAX_PASSES = 1024  # in one submission; a query set holds up to 4,096 stamps


@contextmanager
def profiling(device: Device) -> Iterator[GpuProfile]:
    if TIMESTAMPS not in device.adapter.features:
        raise UnsupportedError(f"GPU {device.index} has no timestamp queries, so it cannot time its kernels")
    timer = _Timer(device)
    started = time.perf_counter()
    device.timed_run = timer.run
    try:
        yield timer.profile
    finally:
        device.timed_run = None
    timer.profile.seconds.update(timer.seconds)
    rest = time.perf_counter() - started - sum(timer.seconds.values())
    timer.profile.seconds["host, copies and timing"] = max(0.0, rest)


class _Timer:
    def __init__(self, device: Device) -> None:
        self.profile = GpuProfile()
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._device = device
        with device.use("a profile") as gpu:
            self._queries = gpu.create_query_set(type="timestamp", count=2 * MAX_PASSES)
            self._resolved = gpu.create_buffer(size=16 * MAX_PASSES, usage="QUERY_RESOLVE|COPY_SRC")
            self._tick = 1e-9 * native.timestamp_period(gpu)

    def run(self, dispatches: Sequence[native.Dispatch]) -> None:
        for start in range(0, len(dispatches), MAX_PASSES):
            some = dispatches[start : start + MAX_PASSES]
            for dispatch, (begin, end) in zip(some, self._stamps(some).tolist(), strict=True):
                self.seconds[_label(dispatch)] += max(0, end - begin) * self._tick
                self.profile.launches[_label(dispatch)] += 1
        for dispatch in {dispatch.launch: dispatch for dispatch in dispatches}.values():  # a launch has parts
            whole = [matrix for matrix in _matrices(dispatch.launch) if len(matrix.shape) == 2]  # no experts
            self.profile.nbytes[_label(dispatch)] += sum(one.layout.nbytes(one.shape) for one in whole)

    def _stamps(self, dispatches: Sequence[native.Dispatch]) -> np.ndarray:
        with self._device.commands() as encoder:
            for number, dispatch in enumerate(dispatches):
                places = {
                    "beginning_of_pass_write_index": 2 * number,
                    "end_of_pass_write_index": 2 * number + 1,
                }
                stamped = encoder.begin_compute_pass(timestamp_writes={"query_set": self._queries, **places})
                native.encode(stamped, [dispatch])
        self._device.wait()  # Metal may otherwise resolve a stamp before it is written
        with self._device.commands() as encoder:
            encoder.resolve_query_set(self._queries, 0, 2 * len(dispatches), self._resolved, 0)
        stamps = np.empty((len(dispatches), 2), np.uint64)
        self._device.run(reads=[Read(stamps, self._resolved)])
        return stamps


def _matrices(launch: Launch) -> list[WebGpuMatrix]:
    return launch.matrices if isinstance(launch, Product) else []


def _label(dispatch: native.Dispatch) -> str:
    return kernel_label(dispatch.name, [matrix.tensor for matrix in _matrices(dispatch.launch)])
