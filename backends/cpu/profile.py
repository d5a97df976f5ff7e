"""A sampling profiler: a thread notes every millisecond which loop runs, so kernels need no timers."""

import threading
import time
from collections import Counter, defaultdict
from typing import Any, Self

import numpy as np

from refllm.backends.cpu.pool import Dispatch, ThreadPool
from refllm.backends.cpu.replay import ITEMS

INTERVAL = 0.001


class Profile:
    """After the `with` block: seconds, and bytes of weights read, by op."""

    def __init__(self, pool: ThreadPool) -> None:
        self.seconds: dict[str, float] = {}
        self.nbytes: defaultdict[str, int] = defaultdict(int)
        self._pool = pool
        self._hits = Counter[str]()
        self._in_kernels = 0.0
        self._items: dict[Any, np.ndarray] = {}  # for each executable, the items run in each loop
        self._stop = threading.Event()
        self._sampler = threading.Thread(target=self._sample)

    def __enter__(self) -> Self:
        self._pool.on_finish = self._count
        self._started = time.perf_counter()
        self._sampler.start()
        return self

    def __exit__(self, *exception: object) -> None:
        elapsed = time.perf_counter() - self._started
        self._pool.on_finish = None
        self._stop.set()
        self._sampler.join()
        self.seconds = {op: self._in_kernels * hits / self._hits.total() for op, hits in self._hits.items()}
        self.seconds["Python"] = elapsed - self._in_kernels
        for executable, items in self._items.items():
            for (name, item_bytes), count in zip(executable.labels, items.tolist(), strict=True):
                self.nbytes[name] += count * item_bytes

    def _count(self, dispatch: Dispatch, seconds: float) -> None:
        self._in_kernels += seconds
        self._items[dispatch.executable] = self._items.get(dispatch.executable, 0) + dispatch.loops[:, ITEMS]

    def _sample(self) -> None:
        while not self._stop.wait(INTERVAL):
            dispatch, finished = self._pool.progress()
            if dispatch:
                loop = dispatch.loops[:, ITEMS].cumsum().searchsorted(finished, "right")
                self._hits.update(name for name, _ in dispatch.executable.labels[loop : loop + 1])
