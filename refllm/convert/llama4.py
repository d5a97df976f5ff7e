"""Llama 4 checkpoints, of which only the text model is converted. Its RoPE pairs are already side by side."""

import logging
from dataclasses import replace

from refllm.convert.checkpoint import JsonConfig
from refllm.convert.decoder import Decoder
from refllm.convert.derived import Origins, derive_plan, transposed_experts
from refllm.convert.plan import ConversionPlan
from refllm.convert.rope import convert_rope
from refllm.models.llama4 import CHUNK, MAVERICK_EXPERTS, NOPE_PERIOD, TEMPERATURE

log = logging.getLogger(__name__)

_ORIGINS: Origins = {
    "ffn_gate_inp": "feed_forward.router",
    "ffn_gate_exps": transposed_experts("feed_forward.experts.gate_up_proj", n_parts=2, part=0),
    "ffn_up_exps": transposed_experts("feed_forward.experts.gate_up_proj", n_parts=2, part=1),
    "ffn_down_exps": transposed_experts("feed_forward.experts.down_proj", n_parts=1, part=0),
    **{f"ffn_{x}": f"feed_forward.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_shexp": f"feed_forward.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
}


def plan_llama4(config: JsonConfig) -> ConversionPlan:
    config = config.text_model().with_defaults(
        head_dim=128, rms_norm_eps=1e-5, rope_theta=5e5, use_qk_norm=True
    )
    config.expect("hidden_act", "silu", "swish")
    config.expect("attn_temperature_tuning", True, 4)  # the first configs have a number
    config.expect("no_rope_layer_interval", NOPE_PERIOD)
    model = Decoder(config)
    step = config.positive("interleave_moe_layer_step", int, 1)
    keys = model.expert_keys(model.ffn) | {
        "feed_forward_length": config.positive("intermediate_size_mlp", int),
        "interleave_moe_layer_step": step,
    }
    chunked = model.layers_of_type("chunked_attention", NOPE_PERIOD)
    rotates = [int((index + 1) % NOPE_PERIOD > 0) for index in range(model.layers)]
    config.expect("no_rope_layers", [], rotates)
    config.expect("moe_layers", list(range(step - 1, model.layers, step)))
    config.expect("use_qk_norm", keys["expert_count"] != MAVERICK_EXPERTS)
    unusual = {}
    for name, key, usual in (
        ("attention_chunk_size", "attention.sliding_window", CHUNK),
        ("floor_scale", "attention.temperature_length", TEMPERATURE.length),
        ("attn_scale", "attention.temperature_scale", TEMPERATURE.scale),
    ):
        if (value := config.positive(name, type(usual), usual)) != usual:
            log.warning("llama.cpp will run this file with %s = %s, not %s", name, usual, value)
            unusual[key] = value
    pattern = {"attention.sliding_window_pattern": chunked}
    plan = derive_plan(
        model, "llama4", convert_rope(config, model.head_dim), keys | unusual | pattern, _ORIGINS
    )
    return replace(plan, ignored=rf"{plan.ignored}|^(model\.)?vision_model\.")
