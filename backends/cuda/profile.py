"""Time for each kernel. Every graph is replayed as a copy with a timestamp kernel after each launch.

Python launches more slowly than a small kernel runs, so the timing has to happen inside the graph. The clock
may tick only each microsecond, which many launches average out.
"""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from refllm.backends.cuda.compiler import Kernel, KernelSource
from refllm.backends.cuda.device import Call, Device, Handle
from refllm.backends.cuda.launch import DeviceBuffer, Launch, as_call, memory_of
from refllm.backends.cuda.weights import Panels
from refllm.backends.gpu import GpuProfile, kernel_label

STAMP = Kernel(KernelSource.of("kernels/timer.cu"), "stamp")
MAX_TOTALS = 4096
LAST, BETWEEN_GRAPHS, EMPTY = "the last stamp", "between graphs", "two stamps in a row"
N_EMPTY = 16  # intervals in each graph that measure a stamp's own time


@contextmanager
def profiling(device: Device) -> Iterator[GpuProfile]:
    timer = _Timer(device)
    profile = GpuProfile()
    started = time.perf_counter()
    device.substitute = timer.timed_copy
    try:
        yield profile
    finally:
        device.substitute = None
    timer.fill(profile, time.perf_counter() - started)


class _Timer:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._totals = memory_of(DeviceBuffer.holding(device, np.zeros(MAX_TOTALS, np.uint64)))
        self._places = {LAST: 0}  # of each label's total
        self._copies: dict[Handle, Handle] = {}
        self._replays = Counter[Handle]()
        self._capture_seconds = 0.0

    def timed_copy(self, graph: Handle) -> Handle:
        if graph not in self._copies:
            started = time.perf_counter()
            calls = [self._stamp(BETWEEN_GRAPHS), *[self._stamp(EMPTY)] * N_EMPTY]
            for call in self._device.calls_of[graph]:
                calls += [call, self._stamp(_label(call))]
            self._copies[graph] = self._device.capture(calls)
            self._capture_seconds += time.perf_counter() - started
        self._replays[graph] += 1
        return self._copies[graph]

    def fill(self, profile: GpuProfile, elapsed: float) -> None:
        totals = np.empty(MAX_TOTALS, np.uint64)
        self._device.download(totals, self._totals)
        seconds = {label: 1e-9 * int(totals[place]) for label, place in self._places.items()}
        for graph, replays in self._replays.items():
            for call in self._device.calls_of[graph]:
                profile.launches[_label(call)] += replays
                profile.nbytes[_label(call)] += replays * sum(panels.nbytes for panels in _read_whole(call))
        for label, count in profile.launches.items():
            per_stamp = seconds[EMPTY] / (N_EMPTY * self._replays.total())
            profile.seconds[label] = max(0.0, seconds[label] - count * per_stamp)
        in_graphs = sum(seconds.get(label, 0.0) for label in (EMPTY, *profile.launches))
        profile.seconds["host and copies"] = max(0.0, elapsed - self._capture_seconds - in_graphs)

    def _stamp(self, label: str) -> Call:
        place = self._places.setdefault(label, len(self._places))
        assert place < MAX_TOTALS
        last, total = (DeviceBuffer(memory=self._totals.at(8 * index)) for index in (0, place))
        return as_call([Launch(STAMP, 1, 32, last=last, total=total)])


def _label(call: Call) -> str:
    tensors = [one.tensor for launch in call.launches for one in launch.buffers if isinstance(one, Panels)]
    return kernel_label(call.kernel.name, tensors)


def _read_whole(call: Call) -> list[Panels]:
    """Of a stack of experts, only the device knows how much is read."""
    products = [launch for launch in call.launches if "n_out" in launch.fields]
    matrices = [one for launch in products for one in launch.buffers if isinstance(one, Panels)]
    return [panels for panels in matrices if len(panels.tensor.shape) == 2]
