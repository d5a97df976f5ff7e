"""Carry results from the engine's thread to the event loop, without slowing the engine down.

To wake the loop is to hand it the GIL just when the engine wants to start its next step. So while tokens keep
coming the loop is not woken: it looks in on a timer, which mostly fires while the engine is inside a kernel.
"""

import asyncio
import contextlib
from collections import deque
from typing import Any

INTERVAL_S = 0.06  # still smooth to read; each look costs about 0.8 ms of a core, whose caches are cold


class Mailbox:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._letters: deque[tuple[asyncio.Queue[Any], Any]] = deque()
        self._looking = False

    def post(self, queue: asyncio.Queue[Any], item: Any, urgent: bool = False) -> None:
        """From any thread. Items arrive in order."""
        self._letters.append((queue, item))
        with contextlib.suppress(RuntimeError):  # the loop has closed
            if not self._looking:
                self._looking = True
                self._loop.call_soon_threadsafe(self._look)
            elif urgent:
                self._loop.call_soon_threadsafe(self._deliver)

    def _look(self) -> None:
        if not self._letters:
            self._looking = False
            self._deliver()  # what was posted between the two lines above
            return
        self._deliver()
        self._loop.call_later(INTERVAL_S, self._look)

    def _deliver(self) -> None:
        while self._letters:
            queue, item = self._letters.popleft()
            queue.put_nowait(item)
