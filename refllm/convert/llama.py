"""Llama, Mistral, Mixtral, Arcee and Phi-3 checkpoints. Counterpart: llama.cpp's conversion/llama.py."""

import logging
from functools import partial

from refllm.convert.checkpoint import JsonConfig
from refllm.convert.decoder import Decoder
from refllm.convert.plan import ConversionPlan, Weight, module
from refllm.convert.rope import convert_rope, interleave_pairs

log = logging.getLogger(__name__)


def plan_llama(config: JsonConfig) -> ConversionPlan:
    config.expect("hidden_act", "silu", "swish")
    model = Decoder(config)
    return _with_llama_attention("llama", model, model.feed_forward())


def plan_llama_with_vision(config: JsonConfig) -> ConversionPlan:
    """The text model of SmolVLM, Idefics3 or Pixtral."""
    text = config.section("text_config").with_defaults(model_type="llama")
    text.expect("model_type", "llama", "mistral")
    return plan_llama(text.with_defaults(tie_word_embeddings=config.get("tie_word_embeddings", bool, False)))


def plan_mixtral(config: JsonConfig) -> ConversionPlan:
    config.expect("hidden_act", "silu", "swish")
    model = Decoder(config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5))
    keys = model.expert_keys(model.ffn)
    return _with_llama_attention(
        "llama", model, model.experts(keys, "block_sparse_moe", "w1", "w3", "w2"), keys
    )


def plan_arcee(config: JsonConfig) -> ConversionPlan:
    config.expect("hidden_act", "relu2")
    model = Decoder(config.with_defaults(rms_norm_eps=1e-5))
    return _with_llama_attention("arcee", model, model.feed_forward(gated=False))


def plan_phi3(config: JsonConfig) -> ConversionPlan:
    config.expect("hidden_act", "silu", "swish")
    model = Decoder(config.with_defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096))
    if (window := config.positive("sliding_window", int, model.context)) < model.context:
        log.warning("as in llama.cpp, attention will reach beyond this model's sliding window of %d", window)
    qkv_rows = (model.heads + 2 * model.kv_heads) * model.head_dim
    layer = [
        *model.norms(),
        *module("attn_qkv", "self_attn.qkv_proj", (qkv_rows, model.width)),
        *module("attn_output", "self_attn.o_proj", (model.width, model.heads * model.head_dim)),
        *module("ffn_up", "mlp.gate_up_proj", (2 * model.ffn, model.width)),
        *module("ffn_down", "mlp.down_proj", (model.width, model.ffn)),
    ]
    rope = convert_rope(model.config, model.head_dim, partial=True, long=True)
    return model.plan("phi3", lambda index: layer, rope)


def _with_llama_attention(
    architecture: str, model: Decoder, feed_forward: list[Weight], keys: dict[str, int] | None = None
) -> ConversionPlan:
    window = model.config.positive("sliding_window", int, model.context)
    if window < model.context:
        log.warning("GGUF's llama has no sliding window, so the context is this model's window: %d", window)
        model.context = window
    layer = model.norms() + model.attention(partial(interleave_pairs, head_dim=model.head_dim)) + feed_forward
    return model.plan(architecture, lambda index: layer, convert_rope(model.config, model.head_dim), keys)
