"""Pick each row's largest logits on the GPU, for `DeviceRow`."""

from collections.abc import Callable

import numpy as np

from refllm.backends.cuda.compiler import Kernel, KernelSource
from refllm.backends.cuda.device import Device, Handle
from refllm.backends.cuda.launch import ALIGNMENT, DeviceBuffer, Launch, as_call
from refllm.backends.gpu_program import DeviceRow
from refllm.backends.recording import ceil_div, round_up

THREADS = 512
EACH = 16  # logits in a thread's registers
TOP_K = Kernel(KernelSource.of("kernels/top_k.cu", THREADS=THREADS, EACH=EACH), "top_k")
MAX_K = 512


class TopK:
    """A graph for the logits [rows, width] at one address. It is queued while the pass runs."""

    def __init__(self, device: Device, logits: Handle, rows: int, width: int, k: int) -> None:
        assert 0 < k <= min(width, MAX_K)
        self._device = device
        self._shape = 2, rows, k
        self._blocks: list[Handle] = []
        calls = []
        source = {"x": DeviceBuffer(memory=logits)}
        parts = 0
        while parts != 1:
            parts = ceil_div(width, THREADS * EACH)
            part_width = round_up(ceil_div(width, parts), 8)
            half = 4 * round_up(rows * parts * k, ALIGNMENT if parts > 1 else 1)
            self._blocks.append(block := device.allocate(2 * half, "the likeliest tokens"))
            ids = DeviceBuffer(memory=block)
            values = DeviceBuffer(memory=block.at(half))
            sizes = {"width": width, "parts": parts, "part_width": part_width, "k": k}
            threads = 32 * ceil_div(part_width, 32 * EACH)
            launch = Launch(TOP_K, rows * parts, threads, out=values, out_ids=ids, **source, **sizes)
            calls.append(as_call([launch]))
            source = {"x": values, "ids": ids}
            width = parts * k
        self._graph = device.capture(calls)
        self._pinned = device.allocate_pinned(2 * half)

    def start(self) -> None:
        self._device.replay(self._graph)
        self._device.start_download(self._pinned, self._blocks[-1], len(self._pinned.bytes))

    def wait(self, downloads: list[Callable[[], np.ndarray]]) -> list[DeviceRow]:
        """The first rows, given a function for each that downloads all of it."""
        result = bytearray(len(self._pinned.bytes))
        ids, logits = np.frombuffer(result, np.int32).reshape(self._shape)
        rows = list(map(DeviceRow, ids, logits.view(np.float32), downloads))  # made while the GPU works
        self._device.synchronize()
        result[:] = self._pinned.bytes
        return rows
