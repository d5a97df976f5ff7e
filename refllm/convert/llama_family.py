"""Checkpoints of the smaller families that descend from llama. Each says only how it differs.

Counterparts: the files in llama.cpp's conversion/.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from refllm.convert.checkpoint import JsonConfig
from refllm.convert.decoder import Decoder, plus_one
from refllm.convert.deepseek import plan_mistral4
from refllm.convert.derived import Origins, conv_kernel, derive_plan, half, module
from refllm.convert.plan import ConversionPlan
from refllm.convert.rope import convert_rope, interleave_pairs, rope_settings, ropes_by_layer_type
from refllm.errors import ModelFileError, UnsupportedError
from refllm.models.config import RMS_NORM_EPS
from refllm.models.llama_variants import NOPE_PERIOD, ntk_base
from refllm.models.muse_glimmer import POST_NORM_EPS
from refllm.models.olmo2 import EXAONE_32B_LAYERS


def plan_smollm3(config: JsonConfig) -> ConversionPlan:
    config.expect("use_sliding_window", False)
    config.expect("no_rope_layer_interval", NOPE_PERIOD)
    model = _swiglu_decoder(config, rope_theta=2e6, tie_word_embeddings=True)
    flags = config.get("no_rope_layers", list, [])
    config.expect("no_rope_layers", [int((index + 1) % NOPE_PERIOD > 0) for index in range(len(flags))])
    return derive_plan(model, "smollm3", _rope(model), origins=_adjacent_pairs(model))


def plan_seed_oss(config: JsonConfig) -> ConversionPlan:
    config.expect("attention_out_bias", False)
    model = _swiglu_decoder(config, head_dim=128)
    return derive_plan(model, "seed_oss", _rope(model))


def plan_ernie4_5(config: JsonConfig) -> ConversionPlan:
    """Its checkpoints already have RoPE's pairs side by side."""
    config.expect("use_bias", False)
    model = _swiglu_decoder(config, head_dim=128, rms_norm_eps=1e-5, rope_theta=5e5, tie_word_embeddings=True)
    return derive_plan(model, "ernie4_5", _rope(model))


def plan_hunyuan_dense(config: JsonConfig) -> ConversionPlan:
    config.expect("use_qk_norm", True)
    config.expect("use_cla", False)
    model = _swiglu_decoder(config, rms_norm_eps=1e-5)
    keys, divisors = _rope(model)
    if alpha := rope_settings(config).positive("alpha", float, None):
        keys["rope.freq_base"] = ntk_base(keys["rope.freq_base"], alpha, model.head_dim)
    origins = {"attn_q_norm": "self_attn.query_layernorm", "attn_k_norm": "self_attn.key_layernorm"}
    return derive_plan(model, "hunyuan-dense", (keys, divisors), origins=origins)


def plan_mistral3(config: JsonConfig) -> ConversionPlan:
    config = config.text_model()
    if config.get("model_type", str, "") == "mistral4":  # inside the same vision-language class
        return plan_mistral4(config)
    config.expect("model_type", "mistral", "ministral3")
    config.expect("sliding_window")
    model = _swiglu_decoder(config, rms_norm_eps=1e-5)
    rope = rope_settings(config)
    keys = {}
    if scale := rope.get("llama_4_scaling_beta", float, 0.0):
        keys["attention.temperature_scale"] = scale
        keys["rope.scaling.original_context_length"] = rope.positive("original_max_position_embeddings", int)
    return derive_plan(model, "mistral3", _rope(model), keys, _adjacent_pairs(model))


def plan_granite(config: JsonConfig) -> ConversionPlan:
    model = _swiglu_decoder(config)
    return derive_plan(model, "granite", _rope(model), _granite_scales(config), _adjacent_pairs(model))


def plan_granitemoe(config: JsonConfig) -> ConversionPlan:
    model = _swiglu_decoder(config)
    return derive_plan(model, "granitemoe", _rope(model), *granite_parts(model, has_experts=True))


def granite_parts(model: Decoder, has_experts: bool) -> tuple[dict[str, Any], Origins]:
    """The keys and tensors that Granite's MoE and hybrid classes have in common."""
    config = model.config
    keys = _granite_scales(config)
    if has_experts:
        keys |= model.expert_keys(model.ffn)
        keys["expert_shared_feed_forward_length"] = config.get("shared_intermediate_size", int, 0) or None
    origins: Origins = {
        **_adjacent_pairs(model),
        "ffn_gate_inp": "block_sparse_moe.router.layer",
        "ffn_gate_exps": half("block_sparse_moe.input_linear.weight", 0),
        "ffn_up_exps": half("block_sparse_moe.input_linear.weight", 1),
        "ffn_down_exps": "block_sparse_moe.output_linear",
        "ffn_gate_shexp": half("shared_mlp.input_linear.weight", 0),
        "ffn_up_shexp": half("shared_mlp.input_linear.weight", 1),
        "ffn_down_shexp": "shared_mlp.output_linear",
    }
    return keys, origins


def plan_olmo2(config: JsonConfig) -> ConversionPlan:
    model = _swiglu_decoder(config, rms_norm_eps=1e-5)
    if not config.positive("sliding_window", int, None):
        return derive_plan(model, "olmo2", _rope(model))
    full, sliding_base = ropes_by_layer_type(config, model.head_dim)
    if sliding_base != full[0]["rope.freq_base"]:
        raise UnsupportedError(f"{config.source}: GGUF's olmo2 has one rope_theta for all layers")
    return derive_plan(model, "olmo2", full, model.window_keys(period=4))


