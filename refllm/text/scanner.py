"""Read text that is still arriving, as if it were all there.

Each method is a generator that yields when it must see more. A parser built from them with `yield from` reads
like one for a whole string, and gives the same result however the text was cut into pieces. Every look-ahead
is bounded, so the time is linear in the text.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

from refllm.text import markup
from refllm.text.stream import start_of_partial

T = TypeVar("T")
Waits = Generator[None, None, T]

MAX_LOOK_AHEAD = 256  # characters of white space, or of a name or header
_KEPT = 8192  # characters behind the position, to step back into


class Scanner:
    """Positions count from the start of the whole text, of which only the end is kept."""

    def __init__(self) -> None:
        self.position = 0
        self.ended = False
        self.pinned: int | None = None  # the text from here on is kept, however long
        self._text = ""
        self._n_dropped = 0

    @property
    def length(self) -> int:
        return self._n_dropped + len(self._text)

    def append(self, text: str) -> None:
        n_spare = (self.position if self.pinned is None else self.pinned) - _KEPT - self._n_dropped
        if n_spare > _KEPT:
            self._text = self._text[n_spare:]
            self._n_dropped += n_spare
        self._text += text

    def between(self, start: int, end: int) -> str:
        return self._text[max(0, start - self._n_dropped) : end - self._n_dropped]

    def since(self, start: int) -> str:
        return self.between(start, self.position)

    def peek(self) -> Waits[str]:
        """The next character, or "" at the end."""
        while self.position == self.length and not self.ended:
            yield
        return self.between(self.position, self.position + 1)

    def take(self, count: int) -> Waits[str]:
        while self.position + count > self.length and not self.ended:
            yield
        text = self.between(self.position, self.position + count)
        self.position += len(text)
        return text

    def run(self, character: str, most: int = MAX_LOOK_AHEAD) -> Waits[str]:
        """Step over characters of a regular expression's class."""
        start = self.position
        while self.position - start < most and re.match(character, (yield from self.peek())):
            self.position += 1
        return self.since(start)

    def skip_spaces(self) -> Waits[None]:
        while (yield from self.run(r"\s")):
            pass

    def exactly(self, text: str) -> Waits[bool]:
        """Step over the text, if that is what comes next. Otherwise stay."""
        while (next_text := self.between(self.position, self.position + len(text))) != text:
            if self.ended or not text.startswith(next_text):
                return False
            yield
        self.position += len(text)
        return True

    def accept(self, fixed: str) -> Waits[bool]:
        """As `exactly`, for markup, which may have any white space before each of its chunks."""
        start = self.position
        for chunk in markup.chunks(fixed):
            yield from self.run(r"\s")
            if not (yield from self.exactly(chunk)):
                self.position = start
                return False
        if markup.needs_space_after(fixed) and not (yield from self.run(r"\s", 1)):
            self.position = start
            return False
        return True

    def accept_any_of(self, fixed: str) -> Waits[None]:
        """Step over as much of some closing markup as the model cared to write."""
        for chunk in markup.chunks(fixed):
            yield from self.accept(chunk)

    def sees(self, *options: str) -> Waits[bool]:
        """Whether one of these pieces of markup comes next."""
        start = self.position
        for fixed in options:
            if (yield from self.accept(fixed)):
                self.position = start
                return True
        return False

    def until(self, marker: str) -> Waits[str | None]:
        """Step up to the marker, and return the text before it. None, and no step, if it is not near."""
        start = self.position
        while (at := self.between(start, start + MAX_LOOK_AHEAD).find(marker)) < 0:
            if self.ended or self.length >= start + MAX_LOOK_AHEAD:
                return None
            yield
        self.position += at
        return self.since(start)

    def pass_on(self, emit: Callable[[str], None], *markers: str) -> Waits[str]:
        """Hand text over as it comes, up to the first of the markers. Returns that, or "" at the end."""
        while True:
            start = self.position - self._n_dropped
            found = _any_of(markers).search(self._text, start) if markers else None
            end = found.start() if found else len(self._text)
            if not self.ended:  # a marker that is not complete yet may start earlier
                tail = max(start, len(self._text) - max(map(len, markers), default=0))
                unfinished = [marker for marker in markers if not found or marker != found[0]]
                partial = tail + start_of_partial(self._text[tail:], unfinished)
                if partial < end:
                    found = None
                    end = partial
            self.position += end - start
            if end > start:
                emit(self._text[start:end])
            if found or self.ended:
                return found[0] if found else ""
            yield


@lru_cache(maxsize=256)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Of two that start at one place the shorter wins, since it is complete first."""
    return re.compile("|".join(map(re.escape, sorted(markers, key=len))))
