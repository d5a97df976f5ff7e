"""Traces with gaps: what they can show, and what the verdict says when they cannot."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

from refllm.cli.main import main
from refllm.files import open_model
from refllm.files.safetensors import read_with_metadata
from refllm.quant import dequantize, quantize
from refllm.tools.diff import Trace, diff, judge, record
from refllm.tools.quantize import quantize_model
from tests.diff.faults import AnUnusualRopeBase, AttentionScaleATenthHigh, Engine, UnpermutedQueriesAndKeys
from tests.diff.test_verdicts import only
from tests.real_models import smollm2
from tests.tiny_models import ALL_SHAPES

TOKENS = list(range(7, 19))


def layers_and_logits(trace):
    return only(trace, lambda name: name.endswith((".out", "logits")))


@pytest.mark.parametrize("like", ALL_SHAPES)
def test_a_sound_engine_agrees_on_layer_outputs(like, tiny):
    path = tiny(like, "Q8_0")
    report = diff(path, layers_and_logits(record(path, Engine(1), tokens=TOKENS)), threads=1)
    assert report, report


def test_five_tokens_show_a_wrong_rope_base_and_name_the_right_one(tiny):
    path = tiny("llama", "Q8_0")
    other = open_model(path, {"llama.rope.freq_base": 1e5})
    trace = layers_and_logits(record(other, Engine(1), tokens=TOKENS[:5], steps=0))
    report = diff(open_model(path, {"llama.rope.freq_base": 1e4}), trace, threads=1)
    assert not report
    assert report.causes == ("RoPE base 100000",)


@pytest.mark.parametrize(
    ("engine", "kind", "cause"),
    [
        (AnUnusualRopeBase, "Q8_0", "RoPE base 25000"),
        (AttentionScaleATenthHigh, "F16", "an attention scale 1.1 times the right one"),
    ],
)
def test_a_wrong_number_is_fitted_across_a_gap(engine, kind, cause, tiny):
    trace = layers_and_logits(record(tiny("llama", kind), engine(1), tokens=TOKENS, steps=0))
    assert diff(tiny("llama", kind), trace, threads=1).causes == (f"{cause} (a fitted number)",)


@pytest.mark.real
def test_five_tokens_show_a_wrong_rope_base_in_smollm2():
    original = record(smollm2("F16"), "reference", prompt="The capital of France is", steps=0)
    trace = layers_and_logits(original)
    assert diff(smollm2("Q8_0"), trace, threads=1)
    report = diff(open_model(smollm2("Q8_0"), {"llama.rope.freq_base": 1e4}), trace, threads=1)
    assert report.causes == ("RoPE base 100000",)


def test_a_change_beyond_the_stated_blind_spot_is_caught(tiny):
    path = tiny("llama", "Q8_0")
    trace = layers_and_logits(record(path, Engine(1), tokens=TOKENS))
    sound = diff(path, trace, threads=1)
    (size,) = (check.blind_spot for check in sound.checks if check.name == "blk.1.out")
    assert size < 0.03 and size <= sound.blind_spot
    assert "It could have missed a change of" in sound.verdict
    trace.tensors["blk.1.out"] *= 1 + 1.2 * size
    assert diff(path, trace, threads=1).first_fault.name == "blk.1.out"


def test_what_comes_after_the_last_tensor_is_said_to_be_unchecked(tiny):
    report = diff(tiny(), only(record(tiny(), "reference"), lambda name: name == "blk.0.out"), threads=1)
    assert report and report.blind_spot == math.inf
    assert "any fault in blk.1.attn_norm to logits" in report.verdict


def test_logits_that_rounding_cannot_explain_are_inconclusive_not_agreed(tiny, tmp_path, capsys):
    path = tiny("llama", "Q8_0")
    trace = only(record(path, Engine(1), tokens=TOKENS), lambda name: name == "logits")
    trace.tensors["logits"] *= 1.1
    trace.save(tmp_path / "t")
    command = ["diff", "-m", str(path), "-t", "1", "--against", str(tmp_path / "t"), "--json"]
    assert main(command) == 1
    capsys.readouterr()
    assert main([*command, "--tolerance", "kl=0.5"]) == 2
    report = json.loads(capsys.readouterr().out)
    assert report["inconclusive"] and not report["agrees"] and report["first_fault"] is None
    assert report["verdict"].startswith("INCONCLUSIVE") and "add each layer's blk.N.out" in report["verdict"]


def test_a_large_kl_beside_an_agreement_is_explained(tiny, monkeypatch):
    monkeypatch.setattr(judge, "LARGE_KL", 1e-6)

    class Amplifies(Engine):
        def matmul(self, x, weight, bias=None):
            return super().matmul(x, weight, bias) * np.float32(1.1)

    path = tiny("llama", "Q8_0")
    assert "so rounding explains the KL" in diff(path, Engine(1), threads=1).text()
    trace = record(path, Amplifies(1))
    assert "multiplied by 1.1" in diff(path, trace, threads=1).verdict


def test_a_trace_can_say_that_q_and_k_are_in_hugging_faces_order(tiny, tmp_path):
    class HuggingFace(UnpermutedQueriesAndKeys):
        def rope(self, x, batch, rope):
            return super().rope(x, batch, replace(rope, neox=True))

    trace = record(tiny(), HuggingFace(1), tokens=TOKENS)
    assert 'qk_order "hf"' in diff(tiny(), trace, threads=1).verdict
    replace(trace, qk_order="hf").save(tmp_path / "hf")
    trace.save(tmp_path / "plain")
    assert diff(tiny(), tmp_path / "hf", threads=1)
    assert [read_with_metadata(tmp_path / name)[1]["version"] for name in ("plain", "hf")] == ["1", "2"]


@pytest.mark.parametrize("like", ["llama", "mixtral"])
def test_a_trace_can_say_that_its_weights_were_not_quantized(like, tiny, tmp_path):
    quantize_model(tiny(like), tmp_path / "q4.gguf", "Q4_0", threads=1)
    trace = record(tiny(like), "reference", tokens=TOKENS)
    assert not diff(tmp_path / "q4.gguf", trace, threads=1)
    original = replace(trace, weights="original")
    assert diff(tmp_path / "q4.gguf", original, threads=1)
    assert diff(tmp_path / "q4.gguf", layers_and_logits(original), threads=1)


@pytest.mark.parametrize("wanted", ["", ".out"])
def test_half_precision_overflow_is_named(wanted, tiny):
    class Overflows(Engine):
        def matmul(self, x, weight, bias=None):
            y = super().matmul(x, weight, bias)
            return np.where(np.abs(y) > 65504, y * np.inf, y)

    file = open_model(tiny())
    weights = dequantize(file.tensor("blk.1.ffn_down"))
    weights[7] *= 3e5
    file.tensors["blk.1.ffn_down.weight"] = quantize(weights, "F32", name="blk.1.ffn_down.weight")
    with np.errstate(all="ignore"):
        trace = record(file, Overflows(1), tokens=TOKENS, steps=0)
    trace = Trace(trace.tokens, only(trace, lambda name: name.endswith(wanted)).tensors)
    assert "ffn_down overflowing half precision" in diff(file, trace, threads=1).causes
