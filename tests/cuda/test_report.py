"""`refllm gpu-report` and `bench` on made-up GPUs, with lists cut down to what an emulator can afford."""

import json
import os
import re
import runpy
import sys
from dataclasses import replace

import pytest

from refllm.backends.cuda import CudaBackend
from refllm.cli import bench as bench_command
from refllm.cli.main import main
from refllm.cli.parser import Parser
from refllm.engine.gpus import Gpus
from refllm.tools import gpu_checks, gpu_report
from refllm.tools.bench import measure
from refllm.tools.bench.workload import Workload
from refllm.tools.synthetic import SHAPES, TINY_SHAPES
from tests.cuda.emulator.idle import IdleMachine
from tests.outside import ROOT

slow = pytest.mark.slow

FEW = "conformance/glu,tiny/llama,widths,speed"
PEER = """#!{python}
import sys
if "--list-devices" in sys.argv or "--help" in sys.argv:
    sys.exit(print("Available devices:\\n  {device}: a card (100 MiB, 90 MiB free)"))
print(*sys.argv, file=open(sys.argv[0] + ".calls", "a"))
print('{{"avg_ts": 30, "samples_ts": [10, 50]}}')
"""


@pytest.fixture
def report(emulate, unchecked, monkeypatch, tmp_path):
    emulate(archs=(90, 90), memory=(32 << 20,))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (ROOT / "tests/cuda/startup", ROOT))))
    monkeypatch.setenv("PRETEND_GPU", "emulated")
    small = replace(TINY_SHAPES["llama"], ffn_width=256)
    assert SHAPES.keys() >= gpu_checks.BENCHMARKS.keys()
    for name, value in {
        "TINY_SHAPES": {"llama": small},
        "SHAPES": {"small": small},
        "BENCHMARKS": {"small": "Q1_0"},
        "WORKLOADS": (Workload(n_prompt=4), Workload(n_gen=1)),
        "PROMPT": 5,
    }.items():
        monkeypatch.setattr(gpu_checks, name, value)

    def run(*flags):
        status = main(["gpu-report", "-o", str(tmp_path / "report.md"), "--minutes", "600", *flags])
        return status, (tmp_path / "report.md").read_text() if list(tmp_path.iterdir()) else ""

    return run


@slow
def test_a_sound_gpu_passes(report):
    status, text = report("--only", FEW)
    assert status == 0 and "speed passed." in text and "FAILED" not in text, text
    for line in (
        r"CUDA0 \| cuda, GPU 0: Emulated GPU, sm_90; .* CUDA 13.0",
        r"conformance/glu \| (\d+) of \1 cases pass",
        r"tiny/llama/F32 \| KL offloaded \S+, split \S+, on two GPUs \S+",
        r"tiny/llama/Q4_0 \| ",
        r"widths/small \| KL 4 layers of Q1_0",
        r"speed/small \| Q1_0 pp4: [\d.]+ tokens/s",
        r"speed/small \| Q1_0 tg1: [\d.]+ tokens/s, .*% of the \d+ GB/s measured",
    ):
        assert re.search(line, text), (line, text)


@slow
def test_a_wrong_kernel_fails_each_kind_of_check(report, monkeypatch):
    monkeypatch.setenv("PRETEND_FAULT", "case GATE_SILU: return x * => case GATE_SILU: return")
    status, text = report("--only", "conformance/glu,tiny,widths")
    failed = sorted(re.findall(r"^\| (.+?) \| FAILED", text, re.MULTILINE))
    assert status == 1 and "Failures: 4." in text
    assert failed == ["conformance/glu/silu", "tiny/llama/F32", "tiny/llama/Q4_0", "widths/small"]


@slow
def test_every_failure_is_listed_and_a_software_adapter_is_not_timed(report, monkeypatch):
    monkeypatch.setenv("PRETEND_GPU", "idle")
    monkeypatch.setattr(CudaBackend, "device_kind", lambda index: "software")
    status, text = report("--backend", "cuda", "--only", "conformance/activate,speed")
    assert status == 1 and len(re.findall(r"conformance/activate/\w+ \| FAILED", text)) == 6
    assert "speed/small | left out: a software adapter" in text and "tokens/s" not in text


def test_steps_that_there_is_no_time_for_count_as_failures(report):
    status, text = report("--only", FEW, "--minutes", "1e-12")
    assert status == 1 and text.count("not run: out of time") == 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--only tiny,conformance/matmu", "no check fits 'conformance/matmu'"),
        ("--backend cpu", "has no GPUs"),
        ("--backend nothing", "there is no backend"),
        ("--device none", "nothing to check"),
        ("--device CUDA2", "no device CUDA2"),
        ("--jobs 0", "at least 1"),
    ],
)
def test_bad_flags_leave_no_report(report, capsys, flags, message):
    assert report(*flags.split()) == (1, "") and message in capsys.readouterr().err


