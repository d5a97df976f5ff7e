"""Read a user's text file the same whichever editor saved it."""

import codecs
import os
from pathlib import Path

from refllm.errors import InvalidInputError

# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_BOMS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
    codecs.BOM_UTF8: "UTF-8",
}


def read_text(path: str | os.PathLike[str]) -> str:
    """The file's text, as `decode_text` gives it."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from None
    return decode_text(data, os.fspath(path))


def decode_text(data: bytes, source: str) -> str:
    """UTF-8, or what a byte-order mark names, without the mark and with CRLF as LF. Errors name `source`."""
    mark = next((mark for mark in _BOMS if data.startswith(mark)), b"")
    encoding = _BOMS.get(mark, "UTF-8")
    if not mark and b"\0" in data:  # often valid UTF-8, and never what was meant
        raise InvalidInputError(
            f"{source} holds zero bytes, so it is binary, or UTF-16 with no byte-order mark; save it as UTF-8"
        )
    try:
        return data[len(mark) :].decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InvalidInputError(
            f"{source} is not valid {encoding} at byte {error.start + len(mark)}; save it as UTF-8"
        ) from None
