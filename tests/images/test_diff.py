"""`refllm diff --image`, which judges a vision encoder."""

import json
from functools import partial

import pytest

from refllm.backends.reference import ReferenceBackend
from refllm.cli.main import main
from refllm.tools.diff import diff_encoder
from tests.images import families
from tests.images.helpers import NOISE
from tests.outside import peer_path


class CausalAttention(ReferenceBackend):
    def attend(self, q, cache, batch, *rest):
        batch.causal = True
        return super().attend(q, cache, batch, *rest)


class WrongHeadActivation(ReferenceBackend):
    def activate(self, x, kind):
        return super().activate(x, "silu" if kind == "gelu_erf" else kind)


def test_the_command_finds_cpu_sound(path, mmproj, tmp_path, capsys):
    (tmp_path / "a.png").write_bytes(NOISE)
    flags = ["diff", "-m", str(path), "--mmproj", str(mmproj), "-t", "1"]
    image = ["--image", str(tmp_path / "a.png")]
    assert main([*flags, *image, "--json"]) == 0
    names = {check["name"] for check in json.loads(capsys.readouterr().out)["checks"]}
    assert {"v.patch_embd", "v.blk.1.attend", "v.blk.1.out", "mm.0", "mm.out"} <= names
    assert main([*flags, *image, "--tolerance", "matmul=1e-6"]) == 1
    assert "DIFFER" in capsys.readouterr().out
    for others in (
        [],
        [*image, "-n", "2"],
        [*image, "--against", "transformers"],
        [*image, "--cache-type", "q8_0"],
    ):
        assert main([*flags, *others]) == 2


@pytest.mark.parametrize(
    ("backend", "faults"),
    [(CausalAttention, ["v.blk.0.attend", "v.blk.1.attend"]), (WrongHeadActivation, ["mm.0.activate"])],
)
def test_only_the_faulty_op_is_blamed(path, mmproj, backend, faults):
    report = diff_encoder(path, mmproj, NOISE, backend(1))
    assert [check.name for check in report.checks if not check.passed] == faults
    assert faults[0] in report.verdict and not report


@pytest.mark.slow
@pytest.mark.parametrize("name", families.FAMILIES)
def test_cpu_passes_in_every_family(name, tmp_path):
    paths = families.converted(families.stored_checkpoint(tmp_path, name))
    report = diff_encoder(*paths, NOISE, max_tokens=40, threads=1)
    assert report, report


@pytest.mark.peer
@pytest.mark.parametrize("name", families.FAMILIES)
def test_llama_cpp_passes_in_every_family(name, tmp_path):
    paths = families.converted(families.stored_checkpoint(tmp_path, name))
    report = diff_encoder(*paths, NOISE, "llama.cpp", max_tokens=40, threads=1, llama_cpp=peer_path("build"))
    assert report, report
    assert {"v.inputs", "v.blk.1.attn_k", "v.blk.1.ffn_down", "v.blk.0.out"} <= {
        c.name for c in report.checks
    }


@pytest.mark.peer
def test_a_fault_is_found_among_llama_cpps_tensors(path, mmproj, monkeypatch):
    judged = partial(diff_encoder, path, mmproj, NOISE, "llama.cpp", threads=1, llama_cpp=peer_path("build"))
    assert (report := judged()), report
    monkeypatch.setattr(ReferenceBackend, "rope", lambda self, x, *_: x)
    assert judged().first_fault.name == "v.blk.0.attend"
