"""StarCoder2, Phi-2 and Cohere checkpoints: the decoders that have RoPE and LayerNorm."""

import logging
from typing import Any

from refllm.convert.checkpoint import JsonConfig
from refllm.convert.decoder import Decoder
from refllm.convert.derived import derive_plan
from refllm.convert.plan import ConversionPlan
from refllm.convert.rope import convert_rope
from refllm.errors import UnsupportedError
from refllm.models.config import LAYER_NORM_EPS, RMS_NORM_EPS

log = logging.getLogger(__name__)

_COMMAND_R_PLUS_LAYERS = 64  # by which llama.cpp knows it
_TANH_GELU = ("gelu_new", "gelu_pytorch_tanh")


def plan_starcoder2(config: JsonConfig) -> ConversionPlan:
    config.expect("hidden_act", *_TANH_GELU)
    config.expect("use_bias", True)
    model = Decoder(config.with_defaults(tie_word_embeddings=True))
    window = config.positive("sliding_window", int, model.context)
    if window < model.context:
        log.warning(
            "GGUF's starcoder2 has no sliding window, so the context is this model's window: %d", window
        )
        model.context = window
    origins = {"ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"}
    keys = _eps_keys(config, "norm_epsilon")
    return derive_plan(model, "starcoder2", convert_rope(config, model.head_dim), keys, origins)


def plan_phi2(config: JsonConfig) -> ConversionPlan:
    config.expect("hidden_act", *_TANH_GELU)
    config.expect("qk_layernorm", False)
    model = Decoder(config.with_defaults(partial_rotary_factor=0.5))
    origins = {
        "attn_output": "self_attn.dense",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
        "output_norm": "model.final_layernorm",
    }
    rope = convert_rope(model.config, model.head_dim, partial=True)
    return derive_plan(model, "phi2", rope, _eps_keys(config, "layer_norm_eps"), origins)


def plan_command_r(config: JsonConfig) -> ConversionPlan:
    model, keys = _cohere(config.with_defaults(rope_theta=5e5))
    has_qk_norm = config.get("use_qk_norm", bool, False)
    if has_qk_norm and model.layers < _COMMAND_R_PLUS_LAYERS:
        raise UnsupportedError(
            f"{config.source}: GGUF's command-r has use_qk_norm only from {_COMMAND_R_PLUS_LAYERS} layers on"
        )
    optional = ("attn_q_norm.weight",) if has_qk_norm else ()
    return derive_plan(
        model, "command-r", convert_rope(model.config, model.head_dim), keys, optional=optional
    )


def plan_cohere2(config: JsonConfig) -> ConversionPlan:
    config.expect("rotary_pct", 1)
    config.expect("use_qk_norm", False)
    model, keys = _cohere(config.with_defaults(sliding_window=4096))
    keys |= model.window_keys(period=config.positive("sliding_window_pattern", int, 4))
    return derive_plan(model, "cohere2", convert_rope(config, model.head_dim), keys)


def _cohere(config: JsonConfig) -> tuple[Decoder, dict[str, Any]]:
    """Its checkpoints already have RoPE's pairs side by side."""
    config.expect("hidden_act", "silu", "swish")
    config.expect("tie_word_embeddings", True)
    model = Decoder(config.with_defaults(tie_word_embeddings=True))
    model.context = config.positive("model_max_length", int, model.context)
    scale = config.positive("logit_scale", float, 0.0625)
    return model, _eps_keys(config, "layer_norm_eps") | {"logit_scale": scale}


def _eps_keys(config: JsonConfig, name: str) -> dict[str, Any]:
    return {RMS_NORM_EPS: None, LAYER_NORM_EPS: config.positive(name, float, 1e-5)}
