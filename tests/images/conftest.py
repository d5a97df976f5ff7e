import os

import pytest

from refllm.tools.synthetic import write_random_projector
from tests.tiny_models import tiny_model


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("images") / "model.gguf", "Q8_0", like="qwen35")


@pytest.fixture(scope="session")
def mmproj(path):
    write_random_projector(path.with_name("mmproj.gguf"), "tiny", "Q8_0")
    return path.with_name("mmproj.gguf")


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith("LLAMA_ARG_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
