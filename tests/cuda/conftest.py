from functools import cache

import pytest

from refllm.backends.cuda import self_check
from refllm.backends.cuda.compiler import FOLDER, KernelSource
from tests.cuda.emulator import Machine
from tests.tiny_models import tiny_model


@pytest.fixture
def emulate(monkeypatch):
    """Call it with the arguments of `Machine`, and refllm finds that machine's GPUs."""
    return lambda **options: Machine(**options).install(monkeypatch)


@pytest.fixture
def unchecked(monkeypatch):
    """The self-check would run again for each new machine, and takes seconds on an emulated one."""
    monkeypatch.setattr(self_check, "verify", lambda device, open_unchecked, fast, *family: fast)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny_model`, with each file written once."""
    return cache(
        lambda *args, **options: tiny_model(tmp_path_factory.mktemp("cuda") / "tiny.gguf", *args, **options)
    )


@pytest.fixture
def sabotage(monkeypatch):
    """Call it with a piece of kernel source, and what is to be compiled in its place."""
    text = KernelSource.text

    def change(old, new):
        assert any(old in path.read_text() for path in FOLDER.glob("*/*.cu*")), old
        monkeypatch.setattr(KernelSource, "text", lambda source, arch: text(source, arch).replace(old, new))

    return change
