"""How fast the threads can read memory, which is the limit for decoding one sequence."""

import time
from statistics import median

import numpy as np

from refllm.backends.cpu.backend import CpuBackend
from refllm.backends.cpu.calls import kernel
from refllm.backends.cpu.executable import Launch
from refllm.backends.cpu.kernels.matmul import PREFETCH_DISTANCE
from refllm.backends.cpu.simd import LANES, load, prefetch, store, zeros
from refllm.backends.memory import lazy_zeros
from refllm.backends.recording import TapeTensor
from refllm.machine import usable_memory

ITEM_FLOATS = 1 << 16
VECTOR_BYTES = 4 * LANES


@kernel(writes=["out"])
def add_up(item: int, thread: int, data: np.ndarray, ahead: int, out: np.ndarray) -> None:
    total = zeros(1)
    for i in range(0, data.shape[1], LANES):
        prefetch(data[item], i + ahead, VECTOR_BYTES)
        total += load(data[item], i)
    store(out[item], 0, total)


def read_bandwidth(threads: int | None = None, sweeps: int = 7) -> float:
    """Bytes per second: the median sweep over a gigabyte, the better of prefetching or not."""
    n_items = min(1 << 30, usable_memory() // 8) // (4 * ITEM_FLOATS)
    data = lazy_zeros((n_items, ITEM_FLOATS), np.float32, huge_pages=True)
    data.fill(1)  # untouched pages all share one page of zeros
    seconds: dict[int, list[float]] = {0: [], PREFETCH_DISTANCE // 4: []}
    with CpuBackend(threads) as backend:
        out = backend.new(n_items, LANES)
        for ahead in [*seconds] * sweeps:
            started = time.perf_counter()
            backend.launch(Launch(add_up, (TapeTensor.holding(data), ahead, out), n_items))
            seconds[ahead].append(time.perf_counter() - started)
    return data.nbytes / min(map(median, seconds.values()))
