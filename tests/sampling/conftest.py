import pytest

from refllm.api import LoadOptions, TextModel
from tests.tiny_models import tiny_model


@pytest.fixture(scope="session")
def tiny_path(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("sampling") / "tiny.gguf")


@pytest.fixture(scope="session")
def vocabulary(tiny_path):
    return TextModel(tiny_path, LoadOptions(vocab_only=True)).vocabulary