def test_with_no_gpu_there_is_one_line_and_no_report(tmp_path, capsys):
    assert main(["gpu-report", "-o", str(tmp_path / "report.md")]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1 and not list(tmp_path.iterdir())


@pytest.fixture
def bench(unchecked, tiny, capsys):
    def run(flags, *more):
        status = main(
            ["bench", "-m", str(tiny("Q8_0")), "-t", "1", "-r", "1", "-o", "json", *flags.split(), *more]
        )
        out, err = capsys.readouterr()
        return err if status else json.loads(out)

    return run


@pytest.fixture
def peer(tmp_path, monkeypatch):
    """Call it with the device that the peer lists. Beside the program is a file of its calls."""
    if os.name == "nt":
        pytest.skip("the stand-in is a script")
    IdleMachine().install(monkeypatch)

    def write(device):
        (path := tmp_path / "llama-bench").write_text(PEER.format(python=sys.executable, device=device))
        path.chmod(0o755)
        return path

    return write


@pytest.mark.parametrize("device", ["Vulkan0", "BLAS"])
def test_a_peer_that_is_not_a_cuda_build_is_refused(bench, peer, device):
    assert "is not a CUDA build" in bench("-p 4 -n 0 --peer", str(peer(device)))


def test_both_engines_run_one_whole_test_untimed_and_place_layers_alike(bench, peer, monkeypatch):
    lengths, read_prompts = [], measure.Sequences.read_prompts
    monkeypatch.setattr(
        measure.Sequences, "read_prompts", lambda s, n: lengths.append(n) or read_prompts(s, n)
    )
    program = peer("CUDA0")
    records = bench("-p 50 -n 0 -ngl 1,0 --peer", str(program))
    on_gpu, on_cpu = program.with_suffix(".calls").read_text().splitlines()
    assert [n for n in lengths if n] == [50, 50, 40, 50]
    assert "-ngl 2 -p 50 -n 0 -d 0 -r 2 " in on_gpu and on_gpu.endswith("--no-warmup")
    assert "-ngl 0 -dev none -p 40,50 " in on_cpu
    assert [record["peer_avg_ts"] for record in records] == [50, 30]


def test_a_software_adapter_is_not_benchmarked(bench, monkeypatch):
    IdleMachine().install(monkeypatch)
    monkeypatch.setattr(CudaBackend, "device_kind", lambda index: "software")
    for flags in ("--backend cuda", "--device CUDA0"):
        assert "software adapter" in bench(flags)
    assert [record["backends"] for record in bench("-p 1 -n 0 -ngl 99")] == ["cpu"]


@slow
def test_a_profile_has_the_time_launches_and_bytes_of_each_kernel(bench, emulate):
    machine = emulate(memory=(16 << 20,), processors=4)
    (record,) = bench("-p 0 -n 3 -ngl all --profile")
    rows = {row["op"]: row for row in record["profile"]}
    products = [row for name, row in rows.items() if " Q8_0 " in name and row["gb_per_s"]]
    assert rows["attend"]["launches"] == 3 * TINY_SHAPES["llama"].n_layers
    assert sum(row["share"] for row in rows.values()) == pytest.approx(1) and "host and copies" in rows
    nbytes = sum(row["gb_per_s"] * row["ms"] * 1e6 for row in products) / 3
    assert nbytes == pytest.approx(
        record["model_size"] - 384 * 256 * 34 / 32, rel=0.02
    )  # less the embeddings
    assert not machine.allocations and not machine.objects
    assert "all on one device" in bench("-p 1 -n 0 -ngl 1 --profile")


@pytest.mark.skipif(os.name == "nt", reason="the script is for Linux")
def test_the_script_for_a_gpu_machine_names_checks_and_flags_that_exist(tmp_path):
    script = runpy.run_path(str(ROOT / ".ci/gpu"))
    checks = gpu_checks.all_checks(Gpus(CudaBackend, [0]), tmp_path)
    for patterns in script["SANITIZED"].values():
        assert 0 < len(gpu_report._chosen(checks, patterns.split(","))) < len(checks) / 5
    assert script["GPU_MODELS"] == gpu_checks.BENCHMARKS
    bench_command.add_arguments(parser := Parser())
    assert parser.parse_args(script["GPU_TESTS"].split()).profile
    assert parser.parse_args(script["CPU_TESTS"].split()).shape[0] in SHAPES
