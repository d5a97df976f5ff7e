"""`-ngl` reaches a GPU backend that another package provides."""

import json
import sys

import numpy as np
import pytest

from refllm import Llama, machine
from refllm.api.loading import LoadOptions, load_runner
from refllm.cli.main import main
from refllm.engine import offload
from refllm.errors import BackendError, InvalidInputError
from refllm.files import open_model
from tests.tiny_models import tiny_model

PACKAGE = """
from refllm.backends import Backend

class AcmeBackend(Backend):
    name = "acme"
    is_gpu = True
    memory = [1 << 30, 1 << 30]
    bytes_per_tensor = 1
    index = 0

    @classmethod
    def devices(cls):
        return ["made up"] * len(cls.memory)

    @classmethod
    def open_device(cls, index, threads=None, checked=True):
        backend = cls(threads)
        backend.index = index
        return backend

    @classmethod
    def weight_bytes(cls, tensor):
        return cls.bytes_per_tensor

    def free_bytes(self):
        return self.memory[self.index]

    def read_bandwidth(self):
        return 5e9
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return open_model(tiny_model(tmp_path_factory.mktemp("acme") / "tiny.gguf", n_layers=4))


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """Beside it is a backend that cannot be imported, and comes first by name."""
    (tmp_path / "acme_gpu.py").write_text(PACKAGE)
    (info := tmp_path / "acme_gpu-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme_gpu\nVersion: 1\n")
    entries = "[refllm.backends]\nabsent = no_such_module:Backend\nacme = acme_gpu:AcmeBackend\n"
    (info / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(machine, "probe_gpus", lambda: (0, []))
    monkeypatch.setattr(offload, "MARGIN", 0)
    yield
    sys.modules.pop("acme_gpu", None)


def places(runner):
    return [(s.backend.name, getattr(s.backend, "index", None), len(s.layers)) for s in runner.stages]


def placed(file, **options):
    with load_runner(file, LoadOptions(threads=1, n_ctx=64, n_batch=4, **options)) as runner:
        assert np.isfinite(runner.logits([1, 2])).all()
        return places(runner)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"n_gpu_layers": "all"}, [("acme", 0, 4)]),
        ({"n_gpu_layers": 1}, [("cpu", None, 3), ("acme", 0, 1)]),
        ({"n_gpu_layers": 1, "backend": "reference"}, [("reference", None, 3), ("acme", 0, 1)]),
        ({"n_gpu_layers": 3, "backend": "Acme"}, [("cpu", None, 1), ("acme", 0, 3)]),
        ({"tensor_split": [1, 1]}, [("acme", 0, 2), ("acme", 1, 2)]),
    ],
    ids=str,
)
def test_layers_go_to_its_devices(file, options, expected):
    assert placed(file, **options) == expected


def test_a_start_that_asks_for_no_gpu_does_not_import_it(file):
    assert placed(file) == [("cpu", None, 4)]
    assert "acme_gpu" not in sys.modules


def test_its_free_memory_and_weight_sizes_decide_what_fits(file):
    from acme_gpu import AcmeBackend

    AcmeBackend.bytes_per_tensor = 1 << 30
    AcmeBackend.memory = [21 << 30]  # a layer has 9 tensors and the head 2
    assert placed(file, backend="acme") == [("cpu", None, 2), ("acme", 0, 2)]
    with pytest.raises(BackendError, match=r"GPU 0 is out of memory.*try -ngl 2"):
        placed(file, n_gpu_layers=3)


def test_with_no_device_only_naming_it_fails(file, caplog):
    from acme_gpu import AcmeBackend

    AcmeBackend.memory = []
    assert placed(file, n_gpu_layers=2) == [("cpu", None, 4)] and "running on the CPU" in caplog.text
    with pytest.raises(BackendError, match="the acme backend finds no GPU"):
        placed(file, backend="acme")
    with pytest.raises(InvalidInputError, match="the acme backend needs at least one GPU layer"):
        LoadOptions(backend="acme", n_gpu_layers=0)


def test_llama_and_bench_treat_it_as_a_gpu(file, capsys):
    with Llama(file.path, n_ctx=64, n_threads=1, backend="acme", verbose=False) as llm:
        assert places(llm._model.engine.runner) == [("acme", 0, 4)]
    flags = "-t 1 -ngl 99 -p 0 -n 1 -r 1 -o json"
    assert main(["bench", "-m", str(file.path), *flags.split()]) == 0
    (record,) = json.loads(capsys.readouterr().out)
    assert (record["backends"], record["ngl"], record["read_bandwidth_gb_per_s"]) == ("acme", 99, 5)
