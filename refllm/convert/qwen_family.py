"""The text models of Qwen checkpoints with a shared expert or a vision encoder, and Mellum checkpoints."""

from dataclasses import replace
from typing import Any

import numpy as np

from refllm.convert.checkpoint import JsonConfig
from refllm.convert.decoder import Decoder, plus_one
from refllm.convert.derived import (
    FUSED_EXPERTS,
    Origins,
    Rule,
    conv_kernel,
    derive_plan,
    first_of,
    module,
    parameter,
    transposed_experts,
)
from refllm.convert.plan import ConversionPlan, Weight
from refllm.convert.qwen import delta_net_weights, even_sections
from refllm.convert.rope import convert_rope, rope_settings, ropes_by_layer_type
from refllm.errors import ModelFileError, UnsupportedError
from refllm.models.qwen3next import qkvz_rows


def plan_qwen2moe(config: JsonConfig) -> ConversionPlan:
    model, keys = _moe_decoder(config.with_defaults(norm_topk_prob=False), normalized=False)
    return derive_plan(model, "qwen2moe", convert_rope(config, model.head_dim), keys | _shared_keys(config))


def plan_mellum(config: JsonConfig) -> ConversionPlan:
    model, keys = _moe_decoder(config.with_defaults(head_dim=128))
    config.expect("mlp_layer_types", ["sparse"] * len(config.get("mlp_layer_types", list, [])))
    rope, sliding_base = ropes_by_layer_type(config, model.head_dim)
    if model.layers_of_type("sliding_attention", period=1).any():
        keys |= model.window_keys(period=1) | {"rope.freq_base_swa": sliding_base}
    return derive_plan(model, "mellum", rope, keys)


def plan_qwen2vl(config: JsonConfig) -> ConversionPlan:
    model = _decoder(config.text_model().with_defaults(rope_theta=1e6, rms_norm_eps=1e-5))
    return derive_plan(model, "qwen2vl", _mrope(model, usual_sections=[16, 24, 24]))


def plan_qwen3vl(config: JsonConfig) -> ConversionPlan:
    model = _decoder(_text_model(config).with_defaults(head_dim=128, rope_theta=5e5))
    return derive_plan(model, "qwen3vl", _mrope(model, usual_sections=[24, 20, 20]), _deepstack_keys(config))


def plan_qwen3vlmoe(config: JsonConfig) -> ConversionPlan:
    model, keys = _moe_decoder(_text_model(config).with_defaults(rope_theta=5e5))
    if model.width in (keys["expert_feed_forward_length"], 2 * keys["expert_feed_forward_length"]):
        raise UnsupportedError(f"{config.source}: square expert matrices do not show if they are transposed")
    # The published checkpoints store each expert's matrices [in, out].
    transposed = {
        "ffn_gate_exps": transposed_experts("mlp.experts.gate_up_proj", n_parts=2, part=0),
        "ffn_up_exps": transposed_experts("mlp.experts.gate_up_proj", n_parts=2, part=1),
        "ffn_down_exps": transposed_experts("mlp.experts.down_proj", n_parts=1, part=0),
    }
    origins = {name: first_of(rule, FUSED_EXPERTS[name]) for name, rule in transposed.items()}
    rope = _mrope(model, usual_sections=[24, 20, 20])
    return derive_plan(model, "qwen3vlmoe", rope, keys | _deepstack_keys(config), origins)


def plan_qwen35moe(config: JsonConfig) -> ConversionPlan:
    model, keys, weights = _hybrid(_text_model(config))
    rope = convert_rope(model.config, model.head_dim, partial=True)
    pairs = rope[0]["rope.dimension_count"] // 2
    keys["rope.dimension_sections"] = even_sections(rope_settings(model.config), pairs)
    origins = {
        w.name.removesuffix(".weight").removesuffix(".bias"): _as_rule(w) for w in weights if w.required
    }
    return derive_plan(model, "qwen35moe", rope, keys, origins)


