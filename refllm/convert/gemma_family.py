"""Checkpoints of Gemma and Gemma 2, and of Gemma 4's text model. Counterpart: conversion/gemma.py."""

from dataclasses import replace
from typing import Any

import numpy as np

from refllm.convert.checkpoint import JsonConfig
from refllm.convert.decoder import Decoder, plus_one
from refllm.convert.derived import Origins, derive_plan, module, parameter
from refllm.convert.plan import ConversionPlan
from refllm.convert.rope import convert_rope
from refllm.errors import ModelFileError, UnsupportedError
from refllm.models.gemma2 import query_divisor

STILL = 1e30  # as the divisor of a RoPE frequency, it keeps that pair from rotating
_GEMMA4_ORIGINS: Origins = {
    "ffn_norm": "pre_feedforward_layernorm",
    "layer_output_scale": parameter("layer_scalar"),
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": parameter("router.scale"),
    "ffn_gate_up_exps": parameter("experts.gate_up_proj"),
    "ffn_down_exps": parameter("experts.down_proj"),
    "ffn_down_exps.scale": parameter("router.per_expert_scale"),
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}


def plan_gemma(config: JsonConfig) -> ConversionPlan:
    config.expect(
        "hidden_act", "gelu", "gelu_pytorch_tanh"
    )  # the first configs say gelu, and mean the second
    config.expect("hidden_activation", "gelu_pytorch_tanh")
    config.expect("use_bidirectional_attention", False)
    config.expect("tie_word_embeddings", True)
    model = Decoder(config.with_defaults(head_dim=256, tie_word_embeddings=True), plus_one)
    plan = derive_plan(model, "gemma", convert_rope(config, model.head_dim), origins={"output": None})
    return replace(plan, ignored=rf"{plan.ignored}|^lm_head\.")


def plan_gemma2(config: JsonConfig) -> ConversionPlan:
    config.expect("hidden_activation", "gelu_pytorch_tanh")
    config.expect("use_bidirectional_attention", False)
    config.expect("tie_word_embeddings", True)
    config.expect("attention_bias", False)
    model = Decoder(
        config.with_defaults(head_dim=256, sliding_window=4096, tie_word_embeddings=True), plus_one
    )
    caps = {key: config.positive(key, float) for key in ("attn_logit_softcapping", "final_logit_softcapping")}
    # GGUF has no key for the attention scale, so an unusual one is folded into the query matrix.
    implied = query_divisor(model.layers, model.width, model.heads, model.head_dim)
    correction = (implied / config.positive("query_pre_attn_scalar", float, 256.0)) ** 0.5
    origins: Origins = {
        "attn_q": module("self_attn.q_proj", lambda weight: weight * correction),
        "ffn_norm": "pre_feedforward_layernorm",
        "output": None,
    }
    keys = model.window_keys(period=2) | caps
    plan = derive_plan(model, "gemma2", convert_rope(config, model.head_dim), keys, origins)
    return replace(plan, ignored=rf"{plan.ignored}|^lm_head\.")


