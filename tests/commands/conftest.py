import io
import os
import sys
from types import SimpleNamespace

import pytest

from refllm.cli.main import main
from tests.tiny_models import tiny_model


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("commands") / "tiny model.gguf")


@pytest.fixture(autouse=True)
def no_llama_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("LLAMA_ARG_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def run(path, capsys, monkeypatch):
    """Runs a command in this process, on the tiny model unless `model` names another or is None."""

    def run(command, *args, stdin=b"", model=path, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        try:
            found = main([command, *(["-m", str(model), "-t", "1"] if model else []), *map(str, args)])
        except SystemExit as exit:
            found = exit.code
        out, err = capsys.readouterr()
        assert found == status, err
        return SimpleNamespace(out=out, err=err)

    return run
