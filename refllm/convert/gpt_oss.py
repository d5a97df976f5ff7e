"""gpt-oss checkpoints, with experts in float or in MXFP4. Counterpart: conversion/gpt_oss.py."""

import logging
from collections.abc import Iterator
from functools import partial

import numpy as np

from refllm.convert.checkpoint import JsonConfig
from refllm.convert.decoder import Decoder
from refllm.convert.plan import ConversionPlan, Weight, module
from refllm.convert.rope import convert_rope, rope_settings
from refllm.files.safetensors import StoredTensor
from refllm.quant import PackedTensor, get_format
from refllm.quant.bits import pack, unpack

log = logging.getLogger(__name__)


def plan_gpt_oss(config: JsonConfig) -> ConversionPlan:
    config.expect("swiglu_limit", 7)
    config.expect("swiglu_alpha", 1.702)
    quantization = config.section("quantization_config")
    quantization.expect("quant_method", "mxfp4")
    model = Decoder(config.with_defaults(head_dim=64, rms_norm_eps=1e-5, rope_theta=150000))
    keys = model.expert_keys(model.ffn)
    count = keys["expert_count"]
    width = model.width
    ffn = model.ffn
    experts = partial(_experts, is_mxfp4=bool(quantization.values))
    layer = [
        *model.norms("post_attention_norm"),
        *model.attention(),
        Weight("attn_sinks.weight", (model.heads,), {"self_attn.sinks": (model.heads,)}),
        *module("ffn_gate_inp", "mlp.router", (count, width), format="F32"),
        *experts("gate", "gate_up_proj", (count, 2 * ffn, width), slice(0, None, 2)),  # their rows alternate
        *experts("up", "gate_up_proj", (count, 2 * ffn, width), slice(1, None, 2)),
        *experts("down", "down_proj", (count, width, ffn), slice(None)),
    ]
    window = {
        "attention.sliding_window": config.positive("sliding_window", int, 128),
        "attention.sliding_window_pattern": model.layers_of_type("sliding_attention", 2),
    }
    rope = rope_settings(config)
    if rope.values.get("truncate") is False:
        log.warning("GGUF cannot say truncate = false, so YaRN's ramp ends on whole pairs, as in llama.cpp")
        rope = JsonConfig(rope.source, rope.values | {"truncate": True})
    return model.plan(
        "gpt-oss", lambda index: layer, convert_rope(model.config, model.head_dim, rope), keys | window
    )


def _experts(
    name: str, source: str, shape: tuple[int, int, int], rows: slice, is_mxfp4: bool
) -> list[Weight]:
    count, n_out, n_in = shape
    name = f"ffn_{name}_exps"
    source = f"mlp.experts.{source}"
    kept = len(range(n_out)[rows])
    bias = Weight(f"{name}.bias", (count, kept), {f"{source}_bias": (count, n_out)}, lambda b: b[:, rows])
    stack = partial(Weight, f"{name}.weight", (count, kept, n_in))
    if not is_mxfp4:
        return [stack({source: (count, n_in, n_out)}, lambda w: w.swapaxes(1, 2)[:, rows]), bias]
    blocks = (count, n_out, n_in // 32)
    sources = {f"{source}_blocks": (*blocks, 16), f"{source}_scales": blocks}
    return [stack(sources, format="MXFP4", repack=partial(_repack_mxfp4, rows=rows)), bias]


def _repack_mxfp4(codes: StoredTensor, scales: StoredTensor, rows: slice) -> Iterator[PackedTensor]:
    """Lossless: a byte holds two adjacent 4-bit codes in a checkpoint, and two that are 16 apart in GGUF."""
    format = get_format("MXFP4")
    for qs, e in zip(codes.data.reshape(codes.shape), scales.data.reshape(scales.shape), strict=True):
        blocks = np.empty(e[rows].size, format.block)
        blocks["e"] = e[rows].reshape(-1)
        blocks["qs"] = pack(unpack(qs[rows].reshape(-1, 16), 4, run=1), 4, run=16)
        yield PackedTensor(format, (len(e[rows]), 32 * e.shape[1]), blocks.view(np.uint8))
        codes.release(0, len(codes.data))