def plan_gemma4(config: JsonConfig) -> ConversionPlan:
    config = config.text_model().with_defaults(head_dim=256, sliding_window=512, tie_word_embeddings=True)
    config.expect("hidden_activation", "gelu_pytorch_tanh")
    config.expect("use_bidirectional_attention", "vision")
    model = Decoder(config)
    config.expect("vocab_size_per_layer_input", model.vocab)
    keys = model.window_keys(period=6)
    sliding = keys["attention.sliding_window_pattern"]
    full_dim, full_kv_heads = _full_layer_sizes(model, sliding)
    n_shared = config.get("num_kv_shared_layers", int, 0)
    shares_kv = np.arange(model.layers) >= model.layers - n_shared
    doubled = shares_kv & config.get("use_double_wide_mlp", bool, False)
    keys |= {
        "feed_forward_length": np.where(doubled, 2 * model.ffn, model.ffn).astype(np.int32),
        "attention.head_count_kv": np.where(sliding, model.kv_heads, full_kv_heads).astype(np.int32),
        **dict.fromkeys(("attention.key_length", "attention.value_length"), full_dim),
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), model.head_dim),
        "attention.shared_kv_layers": n_shared,
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input", int, 256),
        "final_logit_softcapping": config.get("final_logit_softcapping", float, 0.0),
    }
    rope = _gemma4_rope(config, full_dim, model.head_dim)
    if config.get("enable_moe_block", bool, False):
        keys |= _gemma4_expert_keys(config)
    optional = "attn_v.weight", "layer_output_scale.weight", "ffn_gate_up_exps.weight", "ffn_down_exps.scale"
    plan = derive_plan(model, "gemma4", rope, keys, _GEMMA4_ORIGINS, optional)

    values_are_keys = ~sliding & config.get("attention_k_eq_v", bool, False)
    absent = tuple(f"blk.{index}.attn_v." for index in np.flatnonzero(values_are_keys))
    absent += tuple(
        f"blk.{index}.attn_{x}." for index in np.flatnonzero(shares_kv) for x in ("k", "v", "k_norm")
    )
    ignored = [plan.ignored, r"^model\.(audio_tower|embed_audio|embed_vision)\."]
    ignored += [rf"^model\.layers\.{index}\.self_attn\.[kv]_" for index in np.flatnonzero(shares_kv)]
    weights = (weight for weight in plan.weights if not weight.name.startswith(absent))
    return replace(plan, weights=weights, ignored="|".join(ignored))


def _gemma4_expert_keys(config: JsonConfig) -> dict[str, int]:
    config = config.with_defaults(
        num_experts_per_tok=config.positive("top_k_experts", int),
        moe_intermediate_size=config.positive("expert_intermediate_size", int, None),  # its first name
    )
    return Decoder(config).expert_keys(config.positive("moe_intermediate_size", int))


def _full_layer_sizes(model: Decoder, sliding: np.ndarray) -> tuple[int, int]:
    """The head width and the KV heads of the layers with full attention, in either spelling of the config."""
    config = model.config
    head_dim = config.positive("global_head_dim", int, 512)
    kv_heads = model.kv_heads
    if config.get("attention_k_eq_v", bool, False):
        kv_heads = config.positive("num_global_key_value_heads", int, kv_heads)
    per_layer = config.section("per_layer_config")
    if not per_layer.values:
        return head_dim, kv_heads
    first = per_layer.section(next(iter(per_layer.values)))
    expected = dict.fromkeys(map(str, np.flatnonzero(~sliding)), first.values)
    found = {index.lstrip("0") or "0": changes for index, changes in per_layer.values.items()}
    if found != expected or first.values.keys() - {"head_dim", "num_key_value_heads"}:
        raise UnsupportedError(f"{per_layer.source} may only change the heads of all the full layers alike")
    return first.positive("head_dim", int, model.head_dim), first.positive(
        "num_key_value_heads", int, model.kv_heads
    )


def _gemma4_rope(
    config: JsonConfig, full_dim: int, sliding_dim: int
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """In a full layer only the fastest pairs rotate, at the frequencies that they have in a whole head."""
    ropes = config.section("rope_parameters")
    full, sliding = ropes.section("full_attention"), ropes.section("sliding_attention")
    full.expect("rope_type", "proportional")
    full.expect("factor", 1)
    sliding.expect("rope_type", "default")
    sliding.expect("partial_rotary_factor", 1)
    share = full.positive("partial_rotary_factor", float, 0.25)
    if share > 1 or full_dim > 4096:
        raise ModelFileError(f"{full.source}: cannot rotate {share} of a head of width {full_dim}")
    divisors = np.where(np.arange(full_dim // 2) < int(share * full_dim // 2), 1, STILL)
    keys = {
        "rope.freq_base": full.positive("rope_theta", float, 1e6),
        "rope.dimension_count": full_dim,
        "rope.freq_base_swa": sliding.positive("rope_theta", float, 1e4),
        "rope.dimension_count_swa": sliding_dim,
    }
    return keys, {"rope_freqs.weight": divisors.astype(np.float32)}
