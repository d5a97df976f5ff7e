"""The commands in a real pseudo-terminal, with real keys and signals."""

import os
import re
import sys

import pexpect
import pytest

from tests.commands.helpers import LETTERS, count, prompts, says
from tests.outside import ROOT

if os.name == "nt":
    pytest.skip("Windows has no pseudo-terminals", allow_module_level=True)

UP, LEFT, BACKSPACE = "\x1b[A", "\x1b[D", "\x7f"


class Terminal(pexpect.spawn):
    def __init__(self, *args):
        env = {**os.environ, "PYTHONPATH": str(ROOT), "TERM": "xterm", "NO_COLOR": "", "INPUTRC": os.devnull}
        command = ["-m", "refllm", *map(str, args)]
        super().__init__(
            sys.executable, command, env=env, encoding="utf-8", codec_errors="replace", timeout=600
        )
        self.screen = ""

    def read_nonblocking(self, *args, **options):
        self.screen += (text := super().read_nonblocking(*args, **options))
        return text

    def idle(self, prompt="> "):
        """Wait until the line editor has the terminal."""
        self.expect(f"\r(\x1b\\[[0-9;?]*[a-z])*{prompt}")
        assert self.waitnoecho()

    def finish(self, status):
        self.expect(pexpect.EOF)
        self.wait()  # closing the terminal first would hang up on a process that is still leaving
        assert (self.exitstatus, self.signalstatus) == (status, None), self.screen
        assert "Traceback" not in self.screen
        return self.screen.replace("\r\n", "\n")


@pytest.fixture
def start(path):
    terminals = []

    def start(command, *args, backend="reference"):
        terminals.append(Terminal(command, "-m", path, "-t", 1, "--backend", backend, *args))
        return terminals[-1]

    yield start
    for terminal in terminals:
        terminal.close(force=True)


def test_lines_can_be_edited_recalled_and_continued(start):
    terminal = start("cli", "--verbose-prompt", "--color", "off", *says("Hi"))
    for keys in (f"hxlo{LEFT}{LEFT}{BACKSPACE}el\r", f"{UP} é\r", "a\\\rb/\r"):
        terminal.idle()
        terminal.send(keys)
        terminal.expect("Hi")
    terminal.idle()
    terminal.sendeof()
    screen = terminal.finish(0)
    assert [int(n) for n in re.findall(r"(\d+) -> '\\\\x", screen)][:2] == [3 + 0xC3, 3 + 0xA9]
    users = re.findall(r"user\n(.*?)<", prompts(screen)[-1], re.DOTALL)
    assert users == ["hello", r"hello \xc3\xa9", "a\nb"] and "\x1b[1;32m" not in screen


def test_half_a_character_does_not_end_the_chat(start, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "utf-8:strict")
    terminal = start("cli", "--simple-io", "-st", "--verbose-prompt", *says("Hi"))
    terminal.expect("\r(\x1b\\[[0-9;]*m)?> ")
    os.write(terminal.child_fd, "歪".encode()[:2] + b"ok\n")
    assert "user\nok<" in prompts(terminal.finish(0))[0]


def test_ctrl_c_stops_a_reply_and_then_leaves_with_timings(start):
    terminal = start("cli", "--verbose-prompt", "--context-shift", *LETTERS)
    for text in ("ONE", "TWO"):
        terminal.idle()
        terminal.sendline(text)
        terminal.expect("[a-z]{30}")
        terminal.sendintr()
    terminal.idle()
    terminal.sendintr()
    screen = terminal.finish(130)
    assert count(screen, "sampling") >= 60 and "total time" in screen
    assert re.search(r"ONE.*assistant\n[a-z]{30,}<\|im_end\|>.*TWO", prompts(screen)[-1], re.DOTALL)


def test_raw_turns_are_coloured_and_end_of_text_hands_back_control(start):
    line = ("-i", "-p", "Log", "-r", "User:", "--in-prefix", " ", "--in-suffix", "Bot:", "--color")
    terminal = start("completion", *line, *says(" Hi"))
    terminal.idle("User: ")
    terminal.sendline("one")
    terminal.expect("Bot: Hi")
    terminal.idle("User: ")
    terminal.sendintr()
    screen = terminal.finish(130)
    assert "\x1b[33mLog\x1b[0m Hi\nUser: " in screen
    assert screen.rindex("\x1b[0m") > screen.rindex("\x1b[1;32m")


def test_ctrl_c_ends_a_plain_completion(start):
    terminal = start("completion", "-p", "Z", "--keep", 0, *LETTERS)
    terminal.expect("[a-z]{30}")
    terminal.sendintr()
    assert "eval time" in terminal.finish(130)


def test_ctrl_c_interjects_in_a_long_prompt_and_the_model_goes_on(start):
    terminal = start(
        "completion", "-i", "-p", "Z" * 2000 + r"\nQ:", "-b", 1, "-n", 5, *LETTERS, backend="cpu"
    )
    terminal.expect(r"reading the prompt: \d+ of 2003")
    terminal.sendintr()
    terminal.idle("Q:")
    assert "2002 of 2003" not in terminal.screen
    terminal.sendline("GO")
    terminal.idle("(?!reading)[a-z]{5}")
    terminal.sendeof()
    assert count(terminal.finish(0), "sampling") == 5


@pytest.mark.parametrize("command", ["completion", "cli"])
def test_the_model_cannot_send_control_sequences(start, command):
    text = "a\x1b]0;title\x07\x1b[2J\x9b31m\x7f\rb\tc"
    screen = start(command, "-st", "-p", "Go", "--log-disable", "--color", "off", *says(text)).finish(0)
    assert screen.endswith("a\\x1b]0;title\\x07\\x1b[2J\\x9b31m\\x7fb\tc\n")
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f]", screen)
