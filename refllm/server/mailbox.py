"""Carry results from the engine's thread to the event loop, without slowing the engine down.

Waking the loop for each token would take the GIL just when the engine wants to start its next step. So while
tokens keep coming the loop polls on a timer, which mostly fires while a kernel runs with the GIL released.
"""

import asyncio
import contextlib
from collections import deque
from typing import Any

INTERVAL_S = 0.06  # still smooth to read; each poll costs about 0.8 ms of CPU time


class Mailbox:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._pending: deque[tuple[asyncio.Queue[Any], Any]] = deque()
        self._polling = False

    def post(self, queue: asyncio.Queue[Any], item: Any, urgent: bool = False) -> None:
        """From any thread. Items arrive in order."""
        self._pending.append((queue, item))
        with contextlib.suppress(RuntimeError):  # the loop has closed
            if not self._polling:
                self._polling = True
                self._loop.call_soon_threadsafe(self._poll)
            elif urgent:
                self._loop.call_soon_threadsafe(self._deliver)

    def _poll(self) -> None:
        if not self._pending:
            self._polling = False
            self._deliver()  # another thread may have posted between the two lines above
            return
        self._deliver()
        self._loop.call_later(INTERVAL_S, self._poll)

    def _deliver(self) -> None:
        while self._pending:
            queue, item = self._pending.popleft()
            queue.put_nowait(item)
