import json
import re
import xml.etree.ElementTree as ET
from dataclasses import replace

import numpy as np
import pytest

from refllm.errors import NumericalError, RefllmError
from refllm.files import open_model
from refllm.quant import FORMATS, dequantize, quantize
from refllm.tools.diff import Trace, comparison, diff, record
from tests.diff.faults import (
    FAULTS,
    N_PROMPT,
    DroppedBias,
    Engine,
    LosesACachedToken,
    WrongKvHeadMap,
    WrongRopePairing,
)
from tests.tiny_models import ALL_SHAPES, tiny_model

TOKENS = list(range(7, 7 + N_PROMPT))


@pytest.fixture
def without_causes(monkeypatch):
    """Across a wide gap, trying every mistake takes seconds. test_sparse.py covers that."""
    monkeypatch.setattr(comparison, "find_causes", lambda *arguments: ())


def only(trace, wanted):
    return replace(trace, tensors={name: values for name, values in trace.tensors.items() if wanted(name)})


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.engine.__name__)
def test_a_planted_fault_is_named(fault, tiny):
    report = diff(tiny(fault.like, "Q8_0"), fault.engine(1), tokens=TOKENS, threads=1)
    found = report.first_fault
    assert not report
    assert (found.layer, found.op, found.name, found.position) == (
        fault.layer,
        fault.op,
        fault.name,
        fault.position,
    )
    assert {check.op for check in report.faults} == {fault.op}  # nothing downstream is blamed
    assert fault.name in report.verdict
    if fault.cause is None:
        assert not report.causes
    else:
        assert any(fault.cause in cause for cause in report.causes), report.causes
        assert fault.cause in report.verdict


@pytest.mark.parametrize("like", ALL_SHAPES)
def test_every_architecture_agrees_on_cpu_and_as_a_saved_trace(like, tiny, tmp_path):
    report = diff(tiny(like, "Q4_0"), "cpu", tokens=TOKENS, threads=1)
    assert report
    assert len(report.checks) > 30
    report.trace.save(tmp_path / "trace")
    assert diff(tiny(like, "Q4_0"), tmp_path / "trace", threads=1).checks == report.checks[1:]


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(name, marks=() if name in ("F32", "F16", "Q8_0") else pytest.mark.peer)
        for name in FORMATS
    ],
)
def test_every_format_agrees_on_cpu(kind, tiny):
    assert diff(tiny("llama", kind), "cpu", threads=1)


@pytest.mark.parametrize("cache_type", ["f32", "q8_0", "q4_0"])
def test_every_cache_type_agrees(cache_type, tiny):
    assert diff(tiny("qwen3"), "reference", cache_type=cache_type, threads=1)


def test_rounding_errors_of_equal_inputs_may_add_up(tiny):
    """OLMo 2 multiplies its embeddings with no norm between, and at 4 bits those have few values."""

    class RoundsAsLlamaCpp(Engine):
        def matmul(self, x, weight, bias=None):
            steps = np.abs(x).reshape(len(x), -1, 256).max(axis=2).repeat(256, axis=1) / 127
            return (np.round(x / steps) * steps) @ self.decoded(weight).T

    trace = record(tiny("olmo2", "Q4_K"), RoundsAsLlamaCpp(1), tokens=range(7, 67), steps=0)
    trace = only(trace, lambda name: name in ("token_embd", "blk.0.attn_q", "blk.0.attn_k", "blk.0.attn_v"))
    assert max(check.share for check in diff(tiny("olmo2", "Q4_K"), trace, threads=1).checks) < 0.7


def test_a_cause_may_bring_rounding_errors_of_its_own(tiny):
    """One KV head's values are tiny, so what is allowed for its readers is too little for another head's."""
    file = open_model(tiny("llama", "F16"))
    weights = dequantize(file.tensor("blk.1.attn_v"))
    weights[:32] /= 100
    file.tensors["blk.1.attn_v.weight"] = quantize(weights, "F16", name="blk.1.attn_v.weight")
    report = diff(file, WrongKvHeadMap(1), tokens=TOKENS[:12], steps=0, threads=1)
    assert "KV head h % Hkv" in report.verdict


