"""Every architecture agrees with llama.cpp, as `agreement.py` defines it: from stored results, and live."""

import numpy as np
import pytest

from refllm.files import open_model
from refllm.machine import cache_dir
from refllm.tools.synthetic import TINY_SHAPES
from tests.logits import PROSE, kl, our_logits, peer_logits, prose_tokens
from tests.models import agreement
from tests.models.agreement import REAL_CASES, TINY_CASES, model_and_tokens, real_model
from tests.outside import run_peer
from tests.tiny_models import tiny_model


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=() if case.endswith("Q4_0") else pytest.mark.slow) for case in TINY_CASES]
    + [pytest.param(case, marks=pytest.mark.real) for case in REAL_CASES],
)
def test_both_backends_agree_with_stored_results(case, tmp_path):
    agreement.check_stored(case, tmp_path)


@pytest.mark.slow
def test_stored_results_notice_a_slightly_wrong_epsilon(tmp_path):
    path, tokens = model_and_tokens("llama:F16", tmp_path)
    wrong = tiny_model(tmp_path / "wrong.gguf", "F16", settings={"attention.layer_norm_rms_epsilon": 2e-5})
    right, wrong = (our_logits(file, tokens, "reference", cache_type="f32") for file in (path, wrong))
    estimate = agreement.estimated_kl(*agreement.stored("llama:F16")[1:3], wrong)
    assert estimate > 1e-9
    assert estimate == pytest.approx(kl(right, wrong).mean(), rel=0.3)


@pytest.mark.real
@pytest.mark.parametrize("type_name", ["F16", "Q8_0", "Q4_0", "Q4_K_M"])
def test_smollm2_gives_the_same_bits_for_any_batch_size_and_thread_count(type_name):
    path = real_model("smollm2", type_name)
    tokens = prose_tokens(path, 520)  # a full batch, and some of the next
    whole = our_logits(path, tokens, n_batch=512, threads=1)
    for n_batch, threads, count in ((512, 2, 520), (7, 1, 150), (7, 2, 150), (1, 1, 150), (1, 2, 70)):
        found = our_logits(path, tokens[:count], n_batch=n_batch, threads=threads)
        assert np.array_equal(found, whole[:count]), (n_batch, threads)


@pytest.mark.peer
@pytest.mark.parametrize(
    "case",
    [f"{name}:{type_name}" for name in TINY_SHAPES for type_name in ("Q8_0", "Q4_K_M")]
    + ["gpt-oss:MXFP4_MOE", "qwen35:Q1_0", "qwen35:Q2_0", "qwen3:Q1_0", "real-gpt2:Q1_0", *REAL_CASES],
)
def test_both_backends_agree_with_llama_cpp(case, tmp_path):
    agreement.check_live(*model_and_tokens(case, tmp_path))


@pytest.mark.peer
def test_llama4_agrees_beyond_its_first_chunk(tmp_path):
    """llama.cpp's float32 RoPE angles are a little off by then."""
    path = tiny_model(tmp_path / "m.gguf", like="llama4", n_ctx=16384, n_heads=4, head_dim=16)
    tokens = np.random.default_rng(0).integers(250, size=8300)
    ours = our_logits(path, tokens, "cpu", threads=1, cache_type="f32")
    assert np.median(kl(peer_logits(path, tokens, "exact")[8192:], ours[8192:])) < 1e-6


@pytest.mark.peer
@pytest.mark.parametrize("type_name", ["Q2_K", "IQ4_XS", "IQ3_S", "IQ1_S"])
def test_gpt2_agrees_in_the_types_that_llama_quantize_makes(type_name, tmp_path):
    source, path = real_model("real-gpt2", "F16"), cache_dir("tests") / f"real-gpt2-peer-{type_name}.gguf"
    if not path.exists():
        imatrix, part = tmp_path / "imatrix.gguf", path.with_suffix(".part")
        run_peer("llama-imatrix", "-m", source, "-f", PROSE, "-c", 128, "--chunks", 2, "-t", 1, "-o", imatrix)
        run_peer("llama-quantize", "--imatrix", imatrix, source, part, type_name)
        part.replace(path)
    assert type_name in {tensor.format.name for tensor in open_model(path).tensors.values()}
    agreement.check_live(path, prose_tokens(path))


