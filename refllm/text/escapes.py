r"""Backslash escapes in a prompt, as `-e` reads them. llama.cpp's counterpart is `string_process_escapes`."""

import re

from refllm.text.vocabulary import to_bytes

_ESCAPE = re.compile(rb"""\\([nrt'"\\])|\\x([0-9a-fA-F]{2})""")
_CONTROLS = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}


def expand_escapes(text: str) -> str:
    r"""\n, \r, \t, \', \", \\ and \xNN, which is one byte of UTF-8. Any other backslash stays."""

    def meaning(match: re.Match[bytes]) -> bytes:
        return _CONTROLS.get(match[1], match[1]) or bytes([int(match[2], 16)])

    return _ESCAPE.sub(meaning, to_bytes(text)).decode("utf-8", "surrogateescape")
