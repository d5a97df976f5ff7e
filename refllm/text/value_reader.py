"""Turn a value into JSON while a model writes it, as JSON, as a Python literal or in Gemma's notation."""

import json
import re
from collections.abc import Callable
from typing import Any

from refllm.text.scanner import Scanner, Waits

MAX_DEPTH = 100

_WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_N_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class MalformedError(ValueError):
    """The text is not what its start promised, or it ends too soon."""


class ValueReader:
    """`write` gets the JSON in pieces. A bracket is closed only when the model closes it."""

    def __init__(self, scanner: Scanner, write: Callable[[str], None], quote: str = "") -> None:
        self._scanner = scanner
        self._write = write
        self._quote = quote

    def value(self, depth: int = 0) -> Waits[None]:
        scanner = self._scanner
        if depth > MAX_DEPTH:
            raise MalformedError
        yield from scanner.skip_spaces()
        if (yield from self._string()):
            return
        if (yield from scanner.exactly("{")):
            yield from self.members("}", depth)
        elif (yield from scanner.exactly("[")):
            yield from self._sequence("[]", "]", lambda: self.value(depth + 1))
        else:
            word = yield from scanner.run(r"[\w.+-]", 1024)
            if word not in _WORDS and not _NUMBER.fullmatch(word):
                raise MalformedError
            self._write(_WORDS.get(word, word))

    def members(self, closing: str, depth: int = 0) -> Waits[None]:
        """An object, after its opening bracket."""
        scanner = self._scanner

        def member() -> Waits[None]:
            if not (yield from self._string()):
                key = yield from scanner.run(r"[^:=,{}()\[\]\n]")
                if not key.strip():
                    raise MalformedError
                self._write(json.dumps(key.strip(), ensure_ascii=False))
            if not ((yield from scanner.accept(":")) or (yield from scanner.accept("="))):
                raise MalformedError
            self._write(": ")
            yield from self.value(depth + 1)

        yield from self._sequence("{}", closing, member)

    def write_text(self, text: str) -> None:
        """Part of a string."""
        self._write(json.dumps(text, ensure_ascii=False)[1:-1])

    def _sequence(self, brackets: str, closing: str, item: Callable[[], Waits[None]]) -> Waits[None]:
        scanner = self._scanner
        self._write(brackets[0])
        separator = ""
        while not (yield from scanner.accept(closing)):
            yield from scanner.skip_spaces()
            self._write(separator)
            yield from item()
            separator = ", "
            if not ((yield from scanner.accept(",")) or (yield from scanner.sees(closing))):
                raise MalformedError
        self._write(brackets[1])

    def _string(self) -> Waits[bool]:
        scanner = self._scanner
        for quote in filter(None, (self._quote, '"', "'")):
            if (yield from scanner.exactly(quote)):
                break
        else:
            return False
        self._write('"')
        markers = (quote,) if quote == self._quote else (quote, "\\")
        while marker := (yield from scanner.pass_on(self.write_text, *markers)):
            yield from scanner.exactly(marker)
            if marker == quote:
                self._write('"')
                return True
            yield from self._escape()
        raise MalformedError

    def _escape(self) -> Waits[None]:
        letter = yield from self._scanner.take(1)
        digits = yield from self._scanner.run("[0-9a-fA-F]", _N_HEX_DIGITS.get(letter, 0))
        if len(digits) == _N_HEX_DIGITS.get(letter) and int(digits, 16) <= 0x10FFFF:
            self._write(json.dumps(chr(int(digits, 16)))[1:-1])  # as an escape: it may be half a pair
        elif letter in tuple("bfnrt"):
            self._write("\\" + letter)
        elif letter in tuple("\"'\\/"):
            self.write_text(letter)
        else:  # no escape, as in a regular expression's \d
            self.write_text("\\" + letter + digits)


def read_literal(text: str) -> Any:
    """The value of a whole text. Raises ValueError if it is none, or overflows to infinity."""
    scanner = Scanner()
    scanner.append(text.strip())
    scanner.ended = True
    pieces: list[str] = []
    next(ValueReader(scanner, pieces.append).value(), None)
    if scanner.position < scanner.length:
        raise MalformedError
    value = json.loads("".join(pieces))
    json.dumps(value, allow_nan=False)
    return value
