"""Gemma 3 checkpoints, of which only the text model is converted. Counterpart: conversion/gemma.py."""

from dataclasses import replace
from typing import Any

from refllm.convert.checkpoint import JsonConfig
from refllm.convert.decoder import Decoder, plus_one
from refllm.convert.plan import ConversionPlan
from refllm.convert.rope import convert_rope
from refllm.models.gemma3 import query_divisor

# Published configs leave out whatever equals these.
_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
}


def plan_gemma3(config: JsonConfig) -> ConversionPlan:
    config = config.text_model().with_defaults(**_DEFAULTS)
    config.expect("hidden_activation", "gelu_pytorch_tanh")
    is_encoder = config.get("use_bidirectional_attention", bool, False)  # EmbeddingGemma
    config.expect("attn_logit_softcapping")
    model = Decoder(config, plus_one)

    # GGUF has no key for the attention scale, so an unusual one is folded into the Q norm's weight.
    implied = (
        model.head_dim
        if is_encoder
        else query_divisor(model.layers, model.width, model.heads, model.head_dim)
    )
    correction = (implied / config.positive("query_pre_attn_scalar", float)) ** 0.5
    q_norm, k_norm = model.head_norms()
    layer = [
        *model.norms("post_attention_norm"),
        *model.attention(),
        replace(q_norm, transform=lambda weight: plus_one(weight) * correction),
        k_norm,
        *model.norm("ffn_norm", "pre_feedforward_layernorm"),
        *model.feed_forward(),
        *model.norm("post_ffw_norm", "post_feedforward_layernorm"),
    ]

    ropes = config.section("rope_parameters")  # newer configs have one for each type of layer
    local = ropes.section("sliding_attention")
    full = ropes.section("full_attention")
    local.expect("rope_type", "default")
    period = config.positive("sliding_window_pattern", int)
    keys: dict[str, Any] = {
        "attention.sliding_window": config.positive("sliding_window", int),
        "attention.sliding_window_pattern": model.layers_of_type("sliding_attention", period),
        "rope.freq_base_swa": local.positive(
            "rope_theta", float, config.positive("rope_local_base_freq", float)
        ),
    }
    if not is_encoder and (cap := config.positive("final_logit_softcapping", float, None)):
        keys["final_logit_softcapping"] = cap
    rope = convert_rope(config, model.head_dim, full if full.values else None)
    return model.plan("gemma-embedding" if is_encoder else "gemma3", lambda index: layer, rope, keys)
