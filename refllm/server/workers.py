"""Threads for work that must stay off the event loop: parsing, templates, tokenizing, grammar compilation.

Costly requests share one thread, so they can neither delay the start of a plain request nor take more than
one core from the engine. The threads are daemons, unlike a ThreadPoolExecutor's, so SIGTERM need not wait.
"""

import asyncio
import itertools
import math
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from queue import PriorityQueue
from typing import Any, TypeVar

from refllm.server.settings import SMALL_BODY_BYTES

T = TypeVar("T")
InThread = Callable[[Callable[[], Any]], Awaitable[Any]]

# A request queues as if it had come this much later for each byte. So small ones overtake large ones, but
# only those that have not waited long.
_DELAY_S_PER_BYTE = 20 / 2**20
_CPU_SHARE = 0.5  # of the time, for a thread that rests
_BURST_S = 0.2  # it may get this far ahead of that share


class WorkQueue:
    """A thread pool with a priority queue. Work is dropped if its caller is cancelled before it starts."""

    def __init__(self, n_threads: int, rests: bool = False) -> None:
        self._queue: PriorityQueue[tuple[float, int, Callable[[], None] | None]] = PriorityQueue()
        self._numbers = itertools.count()
        self._n_threads = n_threads
        self._rests = rests
        for _ in range(n_threads):
            threading.Thread(target=self._serve, name="refllm-http", daemon=True).start()

    async def run(self, work: Callable[[], T], delay_s: float = 0.0) -> T:
        future: Future[T] = Future()
        self._queue.put((time.monotonic() + delay_s, next(self._numbers), partial(_complete, future, work)))
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        for _ in range(self._n_threads):
            self._queue.put((-math.inf, next(self._numbers), None))

    def _serve(self) -> None:
        paid_until = 0.0  # a leaky bucket, so that many short pieces of work count as much as a long one
        while work := self._queue.get()[2]:
            paid_until = max(paid_until, time.monotonic())
            started = time.thread_time()
            work()
            del work  # or an idle thread would keep the last request, and its model, in memory
            if self._rests:  # the engine needs the GIL too
                paid_until += (time.thread_time() - started) / _CPU_SHARE
                time.sleep(max(0.0, paid_until - time.monotonic() - _BURST_S))


def _complete(future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:  # a panic in a Rust library is not an Exception
            future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))


class Workers:
    def __init__(self) -> None:
        self._plain = WorkQueue(3)
        self._costly = WorkQueue(1, rests=True)

    def for_request(self, n_bytes: int, costly: bool = False) -> InThread:
        if costly or n_bytes > SMALL_BODY_BYTES:
            return partial(self._costly.run, delay_s=n_bytes * _DELAY_S_PER_BYTE)
        return self._plain.run

    def close(self) -> None:
        self._plain.close()
        self._costly.close()
