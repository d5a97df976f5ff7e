"""Checkpoints with multi-head latent attention (MLA): DeepSeek V2 and V3, GLM-4.7-Flash, Mistral Small 4.

Their RoPE pairs are already side by side. Counterpart: conversion/deepseek.py.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from refllm.convert.checkpoint import JsonConfig
from refllm.convert.decoder import Decoder
from refllm.convert.derived import Origins, derive_plan, parameter
from refllm.convert.plan import ConversionPlan
from refllm.convert.rope import convert_rope, rope_settings
from refllm.errors import UnsupportedError
from refllm.models.experts import SIGMOID_GATING, SOFTMAX_GATING


def plan_deepseek_v2(config: JsonConfig) -> ConversionPlan:
    """GGUF cannot say that groups are ranked by their one best expert, as the 236B model's are."""
    config.expect("topk_method", "greedy")
    config.expect("scoring_func", "softmax")
    config.expect("norm_topk_prob", False)
    ungrouped = replace(config, values=config.values | {"n_group": 1, "topk_group": 1})
    return _plan(ungrouped, "deepseek2", SOFTMAX_GATING)


def plan_deepseek_v3(config: JsonConfig) -> ConversionPlan:
    config.expect("topk_method", "noaux_tc")
    config.expect("scoring_func", "sigmoid")
    return _plan(config.with_defaults(norm_topk_prob=True), "deepseek2", SIGMOID_GATING)


def plan_glm4_moe_lite(config: JsonConfig) -> ConversionPlan:
    kinds = config.get("mlp_layer_types", list, ["dense"])
    n_dense = kinds.count("dense")
    config.expect("mlp_layer_types", ["dense"] * n_dense + ["sparse"] * (len(kinds) - n_dense))
    return plan_deepseek_v3(config.with_defaults(first_k_dense_replace=n_dense, rms_norm_eps=1e-5))


def plan_mistral4(config: JsonConfig) -> ConversionPlan:
    return _plan(config.text_model().with_defaults(norm_topk_prob=True), "mistral4", SOFTMAX_GATING)


def _plan(config: JsonConfig, architecture: str, gating: int) -> ConversionPlan:
    config.expect("hidden_act", "silu", "swish")
    config.expect("rope_interleave", True)
    config.expect("moe_layer_freq", 1)
    for key in ("attention_bias", "mlp_bias"):  # llama.cpp has none
        config.expect(key, False)
    model = Decoder(config)
    C, R = config.positive("kv_lora_rank", int), config.positive("qk_rope_head_dim", int)
    N, output_dim = config.positive("qk_nope_head_dim", int), config.positive("v_head_dim", int)
    keys = _expert_keys(config, gating) | {
        "attention.head_count_kv": 1,
        "attention.key_length": C + R,
        "attention.value_length": C,
        "attention.key_length_mla": N + R,
        "attention.value_length_mla": output_dim,
        "attention.kv_lora_rank": C,
        "attention.q_lora_rank": config.positive("q_lora_rank", int, None) or 0,  # llama.cpp needs the key
    }

    def part_of_kv_b(take: Any) -> Any:
        """Each head has N rows for its key, and then those for its value."""
        stored = (model.heads * (N + output_dim), C)
        return parameter(
            "self_attn.kv_b_proj.weight", lambda *_: stored, lambda x: take(x.reshape(model.heads, -1, C))
        )

    origins: Origins = {
        "attn_q_a": "self_attn.q_a_proj",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_k_b": part_of_kv_b(lambda heads: np.swapaxes(heads[:, :N], 1, 2)),
        "attn_v_b": part_of_kv_b(lambda heads: heads[:, N:]),
        "exp_probs_b": parameter("mlp.gate.e_score_correction_bias"),
        **{f"ffn_{x}_shexp": f"mlp.shared_experts.{x}_proj" for x in ("gate", "up", "down")},
    }
    optional = ("exp_probs_b.bias",) if gating == SIGMOID_GATING else ()
    plan = derive_plan(
        model, architecture, (_rope_keys(config, R, architecture), {}), keys, origins, optional
    )
    mtp_layers = "|".join(str(model.layers + index) for index in range(8))
    return replace(plan, ignored=rf"{plan.ignored}|^model\.layers\.({mtp_layers})\.")


def _expert_keys(config: JsonConfig, gating: int) -> dict[str, Any]:
    return {
        "leading_dense_block_count": config.get("first_k_dense_replace", int, 0),
        "expert_count": config.positive("n_routed_experts", int),
        "expert_used_count": config.positive("num_experts_per_tok", int),
        "expert_feed_forward_length": config.positive("moe_intermediate_size", int),
        "expert_shared_count": config.positive("n_shared_experts", int),
        "expert_gating_func": gating,
        "expert_weights_norm": config.get("norm_topk_prob", bool, False),
        "expert_weights_scale": config.positive("routed_scaling_factor", float, 1.0),
        "expert_group_count": config.positive("n_group", int, 1),
        "expert_group_used_count": config.positive("topk_group", int, 1),
    }


def _rope_keys(config: JsonConfig, rope_dim: int, architecture: str) -> dict[str, Any]:
    rope = rope_settings(config)
    # `qk_rope_head_dim` already is the rotated part of a head.
    whole = {"partial_rotary_factor": 1}
    keys, divisors = convert_rope(
        replace(config, values=config.values | whole), rope_dim, replace(rope, values=rope.values | whole)
    )
    kind = keys.get("rope.scaling.type")
    if divisors or kind == "linear":
        raise UnsupportedError(f"{rope.source}: GGUF's {architecture} has no RoPE scaling but YaRN")
    if kind == "yarn":
        strength = rope.positive("mscale_all_dim", float)
        implied = 1.0 if architecture == "mistral4" else strength
        if rope.get("mscale", float, 0.0) != implied:
            raise UnsupportedError(f"{rope.source}: GGUF's {architecture} needs mscale = {implied}")
        rope.expect("attention_factor")
        keys.pop("rope.scaling.attn_factor", None)  # the model derives it from the key below
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * strength
    if scale := rope.get("llama_4_scaling_beta", float, 0.0):
        keys["attention.temperature_scale"] = scale
        keys["attention.temperature_length"] = rope.positive("original_max_position_embeddings", int)
    return keys
