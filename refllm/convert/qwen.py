"""Qwen2, Qwen3 and Qwen3.5 checkpoints. Counterpart: llama.cpp's conversion/qwen.py."""

from typing import Any

import numpy as np

from refllm.convert.checkpoint import JsonConfig
from refllm.convert.decoder import Decoder, plus_one
from refllm.convert.plan import ConversionPlan, Weight, module
from refllm.convert.rope import convert_rope, rope_settings
from refllm.errors import UnsupportedError


def plan_qwen2(config: JsonConfig) -> ConversionPlan:
    model = _decoder(config)
    layer = model.norms() + model.attention() + model.feed_forward()
    return model.plan("qwen2", lambda index: layer, convert_rope(config, model.head_dim))


def plan_qwen3(config: JsonConfig) -> ConversionPlan:
    model = _decoder(config.with_defaults(head_dim=128))
    layer = model.norms() + model.attention() + model.head_norms() + model.feed_forward()
    return model.plan("qwen3", lambda index: layer, convert_rope(config, model.head_dim))


def plan_qwen3moe(config: JsonConfig) -> ConversionPlan:
    config.with_defaults(norm_topk_prob=False).expect("norm_topk_prob", True)
    config.expect("decoder_sparse_step", 1)
    config.expect("mlp_only_layers", [])
    model = _decoder(config)
    keys = model.expert_keys(config.positive("moe_intermediate_size", int))
    experts = model.experts(keys, "mlp", "gate_proj", "up_proj", "down_proj")
    layer = model.norms() + model.attention() + model.head_norms() + experts
    return model.plan("qwen3moe", lambda index: layer, convert_rope(config, model.head_dim), keys)


def plan_qwen35(config: JsonConfig) -> ConversionPlan:
    config = config.text_model().with_defaults(head_dim=256, partial_rotary_factor=0.25)
    config.expect("hidden_act", "silu", "swish")
    config.expect("attn_output_gate", True)
    config.expect("rms_norm_eps", 1e-6)  # in GGUF it also stands for the delta rule's fixed one
    model = Decoder(config, plus_one)
    interval = config.positive("full_attention_interval", int, 4)
    recurrent = model.layers_of_type("linear_attention", interval)
    keys, delta_net = delta_net_weights(config, model.width)
    attention = model.attention(gated=True) + model.head_norms()
    common = model.norms("post_attention_norm") + model.feed_forward()
    rope = convert_rope(config, model.head_dim, partial=True)
    keys |= {
        "full_attention_interval": interval,
        "attention.recurrent_layers": recurrent,
        "rope.dimension_sections": even_sections(rope_settings(config), rope[0]["rope.dimension_count"] // 2),
    }
    return model.plan(
        "qwen35", lambda index: (delta_net if recurrent[index] else attention) + common, rope, keys
    )


def _decoder(config: JsonConfig) -> Decoder:
    config.expect("hidden_act", "silu", "swish")
    config.expect("use_sliding_window", False)
    return Decoder(config)


def delta_net_weights(config: JsonConfig, width: int) -> tuple[dict[str, Any], list[Weight]]:
    Hk = config.positive("linear_num_key_heads", int)
    Hv = config.positive("linear_num_value_heads", int)
    Dh = config.positive("linear_key_head_dim", int)
    taps = config.positive("linear_conv_kernel_dim", int, 4)
    if Hv % Hk or config.positive("linear_value_head_dim", int) != Dh:
        raise UnsupportedError(f"{config.source}: each key head must serve value heads of its own width")
    channels = (2 * Hk + Hv) * Dh

    def by_head(rows: np.ndarray) -> np.ndarray:
        """In a checkpoint value head h reads key head h // (Hv / Hk), and in GGUF key head h mod Hk."""
        return rows.reshape(Hk, Hv // Hk, -1).swapaxes(0, 1).reshape(rows.shape)

    def by_channel(rows: np.ndarray) -> np.ndarray:
        return np.concatenate([rows[: 2 * Hk * Dh], by_head(rows[2 * Hk * Dh :])])

    conv = {"conv1d.weight": (channels, 1, taps)}
    weights = [
        *module("attn_qkv", "in_proj_qkv", (channels, width), by_channel),
        *module("attn_gate", "in_proj_z", (Hv * Dh, width), by_head),
        *module("ssm_alpha", "in_proj_a", (Hv, width), by_head)[:1],
        *module("ssm_beta", "in_proj_b", (Hv, width), by_head),
        Weight("ssm_conv1d.weight", (channels, taps), conv, by_channel, format="F32"),
        Weight("ssm_a", (Hv,), {"A_log": (Hv,)}, lambda logs: -np.exp(by_head(logs))),
        Weight("ssm_dt.bias", (Hv,), {"dt_bias": (Hv,)}, by_head),
        *module("ssm_norm", "norm", (Dh,))[:1],  # the one norm that is stored without an offset
        *module("ssm_out", "out_proj", (width, Hv * Dh), lambda weight: by_head(weight.T).T)[:1],
    ]
    sizes = {
        "conv_kernel": taps,
        "state_size": Dh,
        "group_count": Hk,
        "time_step_rank": Hv,
        "inner_size": Hv * Dh,
    }
    return {f"ssm.{key}": size for key, size in sizes.items()}, [
        w.within("", "linear_attn.") for w in weights
    ]


def even_sections(rope: JsonConfig, pairs: int) -> np.ndarray:
    """M-RoPE sections. Hugging Face and llama.cpp agree only when the three axes share the pairs evenly."""
    even = [len(range(axis, pairs, 3)) for axis in range(3)]
    rope.expect("mrope_interleaved", True)
    rope.with_defaults(mrope_section=[11, 11, 10]).expect("mrope_section", even)
    return np.array([*even, 0], np.int32)