def plan_qwen3next(config: JsonConfig) -> ConversionPlan:
    model, keys, _ = _hybrid(config)
    sizes = (keys[f"ssm.{key}"] for key in ("group_count", "time_step_rank", "state_size"))
    qkv, z = qkvz_rows(*sizes)

    def rows_of_qkvz(rows: np.ndarray) -> Rule:
        stored = (len(qkv) + len(z), model.width)
        return parameter("linear_attn.in_proj_qkvz.weight", lambda *_: stored, lambda fused: fused[rows])

    origins: Origins = {
        "attn_qkv": rows_of_qkvz(qkv),
        "attn_gate": rows_of_qkvz(z),
        "ssm_ba": "linear_attn.in_proj_ba",
        "ssm_conv1d": conv_kernel("linear_attn.conv1d.weight"),
        "ssm_a": parameter("linear_attn.A_log", transform=lambda logs: -np.exp(logs)),
        "ssm_dt": parameter("linear_attn.dt_bias"),
        "ssm_norm": module("linear_attn.norm"),  # the one norm that is stored without an offset
        "ssm_out": "linear_attn.out_proj",
    }
    rope = convert_rope(model.config, model.head_dim, partial=True)
    return derive_plan(model, "qwen3next", rope, keys, origins)


def _text_model(config: JsonConfig) -> JsonConfig:
    """Whether the embeddings are tied is for the whole model to say."""
    tied = config.get("tie_word_embeddings", bool, None)
    text = config.text_model()
    return text if tied is None else replace(text, values=text.values | {"tie_word_embeddings": tied})


def _decoder(config: JsonConfig) -> Decoder:
    config.expect("hidden_act", "silu", "swish")
    config.expect("use_sliding_window", False)
    return Decoder(config)


def _moe_decoder(config: JsonConfig, normalized: bool = True) -> tuple[Decoder, dict[str, Any]]:
    config.expect("hidden_act", "silu", "swish")
    config.expect("norm_topk_prob", normalized)
    config.expect("decoder_sparse_step", 1)
    config.expect("mlp_only_layers", [])
    width = config.positive("moe_intermediate_size", int)
    model = Decoder(config.with_defaults(intermediate_size=width))
    return model, dict(model.expert_keys(width))


def _shared_keys(config: JsonConfig) -> dict[str, int]:
    config.expect("use_sliding_window", False)
    return {"expert_shared_feed_forward_length": config.positive("shared_expert_intermediate_size", int)}


def _deepstack_keys(config: JsonConfig) -> dict[str, int]:
    return {
        "n_deepstack_layers": len(config.section("vision_config").get("deepstack_visual_indexes", list, []))
    }


def _hybrid(config: JsonConfig) -> tuple[Decoder, dict[str, Any], list[Weight]]:
    """What Qwen3-Next and Qwen3.5's MoE share, and the latter's Gated DeltaNet."""
    config = config.with_defaults(head_dim=256, partial_rotary_factor=0.25)
    config.expect("attn_output_gate", True)
    config.expect("rms_norm_eps", 1e-6)  # in GGUF it also stands for the delta rule's fixed one
    model, keys = _moe_decoder(config)
    model.norm_transform = plus_one
    interval = config.positive("full_attention_interval", int, 4)
    keys["full_attention_interval"] = interval
    keys["attention.recurrent_layers"] = model.layers_of_type("linear_attention", interval)
    sizes, weights = delta_net_weights(config, model.width)
    return model, keys | sizes | _shared_keys(config), weights


def _mrope(model: Decoder, usual_sections: list[int]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    rope = rope_settings(model.config)
    sections = rope.get("mrope_section", list, usual_sections)
    if (
        len(sections) != 3
        or not all(type(n) is int and n >= 0 for n in sections)
        or 2 * sum(sections) != model.head_dim
    ):
        raise ModelFileError(
            f"{rope.source}: mrope_section must share {model.head_dim // 2} pairs among 3 axes"
        )
    unscaled = {key: "default" for key in ("rope_type", "type") if rope.values.get(key) == "mrope"}
    keys, divisors = convert_rope(model.config, model.head_dim, replace(rope, values=rope.values | unscaled))
    return keys | {"rope.dimension_sections": np.array([*sections, 0], np.int32)}, divisors


def _as_rule(weight: Weight) -> Rule:
    return lambda name, shape: weight
