import pytest

from tests.tiny_models import tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("cpu") / "tiny.gguf", "Q8_0")
