"""Gemma 4's vision encoder; its audio encoder is left out. Counterpart: conversion/gemma.py."""

from collections.abc import Iterator

from refllm.convert.checkpoint import Checkpoint
from refllm.convert.plan import ConversionPlan, Weight, module
from refllm.convert.projectors.tower import Tower, image_processor, text_width
from refllm.models.vision.siglip import POSITION_TABLE, SCALE_FACTOR


def plan_gemma4(checkpoint: Checkpoint) -> ConversionPlan:
    config = checkpoint.config
    processor = image_processor(checkpoint)
    vision = config.section("vision_config")
    vision.expect("hidden_activation", "gelu_pytorch_tanh")
    vision.section("rope_parameters").expect("rope_theta", 100)
    tower = Tower(vision, text_width(config))
    D = tower.width
    matrices = tower.attention("self_attn", "o_proj", inner=".linear") + tower.gated_feed_forward(
        "mlp", ".linear"
    )
    layer = [
        *tower.norms(
            ln1="input_layernorm",
            attn_post_norm="post_attention_layernorm",
            ln2="pre_feedforward_layernorm",
            ffn_post_norm="post_feedforward_layernorm",
        ),
        *module("attn_q_norm", "self_attn.q_norm", (tower.head_dim,)),
        *module("attn_k_norm", "self_attn.k_norm", (tower.head_dim,)),
        *matrices,
        *(_bounds(matrices) if vision.get("use_clipped_linears", bool, False) else ()),
    ]
    table = 2, vision.positive("position_embedding_size", int, 10240), D
    standardized = ("std_bias", "std_scale") if vision.get("standardize", bool, False) else ()
    keys = {
        "image_size": 224,  # llama.cpp wants one
        "attention.layer_norm_epsilon": vision.positive("rms_norm_eps", float, 1e-6),
        SCALE_FACTOR: vision.positive("pooling_kernel_size", int, 3),
    }
    return tower.plan(
        "gemma4v",
        processor.with_defaults(do_normalize=False),
        keys,
        tower.patch_kernel("vision_tower.patch_embedder.input_proj", flat=True),
        [
            Weight(
                POSITION_TABLE,
                table,
                {"vision_tower.patch_embedder.position_embedding_table": table},
                format="F32",
            )
        ],
        tower.stack(layer, "vision_tower.encoder.layers"),
        [Weight(f"v.{name}", (D,), {f"vision_tower.{name}": (D,)}) for name in standardized],
        module("mm.input_projection", "embed_vision.embedding_projection", (tower.out_width, D)),
    )


def _bounds(matrices: list[Weight]) -> Iterator[Weight]:
    """The scalars to which each matrix's input and output are clamped."""
    for matrix in (weight for weight in matrices if weight.required):
        (source,) = matrix.sources
        for bound in ("input_min", "input_max", "output_min", "output_max"):
            name = matrix.name.removesuffix("weight") + bound
            yield Weight(name, (1,), {source.removesuffix("linear.weight") + bound: (1,)})
