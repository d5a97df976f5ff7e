"""A model file that changes under a loaded model gives the old text or a clear error, and never a crash."""

import os
import sys
import threading

import pytest

from refllm import Llama
from refllm.errors import BackendError
from refllm.files import open_model
from refllm.files.file_guard import FileGuard
from refllm.tools.synthetic import write_random_projector
from tests.images.helpers import plain, user
from tests.server.serving import serving
from tests.tiny_models import tiny_model

needs_posix = pytest.mark.skipif(os.name == "nt", reason="Windows cannot truncate or replace a mapped file")

CHANGED = "m.gguf changed after it was loaded"


@pytest.fixture
def path(tmp_path):
    return tiny_model(tmp_path / "m.gguf", "Q8_0")


@pytest.fixture
def other(tmp_path):
    return tiny_model(tmp_path / "other.gguf", "Q8_0", seed=1)


def text(llm):
    return llm("Once upon", max_tokens=6, temperature=0)["choices"][0]["text"]


def overwrite(path, other):
    """As `cp` does. It truncates first, which Windows would refuse."""
    with path.open("r+b" if os.name == "nt" else "wb") as file:
        file.write(other.read_bytes())


def truncate(path, other):
    os.truncate(path, 100)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("change", [overwrite, pytest.param(truncate, marks=needs_posix)])
def test_a_change_in_place_is_an_error(path, other, backend, change):
    with Llama(str(path), backend=backend, n_threads=1, verbose=False) as llm:
        text(llm)
        change(path, other)
        for _ in range(2):
            with pytest.raises(BackendError, match=CHANGED):
                text(llm)


@needs_posix
def test_renaming_replacing_and_deleting_change_nothing(path, other):
    with path.open("r+b"), Llama(str(path), backend="reference", n_threads=1, verbose=False) as llm:
        before = text(llm)
        path.chmod(0o400)
        other.replace(path)
        assert text(llm) == before
        path.unlink()
        assert text(llm) == before


def test_the_server_says_what_happened(path, other):
    with serving(path, "--backend", "reference", "-t", 1) as client:
        client.complete()
        overwrite(path, other)
        answer = client.ask("/completion", {"prompt": "Once upon", "n_predict": 2})
        assert answer.status == 500 and CHANGED in answer.text


@needs_posix
def test_a_truncated_projector_is_an_error(tmp_path):
    path = tiny_model(tmp_path / "model.gguf", like="qwen35")
    write_random_projector(mmproj := tmp_path / "m.gguf", "tiny", "F32")
    with Llama(str(path), mmproj=str(mmproj), backend="reference", n_threads=1, verbose=False) as llm:
        os.truncate(mmproj, 0)
        with pytest.raises(BackendError, match=CHANGED):
            llm.create_chat_completion([user(plain("red"), "What is this?")], max_tokens=1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has file leases")
def test_a_writer_waits_for_the_pass_to_end(path):
    tensors = list(open_model(path).tensors.values())
    guard = FileGuard(tensors)
    before = tensors[-1].data.tobytes()
    writer = threading.Thread(target=os.truncate, args=(path, 0))
    with guard.unchanged():
        writer.start()
        writer.join(0.2)
        assert writer.is_alive() and tensors[-1].data.tobytes() == before
    writer.join()
    with pytest.raises(BackendError, match=CHANGED), guard.unchanged():
        pass


def test_without_a_lease_a_change_during_the_pass_is_an_error(path):
    guard = FileGuard(open_model(path).tensors.values())
    with path.open("ab", buffering=0) as file, pytest.raises(BackendError, match=CHANGED), guard.unchanged():
        file.write(b"more")