@pytest.mark.peer
@pytest.mark.parametrize(
    ("like", "key"),
    [
        ("qwen2moe", "expert_feed_forward_length"),
        ("qwen2moe", "expert_shared_feed_forward_length"),
        ("muse-glimmer", "final_logit_softcapping"),
        ("gemma4", "final_logit_softcapping"),
        ("gemma4", "rope.freq_base_swa"),
        ("command-r", "logit_scale"),
    ],
)
def test_a_missing_key_has_llama_cpps_default(like, key, tmp_path):
    settings = {name: value for name, value in TINY_SHAPES[like].settings.items() if name != key}
    path, tokens = tiny_model(tmp_path / "m.gguf", like=like, settings=settings), np.arange(100)
    ours = our_logits(path, tokens, "reference", cache_type="f32")
    assert kl(peer_logits(path, tokens, "exact"), ours).mean() < agreement.exact_limit(path)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("like", "changes"),
    [
        ("qwen35", {"optional": ("attn_qkv_gate.weight", "ssm_beta_alpha.weight", "attn_qkv.weight")}),
        ("qwen35", {"rope.dimension_sections": np.array([2, 3, 1, 4], np.int32)}),
        ("qwen35", {"attention.recurrent_layers": np.array([False, True, True, False])}),
        ("gemma3", {"attention.sliding_window": 0}),
        ("gemma3", {"n_layers": 62, "head_dim": 16, "ffn_width": 32}),
        ("gpt-oss", {"rope.freq_base_swa": 500.0, "attention.sliding_window_pattern": 0}),
        ("phi3", {"rope.scaling.original_context_length": 64}),
        ("exaone4", {"n_layers": 64, "ffn_width": 32, "attention.sliding_window": 20}),
        ("exaone4", {"attention.sliding_window": 20}),
        ("glm4", {"rope.dimension_sections": np.array([2, 2, 2, 2], np.int32)}),
        ("glm4moe", {"optional": ("exp_probs_b.bias",), "rope.dimension_sections": np.full(4, 2, np.int32)}),
        ("granite", {"rope.scaling.finetuned": False, "attention.scale": 0.0}),
        ("granitehybrid", {"rope.scaling.finetuned": True}),
        ("nemotron_h", {"rope.dimension_count": 20, "attention.layer_norm_epsilon": 0.1}),
        ("lfm2", {"attention.sliding_window": 20}),
        ("mellum", {"attention.sliding_window": 0}),
        ("mistral3", {"attention.temperature_scale": 0.0, "rope.scaling.yarn_log_multiplier": 0.0}),
        ("muse-glimmer", {"rope.freq_base_swa": 500.0, "rope.scaling.factor": 4.0}),
        ("olmo2", {"attention.sliding_window": 0}),
        ("phi2", {"optional": (*TINY_SHAPES["phi2"].optional, "attn_qkv.weight", "attn_qkv.bias")}),
        ("qwen35moe", {"optional": ()}),
        ("qwen3next", {"optional": ("ssm_in.weight",)}),
    ],
)
def test_rarer_settings_mean_what_they_mean_to_llama_cpp(like, changes, tmp_path):
    fields = {key: value for key, value in changes.items() if "." not in key}
    settings = TINY_SHAPES[like].settings | {key: changes[key] for key in changes.keys() - fields.keys()}
    path, tokens = tiny_model(tmp_path / "m.gguf", like=like, settings=settings, **fields), np.arange(100)
    ours = our_logits(path, tokens, "reference", cache_type="f32")
    assert kl(peer_logits(path, tokens, "exact"), ours).mean() < agreement.exact_limit(path)
