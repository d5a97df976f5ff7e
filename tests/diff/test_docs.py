"""The examples in the manual run as they stand."""

import re

import pytest

from refllm.backends import conformance
from refllm.models import loading
from refllm.tools.diff import Trace, diff, record
from tests.outside import ROOT, peer_path


def run_examples(page, **names):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    for block in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(block, names)
    return names


def test_the_example_backend_conforms():
    names = run_examples("backends.md")
    for case in conformance.cases(ops=["rms_norm", "record"], formats="F32"):
        names["test_conforms"](case)


@pytest.mark.parametrize("against", ["cpu", pytest.param("llama.cpp", marks=pytest.mark.peer)])
def test_the_example_architecture_agrees(against, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "ARCHITECTURES", dict(loading.ARCHITECTURES))
    run_examples("models.md")
    build = peer_path("build") if against == "llama.cpp" else None
    assert diff("tiny-granite.gguf", against, llama_cpp=build, threads=1)


@pytest.mark.real
def test_the_lens_finds_paris_and_steering_finds_the_ocean(capsys):
    run_examples("hooks.md")["llm"].close()
    *_, last_layer, steered = capsys.readouterr().out.strip().splitlines()
    assert last_layer == "29 b' Paris'"
    assert "ocean" in steered


@pytest.mark.peer
def test_traces_pass_to_and_from_the_safetensors_package(tiny, tmp_path, monkeypatch):
    from safetensors.numpy import load_file

    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny-llama-Q8_0.gguf").symlink_to(tiny("llama", "Q8_0"))
    record("tiny-llama-Q8_0.gguf", "cpu").save("ours")
    read = load_file("ours")
    run_examples("diff.md", tokens=read["tokens"], logits=read["logits"])["test_my_engine"]()
    assert list(Trace.load("my-engine.safetensors").tensors) == ["logits"]
