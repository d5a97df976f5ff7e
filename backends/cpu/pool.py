"""The threads that replay tapes. The caller is thread 0; the others sleep when there is nothing to do."""

import ctypes
import itertools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import types

from refllm.backends.cpu import replay
from refllm.backends.memory import lazy_zeros
from refllm.errors import BackendError, Cancelled
from refllm.jit import compile_function

_CONTROL, _INT = types.int64[::1], types.int64


@dataclass(frozen=True)
class Job:
    stages: np.ndarray
    calls: np.ndarray  # [calls, 2]: a kernel's address, and that of its words
    tape: Any  # with `inputs`, it keeps alive everything that the calls point to
    inputs: object


class Pool:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._lead = compile_function(replay.lead, (_CONTROL, _INT, _INT, _INT, _INT))
        self._close = compile_function(replay.close, (_CONTROL,))
        self._numbers = itertools.count(1)
        self.on_finish: Callable[[Job, float], None] | None = None  # given the seconds too
        self._start()

    def _start(self) -> None:
        self._process, self._lock = os.getpid(), threading.Lock()
        self._job: Job | None = None
        self._control = control = lazy_zeros((replay.CONTROL_WORDS,), np.int64)
        control[replay.THREADS], control[replay.YIELD] = self.threads, _yield_address()
        self._alarms = alarms = [threading.Event() for _ in range(1, self.threads)]
        follow = compile_function(replay.follow, (_CONTROL, _INT))
        workers = [
            threading.Thread(
                target=_serve, args=(follow, control, me, alarm), name=f"refllm-{me}", daemon=True
            )
            for me, alarm in enumerate(alarms, 1)
        ]
        for worker in workers:
            worker.start()
        self._dismiss = weakref.finalize(self, _dismiss, control, alarms, workers, self._process)

    def run(self, job: Job, stages_at_a_time: int = 64) -> None:
        """Replay a tape. The caller returns to Python every few stages, which is when Ctrl+C is noticed."""
        if not self._dismiss.alive:
            raise BackendError("the cpu backend has been closed")
        if self._process != os.getpid():  # a fork keeps the memory, but none of the threads
            self._start()
        with self._lock:
            control, n_stages, number = self._control, len(job.stages), next(self._numbers)
            if self._job:  # a second Ctrl+C cut the last run's clean-up short
                self._close(control)
            self._job, started = job, time.perf_counter()
            self._claims = np.zeros((self.threads, n_stages + replay.CLAIM_PADDING), np.int64)
            control[replay.STAGES], control[replay.N_STAGES] = job.stages.ctypes.data, n_stages
            control[replay.CALLS], control[replay.CLAIMS] = job.calls.ctypes.data, self._claims.ctypes.data
            control[replay.FINISHED], total = 0, int(job.stages[:, replay.ITEMS].sum())
            try:
                for alarm in self._alarms:
                    if not alarm.is_set():
                        alarm.set()
                for first in range(0, n_stages, stages_at_a_time):
                    if not self._lead(control, number, first, min(first + stages_at_a_time, n_stages), total):
                        raise Cancelled("the step was cancelled")
            finally:
                self._close(control)
                self._job, control[replay.N_STAGES] = None, 0
        if self.on_finish:
            self.on_finish(job, time.perf_counter() - started)

    def progress(self) -> tuple[Job | None, int]:
        """The running job, and how many of its items are finished."""
        return self._job, int(self._control[replay.FINISHED])

    def cancel(self) -> None:
        self._control[replay.JOB] = replay.CLOSED

    def close(self) -> None:
        self.cancel()
        with self._lock:
            self._dismiss()


def _serve(
    follow: Callable[[np.ndarray, int], None], control: np.ndarray, me: int, alarm: threading.Event
) -> None:
    while alarm.wait() and not control[replay.QUIT]:
        follow(control, me)
        alarm.clear()
        if control[replay.N_STAGES] or control[replay.QUIT]:  # it may have rung just before the clear
            alarm.set()


def _dismiss(
    control: np.ndarray, alarms: list[threading.Event], workers: list[threading.Thread], process: int
) -> None:
    if process != os.getpid():
        return
    control[replay.QUIT], control[replay.JOB] = True, replay.CLOSED
    for alarm in alarms:
        alarm.set()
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
