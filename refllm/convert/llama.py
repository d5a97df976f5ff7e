"""Llama and Mistral checkpoints. Counterpart: llama.cpp's conversion/llama.py."""

import logging
from collections.abc import Iterator
from functools import partial

from refllm.convert.checkpoint import Settings
from refllm.convert.plan import Plan, Weight
from refllm.convert.rope import convert_rope, interleave_pairs
from refllm.errors import ModelFileError

log = logging.getLogger(__name__)

_MAX_HEAD_DIM = 1 << 16


def plan_llama(config: Settings) -> Plan:
    config.expect("hidden_act", "silu", "swish")
    layers, vocab = config.positive("num_hidden_layers", int), config.positive("vocab_size", int)
    width, ffn = config.positive("hidden_size", int), config.positive("intermediate_size", int)
    heads = config.positive("num_attention_heads", int)
    kv_heads = config.positive("num_key_value_heads", int, heads)
    head_dim = config.positive("head_dim", int, width // heads)
    if heads % kv_heads or head_dim % 2 or head_dim > _MAX_HEAD_DIM:
        raise ModelFileError(
            f"{config.source}: {heads} heads of width {head_dim} cannot use {kv_heads} KV heads"
        )
    rope_keys, computed = convert_rope(config, head_dim)
    pairs = partial(interleave_pairs, head_dim=head_dim)

    def weights() -> Iterator[Weight]:
        yield Weight("token_embd", "model.embed_tokens", (vocab, width))
        for layer in range(layers):
            for name, source, shape, transform in (
                ("attn_norm", "input_layernorm", (width,), None),
                ("attn_q", "self_attn.q_proj", (heads * head_dim, width), pairs),
                ("attn_k", "self_attn.k_proj", (kv_heads * head_dim, width), pairs),
                ("attn_v", "self_attn.v_proj", (kv_heads * head_dim, width), None),
                ("attn_output", "self_attn.o_proj", (width, heads * head_dim), None),
                ("ffn_norm", "post_attention_layernorm", (width,), None),
                ("ffn_gate", "mlp.gate_proj", (ffn, width), None),
                ("ffn_up", "mlp.up_proj", (ffn, width), None),
                ("ffn_down", "mlp.down_proj", (width, ffn), None),
            ):
                yield Weight(f"blk.{layer}.{name}", f"model.layers.{layer}.{source}", shape, transform)
        yield Weight("output_norm", "model.norm", (width,))
        tied = config.get("tie_word_embeddings", bool, False)
        yield Weight("output", "lm_head", (vocab, width), required=not tied)

    hyperparameters = {
        "block_count": layers,
        "context_length": _context_length(config),
        "embedding_length": width,
        "feed_forward_length": ffn,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": config.positive("rms_norm_eps", float, 1e-6),
        "vocab_size": vocab,
    }
    return Plan("llama", hyperparameters | rope_keys, weights(), computed, ignored=("rotary_emb.inv_freq",))


def _context_length(config: Settings) -> int:
    context = config.positive("max_position_embeddings", int, 2048)
    window = config.positive("sliding_window", int, context)
    if window < context:
        log.warning("GGUF's llama has no sliding window, so the context is this model's window: %d", window)
    return min(context, window)
