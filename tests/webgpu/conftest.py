from functools import cache
from importlib.util import find_spec

import pytest

from refllm.backends import self_check
from tests.tiny_models import tiny_model

collect_ignore_glob = [] if find_spec("wgpu") else ["*"]


@pytest.fixture
def unchecked(monkeypatch):
    """The self-check takes seconds on a software adapter."""
    monkeypatch.setattr(self_check, "run_once", lambda *arguments: None)


@pytest.fixture
def backend():
    from refllm.backends.webgpu import WebGpuBackend

    with WebGpuBackend(1, checked=False) as opened:
        yield opened


@pytest.fixture
def submissions(monkeypatch):
    """The names of the kernels in each submission from now on."""
    from refllm.backends.webgpu.device import Device

    seen = []
    run = Device.run

    def listening(device, work=None, *arguments, **options):
        seen.append([dispatch.name for dispatch in work.dispatches] if work else [])
        run(device, work, *arguments, **options)

    monkeypatch.setattr(Device, "run", listening)
    return seen


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny_model`, with each file written once."""
    return cache(
        lambda *args, **options: tiny_model(tmp_path_factory.mktemp("webgpu") / "tiny.gguf", *args, **options)
    )
