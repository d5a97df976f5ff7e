"""Run untrusted work, such as a chat template or a grammar, with limits on its time and memory.

No thread can be stopped while it loops for ever or asks for a terabyte. A process can. So each kind of work
has one small child process, which starts on first use and ends when we do. It prints its process id when it
is ready, and then answers each line of JSON with another.
"""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from refllm import cancellation

_POLL_SECONDS = 0.01


class SandboxError(Exception):
    """The message continues a sentence that starts with the name of the work."""


class Sandbox:
    """`program` is the child's source file, and `library` the package that it needs."""

    _process: "subprocess.Popen[bytes] | None"
    _pid: int | None  # None until it has said that it is ready

    def __init__(self, program: Path, library: str) -> None:
        self._program = program
        self._library = library
        self._reset()
        atexit.register(self.stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def ask(self, request: str, max_seconds: float, max_memory: int) -> Any:
        """The child's answer to a JSON text. It gets `[request, max_seconds]`, and times itself.

        If the caller's `CancelScope` is cancelled meanwhile, the child is killed.
        """
        line = f"[{request}, {max_seconds}]\n".encode()
        with self._lock:
            for _ in range(2):  # a child that something else killed is worth a second try
                cancellation.check()
                process = self._running_process()
                over_memory = threading.Event()
                started = time.perf_counter()  # on Windows, `monotonic` moves in steps of 16 ms
                if reply := self._exchange(process, line, max_memory, over_memory):
                    return json.loads(reply)
                cancellation.check()
                if over_memory.is_set() or time.perf_counter() - started >= max_seconds:
                    raise SandboxError(
                        f"was stopped: its limits are {max_seconds:g} s and {max_memory >> 20} MiB"
                    )
        raise SandboxError(f"ended the process that ran it, twice (exit status {process.returncode})")

    def start(self) -> None:
        """Let the child get ready while the caller does something else."""
        with self._lock:
            self._started_process()

    def stop(self) -> None:
        process = self._process
        self._process = None
        if process is not None:
            with contextlib.suppress(OSError), process:
                process.kill()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._process = None

    def _running_process(self) -> "subprocess.Popen[bytes]":
        process = self._started_process()
        if self._pid is None:
            if not (greeting := process.stdout and process.stdout.readline()):
                self.stop()
                raise SandboxError(f"cannot be used: {sys.executable} could not start with {self._library}")
            self._pid = int(greeting)  # in a virtual environment on Windows, `process` is only a launcher
        return process

    def _started_process(self) -> "subprocess.Popen[bytes]":
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._pid = None
            self._process = subprocess.Popen(
                [sys.executable, "-P", self._program],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # out of Ctrl+C's reach on Windows
            )
        return self._process

    def _exchange(
        self, process: "subprocess.Popen[bytes]", line: bytes, max_memory: int, over_memory: threading.Event
    ) -> bytes:
        """The reply, or nothing if the child died."""
        assert process.stdin and process.stdout and self._pid
        done = threading.Event()
        reply = b""
        arguments = (self._pid, max_memory, cancellation.current_scope(), done, over_memory)
        threading.Thread(target=_watch, args=arguments, daemon=True).start()
        try:
            with contextlib.suppress(OSError):  # it died while we were writing
                process.stdin.write(line)
                process.stdin.flush()
                reply = process.stdout.readline()
        finally:
            done.set()
            if not reply.endswith(b"\n"):  # on Ctrl+C too, or the next caller would get this reply
                reply = b""
                self.stop()
        return reply


def _watch(
    pid: int,
    max_memory: int,
    scope: cancellation.CancelScope | None,
    done: threading.Event,
    over_memory: threading.Event,
) -> None:
    """Kill a child that is too large or no longer wanted. Polled, because only Linux can limit memory."""
    while not done.wait(_POLL_SECONDS):
        import psutil

        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.memory_info().rss > max_memory:
                over_memory.set()
            if over_memory.is_set() or (scope and scope.cancelled):
                process.kill()
