"""Limits on code completions: stop where the indented block ends, or at a line end after a timeout."""

import time
from dataclasses import replace

from refllm.api import Piece


class LineLimits:
    """`n_indent` and `t_max_predict_ms`. It edits each piece, and says when the generation should stop."""

    def __init__(self, n_indent: int, max_ms: float) -> None:
        self._n_indent = n_indent
        self._max_s = max_ms / 1000
        self._started: float | None = None
        self._indent: int | None = None  # the current line's indentation, until its first non-blank
        self.text = ""
        self.reached = False

    def __call__(self, piece: Piece) -> Piece:
        if piece.progress:
            return piece
        if self._started is None:
            self._started = time.monotonic()
        text = "" if self.reached else self._within_block(piece.text)
        self.reached |= "\n" in text and 0 < self._max_s < time.monotonic() - self._started
        self.text += text
        return replace(piece, text=text)

    def _within_block(self, text: str) -> str:
        for at, character in enumerate(text):
            if character == "\n":
                self._indent = 0
            elif self._indent is not None and character != "\r":
                if character in " \t":
                    self._indent += 1
                elif self._indent < self._n_indent:
                    self.reached = True
                    return text[:at]
                else:
                    self._indent = None
        return text
