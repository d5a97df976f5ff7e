import pytest

from refllm import Llama
from tests.tiny_models import tiny_model


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("api") / "tiny model.gguf")


@pytest.fixture
def load(path):
    """Makes models on the `cpu` backend, and closes them afterwards."""
    models = []

    def load(model_path=path, **arguments):
        models.append(Llama(model_path, **{"verbose": False, "n_threads": 1} | arguments))
        return models[-1]

    yield load
    for model in models:
        model.close()


@pytest.fixture
def llm(load):
    return load()
