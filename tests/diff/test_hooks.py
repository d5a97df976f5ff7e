import numpy as np
import pytest

from refllm import Llama
from refllm.backends import open_backend
from refllm.engine.hooks import Hook
from refllm.engine.placement import load_stages
from refllm.engine.runner import Runner
from refllm.errors import InvalidInputError, NumericalError
from refllm.files import open_model, write_gguf
from refllm.models import load_model
from refllm.quant import dequantize, quantize

TOKENS = list(range(7, 67))
LAYER = (
    "attn_norm attn_q attn_k attn_v attn_q.rope attn_k.rope attend attn_output mid "
    "ffn_norm ffn_gate ffn_up ffn_gate.glu ffn_down out"
)


@pytest.fixture(params=["reference", "cpu"])
def run(request, tiny):
    """run(like, pattern=function, ...) gives the logits for TOKENS."""
    with open_backend(request.param, 1) as backend:

        def logits(like, hooks=(), n_outputs=None):
            runner = Runner(load_model(open_model(tiny(like)), backend), 64)
            runner.hooks = [Hook(*hook) for hook in hooks]
            return runner.logits(TOKENS, n_outputs)

        yield logits


@pytest.fixture
def llm(tiny):
    with Llama(str(tiny()), n_ctx=256, n_threads=1, verbose=False) as llm:
        yield llm


def generate(llm):
    return llm("Once upon a time " * 24, max_tokens=6, temperature=0)["choices"][0]["text"]


def test_every_step_has_its_name_and_watching_changes_nothing(run):
    seen = []
    assert np.array_equal(run("llama", [("*", seen.append)], 2), run("llama", n_outputs=2))
    layers = [f"blk.{layer}.{name}" for layer in (0, 1) for name in LAYER.split()]
    assert [tensor.name for tensor in seen] == ["token_embd", *layers, "output_norm", "logits"]
    rope, logits = seen[5], seen[-1]
    assert (rope.op, rope.layer, rope.inputs, rope.values.shape) == (
        "rope",
        0,
        ("blk.0.attn_q",),
        (60, 8, 32),
    )
    assert (logits.layer, logits.weight, logits.positions.tolist()) == (None, "output.weight", [58, 59])


def test_a_replacement_flows_on_and_hooks_see_each_others(run):
    seen = {}
    hooks = [
        ("blk.1.ffn_down", lambda t: 0 * t.values),
        ("blk.1.*", lambda t: seen.update({t.name: t.values})),
    ]
    assert not np.allclose(run("llama", hooks), run("llama"), atol=0.1)
    assert not seen["blk.1.ffn_down"].any()
    assert np.array_equal(seen["blk.1.out"], seen["blk.1.mid"])


@pytest.mark.parametrize("like", ["llama", "gemma3", "gpt2"])
def test_the_lens_on_the_last_layer_gives_the_logits(like, run):
    lenses = []
    logits = run(like, [("blk.*.out", lambda t: lenses.append(t.logits()))])
    assert np.array_equal(lenses[-1], logits)
    assert not np.allclose(lenses[0], logits, atol=0.1)


def test_attention_weights_show_the_mask_the_window_and_the_sinks(run):
    maps = []
    run("gpt-oss", [("*.weights", lambda t: maps.append(t.values))])
    sliding, full = maps
    distance = np.arange(60)[:, None] - np.arange(60)
    assert np.array_equal(full[:, 3] > 0, distance >= 0)
    assert np.array_equal(sliding[:, 3] > 0, (distance >= 0) & (distance < 48))
    assert 0 < full.sum(-1).min() < 0.5 and full.sum(-1).max() < 1


