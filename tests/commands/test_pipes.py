"""What every command does when its output is a pipe."""

import os
import subprocess

from tests.outside import run_refllm


def test_any_character_can_be_printed(tmp_path):
    folder = tmp_path / "模型 é"
    assert str(folder) in run_refllm("shims", folder).stdout
    assert str(folder) in run_refllm("inspect", folder / "none.gguf").stderr


def test_a_reader_that_has_left_ends_it_quietly(path):
    reader, writer = os.pipe()
    os.close(reader)
    result = run_refllm("inspect", path, capture_output=False, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, "")
