"""Traces of NumPy and PyTorch models, and transformers as the oracle for a file."""

import json
import sys

import gguf
import numpy as np
import pytest

from refllm.cli.main import main
from refllm.convert import convert_model
from refllm.errors import BackendError, InvalidInputError
from refllm.files import open_model
from refllm.quant import dequantize, quantize
from refllm.tools.diff import Tracer, diff, record
from tests.convert.checkpoints import bpe_files, write_files
from tests.diff.test_docs import run_examples
from tests.models.hf_models import MODELS, stored_layout, write_checkpoint

TOKENS = list(range(7, 37))  # longer than every window


def test_passes_are_joined_and_the_values_are_copied(tiny):
    good = record(tiny(), "reference", tokens=[1, 2, 3], steps=1)
    tracer = Tracer()
    for rows in (slice(0, 3), slice(3, 4)):
        for name in ("blk.0.out", "blk.1.out", "logits"):
            values = good.tensors[name][None, rows].copy()
            assert tracer.add(name, values) is values
            values[:] = 0
    trace = tracer.trace(good.tokens, n_prompt=3)
    assert trace.prompt == [1, 2, 3]
    assert diff(tiny(), trace, threads=1)
    with pytest.raises(InvalidInputError, match="each of 5 tokens"):
        tracer.trace([1, 2, 3, 4, 5])


def test_what_transformers_needs_is_named(tiny, tmp_path, monkeypatch):
    with pytest.raises(InvalidInputError, match="--source"):
        diff(tiny(), "transformers")
    with pytest.raises(InvalidInputError, match="only against transformers"):
        diff(tiny(), "reference", source=tmp_path)
    with pytest.raises(InvalidInputError, match=r"no config\.json"):
        diff(tiny(), "transformers", source=tmp_path)
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(BackendError, match=r"refllm\[transformers\]"):
        diff(tiny(), "transformers", source=tmp_path)


def converted(name, tmp_path, kind):
    folder = write_checkpoint(tmp_path / "checkpoint", stored_layout(name))
    files = bpe_files()  # as transformers can read them
    files["tokenizer_config.json"]["bos_token"] = "<|im_start|>"
    write_files(folder, {name: json.dumps(content).encode() for name, content in files.items()})
    return folder, convert_model(folder, tmp_path / "model.gguf", kind)


@pytest.mark.peer
@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
@pytest.mark.parametrize("name", [name for name in MODELS if name != "phi3-long"])  # that needs 65 tokens
def test_every_architecture_agrees_with_transformers(name, kind, tmp_path):
    folder, path = converted(name, tmp_path, kind)
    report = diff(path, "transformers", source=folder, tokens=TOKENS, steps=0, threads=1)
    assert report, report.verdict
    assert not report.unchecked
    # It sees inside each layer, if the gguf package has the architecture's tensor names.
    is_known = open_model(path).metadata["general.architecture"] in gguf.MODEL_ARCH_NAMES.values()
    assert is_known == any(check.op == "matmul" and check.layer == 0 for check in report.checks)


@pytest.mark.peer
def test_transformers_blames_the_file_and_finds_the_cause(tmp_path, capsys):
    folder, path = converted("mistral", tmp_path, "Q8_0")
    command = ["diff", "-m", str(path), "-t", "1", "--against", "transformers", "--source", str(folder)]
    assert main([*command, "--json", "--override-kv", "llama.rope.freq_base=float:5e5"]) == 1
    verdict = json.loads(capsys.readouterr().out)["verdict"]
    assert "the file first departs from transformers at attend in layer 0" in verdict
    assert "The original matches with RoPE base 10000." in verdict

    file = open_model(path)
    weights = dequantize(file.tensor("blk.1.attn_q"))
    rows = np.arange(len(weights)).reshape(-1, 32)
    order = np.hstack([rows[:, 0::2], rows[:, 1::2]]).ravel()
    file.tensors["blk.1.attn_q.weight"] = quantize(weights[order], "Q8_0", name="blk.1.attn_q.weight")
    report = diff(file, "transformers", source=folder, threads=1)
    assert report.first_fault.name == "blk.1.attn_q"
    assert "permuted once more" in report.causes[0]

    changes = {"tokenizer.ggml.add_bos_token": True, "tokenizer.chat_template": "{{ messages[0].content }}"}
    report = diff(open_model(path, changes), "transformers", source=folder, threads=1)
    assert [check.name for check in report.faults] == ["tokenizer", "chat template"]


@pytest.mark.peer
def test_watch_refuses_a_wrong_name_and_removes_its_hooks():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)).bfloat16()
    x = torch.ones(1, 3, 4).bfloat16()
    tracer = Tracer()
    with (
        pytest.raises(InvalidInputError, match="no submodule"),
        tracer.watch(model, {"layers.*": "blk.*.out"}),
    ):
        pass
    with tracer.watch(model, {"*": "blk.*.out"}, inputs={"0": "token_embd"}):
        y = model(x)
    model(x)
    trace = tracer.trace(torch.tensor([[5, 6, 7]]))
    assert trace.stored_as == dict.fromkeys(["token_embd", "blk.0.out", "blk.1.out"], "BF16")
    assert np.array_equal(trace.tensors["blk.1.out"], y[0].detach().float().numpy())


@pytest.mark.peer
def test_the_pages_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    converted("mistral", tmp_path, "Q8_0")
    run_examples("tracing.md")
