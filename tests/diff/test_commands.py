import json
import shutil

import pytest

from refllm import backends
from refllm.cli.main import main
from refllm.errors import BackendError
from refllm.files import open_model
from refllm.tools import doctor
from refllm.tools.diff import comparison, record
from tests.diff.faults import WrongEps


def run(capsys, *args):
    status = main(list(map(str, args)))
    return status, *capsys.readouterr()


def test_synth_save_and_compare(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run(capsys, "synth", "--arch", "Qwen3", "--type", "q8_0")[:2] == (0, "tiny-qwen3-Q8_0.gguf\n")
    (tmp_path / "prompt.txt").write_bytes(b"\xef\xbb\xbfOnce upon\r\na time")
    common = "diff", "-m", "tiny-qwen3-Q8_0.gguf", "-t", 1
    status, out, _ = run(capsys, *common, "-f", "prompt.txt", "-n", 2, "--save", "cpu.trace")
    assert status == 0 and "2 decode steps" in out and out.splitlines()[-1].startswith("AGREE: cpu")
    status, out, _ = run(capsys, *common, "-p", "Once upon\na time", "--against", "cpu.trace", "--json")
    report = json.loads(out)
    assert status == 0 and report["agrees"] and report["first_fault"] is None
    assert len(report["kl"]) == len(report["tokens"]) == report["n_prompt"] + 2


def test_a_fault_exits_with_1_unless_the_tolerance_allows_it(tiny, tmp_path, capsys):
    record(tiny(), WrongEps(1), tokens=[1, 2, 3]).save(tmp_path / "t")
    common = "diff", "-m", tiny(), "-t", 1, "--against", tmp_path / "t", "--tokens", "[1, 2, 3]"
    status, out, _ = run(capsys, *common)
    assert status == 1 and "rms_norm in layer 0 (blk.0.attn_norm), position 0" in out
    status, out, _ = run(capsys, *common, "--tolerance", "rms_norm=1e-3", "-v")
    assert status == 0 and "blk.1.attn_k.rope" in out


@pytest.mark.parametrize(
    "args",
    [("--against", "nothing"), ("--tokens", "99999"), ("-f", "missing.txt"), ("--save", "no/such/folder")],
)
def test_what_cannot_run_exits_with_2(args, tiny, capsys):
    status, out, err = run(capsys, "diff", "-m", tiny(), *args)
    assert (status, out, len(err.splitlines())) == (2, "", 1)


def test_a_backend_that_crashes_exits_with_2(tiny, capsys, monkeypatch):
    monkeypatch.setattr(comparison, "record_backend", lambda *args: 1 / 0)
    assert run(capsys, "diff", "-m", tiny(), "--against", "reference")[0] == 2


def test_save_never_overwrites_the_model(tiny, tmp_path, capsys):
    path = shutil.copy(tiny(), tmp_path)
    assert run(capsys, "diff", "-m", path, "--save", path)[0] == 2
    assert open_model(path).tensors


def test_synth_follows_its_seed(tmp_path, capsys):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert run(capsys, "synth", "--type", "Q4_K_M", "--seed", seed, "-o", tmp_path / name)[0] == 0
    a, b, c = ((tmp_path / name).read_bytes() for name in "abc")
    assert a == b != c
    assert "gpt-oss" in run(capsys, "synth", "--list")[1]


@pytest.mark.parametrize("args", [("--arch", "mamba"), ("--type", "Q9"), ("--seed", "-1")])
def test_synth_refuses_and_writes_nothing(args, tmp_path, capsys):
    assert run(capsys, "synth", "-o", tmp_path / "m", *args)[0] == 1
    assert not list(tmp_path.iterdir())


def test_doctor_describes_the_machine_and_checks_cpu(capsys):
    status, out, _ = run(capsys, "doctor", "--backend", "cpu", "-t", 1)
    assert status == 0
    assert all(word in out for word in ("processor", "usable cores", "kernel cache", "AGREE: cpu"))


def test_doctor_fails_a_wrong_backend_and_a_missing_one_only_by_name(tiny, capsys, monkeypatch):
    def open_backend(name, threads):
        if name == "gpu":
            raise BackendError("no driver")
        return WrongEps(1) if name == "wrong" else backends.open_backend(name, threads)

    monkeypatch.setattr(doctor, "open_backend", open_backend)
    monkeypatch.setattr(doctor, "backend_names", lambda: ["gpu"])
    monkeypatch.setattr(doctor, "cases", lambda: backends.conformance.cases(ops="rms_norm"))
    status, out, _ = run(capsys, "doctor", "-m", tiny())
    assert status == 0 and "not usable: no driver" in out
    assert run(capsys, "doctor", "-m", tiny(), "--backend", "gpu")[0] == 1
    status, out, _ = run(capsys, "doctor", "-m", tiny(), "--backend", "wrong", "--conformance")
    assert status == 1 and "rms_norm in layer 0" in out and "fails rms_norm/eps-dominates" in out
