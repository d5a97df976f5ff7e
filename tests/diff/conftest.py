from functools import cache

import pytest

from tests.tiny_models import tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("qwen2", "Q8_0") is the path of that model, written once."""
    folder = tmp_path_factory.mktemp("tiny models")
    written = cache(lambda like, kind: tiny_model(folder / f"{like}-{kind}.gguf", kind, like=like))
    return lambda like="llama", kind="F32": written(
        like, kind
    )  # however it is called: Windows locks the file
