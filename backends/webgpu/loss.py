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
from typing import Any

import wgpu

LOST = "device is lost"  # as wgpu's own errors say it

_ABORTED = object()
_this_thread = threading.local()
_idle: list[SimpleQueue] = []  # the inboxes of threads that wait for a call


def guarded(gpu: Any, call: Callable[[], None]) -> None:
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], name="refllm-webgpu", daemon=True).start()
    outcome: SimpleQueue[Any] = SimpleQueue()
    inbox.put((call, outcome))
    error = outcome.get()
    if error is _ABORTED:
        gpu.create_command_encoder().finish()  # if the device is lost, this says so
        raise wgpu.GPUError("wgpu aborted, for the reason that it printed")
    if error:
        raise error


def _serve(inbox: SimpleQueue) -> None:
    """It ends with the first call that fails."""
    try:
        while True:
            call, _this_thread.outcome = inbox.get()
            call()
            del call  # it holds buffers
            _idle.append(inbox)
            _this_thread.outcome.put(None)
    except Exception as error:
        _this_thread.outcome.put(error)


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _on_abort(number: int) -> None:
    if outcome := getattr(_this_thread, "outcome", None):
        outcome.put(_ABORTED)
        threading.Event().wait()
    _libc.signal(number, ctypes.c_void_p(_earlier_handler))  # any other thread's abort goes on
    signal.raise_signal(number)


if sys.platform != "win32":
    _libc = ctypes.CDLL(None)
    _libc.signal.restype = ctypes.c_void_p
    _earlier_handler = _libc.signal(signal.SIGABRT, _on_abort)  # Python's own handlers would run too late