def test_accumulated_error_never_decides(tiny):
    report = diff(tiny("qwen35", "Q8_0"), Engine(1), tokens=TOKENS, threads=1)
    assert report
    assert any(check.drift > 100 * check.tolerance for check in report.checks if check.op == "add")


@pytest.mark.usefixtures("without_causes")
def test_a_trace_of_layer_outputs_names_the_layer(tiny):
    path = tiny("llama", "Q8_0")
    healthy, faulty = (
        diff(
            path, only(record(path, engine(1), tokens=TOKENS), lambda name: name.endswith(".out")), threads=1
        )
        for engine in (Engine, WrongRopePairing)
    )
    assert healthy
    assert [check.name for check in faulty.faults] == ["blk.1.out"]
    assert "blk.1.attn_q.rope" in faulty.first_fault.covers


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
@pytest.mark.usefixtures("without_causes")
def test_a_trace_of_logits_alone_is_judged_by_kl(kind, tiny):
    path = tiny("llama", kind)
    healthy, faulty = (
        only(record(path, engine(1), tokens=TOKENS), lambda name: name == "logits")
        for engine in (Engine, WrongRopePairing)
    )
    assert diff(path, healthy, threads=1)
    assert diff(path, faulty, threads=1).first_fault.op == "logits"
    for trace, agrees in ((healthy, True), (faulty, False)):
        last = Trace(
            trace.tokens,
            {"logits": trace.tensors["logits"][-4:]},
            logit_rows=np.arange(N_PROMPT, N_PROMPT + 4),
        )
        assert diff(path, last, threads=1).agrees == agrees


@pytest.mark.usefixtures("without_causes")
def test_logits_alone_show_a_fault_that_only_decoding_has(tiny):
    trace = only(record(tiny(), LosesACachedToken(1), tokens=TOKENS, steps=8), lambda name: name == "logits")
    assert diff(tiny(), trace, threads=1).first_fault.position == N_PROMPT + 2


@pytest.mark.usefixtures("without_causes")
def test_a_near_tie_between_experts_is_reported_and_a_clear_loser_fails(tiny):
    path = tiny("mixtral", "Q8_0")
    healthy = record(path, Engine(1), tokens=TOKENS)
    ranked = np.sort(healthy.tensors["blk.1.ffn_gate_inp"][:N_PROMPT])
    margins = ranked[:, -2] - ranked[:, -3]

    def with_third_best_at(position):
        class Swaps(Engine):
            def route(self, scores, k):
                if self.layer == 1 and len(scores) > 1:
                    scores = scores.copy()
                    third, second = np.argsort(scores[position])[-3:-1]
                    scores[position, second] = scores[position, third] - 1
                return super().route(scores, k)

        return record(path, Swaps(1), tokens=TOKENS)

    tied, lost = with_third_best_at(margins.argmin()), with_third_best_at(margins.argmax())
    for endings in ((".out", ".route"), ".out"):
        # Which of the two the reference sides with is down to rounding.
        reports = [
            diff(path, only(trace, lambda name, endings=endings: name.endswith(endings)), threads=1)
            for trace in (healthy, tied)
        ]
        assert all(reports)
        notes = "\n".join(note for report in reports for note in report.notes)
        assert re.search(rf"^blk.1.* near-tie .* {margins.argmin()}\b", notes, re.M)
        fault = diff(
            path, only(lost, lambda name, endings=endings: name.endswith(endings)), threads=1
        ).first_fault
        assert (fault.layer, fault.position) == (1, margins.argmax())


@pytest.mark.usefixtures("without_causes")
def test_many_near_ties_do_not_excuse_wrong_logits(tmp_path):
    experts = {"expert_count": 64, "expert_used_count": 8}
    path = tiny_model(tmp_path / "m.gguf", "Q8_0", like="mixtral", ffn_width=32, settings=experts)
    trace = only(record(path, Engine(1), tokens=TOKENS[:12]), lambda name: name == "logits")
    assert diff(path, trace, threads=1)
    logits = trace.tensors["logits"]
    logits[-1] = logits[0]
    assert "near-tie between experts at position 15" in diff(path, trace, threads=1).notes[0]
    with pytest.raises(RefllmError, match="at least 3 tokens"):
        diff(path, Trace(trace.tokens, {"logits": logits[-1:]}, logit_rows=np.array([15])), threads=1)
    logits[12:] = logits[0]
    assert diff(path, trace, threads=1).first_fault.position == 12


