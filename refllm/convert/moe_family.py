"""Checkpoints whose MoE router has sigmoid scores and a selection bias: GLM-4.5, MiniMax M2 and LFM2-MoE.

Counterparts: llama.cpp's conversion/{glm,minimax,lfm2}.py.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from refllm.convert.checkpoint import JsonConfig
from refllm.convert.decoder import Decoder
from refllm.convert.derived import Origins, derive_plan, each_expert, first_of, half, parameter
from refllm.convert.llama_family import LFM2_ORIGINS, lfm2_keys
from refllm.convert.plan import ConversionPlan
from refllm.convert.rope import convert_rope, rope_settings
from refllm.errors import ModelFileError
from refllm.models.experts import SIGMOID_GATING

_SELECTION_BIAS = ("exp_probs_b.bias",)


def plan_glm4moe(config: JsonConfig) -> ConversionPlan:
    config = config.text_model().with_defaults(partial_rotary_factor=0.5, rms_norm_eps=1e-5)
    config.expect("hidden_act", "silu")
    model = Decoder(config.with_defaults(num_experts=config.positive("n_routed_experts", int, None)))
    keys: dict[str, Any] = {
        **model.expert_keys(config.positive("moe_intermediate_size", int)),
        "expert_gating_func": SIGMOID_GATING,
        "expert_group_count": config.positive("n_group", int, 1),
        "expert_group_used_count": config.positive("topk_group", int, 1),
        "expert_shared_count": config.positive("n_shared_experts", int, 1),
        "expert_weights_norm": config.get("norm_topk_prob", bool, True),
        "expert_weights_scale": config.positive("routed_scaling_factor", float, 1.0),
        "leading_dense_block_count": config.get("first_k_dense_replace", int, 1),
    }
    if keys["expert_group_count"] == keys["expert_group_used_count"]:  # llama.cpp refuses to use all groups
        keys["expert_group_count"] = keys["expert_group_used_count"] = 1
    if sections := rope_settings(config).get("mrope_section", list, None):
        if len(sections) != 3 or any(type(size) is not int or not 0 < size < 4096 for size in sections):
            raise ModelFileError(f"{config.source}: mrope_section must hold three sizes")
        keys["rope.dimension_sections"] = np.array([*sections, 0], np.int32)
    origins: Origins = {
        "exp_probs_b": parameter("mlp.gate.e_score_correction_bias"),
        **{f"ffn_{x}_shexp": f"mlp.shared_experts.{x}_proj" for x in ("gate", "up", "down")},
    }
    optional = _SELECTION_BIAS + (("attn_q_norm.weight",) if config.get("use_qk_norm", bool, False) else ())
    plan = derive_plan(
        model, "glm4moe", convert_rope(config, model.head_dim, partial=True), keys, origins, optional
    )
    return replace(plan, ignored=rf"{plan.ignored}|^model\.layers\.{model.layers}\.")  # the MTP block


def plan_minimax_m2(config: JsonConfig) -> ConversionPlan:
    config.expect("hidden_act", "silu")
    config.expect("scoring_func", "sigmoid")
    config.expect("use_qk_norm", True)
    config.expect("use_routing_bias", True)
    config.expect("sliding_window")
    model = Decoder(config.with_defaults(head_dim=128))
    rotated_share = config.positive("rotary_dim", int, model.head_dim) / model.head_dim
    config = config.with_defaults(partial_rotary_factor=rotated_share, rope_theta=5e6)
    keys = model.expert_keys(model.ffn) | {"expert_gating_func": SIGMOID_GATING}
    origins = {
        **_mixtral_experts("block_sparse_moe"),
        "exp_probs_b": parameter("block_sparse_moe.e_score_correction_bias"),
    }
    rope = convert_rope(config, model.head_dim, partial=True)
    plan = derive_plan(model, "minimax-m2", rope, keys, origins, _SELECTION_BIAS)
    return replace(plan, renames={**plan.renames, r"\.mlp\.": ".block_sparse_moe."})


def plan_lfm2moe(config: JsonConfig) -> ConversionPlan:
    config.expect("norm_topk_prob", True)
    config.expect("routed_scaling_factor", 1)
    config.expect("use_expert_bias", True)
    model = Decoder(config.with_defaults(rope_theta=1e6, tie_word_embeddings=True))
    keys = {
        **lfm2_keys(model),
        **model.expert_keys(config.positive("moe_intermediate_size", int)),
        "expert_gating_func": SIGMOID_GATING,
        "leading_dense_block_count": config.get("num_dense_layers", int, 2),
    }
    origins = {
        **LFM2_ORIGINS,
        **_mixtral_experts("feed_forward"),
        "exp_probs_b": parameter("feed_forward.expert_bias"),
    }
    rope = convert_rope(model.config, model.head_dim)
    return derive_plan(model, "lfm2moe", rope, keys, origins, _SELECTION_BIAS)


def _mixtral_experts(block: str) -> Origins:
    """As they are published, or fused as transformers holds them."""
    fused = f"{block}.experts.gate_up_proj"
    return {
        "ffn_gate_inp": f"{block}.gate",
        "ffn_gate_exps": first_of(each_expert(block + ".experts.{}.w1.weight"), half(fused, 0)),
        "ffn_up_exps": first_of(each_expert(block + ".experts.{}.w3.weight"), half(fused, 1)),
        "ffn_down_exps": first_of(
            each_expert(block + ".experts.{}.w2.weight"), parameter(f"{block}.experts.down_proj")
        ),
    }
