"""Cooperative cancellation. A thread cannot be stopped from outside, so long work asks whether to go on.

The server runs each request's templates, tokenizing and grammars inside a `CancelScope`, and their loops
call `check`. Outside a scope, as in the library, `check` does nothing.
"""

import math
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from refllm.errors import Cancelled, InvalidInputError

T = TypeVar("T")


class CancelScope:
    """One request's work in other threads. Any thread may set `cancelled`."""

    def __init__(self) -> None:
        self.cancelled = False
        self._max_seconds = math.inf
        self._deadline = math.inf  # on the CPU clock of the thread that runs the work

    def run(self, max_seconds: float, work: Callable[..., T], *args: Any) -> T:
        self._max_seconds = max_seconds
        self._deadline = time.thread_time() + max_seconds
        previous = _current.set(self)
        try:
            return work(*args)
        finally:
            _current.reset(previous)

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled
        if time.thread_time() > self._deadline:
            raise InvalidInputError(
                f"preparing this request takes over {self._max_seconds:g} s; "
                "ask for fewer prompts or choices, or use a simpler grammar"
            )


_current: ContextVar[CancelScope | None] = ContextVar("cancel_scope", default=None)


def current_scope() -> CancelScope | None:
    return _current.get()


def check() -> None:
    """Raises if this thread's work has been cancelled, or is out of time."""
    if scope := _current.get():
        scope.check()
