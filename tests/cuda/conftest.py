import pytest

from tests.cuda.emulator import Machine


@pytest.fixture
def emulate(monkeypatch):
    """Call it with the arguments of `Machine`, and refllm finds that machine's GPUs."""
    return lambda **options: Machine(**options).install(monkeypatch)
