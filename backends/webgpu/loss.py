"""Survive a lost device, as after a driver's reset.

If wgpu meets one while it submits or waits, it aborts the process. So those calls get a thread of their own.
If that thread aborts, the signal's handler parks it for good, and the caller gets an exception. On Windows an
abort sends no signal, and the process still ends.
"""

import ctypes
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future

import wgpu

_this_thread = threading.local()


def guarded(call: Callable[[], None]) -> None:
    outcome: Future[None] = Future()

    def work() -> None:
        _this_thread.outcome = outcome
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, name="refllm-webgpu", daemon=True).start()
    outcome.result()


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _on_abort(_: int) -> None:
    """For any other thread it returns, and the abort goes on."""
    if outcome := getattr(_this_thread, "outcome", None):
        outcome.set_exception(wgpu.GPUError("device is lost"))
        threading.Event().wait()


if sys.platform != "win32":
    ctypes.CDLL(None).signal(signal.SIGABRT, _on_abort)  # Python's own handlers would run too late
