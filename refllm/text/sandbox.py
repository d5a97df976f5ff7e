"""Render an untrusted chat template: it came with a model file, which anyone may have written.

Jinja's sandbox keeps a template away from Python's internals, but not from looping for ever or asking for a
terabyte, and no thread can be stopped in the middle of that. A process can. So all templates run in one
small child process, `jinja_worker`, which starts on first use and ends when we do.
"""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from refllm.errors import ChatTemplateError, InvalidInputError

MAX_SECONDS = 10.0
MAX_MEMORY = 512 * 2**20


class LimitError(ChatTemplateError):
    """The template ran out of time or memory."""


class _Worker:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: bytes) -> bytes:
        """The reply, or nothing if the worker broke a limit."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.stop()
                self._process = _start()
            process = self._process
            done = threading.Event()
            reply = b""
            assert process.stdin and process.stdout
            threading.Thread(target=_watch_memory, args=(process.pid, done), daemon=True).start()
            try:
                with contextlib.suppress(OSError):  # it died while we were writing
                    process.stdin.write(request + b"\n")
                    process.stdin.flush()
                    reply = process.stdout.readline()
            finally:
                done.set()
                if not reply.endswith(b"\n"):  # on Ctrl+C too, or the next caller would get this reply
                    reply = b""
                    self.stop()
            return reply

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(OSError), process:
                process.kill()


def _start() -> "subprocess.Popen[bytes]":
    process = subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("jinja_worker.py")],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    if not (process.stdout and process.stdout.readline()):
        process.communicate()
        raise ChatTemplateError(f"cannot render chat templates: {sys.executable} could not start with jinja2")
    return process


def _watch_memory(pid: int, done: threading.Event) -> None:
    """Polled, because only Linux enforces a memory limit on a process."""
    while not done.wait(0.01):
        import psutil

        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if os.name == "nt":  # in a virtual environment, python.exe only launches the real one
                process = (process.children() or [process])[0]
            if process.memory_info().rss > MAX_MEMORY:
                process.kill()


_worker = _Worker()
atexit.register(_worker.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_worker.reset)


def render(source: str, variables: dict[str, Any]) -> str:
    try:
        request = json.dumps([source, variables, MAX_SECONDS]).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"a chat template takes only JSON data: {error}") from None
    line = _worker.ask(request)
    if not line:
        raise LimitError(
            f"the chat template was stopped: its limits are {MAX_SECONDS:g} s and {MAX_MEMORY >> 20} MiB"
        )
    reply = json.loads(line)
    if "error" in reply:
        raise ChatTemplateError("the chat template " + " ".join(reply["error"].split()))
    return reply["text"]
