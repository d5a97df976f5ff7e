import errno
import gc
import os
import signal

import pytest

from refllm.errors import InvalidInputError
from refllm.files import atomic_write, check_output, decode_text, open_model, read_text
from tests.outside import needs_signals, run_python
from tests.tiny_models import tiny_model

TEXT = "naïve 🦙\nsecond line\n"


@pytest.fixture
def old(tmp_path):
    (tmp_path / "out").write_bytes(b"old")
    return tmp_path / "out"


def test_the_name_changes_only_when_the_file_is_whole(old):
    with atomic_write(old) as file:
        file.write(b"new")
        file.flush()
        assert old.read_bytes() == b"old"
    assert (old.read_bytes(), list(old.parent.iterdir())) == (b"new", [old])


def test_ctrl_c_leaves_nothing_behind(old):
    with pytest.raises(KeyboardInterrupt), atomic_write(old) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert (old.read_bytes(), list(old.parent.iterdir())) == (b"old", [old])


def test_a_full_disk_names_the_output_and_leaves_nothing_behind(old, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*out'"), atomic_write(old) as file:
        file.write(b"half")
    assert (old.read_bytes(), list(old.parent.iterdir())) == (b"old", [old])


def test_a_kill_leaves_the_old_file(old):
    code = (
        "import psutil, sys; from refllm.files import atomic_write\n"
        "with atomic_write(sys.argv[1]) as file: file.write(b'half'); file.flush(); psutil.Process().kill()"
    )
    assert run_python("-c", code, old).returncode != 0
    assert old.read_bytes() == b"old"
    assert [path.read_bytes() for path in old.parent.glob("out.*.partial")] == [b"half"]


def test_an_input_is_never_replaced_under_any_name(old, tmp_path):
    (tmp_path / "link").hardlink_to(old)
    for output in (old, tmp_path / "link", tmp_path / ".." / tmp_path.name / "out"):
        with pytest.raises(InvalidInputError, match="also an input"), atomic_write(output, [old]):
            pass
    assert old.read_bytes() == b"old"


@pytest.mark.skipif(os.name != "nt", reason="only Windows cannot replace a mapped file")
def test_an_output_that_is_in_use_is_refused_before_the_work(tmp_path):
    file = open_model(path := tiny_model(tmp_path / "m.gguf"))
    with pytest.raises(InvalidInputError, match="it is in use"):
        check_output(path)
    del file
    gc.collect()
    check_output(path)


def test_a_folder_or_a_missing_folder_is_refused(tmp_path):
    for output, message in [(tmp_path, "is a folder"), (tmp_path / "no" / "out", "does not exist")]:
        with pytest.raises(InvalidInputError, match=message), atomic_write(output):
            pass


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marks_encodings_and_line_ends_give_the_clean_text(tmp_path, encoding, newline):
    (tmp_path / "t").write_bytes(("\ufeff" + TEXT.replace("\n", newline)).encode(encoding))
    assert read_text(tmp_path / "t") == decode_text(TEXT.encode(), "t") == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"caf\xe9", "not valid UTF-8 at byte 3"),
        (b"h\0i\0", "UTF-16 with no"),
        (b"\xff\xfeh", "not valid UTF-16"),
    ],
)
def test_undecodable_text_names_the_cause(data, message):
    with pytest.raises(InvalidInputError, match=f"prompt.txt.*{message}"):
        decode_text(data, "prompt.txt")


TERMINATE_WHILE_WRITING = """
import os, signal, sys
from refllm.cli.main import main
os.fsync = lambda descriptor: signal.raise_signal(int(sys.argv[1]))
main(sys.argv[2:])
"""


@needs_signals
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("SIGTERM", "quantize m.gguf out F16"),
        ("SIGTERM", "convert m.gguf -o out"),
        ("SIGHUP", "synth -o out"),
    ],
)
def test_a_terminated_command_leaves_nothing_behind(old, name, command):
    model = tiny_model(old.with_name("m.gguf"))
    number = signal.Signals[name]
    result = run_python(
        "-c",
        TERMINATE_WHILE_WRITING,
        int(number),
        *command.split(),
        cwd=old.parent,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # nohup would have it ignored
    )
    assert result.returncode == -number, result.stderr
    assert (old.read_bytes(), set(old.parent.iterdir())) == (b"old", {old, model})


def test_a_programs_own_signal_handler_stays(old):
    previous = signal.signal(signal.SIGTERM, print)
    try:
        with atomic_write(old):
            assert signal.getsignal(signal.SIGTERM) is print
    finally:
        signal.signal(signal.SIGTERM, previous)
    with atomic_write(old):
        pass
    assert signal.getsignal(signal.SIGTERM) == previous
