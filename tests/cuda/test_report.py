"""`refllm gpu-report`, with its lists cut down to what an emulator can afford."""

import re
from dataclasses import replace

import pytest

from refllm.backends import conformance
from refllm.cli.main import main
from refllm.tools import doctor, gpu_report
from refllm.tools.bench.workload import Workload
from refllm.tools.synthetic import SHAPES, TINY_SHAPES

slow = pytest.mark.slow


@pytest.fixture
def report(emulate, unchecked, monkeypatch, tmp_path):
    emulate(archs=(90, 90), memory=(32 << 20,))
    small = replace(TINY_SHAPES["llama"], ffn_width=256)
    assert SHAPES.keys() >= gpu_report.BENCHMARKS.keys()
    monkeypatch.setattr(doctor, "cases", lambda: conformance.cases(ops="glu"))
    for name, value in {
        "TINY_SHAPES": {"llama": small},
        "SHAPES": {"small": small},
        "BENCHMARKS": {"small": "Q1_0"},
        "WORKLOADS": (Workload(n_prompt=4), Workload(n_gen=1)),
        "PROMPT": 5,
    }.items():
        monkeypatch.setattr(gpu_report, name, value)

    def run(*flags):
        status = main(["gpu-report", "-o", str(tmp_path / "report.md"), *flags])
        return status, (tmp_path / "report.md").read_text()

    return run


@slow
def test_a_sound_gpu_passes(report):
    status, text = report("--minutes", "600")
    assert status == 0 and "Every check passed." in text and "FAILED" not in text, text
    for line in (
        r"GPU \| cuda, GPU 0: Emulated GPU, sm_90, .* CUDA 13.0",
        r"conformance \| (\d+) of \1 conformance cases pass",
        r"tiny llama \| KL offloaded \S+, split \S+, on two GPUs \S+",
        r"tiny llama \| Q4_0: ",
        r"small Q1_0, cut \| KL 4 layers",
        r"small Q1_0 \| pp4: [\d.]+ tokens/s",
        r"small Q1_0 \| tg1: [\d.]+ tokens/s, .*% of the \d+ GB/s measured",
    ):
        assert re.search(line, text), (line, text)


@slow
def test_a_wrong_kernel_fails_each_kind_of_check(report, sabotage):
    sabotage("case GATE_SILU: return x *", "case GATE_SILU: return")
    status, text = report("--minutes", "600")
    failed = re.findall(r"^\| (.+?) \| FAILED", text, re.MULTILINE)
    assert status == 1 and "Failures: 5." in text
    assert failed == ["conformance", "conformance", "tiny llama", "tiny llama", "small Q1_0, cut"]


def test_steps_that_there_is_no_time_for_count_as_failures(report):
    status, text = report("--minutes", "1e-12")
    assert status == 1 and text.count("not run: out of time") == 4


def test_with_no_gpu_there_is_one_line_and_no_report(tmp_path, capsys):
    assert main(["gpu-report", "-o", str(tmp_path / "report.md")]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1 and not list(tmp_path.iterdir())
