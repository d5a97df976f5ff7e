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
from queue import SimpleQueue

import wgpu

_this_thread = threading.local()
_idle: list[SimpleQueue] = []  # the inboxes of threads that wait for a call


def guarded(call: Callable[[], None]) -> None:
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], name="refllm-webgpu", daemon=True).start()
    outcome: SimpleQueue[Exception | None] = SimpleQueue()
    inbox.put((call, outcome))
    if error := outcome.get():
        raise error
    _idle.append(inbox)


def _serve(inbox: SimpleQueue) -> None:
    """It ends with the first call that fails."""
    try:
        while True:
            call, _this_thread.outcome = inbox.get()
            call()
            del call  # it holds buffers
            _this_thread.outcome.put(None)
    except Exception as error:
        _this_thread.outcome.put(error)


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _on_abort(_: int) -> None:
    """For any other thread it returns, and the abort goes on."""
    if outcome := getattr(_this_thread, "outcome", None):
        outcome.put(wgpu.GPUError("device is lost"))
        threading.Event().wait()


if sys.platform != "win32":
    ctypes.CDLL(None).signal(signal.SIGABRT, _on_abort)  # Python's own handlers would run too late