@pytest.mark.parametrize("like", ["llama", "bert"])
def test_a_damaged_file_is_not_blamed_on_the_engine(like, tiny):
    file = open_model(tiny(like))
    weight = file.tensors["blk.1.ffn_up.weight"]
    file.tensors[weight.name] = replace(weight, data=np.full_like(weight.data, 255))
    with pytest.raises(NumericalError, match=r"ffn_up\.weight itself is not finite"):
        diff(file, "reference", threads=1)


def test_experts_that_do_not_exist_are_a_fault_and_no_crash(tiny):
    trace = record(tiny("mixtral"), "reference", threads=1)
    trace.tensors["blk.0.route"][3, 0, 0] = 99
    fault = diff(tiny("mixtral"), trace, threads=1).first_fault
    assert (fault.name, fault.position) == ("blk.0.route", 3)


def test_nan_is_a_fault_and_the_json_stays_valid(tiny):
    trace = record(tiny(), "reference", threads=1)
    trace.tensors["blk.1.ffn_up"][2, 7] = trace.tensors["logits"][2] = np.nan
    report = json.loads(json.dumps(diff(tiny(), trace, threads=1).to_json(), allow_nan=False))
    assert [report["first_fault"][key] for key in ("name", "position", "error")] == ["blk.1.ffn_up", 2, None]


def test_other_token_ids_are_the_first_fault(tiny):
    trace = record(tiny(), "reference", prompt="one two three", threads=1)
    assert diff(tiny(), trace, prompt="one two three", threads=1)
    report = diff(tiny(), trace, tokens=[*trace.prompt[:2], 5], threads=1)
    assert [(check.op, check.position) for check in report.faults] == [("tokenize", 2)]


def test_an_override_tests_a_guess_about_the_other_engine(tiny):
    other = open_model(tiny(), {"llama.rope.freq_base": 5e5})
    trace = record(other, "reference", threads=1)
    assert diff(tiny(), trace, threads=1).first_fault.op == "rope"
    assert diff(other, trace, threads=1)


def test_tolerances_can_be_changed_by_op_by_type_and_all_at_once(tiny):
    path = tiny("qwen2", "Q8_0")
    healthy, faulty = (record(path, engine(1)) for engine in (Engine, DroppedBias))
    assert diff(path, faulty, tolerances={"matmul:q8_0": 5}, threads=1)
    assert not diff(path, faulty, tolerances={"matmul:Q4_0": 5}, threads=1)
    assert not diff(path, healthy, tolerances={"matmul": 1e-4}, threads=1)
    assert not diff(path, healthy, tolerance_scale=0.01, threads=1)


def test_the_notebook_view_plots_every_tensor_and_escapes_the_engines_name(tiny):
    trace = replace(record(tiny(), WrongRopePairing(1)), engine="<script>\x1b[2J")
    report = diff(tiny(), trace, threads=1)
    page = ET.fromstring(f"<div>{report._repr_html_()}</div>")
    assert [dot.get("fill") for dot in page.iter("circle")].count("#d00") == len(report.faults) == 2
    assert page.find("table") is not None and not list(page.iter("script"))
    assert "\x1b" not in repr(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens": []}, "no tokens"),
        ({"tokens": [10**6]}, "outside the vocabulary"),
        ({"tokens": [1], "prompt": "a"}, "not both"),
        ({"tokens": [1], "steps": 5000}, "do not fit"),
        ({"steps": -1}, "steps cannot be"),
        ({"cache_type": "q3"}, "no cache type"),
        ({"tolerances": {"rop": 1}}, "no tolerance"),
        ({"tolerance_scale": float("nan")}, "above 0"),
        ({"against": "lama.cpp"}, "neither a trace file nor"),
        ({"llama_cpp": "."}, "only against llama.cpp"),
        ({"against": "llama.cpp", "llama_cpp": "nowhere"}, "holds no libllama"),
    ],
)
def test_bad_options_are_refused(options, message, tiny):
    with pytest.raises(RefllmError, match=message):
        diff(tiny(), **{"against": "reference", **options})
