"""Run checks in other processes. A GPU's fault lasts as long as its process, and a driver may crash."""

import multiprocessing
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

from refllm.tools.doctor import Finding

EXIT_SECONDS = 5  # that a process gets to end by itself


class Check(NamedTuple):
    name: str
    run: Callable[[], Iterable[Finding]]  # it is pickled


class Limits:
    """When every check must have ended, and how long any one may take."""

    def __init__(self, seconds: float, seconds_for_each: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._seconds_for_each = seconds_for_each
        self.interrupted = False

    def next_deadline(self) -> float:
        return min(self._deadline, time.monotonic() + self._seconds_for_each)

    def has_passed(self, deadline: float) -> bool:
        return self.interrupted or time.monotonic() >= deadline


def run_isolated(checks: Sequence[Check], limits: Limits) -> Iterator[list[Finding] | None]:
    """Each check's findings, or None if there was no time to start it.

    They share a process until one raises, crashes or overruns. The next then gets a new one.
    """
    waiting = list(checks)
    while waiting and not limits.has_passed(limits.next_deadline()):
        context = multiprocessing.get_context("spawn")
        reader, writer = context.Pipe(duplex=False)
        process = context.Process(target=_serve, args=(waiting, writer), daemon=True)
        process.start()
        writer.close()
        try:
            sound = True
            while waiting and sound:
                findings, sound = _receive(waiting.pop(0), reader, process, limits)
                yield findings
            process.join(EXIT_SECONDS)
        finally:
            process.kill()
            process.join(EXIT_SECONDS)  # a hung driver can outlast even that
            reader.close()
    yield from [None] * len(waiting)


def _receive(
    check: Check, reader: Connection, process: multiprocessing.process.BaseProcess, limits: Limits
) -> tuple[list[Finding], bool]:
    """One check's findings, and whether its process can go on."""
    started = time.monotonic()
    deadline = limits.next_deadline()
    findings: list[Finding] = []
    try:
        while not limits.has_passed(deadline):
            if not reader.poll(0.1):
                continue
            if isinstance(message := reader.recv(), bool):
                return findings, message
            findings.append(message)
        process.kill()
        problem = f"stopped after {time.monotonic() - started:.0f} s"
    except (EOFError, OSError):
        process.join(EXIT_SECONDS)
        code = process.exitcode or 0
        problem = f"the process died: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}"
    return [*findings, Finding(check.name, problem, healthy=False)], False


def _serve(checks: Sequence[Check], writer: Connection) -> None:
    """It sends a check's findings, and then whether it will go on."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    for check in checks:
        try:
            for finding in check.run():
                writer.send(Finding(check.name, finding.text, finding.healthy))
        except Exception as error:
            writer.send(Finding(check.name, f"raised {type(error).__name__}: {error}", healthy=False))
            writer.send(False)
            return
        writer.send(True)
