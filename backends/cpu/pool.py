"""The thread pool. The caller is thread 0; the others sleep when there is nothing to do."""

import ctypes
import itertools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numba import types

from refllm.backends.cpu import replay
from refllm.backends.memory import lazy_zeros
from refllm.errors import BackendError, Cancelled
from refllm.jit import compile_function

_CONTROL = types.int64[::1]
_INT = types.int64


@dataclass(frozen=True)
class Dispatch:
    """One run of an `Executable`."""

    loops: np.ndarray
    calls: np.ndarray  # [calls, 2]: a kernel's address, and that of its argument words
    executable: Any  # with `arrays`, it keeps alive everything that the calls point to
    arrays: object


class ThreadPool:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._numbers = itertools.count(1)
        self.on_finish: Callable[[Dispatch, float], None] | None = None  # given the seconds too
        self._start()

    def _start(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._dispatch: Dispatch | None = None
        self._control = control = lazy_zeros((replay.CONTROL_WORDS,), np.int64)
        control[replay.THREADS] = self.threads
        control[replay.YIELD] = _yield_address()
        self._wakeups = wakeups = [threading.Event() for _ in range(1, self.threads)]
        workers = [
            threading.Thread(target=_serve, args=(control, i, wakeup), name=f"refllm-{i}", daemon=True)
            for i, wakeup in enumerate(wakeups, 1)
        ]
        for worker in workers:
            worker.start()
        self._shut_down = weakref.finalize(self, _shut_down, control, wakeups, workers, self._process)

    def run(self, dispatch: Dispatch, loops_at_a_time: int = 64) -> None:
        """The caller returns to Python every few parallel loops, which is when Ctrl+C is noticed."""
        if not self._shut_down.alive:
            raise BackendError("the cpu backend has been closed")
        if self._process != os.getpid():  # a fork keeps the memory, but none of the threads
            self._start()
        run_as_caller, close, _ = compiled_replay()
        with self._lock:
            control = self._control
            n_loops = len(dispatch.loops)
            number = next(self._numbers)
            if self._dispatch:  # a second Ctrl+C cut the last run's clean-up short
                close(control)
            self._dispatch = dispatch
            started = time.perf_counter()
            self._claims = np.zeros((self.threads, n_loops + replay.CLAIM_PADDING), np.int64)
            control[replay.LOOPS] = dispatch.loops.ctypes.data
            control[replay.N_LOOPS] = n_loops
            control[replay.CALLS] = dispatch.calls.ctypes.data
            control[replay.CLAIMS] = self._claims.ctypes.data
            control[replay.FINISHED] = control[replay.RELEASED] = 0
            total = int(dispatch.loops[-1, replay.PHASE_END])
            try:
                for wakeup in self._wakeups:
                    if not wakeup.is_set():
                        wakeup.set()
                for first in range(0, n_loops, loops_at_a_time):
                    last = min(first + loops_at_a_time, n_loops)
                    if not run_as_caller(control, number, first, last, total):
                        raise Cancelled("the step was cancelled")
            finally:
                close(control)
                self._dispatch = None
                control[replay.N_LOOPS] = 0
        if self.on_finish:
            self.on_finish(dispatch, time.perf_counter() - started)

    def progress(self) -> tuple[Dispatch | None, int]:
        """The running dispatch, and how many of its items are finished."""
        return self._dispatch, int(self._control[replay.FINISHED])

    def cancel(self) -> None:
        self._control[replay.DISPATCH] = replay.CLOSED

    def close(self) -> None:
        self.cancel()
        with self._lock:
            self._shut_down()


@cache
def compiled_replay() -> tuple[Callable[..., Any], ...]:
    return (
        compile_function(replay.run_as_caller, (_CONTROL, _INT, _INT, _INT, _INT), allocates=False),
        compile_function(replay.close, (_CONTROL,), allocates=False),
        compile_function(replay.run_as_worker, (_CONTROL, _INT), allocates=False),
    )


def _serve(control: np.ndarray, thread: int, wakeup: threading.Event) -> None:
    while wakeup.wait() and not control[replay.QUIT]:
        *_, run_as_worker = compiled_replay()
        run_as_worker(control, thread)
        wakeup.clear()
        if control[replay.N_LOOPS] or control[replay.QUIT]:  # it may have been set just before the clear
            wakeup.set()


def _shut_down(
    control: np.ndarray, wakeups: list[threading.Event], workers: list[threading.Thread], process: int
) -> None:
    if process != os.getpid():
        return
    control[replay.QUIT] = True
    control[replay.DISPATCH] = replay.CLOSED
    for wakeup in wakeups:
        wakeup.set()
    for worker in workers:
        if worker is not threading.current_thread():  # the garbage collector runs on any thread
            worker.join()


def _yield_address() -> int:
    """The system call that offers a core to another thread."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