def test_attention_weights_can_be_replaced(run):
    same = run("gpt-oss", [("blk.1.attend.weights", lambda t: t.values.copy())])
    np.testing.assert_allclose(same, run("gpt-oss"), atol=1e-3)
    seen = []
    only_itself = np.eye(60)[:, None].repeat(8, axis=1)
    hooks = [
        ("blk.0.attend.weights", lambda t: only_itself),
        ("blk.0.attn_v", seen.append),
        ("blk.0.attend", seen.append),
    ]
    run("llama", hooks)
    np.testing.assert_allclose(
        seen[1].values, seen[0].values.reshape(60, 2, 32).repeat(4, axis=1), rtol=1e-3, atol=1e-6
    )


@pytest.mark.parametrize(
    ("pattern", "function", "message"),
    [
        ("blk.0.out", lambda t: t.values[:, :5], "must return None or an array of shape"),
        ("blk.0.out", lambda t: "text", "not str"),
        ("blk.0.route", lambda t: t.values + 6, "experts that exist"),
        ("blk.0.attn_k", lambda t: t.logits(), "not that of hidden states"),
        ("blk.0.out", None, "takes a pattern"),
    ],
)
def test_a_bad_hook_is_refused(pattern, function, message, run):
    with pytest.raises(InvalidInputError, match=message):
        run("mixtral", [(pattern, function)])


def test_steering_changes_the_text_and_leaves_nothing_in_the_cache(llm):
    plain, positions = generate(llm), []
    direction = np.random.default_rng(0).normal(size=256)
    with llm.hook("blk.0.out", lambda t: positions.extend(t.positions) or t.values + 3 * direction):
        assert generate(llm) != plain
    assert positions == list(range(len(positions))) and len(positions) > 64  # no prefix was reused
    n_seen = len(positions)
    assert generate(llm) == plain and len(positions) == n_seen


def test_a_model_in_two_stages_has_the_same_names(tiny):
    backends = [open_backend("reference", 1), open_backend("cpu", 1)]
    stages = load_stages(
        open_model(tiny()), list(zip(backends, (range(1), range(1, 2)), strict=True)), [], 64
    )
    with Runner(stages[0].model, 64, stages=stages) as runner:
        seen = []
        runner.hooks = [Hook("blk.*", lambda t: seen.append(t.name))]
        runner.logits(TOKENS)
    assert seen == [f"blk.{layer}.{name}" for layer in (0, 1) for name in LAYER.split()]


def test_a_hooks_error_reaches_the_caller_and_the_model_lives_on(llm):
    plain = generate(llm)
    with pytest.raises(ZeroDivisionError), llm.hook("blk.1.mid", lambda t: 1 / 0):
        generate(llm)
    assert generate(llm) == plain


def test_a_pattern_that_never_matched_is_reported(llm, caplog):
    with llm.hook("blk.0.attnq", print):
        generate(llm)
    assert "'blk.0.attnq' matched no" in caplog.text


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("like", "name", "value", "message"),
    [
        ("llama", "blk.1.ffn_up", np.nan, r"NaN first comes out of matmul in layer 1 .*ffn_up.weight itself"),
        ("qwen35", "blk.1.ssm_norm", np.inf, r"infinity first comes out of rms_norm in layer 1 .*damaged"),
        ("arcee", "blk.0.ffn_up", 1e30, r"activate in layer 0 \(blk.0.ffn_up.activate\), at position \d+$"),
    ],
)
def test_non_finite_logits_name_their_origin(backend, like, name, value, message, tiny, tmp_path):
    file = open_model(tiny(like))
    weight = quantize(dequantize(file.tensors[f"{name}.weight"]).copy(), "F32", name=f"{name}.weight")
    weight.data.view(np.float32)[5] = value
    write_gguf(
        tmp_path / "bad.gguf", file.metadata, {**file.tensors, weight.name: weight}, file.metadata_types
    )
    with Llama(
        str(tmp_path / "bad.gguf"), n_ctx=256, n_batch=32, n_threads=1, backend=backend, verbose=False
    ) as llm:
        for _ in range(2):
            with pytest.raises(NumericalError, match=message):
                generate(llm)
