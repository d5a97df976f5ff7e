import os
import signal

import pytest
from huggingface_hub import constants
from hypothesis import HealthCheck, settings

from tests.cluster.sandbox import forbid_ray, in_sandbox
from tests.convert.mock_hub import only_hub, serving

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or a machine with a GPU would run every model on it
os.environ["REFLLM_WEBGPU"] = "0"  # likewise; a test that names the backend still gets it
# A background job ignores Ctrl+C, and so would the programs that tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
if not in_sandbox():
    forbid_ray()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Only `real` and `peer` tests may ask the hub. Unlike a fixture, this covers shared fixtures too."""
    with pytest.MonkeyPatch.context() as patch:
        if not (item.get_closest_marker("real") or item.get_closest_marker("peer")):
            patch.setenv("HF_HUB_OFFLINE", "1")
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
        return (yield)


@pytest.fixture
def hub(tmp_path):
    with serving() as server, only_hub(server, tmp_path):
        yield server
    assert server.strays == []