def plan_exaone4(config: JsonConfig) -> ConversionPlan:
    model = _swiglu_decoder(config, rms_norm_eps=1e-5)
    has_window = config.positive("sliding_window", int, None) is not None
    if has_window != (model.layers == EXAONE_32B_LAYERS):
        raise UnsupportedError(
            f"{config.source}: GGUF's exaone4 has a sliding_window only at {EXAONE_32B_LAYERS} layers"
        )
    return derive_plan(model, "exaone4", _rope(model), model.window_keys(period=4) if has_window else {})


def plan_glm4(config: JsonConfig) -> ConversionPlan:
    """Its checkpoints already have RoPE's pairs side by side."""
    model = _swiglu_decoder(config, head_dim=128, partial_rotary_factor=0.5, rms_norm_eps=1.5625e-7)
    origins = {
        "post_attention_norm": "post_self_attn_layernorm",
        "ffn_up": "mlp.gate_up_proj",
        "post_ffw_norm": "post_mlp_layernorm",
    }
    rope = convert_rope(model.config, model.head_dim, partial=True)
    return derive_plan(model, "glm4", rope, origins=origins, optional=("ffn_up.weight",))


def plan_muse_glimmer(config: JsonConfig) -> ConversionPlan:
    config = config.text_model().with_defaults(head_dim=128, rms_norm_eps=1e-5)
    config.expect("hidden_activation", "silu")
    config.expect("post_norm_eps", POST_NORM_EPS)
    model = Decoder(config, plus_one)
    rope = _rope(model)
    keys = model.window_keys(period=4)
    bases = [
        rope[0]["rope.freq_base"] if sliding else 0 for sliding in keys["attention.sliding_window_pattern"]
    ]
    config.expect("layer_rope_theta", bases)
    rope_settings(config).expect("rope_type", "default")
    keys["logit_scale"] = config.positive("output_multiplier", float)
    keys["final_logit_softcapping"] = config.positive("final_logit_softcapping", float)
    origins: Origins = {
        **_adjacent_pairs(model),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm")),
        "attn_gate": "self_attn.gate_proj",
        "ffn_norm": "pre_feedforward_layernorm",
        "output_norm": module("model.norm"),  # the one norm that is stored without an offset
    }
    plan = derive_plan(model, "muse-glimmer", rope, keys, origins)
    # The checkpoint's QK norm has no weights, but a factor on the queries.
    norms = {
        f"blk.{index}.attn_{x}_norm.weight": np.full(model.head_dim, factor, np.float32)
        for index in range(model.layers)
        for x, factor in (("q", config.positive("qk_scale_factor", float)), ("k", 1))
    }
    return replace(plan, computed=norms, ignored=rf"{plan.ignored}|^model\.vision_")


LFM2_ORIGINS: Origins = {
    "token_embd_norm": "model.embedding_norm",
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.conv": conv_kernel("conv.conv.weight"),
    "shortconv.out_proj": "conv.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
}


def plan_lfm2(config: JsonConfig) -> ConversionPlan:
    config = config.text_model()
    config = config.with_defaults(rope_theta=1e6, tie_word_embeddings=config.get("tie_embedding", bool, True))
    model = Decoder(config.with_defaults(intermediate_size=config.get("block_ff_dim", int, None)))
    ffn_width = _lfm2_ffn_width(config, config.positive("block_ff_dim", int, model.ffn))
    keys = lfm2_keys(model) | {"feed_forward_length": ffn_width}
    return derive_plan(model, "lfm2", _rope(model), keys, LFM2_ORIGINS)


def lfm2_keys(model: Decoder) -> dict[str, Any]:
    config = model.config
    config.expect("conv_bias", False)
    convolving = model.layers_of_type("conv", period=1)
    if not config.get("layer_types", list, None):
        convolving = ~np.isin(
            np.arange(model.layers), config.get("full_attn_idxs", list, range(model.layers))
        )
    return {
        "attention.head_count_kv": np.where(convolving, 0, model.kv_heads).astype(np.int32),
        RMS_NORM_EPS: config.positive("norm_eps", float, 1e-5),
        "shortconv.l_cache": config.positive("conv_L_cache", int, 3),
    }


def _lfm2_ffn_width(config: JsonConfig, stated: int) -> int:
    """As in the first Llama: two thirds of the stated width, scaled, then rounded up."""
    if not config.get("block_auto_adjust_ff_dim", bool, True):
        return stated
    width = int(config.positive("block_ffn_dim_multiplier", float, 1.0) * (2 * stated // 3))
    if width >= 1 << 31:
        raise ModelFileError(f"{config.source}: block_ffn_dim_multiplier is out of range")
    return width + -width % config.positive("block_multiple_of", int, 256)


def _granite_scales(config: JsonConfig) -> dict[str, Any]:
    names = {
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    }
    return {key: config.positive(name, float, 1.0) for key, name in names.items()}


def _swiglu_decoder(config: JsonConfig, **defaults: Any) -> Decoder:
    config.expect("hidden_act", "silu", "swish")
    return Decoder(config.with_defaults(**defaults))


def _rope(model: Decoder) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    return convert_rope(model.config, model.head_dim)


def _adjacent_pairs(model: Decoder) -> Origins:
    reorder = partial(interleave_pairs, head_dim=model.head_dim)
    return {f"attn_{x}": module(f"self_attn.{x}_proj", reorder) for x in "qk"}
