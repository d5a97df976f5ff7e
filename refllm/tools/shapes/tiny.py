"""A tiny model of each architecture, for tests."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refllm.models.config import LAYER_NORM_EPS, RMS_NORM_EPS
from refllm.tools.shapes.shape import (
    QKV_BIASES,
    UNTIED,
    Shape,
    biases,
    delta_net,
    integers,
    mamba,
    mla,
    yarn,
)
from refllm.tools.tiny_vocabulary import N_VOCAB

_ALL_BIASES = QKV_BIASES + biases("attn_output ffn_up ffn_down")
_EXPERTS = {"expert_count": 6, "expert_used_count": 2}

# Rows are multiples of 256, so every format fits. Head counts differ, so that a wrong GQA mapping shows.
_TINY = Shape(2, 256, 512, 8, 2, 32, N_VOCAB, 4096, optional=UNTIED)
_ROUTED = _EXPERTS | {"expert_feed_forward_length": 256}
_SHARED_EXPERT = {"expert_shared_feed_forward_length": 768}
_SELECTION_BIAS = biases("exp_probs_b")
_SIGMOID_ROUTED = _ROUTED | {"expert_gating_func": 2}
_ALTERNATE_WINDOW = {"attention.sliding_window": 48, "attention.sliding_window_pattern": 2}
_ENCODER = {"attention.causal": False, "pooling_type": 1}
_GRANITE = {"attention.scale": 0.1, "embedding_scale": 3.0, "residual_scale": 0.6, "logit_scale": 1.5}
_QWEN3_VL = {"rope.dimension_sections": integers(8, 4, 4, 0), "n_deepstack_layers": 1}
_GEMMA4 = {
    "attention.sliding_window": 48,
    "attention.sliding_window_pattern": np.array([True, True, False]),
    "attention.key_length_swa": 32,
    "attention.value_length_swa": 32,
    "rope.dimension_count_swa": 32,
    "rope.freq_base_swa": 500.0,
    "final_logit_softcapping": 20.0,
}
_DEEPSEEK = _ROUTED | {"leading_dense_block_count": 1, "expert_shared_count": 2}
_MLA_YARN = yarn(16.0, 256) | {"rope.scaling.yarn_log_multiplier": 0.0707}


def _tiny(architecture: str, settings: Mapping[str, Any] | None = None, **changes: Any) -> Shape:
    return replace(_TINY, architecture=architecture, settings=settings or {}, **changes)


TINY_SHAPES = {
    "llama": _TINY,
    "mixtral": replace(_TINY, ffn_width=256, settings=_EXPERTS),
    "arcee": replace(_TINY, architecture="arcee", settings=yarn(20.0, 256)),
    "qwen2": replace(_TINY, architecture="qwen2", optional=QKV_BIASES),
    "qwen3": replace(_TINY, architecture="qwen3", head_dim=64, settings=yarn(4.0, 1024)),
    "qwen3moe": _tiny("qwen3moe", _ROUTED),
    "qwen35": replace(
        _TINY,
        architecture="qwen35",
        n_layers=4,
        n_heads=4,
        head_dim=64,
        settings=delta_net(3, 2, 8, 32, 6, 5, 5),
    ),
    "gemma3": replace(
        _TINY,
        architecture="gemma3",
        n_layers=4,
        rope_base=1e6,
        settings={
            "attention.sliding_window": 48,
            "attention.sliding_window_pattern": 3,
            "rope.scaling.type": "linear",
            "rope.scaling.factor": 8.0,
            "final_logit_softcapping": 30.0,
        },
    ),
    "phi3": replace(
        _TINY,
        architecture="phi3",
        optional=(
            *UNTIED,
            "attn_qkv.weight",
            "ffn_up.weight",
            "rope_factors_short.weight",
            "rope_factors_long.weight",
        ),
        settings={
            "rope.dimension_count": 24,
            "rope.scaling.original_context_length": 2048,
            "rope.scaling.attn_factor": 1.1,
        },
    ),
    "gpt-oss": replace(
        _TINY,
        architecture="gpt-oss",
        optional=UNTIED
        + QKV_BIASES
        + biases("attn_output ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_down_exps"),
        settings=_EXPERTS
        | yarn(32.0, 128)
        | {"expert_feed_forward_length": 256, "attention.sliding_window": 48},
    ),
    # These two have no GQA.
    "gpt2": replace(
        _TINY, architecture="gpt2", n_kv_heads=8, n_ctx=1024, optional=(*_ALL_BIASES, "attn_qkv.weight")
    ),
    "bert": replace(
        _TINY,
        architecture="bert",
        n_kv_heads=8,
        n_ctx=512,
        optional=_ALL_BIASES,
        settings=_ENCODER,
    ),
    "nomic-bert": _tiny("nomic-bert", _ENCODER, n_kv_heads=8, optional=("attn_qkv.weight",)),
    "nomic-bert-moe": _tiny(
        "nomic-bert-moe",
        _ENCODER | _EXPERTS | {"moe_every_n_layers": 2},
        n_kv_heads=8,
        optional=(*_ALL_BIASES, "attn_qkv.weight"),
    ),
    "modern-bert": _tiny(
        "modern-bert",
        _ENCODER | _ALTERNATE_WINDOW | {"rope.freq_base_swa": 500.0},
        n_kv_heads=8,
        optional=("attn_qkv.weight", "ffn_up.weight"),
    ),
    "gemma-embedding": _tiny(
        "gemma-embedding", _ENCODER | _ALTERNATE_WINDOW | {"rope.freq_base_swa": 500.0}, optional=()
    ),
    # Its embeddings are tied and scaled up, so at the usual gain a token's own logit would drown the rest.
    "gemma": _tiny("gemma", optional=(), head_dim=64, embedding_gain=0.8),
    "gemma4": _tiny(
        "gemma4",
        _GEMMA4 | {"attention.head_count_kv": integers(4, 4, 2), "embedding_length_per_layer_input": 0},
        n_layers=3,
        head_dim=64,
        optional=(*UNTIED, "rope_freqs.weight", "layer_output_scale.weight"),
    ),
    "gemma4-ple": _tiny(
        "gemma4",
        _GEMMA4
        | {
            "attention.sliding_window_pattern": np.array([False, True, False, True, False]),
            "attention.shared_kv_layers": 2,
            "feed_forward_length": integers(256, 256, 256, 512, 512),
            "embedding_length_per_layer_input": 64,
        },
        n_layers=5,
        head_dim=64,
        optional=(*UNTIED, "rope_freqs.weight", "layer_output_scale.weight", "attn_v.weight"),
    ),
    "gemma2": _tiny(
        "gemma2",
        {"attention.sliding_window": 48, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 20.0},
        optional=(),
        head_dim=64,
        embedding_gain=0.8,
    ),
    "deepseek2": _tiny(
        "deepseek2",
        mla(128, 32, 64, 96, 256)
        | _DEEPSEEK
        | _MLA_YARN
        | {"expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 1.8}
        | {"expert_group_count": 3, "expert_group_used_count": 2},
        n_kv_heads=1,
        optional=(*UNTIED, "exp_probs_b.bias"),
    ),
    # As DeepSeek-V2-Lite was first published, with `attn_kv_b` and a plain query matrix.
    "deepseek2-old": _tiny(
        "deepseek2",
        _DEEPSEEK
        | _MLA_YARN
        | {"attention.value_length": 64, "rope.dimension_count": 32}
        | {"attention.kv_lora_rank": 256, "attention.q_lora_rank": 0},
        n_heads=4,
        n_kv_heads=4,
        head_dim=96,
    ),
    "mistral4": _tiny(
        "mistral4",
        mla(256, 64, 32, 64, 128)
        | _ROUTED
        | _MLA_YARN
        | {"expert_shared_count": 1, "expert_weights_norm": True}
        | {"attention.temperature_scale": 0.1, "attention.temperature_length": 32},
        n_heads=4,
        n_kv_heads=1,
        optional=(*UNTIED, "ffn_gate_up_exps.weight"),
    ),
    "llama4": _tiny(
        "llama4",
        _ROUTED | {"interleave_moe_layer_step": 2},
        n_layers=4,
        optional=(*UNTIED, "rope_freqs.weight"),
    ),
    "gemma4-moe": _tiny(
        "gemma4",
        _GEMMA4
        | _ROUTED
        | {
            "attention.sliding_window_pattern": np.array([True, False]),
            "embedding_length_per_layer_input": 0,
        },
        head_dim=64,
        optional=(*UNTIED, "rope_freqs.weight", "ffn_gate_up_exps.weight", "ffn_down_exps.scale"),
    ),
    "granite": _tiny("granite", _GRANITE),
    "granitemoe": _tiny("granitemoe", _GRANITE | _EXPERTS | _SHARED_EXPERT, ffn_width=256),
    "smollm3": _tiny("smollm3", n_layers=4, ffn_width=256),
    "seed_oss": _tiny("seed_oss", optional=UNTIED + QKV_BIASES, head_dim=64),
    "ernie4_5": _tiny("ernie4_5", head_dim=64),
    "hunyuan-dense": _tiny("hunyuan-dense", {"rope.scaling.alpha": 50.0}),
    "mistral3": _tiny(
        "mistral3",
        yarn(16.0, 32)
        | {
            "rope.scaling.yarn_beta_fast": 4.0,
            "rope.scaling.yarn_beta_slow": 0.25,
            "rope.scaling.yarn_log_multiplier": 0.7,
            "attention.temperature_scale": 0.1,
        },
    ),
    "olmo2": _tiny("olmo2", _ALTERNATE_WINDOW | yarn(8.0, 256)),
    "exaone4": _tiny("exaone4", optional=(*UNTIED, "rope_freqs.weight")),
    "glm4": _tiny("glm4", {"rope.dimension_count": 16}, optional=(*UNTIED, *QKV_BIASES, "ffn_up.weight")),
    "glm4moe": _tiny(
        "glm4moe",
        _SIGMOID_ROUTED
        | {
            "rope.dimension_count": 16,
            "leading_dense_block_count": 1,
            "expert_count": 9,
            "expert_used_count": 3,
            "expert_group_count": 3,
            "expert_group_used_count": 2,
            "expert_shared_count": 1,
            "expert_weights_norm": True,
            "expert_weights_scale": 2.5,
        },
        optional=(*UNTIED, *QKV_BIASES, *_SELECTION_BIAS, "attn_q_norm.weight"),
    ),
    "minimax-m2": _tiny(
        "minimax-m2",
        _SIGMOID_ROUTED | {"rope.dimension_count": 32},
        ffn_width=256,
        head_dim=64,
        optional=UNTIED + _SELECTION_BIAS,
    ),
    "muse-glimmer": _tiny(
        "muse-glimmer", _ALTERNATE_WINDOW | {"logit_scale": 0.8, "final_logit_softcapping": 20.0}
    ),
    "starcoder2": _tiny("starcoder2", optional=_ALL_BIASES),
    "phi2": _tiny("phi2", {"rope.dimension_count": 12}, optional=(*UNTIED, *_ALL_BIASES, "output.bias")),
    "command-r": _tiny("command-r", {"logit_scale": 0.5}, optional=()),
    "cohere2": _tiny("cohere2", _ALTERNATE_WINDOW | {"logit_scale": 0.5}, optional=()),
    "lfm2": _tiny("lfm2", {"attention.head_count_kv": integers(0, 2, 0), "shortconv.l_cache": 3}, n_layers=3),
    "lfm2moe": _tiny(
        "lfm2moe",
        _SIGMOID_ROUTED
        | {
            "attention.head_count_kv": integers(0, 2, 0),
            "shortconv.l_cache": 3,
            "leading_dense_block_count": 1,
        },
        n_layers=3,
        optional=UNTIED + _SELECTION_BIAS,
    ),
    "mamba2": _tiny("mamba2", mamba(8, 64, 2, 32), n_layers=3, n_heads=0, n_kv_heads=0, ffn_width=0),
    "granitehybrid": _tiny(
        "granitehybrid",
        _GRANITE
        | _EXPERTS
        | _SHARED_EXPERT
        | mamba(16, 32, 1, 64)
        | {"attention.head_count_kv": integers(0, 2), "rope.scaling.finetuned": False},
        ffn_width=256,
    ),
    "nemotron_h": _tiny(
        "nemotron_h",
        mamba(16, 48, 4, 32)
        | {
            "attention.head_count_kv": integers(0, 0, 2, 0),
            "feed_forward_length": integers(0, 512, 0, 0),
            LAYER_NORM_EPS: 1e-5,
        },
        n_layers=4,
    ),
    "nemotron_h_moe": _tiny(
        "nemotron_h_moe",
        mamba(8, 64, 2, 32)
        | _ROUTED
        | _SHARED_EXPERT
        | {
            "attention.head_count_kv": integers(0, 2, 0),
            "feed_forward_length": integers(0, 0, 256),
            LAYER_NORM_EPS: 1e-5,
            "expert_weights_norm": True,
            "expert_weights_scale": 2.5,
            "moe_latent_size": 128,
        },
        n_layers=3,
        optional=(*UNTIED, "exp_probs_b.bias"),
    ),
    "mellum": _tiny("mellum", _ROUTED | _ALTERNATE_WINDOW | yarn(8.0, 256) | {"rope.freq_base_swa": 500.0}),
    "qwen2moe": _tiny("qwen2moe", _ROUTED | _SHARED_EXPERT, optional=UNTIED + QKV_BIASES),
    # llama.cpp never reads this architecture's epsilon, and computes with 0.
    "qwen2vl": _tiny(
        "qwen2vl", {RMS_NORM_EPS: 0.0, "rope.dimension_sections": integers(4, 6, 6, 0)}, optional=QKV_BIASES
    ),
    "qwen3vl": _tiny("qwen3vl", _QWEN3_VL),
    "qwen3vlmoe": _tiny("qwen3vlmoe", _ROUTED | _QWEN3_VL),
    "qwen35moe": _tiny(
        "qwen35moe",
        _ROUTED | _SHARED_EXPERT | delta_net(2, 2, 8, 32, 6, 5, 5),
        n_heads=4,
        head_dim=64,
        optional=(*UNTIED, "ffn_gate_up_exps.weight"),
    ),
    "qwen3next": _tiny(
        "qwen3next",
        _ROUTED | _SHARED_EXPERT | delta_net(2, 2, 8, 32) | {"rope.dimension_count": 16},
        n_heads=4,
        head_dim=64,
    ),
}
