"""Checkpoints of the encoders that have RoPE: Nomic's, and ModernBERT. Counterpart: conversion/bert.py."""

from itertools import chain
from typing import Any

import numpy as np

from refllm.convert.bert import OLD_NORMS, SIZES, classifier_labels, rank_head, rank_keys
from refllm.convert.checkpoint import JsonConfig
from refllm.convert.decoder import Decoder
from refllm.convert.gpt2 import read_sizes
from refllm.convert.plan import ConversionPlan, Weight, module, stack_layers
from refllm.convert.rope import convert_rope
from refllm.errors import UnsupportedError
from refllm.models.config import POOLINGS
from refllm.models.modern_bert import ACTIVATIONS


def plan_nomic_bert(config: JsonConfig) -> ConversionPlan:
    """The tensors have Nomic's own names, whether its code saved them or transformers did."""
    config = _with_usual_names(config)
    period = config.get("moe_every_n_layers", int, 0)
    config.expect("activation_function", "gelu" if period else "swiglu")
    config.expect("hidden_act", "gelu" if period else "silu")
    config.expect("rotary_emb_fraction", 1)
    config.expect("rotary_emb_scale_base")
    for key in ("causal", "prenorm", "rotary_emb_interleaved", "use_rms_norm", "parallel_block"):
        config.expect(key, False)
    keys = read_sizes(config, *SIZES, "layer_norm_eps") | {"attention.causal": False}
    width = keys["embedding_length"]
    ffn = keys["feed_forward_length"]
    config.expect("head_dim", head_dim := width // keys["attention.head_count"])
    rope_keys, divisors = convert_rope(config, head_dim)
    keys |= rope_keys | (_nomic_expert_keys(config) if period else {})
    n_types = config.positive("type_vocab_size", int, 2)

    def layer(index: int) -> list[Weight]:
        down = module("ffn_down", "mlp.fc2", (width, ffn))
        if not period:
            mlp = (
                module("ffn_up", "mlp.fc11", (ffn, width))
                + module("ffn_gate", "mlp.fc12", (ffn, width))
                + down
            )
        elif index % period == 1:
            mlp = _nomic_experts(keys["expert_count"], width, ffn)
        else:
            mlp = module("ffn_up", "mlp.fc1", (ffn, width)) + down
        return [
            *module("attn_qkv", "attn.Wqkv", (3 * width, width)),
            *module("attn_output", "attn.out_proj", (width, width)),
            *module("attn_output_norm", "norm1", (width,)),
            *mlp,
            *module("layer_output_norm", "norm2", (width,)),
        ]

    weights = chain(
        module("token_embd", "embeddings.word_embeddings", (keys["vocab_size"], width)),
        module("token_types", "embeddings.token_type_embeddings", (n_types, width), format="F32"),
        module("token_embd_norm", "emb_ln", (width,)),
        stack_layers(keys["block_count"], layer, "encoder.layers"),
    )
    return ConversionPlan(
        "nomic-bert-moe" if period else "nomic-bert",
        keys,
        weights,
        divisors,
        ignored=r"^(pooler|cls)\.|\.inv_freq$|\.mlp\.experts\.bias$",  # GGUF has no place for the last
        renames={r"^(nomic_)?bert\.": "", **OLD_NORMS},
        metadata={"tokenizer.ggml.token_type_count": n_types},
    )


def _with_usual_names(config: JsonConfig) -> JsonConfig:
    """Nomic's own config uses GPT-2's. Its `n_positions` counts those that only dynamic scaling reaches."""
    names = {
        "num_hidden_layers": "n_layer",
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "max_trained_positions",
        "layer_norm_eps": "layer_norm_epsilon",
        "rope_theta": "rotary_emb_base",
    }
    config = config.with_defaults(**{usual: config.values.get(own) for usual, own in names.items()})
    return config.with_defaults(max_position_embeddings=2048, layer_norm_eps=1e-12, rope_theta=1000.0)


def _nomic_expert_keys(config: JsonConfig) -> dict[str, int]:
    for key in ("moe_normalize_expert_weights", "expert_choice_router"):
        config.expect(key, False)
    config.expect("num_shared_experts", 0)
    config.expect("ffn_div", 1)
    keys = Decoder(config.with_defaults(num_experts_per_tok=config.positive("moe_top_k", int))).expert_keys(0)
    del keys["expert_feed_forward_length"]
    return keys | {"moe_every_n_layers": config.positive("moe_every_n_layers", int)}


def _nomic_experts(count: int, width: int, ffn: int) -> list[Weight]:
    """Both matrices of all experts are stored as [E * F, D], so the second is transposed."""
    stored = (count * ffn, width)
    return [
        *module("ffn_gate_inp", "mlp.router.layer", (count, width), format="F32"),
        Weight("ffn_up_exps.weight", (count, ffn, width), {"mlp.experts.mlp.w1": stored}),
        Weight(
            "ffn_down_exps.weight",
            (count, width, ffn),
            {"mlp.experts.mlp.w2": stored},
            lambda rows: rows.reshape(count, ffn, width).swapaxes(1, 2),
        ),
    ]


def plan_modern_bert(config: JsonConfig) -> ConversionPlan:
    config.expect("hidden_activation", *ACTIVATIONS)
    for key in ("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"):
        config.expect(key, False)
    keys = read_sizes(config.with_defaults(norm_eps=1e-5), *SIZES, "norm_eps") | {"attention.causal": False}
    keys["hidden_activation"] = config.get("hidden_activation", str, "gelu")
    keys |= _modern_bert_windows(config)
    width = keys["embedding_length"]
    ffn = keys["feed_forward_length"]
    labels = classifier_labels(config)

    def layer(index: int) -> list[Weight]:
        return [
            *(module("attn_norm", "attn_norm", (width,)) if index else []),
            *module("attn_qkv", "attn.Wqkv", (3 * width, width)),
            *module("attn_output", "attn.Wo", (width, width)),
            *module("ffn_norm", "mlp_norm", (width,)),
            *module("ffn_up", "mlp.Wi", (2 * ffn, width)),
            *module("ffn_down", "mlp.Wo", (width, ffn)),
        ]

    weights = chain(
        module("token_embd", "embeddings.tok_embeddings", (keys["vocab_size"], width)),
        module("token_embd_norm", "embeddings.norm", (width,)),
        stack_layers(keys["block_count"], layer, "layers"),
        module("output_norm", "final_norm", (width,)),
        rank_head(labels, width, "head.dense", "classifier"),
        module("cls.norm", "head.norm", (width,)) if labels else [],
    )
    if labels:
        config.expect("classifier_pooling", "cls", "mean")
        config.expect("classifier_activation", "gelu", "silu", "tanh")
        keys["classifier.pooling_type"] = POOLINGS.index(config.get("classifier_pooling", str, "cls"))
        keys["classifier.activation"] = config.get("classifier_activation", str, "gelu")
    return ConversionPlan(
        "modern-bert",
        keys | rank_keys(labels),
        weights,
        ignored=r"^(head|decoder)\.",
        renames={r"^model\.": ""},
    )


def _modern_bert_windows(config: JsonConfig) -> dict[str, Any]:
    """Newer configs list the layers' types, and have RoPE settings for each."""
    if config.get("rope_scaling", dict, None):
        raise UnsupportedError(f"{config.source}: refllm cannot convert ModernBERT with RoPE scaling")
    keys: dict[str, Any] = {"attention.sliding_window": config.positive("local_attention", int, 128)}
    for key, kind, old_name, usual in (
        ("rope.freq_base", "full_attention", "global_rope_theta", 160000.0),
        ("rope.freq_base_swa", "sliding_attention", "local_rope_theta", 10000.0),
    ):
        rope = config.section("rope_parameters").section(kind)
        rope.expect("rope_type", "default")
        keys[key] = rope.positive("rope_theta", float, config.positive(old_name, float, usual))
    pattern: int | np.ndarray = config.positive("global_attn_every_n_layers", int, 3)
    if config.get("layer_types", list, None):
        pattern = Decoder(config).layers_of_type("sliding_attention", period=3)
    return keys | {"attention.sliding_window_pattern": pattern}
