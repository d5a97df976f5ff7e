import io
import sys

import pytest

from refllm.cli.main import main
from refllm.files import write_gguf
from tests.text.vocabularies import tokenizer_of
from tests.tiny_vocab import spm_metadata

SPM = tokenizer_of(spm_metadata())


@pytest.fixture
def tokenize(tmp_path, capsysbinary):
    path = tmp_path / "only a vocabulary.gguf"
    write_gguf(path, {"general.architecture": "llama"} | spm_metadata(), {})

    def run(*arguments):
        assert main(["tokenize", "-m", str(path), *map(str, arguments)]) == 0
        return capsysbinary.readouterr().out

    return run


def ids(text, **options):
    return f"{SPM.encode(text, **options)}\n".encode()


def test_each_token_gets_a_line(tokenize):
    expected = (
        b"     1 -> '<s>'\n%6d -> ' the'\n   198 -> '\xc3'\n   172 -> '\xa9'\nTotal number of tokens: 4\n"
    )
    assert tokenize("-p", "theé", "--show-count") == expected % SPM.token_id("▁the")


def test_flags_turn_off_escapes_markers_and_bos(tokenize):
    text = r"a\n\xc3\xa9\\t\q</s>"
    assert tokenize("--ids", "-p", text) == ids("a\né\\t\\q</s>", parse_special=True)
    flags = ["--no-escape", "--no-parse-special", "--no-bos"]
    assert tokenize("--ids", "-p", text, *flags) == ids(text, add_special=False)


def test_a_text_file_is_tidied_and_other_input_is_taken_byte_for_byte(tokenize, tmp_path, monkeypatch):
    data = "a\r\nb\n".encode("utf-16")
    (tmp_path / "text").write_bytes(data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert tokenize("--ids", "-f", tmp_path / "text") == ids("a\nb\n")
    assert tokenize("--ids", "-bf", tmp_path / "text") == tokenize("--ids", "--stdin") == ids(data)


def test_a_terminal_gets_no_control_characters(tokenize, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert tokenize("-p", r"\x1b\xff").endswith(b"    30 -> '\\x1b'\n   258 -> '\\xff'\n")
