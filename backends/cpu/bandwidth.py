"""How fast the threads can read memory, which is the limit for decoding one sequence."""

import itertools
import time

import numpy as np

from refllm.backends.cpu.backend import CpuBackend
from refllm.backends.cpu.calls import kernel
from refllm.backends.cpu.executable import Executable, Launch
from refllm.backends.cpu.kernels.matmul import PREFETCH_DISTANCE
from refllm.backends.cpu.simd import LANES, load, prefetch, store, zeros
from refllm.backends.memory import lazy_zeros
from refllm.backends.recording import TapeTensor
from refllm.machine import usable_memory

ITEM_FLOATS = 1 << 16
STEP_BYTES = 2 * 4 * LANES  # two vectors
MIN_BYTES = 32 << 20  # or starting the threads would show
MAX_BYTES = 1 << 30  # far more than any CPU cache


@kernel(writes=["out"])
def add_up(item: int, thread: int, data: np.ndarray, ahead: int, out: np.ndarray) -> None:
    """`data` is [items, streams, floats]. Some cores read several streams faster than one."""
    total = zeros(1)
    for i in range(0, data.shape[2], 2 * LANES):
        for stream in range(data.shape[1]):
            floats = data[item, stream]
            if ahead:
                prefetch(floats, i + ahead, STEP_BYTES)
            total += load(floats, i) + load(floats, i + LANES)
    store(out[item], 0, total)


def read_bandwidth(threads: int | None = None, sweeps: int = 4, nbytes: int = MAX_BYTES) -> float:
    """Bytes per second in the fastest sweep, over several ways to read: a ceiling for any kernel.

    A small model stays partly in the CPU's cache. With its size as `nbytes`, the sweeps get the same help.
    """
    n_items = min(max(nbytes, MIN_BYTES), MAX_BYTES, usable_memory() // 8) // (4 * ITEM_FLOATS)
    data = lazy_zeros((n_items, ITEM_FLOATS), np.float32, huge_pages=True)
    data.fill(1)  # untouched pages all share one page of zeros
    seconds = []
    with CpuBackend(threads) as backend:
        out = backend.new(n_items, LANES)
        for n_streams, ahead in itertools.product((1, 4), (0, PREFETCH_DISTANCE // 4)):
            streams = TapeTensor.holding(data.reshape(n_items, n_streams, -1))
            executable = Executable([Launch(add_up, (streams, ahead // n_streams, out), n_items)])
            for _ in range(sweeps):
                started = time.perf_counter()
                backend.pool.run(executable.bind())
                seconds.append(time.perf_counter() - started)
    return data.nbytes / min(seconds)
