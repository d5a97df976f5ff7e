from functools import cache

import pytest

from refllm.backends import open_backend
from refllm.files import open_model
from refllm.models import load_model
from tests.tiny_models import tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The path of a tiny model, written once."""

    @cache
    def path(like="llama", type_name="Q8_0", **changes):
        return tiny_model(tmp_path_factory.mktemp("engine") / "model.gguf", type_name, like=like, **changes)

    return path


@pytest.fixture(scope="session")
def loaded(tiny):
    """The same, loaded once. Do not close it or change its weights."""
    backends = {}

    @cache
    def model(like="llama", backend="cpu", type_name="Q8_0", **changes):
        if backend not in backends:
            backends[backend] = open_backend(backend, threads=1)
        return load_model(open_model(tiny(like, type_name, **changes)), backends[backend])

    yield model
    for backend in backends.values():
        backend.close()
