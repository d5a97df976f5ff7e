"""What is built above the backends, on this one: experts in RAM, profiles and `gpu-report`."""

import json
import re

import pytest

from refllm.api.loading import LoadOptions, load_runner
from refllm.backends import backend_class, self_check
from refllm.cli.main import main
from refllm.files import open_model
from refllm.tools.divergence import kl_divergence
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_self_check(monkeypatch):
    monkeypatch.setattr(self_check, "run_once", lambda *arguments: None)


def test_experts_in_ram_take_one_submission_for_each_layer_and_one_workspace(tmp_path, monkeypatch):
    file = open_model(tiny_model(tmp_path / "tiny.gguf", "F32", like="gpt-oss", n_layers=4))
    options = {"threads": 1, "n_ctx": 64, "n_batch": 8, "type_k": "f32", "type_v": "f32"}
    with load_runner(file, LoadOptions(**options, backend="reference")) as runner:
        expected = runner.logits(range(11))
    with load_runner(file, LoadOptions(**options, backend="webgpu", cpu_moe=True)) as runner:
        assert kl_divergence(expected, runner.logits(range(11))).max() < 1e-9
        device, submissions = runner.backend.gpu.device, []
        run = device.run
        monkeypatch.setattr(
            device, "run", lambda *given, **options: submissions.append(given) or run(*given, **options)
        )
        runner.logits([1])
    assert len(submissions) == 5
    results = [reads[0].memory for _, reads in submissions[1:4]]  # of the layers that are alike
    assert len(set(results)) < len(results)


def test_a_profile_has_each_kernels_launches_and_bytes(tmp_path, monkeypatch, capsys):
    """The adapter passes for hardware here, or `bench` would refuse it."""
    webgpu = backend_class("webgpu")
    monkeypatch.setattr(webgpu, "device_kind", lambda index: "integrated")
    monkeypatch.setattr(webgpu, "read_bandwidth", lambda self: None)
    flags = "--backend webgpu -p 0 -n 3 -r 1 --profile -o json"
    assert main(["bench", "-m", str(tiny_model(tmp_path / "tiny.gguf", "Q8_0")), *flags.split()]) == 0
    (record,) = json.loads(capsys.readouterr().out)
    products = [row for row in record["profile"] if row["op"].startswith("matvec Q8_0 ")]
    assert all(row["launches"] % 3 == 0 and row["ms"] > 0 for row in products)
    nbytes = sum(row["gb_per_s"] * row["ms"] * 1e6 for row in products) / 3
    assert nbytes == pytest.approx(record["model_size"] - 384 * 256 * 34 / 32, rel=0.1)  # less the embeddings
    assert 0.1 < sum(row["ms"] for row in record["profile"]) / (3000 / record["avg_ts"]) < 100


def test_gpu_report_checks_it(tmp_path):
    report = tmp_path / "report.md"
    assert main(["gpu-report", "--backend", "webgpu", "--only", "conformance/glu", "-o", str(report)]) == 0
    assert re.search(r"WEBGPU0 \| webgpu.*conformance/glu \| (\d) of \1 cases", report.read_text(), re.DOTALL)
