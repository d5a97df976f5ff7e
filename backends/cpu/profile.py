"""Where the time goes. A thread notes every millisecond which stage runs, so kernels need no timers."""

import threading
import time
from collections import Counter, defaultdict
from typing import Self

import numpy as np

from refllm.backends.cpu.pool import Job, Pool
from refllm.backends.cpu.replay import ITEMS

INTERVAL = 0.001


class Profile:
    """After the `with` block: seconds, and bytes of weights read, by op."""

    def __init__(self, pool: Pool) -> None:
        self.seconds: dict[str, float] = {}
        self.nbytes: defaultdict[str, int] = defaultdict(int)
        self._pool, self._hits, self._in_kernels = pool, Counter[str](), 0.0
        self._items: dict[int, tuple[Job, np.ndarray]] = {}  # for each tape, the items run in each stage
        self._stop = threading.Event()
        self._sampler = threading.Thread(target=self._sample)

    def __enter__(self) -> Self:
        self._pool.on_finish, self._started = self._count, time.perf_counter()
        self._sampler.start()
        return self

    def __exit__(self, *exception: object) -> None:
        elapsed = time.perf_counter() - self._started
        self._pool.on_finish = None
        self._stop.set()
        self._sampler.join()
        self.seconds = {op: self._in_kernels * hits / self._hits.total() for op, hits in self._hits.items()}
        self.seconds["Python"] = elapsed - self._in_kernels
        for job, items in self._items.values():
            for (name, item_bytes), count in zip(job.tape.labels, items.tolist(), strict=True):
                self.nbytes[name] += count * item_bytes

    def _count(self, job: Job, seconds: float) -> None:
        self._in_kernels += seconds
        _, items = self._items.setdefault(id(job.tape), (job, np.zeros(len(job.stages), np.int64)))
        items += job.stages[:, ITEMS]

    def _sample(self) -> None:
        while not self._stop.wait(INTERVAL):
            job, finished = self._pool.progress()
            if job:
                stage = job.stages[:, ITEMS].cumsum().searchsorted(finished, "right")
                self._hits.update(name for name, _ in job.tape.labels[stage : stage + 1])
