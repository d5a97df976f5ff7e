"""Read text that is still arriving, as if it were all there.

Each method is a generator that yields when it must see more. A parser built from them with `yield from` reads
like one for a whole string, and gives the same result however the text was cut into pieces.
"""

import json
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from refllm.text.stream import start_of_partial

T = TypeVar("T")
Waits = Generator[None, None, T]


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.ended = False

    def skip_spaces(self) -> Waits[None]:
        while (yield from self._has(1)) and self.text[self.position].isspace():
            self.position += 1

    def accept(self, marker: str) -> Waits[bool]:
        """Step over spaces and the marker, if that is what comes next. Otherwise stay."""
        start = self.position
        yield from self.skip_spaces()
        for length in range(1, len(marker) + 1):
            if not (yield from self._has(length)) or not self.text.startswith(marker[:length], self.position):
                self.position = start
                return False
        self.position += len(marker)
        return True

    def until(self, *markers: str) -> Waits[tuple[str, str]]:
        """The text before the first of the markers, and that marker: "" if the text ended first."""
        start = self.position
        marker = yield from self.pass_on(lambda text: None, *markers)
        return self.text[start : self.position - len(marker)], marker

    def pass_on(self, emit: Callable[[str], None], *markers: str) -> Waits[str]:
        """As `until`, but hand the text over as it comes."""
        while True:
            text = self.text[self.position :]
            hits = [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]
            end, marker = min(
                hits, default=(len(text) if self.ended else start_of_partial(text, markers), "")
            )
            emit(text[:end])
            self.position += end + len(marker)
            if marker or self.ended:
                return marker
            yield

    def json(self) -> Waits[Any]:
        """The JSON object or array that comes next. Raises ValueError if there is none."""
        yield from self.skip_spaces()
        start, depth, in_string = self.position, 0, False
        while (yield from self._has(1)):
            character = self.text[self.position]
            self.position += 2 if in_string and character == "\\" else 1
            if character == '"':
                in_string = not in_string
            elif not in_string:
                depth += (character in "{[") - (character in "}]")
            if depth <= 0:
                break
        if depth or not self.text.startswith(("{", "["), start):
            raise ValueError("no JSON here")
        return strict_json(self.text[start : self.position])

    def _has(self, count: int) -> Waits[bool]:
        while len(self.text) < self.position + count and not self.ended:
            yield
        return len(self.text) >= self.position + count


def strict_json(text: str) -> Any:
    """A value that can be written as JSON again: no NaN, and no number that overflows to infinity."""
    try:
        value = json.loads(text, strict=False)  # models put real newlines in strings
        json.dumps(value, allow_nan=False)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return value
