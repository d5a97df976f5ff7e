"""Incremental detokenization with stop strings: token bytes in, text out as soon as it is safe to show.

Two things make text wait: a token can end inside a character, and text can be the start of a stop string.
llama.cpp's counterparts are `validate_utf8` and `string_find_partial_stop`.
"""

import codecs
from collections.abc import Iterable

from refllm.errors import InvalidInputError


class TextStream:
    """What `feed` and `finish` return joins to the text before the first stop string."""

    def __init__(self, stop: str | Iterable[str] = ()) -> None:
        stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(text, str) for text in stops):
            raise InvalidInputError(f"stop must be a string or a list of strings, not {stop!r}")
        self._stops = [text for text in stops if text]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped_by: str | None = None

    @property
    def has_stops(self) -> bool:
        return bool(self._stops)

    @property
    def held(self) -> bytes:
        """What has been fed and not yet returned."""
        return self._held.encode(errors="replace") + self._decoder.getstate()[0]

    def feed(self, piece: bytes) -> str:
        return self.feed_text(self._decoder.decode(piece))

    def feed_text(self, text: str) -> str:
        """As `feed`, for text that is already decoded."""
        if self.stopped_by is not None:
            return ""
        text = self._held + text
        # The stop string that is complete first wins, so that it doesn't matter where tokens end.
        hits = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if hits:
            _, start, self.stopped_by = min(hits)
            self._held = ""
            return text[:start]
        safe = start_of_partial(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """The text still held back. Half a character is dropped."""
        text, self._held = self._held, ""
        self._decoder.reset()
        return text


def start_of_partial(text: str, markers: Iterable[str]) -> int:
    """The index of the longest suffix of `text` that is a prefix of a marker, or else `len(text)`."""
    start = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker)), start)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, start)
        start = at if at >= 0 else start
    return start
