"""The terminal: colours, line editing, and escaping of control codes. Counterpart: common/console.cpp."""

import io
import logging
import os
import re
import shutil
import sys
from contextlib import suppress

logger = logging.getLogger(__name__)

_COLORS = {"prompt": "\x1b[33m", "input": "\x1b[1;32m", "thinking": "\x1b[90m"}
_RESET = "\x1b[0m"
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\udc80-\udcff]")


def printable(text: str) -> str:
    """Control characters spelled out, so that a terminal shows them and does not obey them."""
    return _CONTROLS.sub(lambda match: "" if match[0] == "\r" else f"\\x{ord(match[0]) % 256:02x}", text)


class Console:
    """Text goes to a pipe or a file exactly as it is, in UTF-8."""

    def __init__(self, color: bool | None, multiline: bool = False, line_editing: bool = True) -> None:
        self.is_terminal = sys.stdout.isatty()
        self.has_keyboard = sys.stdin is not None and sys.stdin.isatty()
        capable = self.is_terminal and os.environ.get("TERM") != "dumb" and not os.environ.get("NO_COLOR")
        self._color = capable if color is None else color
        self._multiline = multiline
        self._line_editing = line_editing
        self._line = ""  # what has been written since the last line end
        self._progress = ""
        if isinstance(sys.stdout, io.TextIOWrapper):
            if self.is_terminal:
                sys.stdout.reconfigure(errors="replace")
            else:
                sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape", newline="\n")
        if self._color and sys.platform == "win32":
            from colorama import just_fix_windows_console

            just_fix_windows_console()  # or the console prints escape codes as they are
        if self.has_keyboard and isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="ignore")  # backspace can leave half of a character behind

    def write(self, text: str, style: str | None = None) -> None:
        self._draw_progress("")
        if text := printable(text) if self.is_terminal else text:
            self._line = (self._line + text).rpartition("\n")[2]
            sys.stdout.write(f"{_COLORS[style]}{text}{_RESET}" if style and self._color else text)
            sys.stdout.flush()

    def end_line(self) -> None:
        self.write("\n" if self._line else "")

    def show_progress(self, n_done: int, n_prompt: int) -> None:
        text = f"reading the prompt: {n_done} of {n_prompt} tokens"
        if not sys.stderr.isatty():
            logger.info("%s", text)
        elif logger.isEnabledFor(logging.INFO) and not (self.is_terminal and self._line):
            self._draw_progress(text if n_done < n_prompt else "")

    def _draw_progress(self, text: str) -> None:
        if text or self._progress:
            sys.stderr.write(f"\r{text}" if text else f"\r{' ' * len(self._progress)}\r")
            sys.stderr.flush()
        self._progress = text

    def read(self, prompt: str = "") -> str | None:
        """One turn of input, or None at its end. A line's last character may say whether more follow."""
        lines: list[str] = []
        while (line := self._read_line("" if lines else prompt)) is not None:
            if line.endswith("/") and line != "/":
                return "\n".join([*lines, line[:-1]])
            lines.append(line.removesuffix("\\") if line != "/" else "")
            if line == "/" or line.endswith("\\") == self._multiline:
                break
        return "\n".join(lines) if lines else None

    def read_all(self) -> str:
        from refllm.files.user_text import decode_text

        return decode_text(sys.stdin.buffer.read(), "standard input") if sys.stdin else ""

    def _read_line(self, prompt: str) -> str | None:
        from refllm.files.user_text import decode_text

        if self.has_keyboard and self.is_terminal:
            self.write(prompt)
            return self._edit_line()
        if self.has_keyboard:
            print(prompt, end="", file=sys.stderr, flush=True)
        data = sys.stdin.buffer.readline() if sys.stdin else b""
        return decode_text(data, "standard input").removesuffix("\n") if data else None

    def _edit_line(self) -> str | None:
        if self._line_editing:
            with suppress(ImportError):  # Windows has none, and its console edits lines by itself
                import readline  # noqa: F401
        # The editor redraws the whole line, so it has to be given what is already there.
        prompt = self._line if len(self._line) < shutil.get_terminal_size().columns // 2 else ""
        sys.stdout.write(("\r" if prompt else "") + (_COLORS["input"] if self._color else ""))
        try:
            line = input(prompt)
        except EOFError:
            return None
        finally:
            sys.stdout.write(_RESET if self._color else "")
            sys.stdout.flush()
        self._line = ""
        return line
