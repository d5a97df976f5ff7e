"""Pixtral's encoder, in a LLaVA or a Mistral 3 checkpoint. Counterpart: conversion/llava.py."""

from dataclasses import replace
from functools import partial

from refllm.convert.checkpoint import Checkpoint
from refllm.convert.plan import ConversionPlan, Weight, module
from refllm.convert.projectors.tower import Tower, image_processor, text_width
from refllm.convert.rope import interleave_pairs
from refllm.errors import ModelFileError
from refllm.models.vision.pixtral import ROW_BREAK

_USUAL = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
_EMBEDDINGS = r"^language_model\.(model\.)?embed_tokens\."


def plan_pixtral(checkpoint: Checkpoint) -> ConversionPlan:
    config = checkpoint.config
    config.section("vision_config").with_defaults(model_type="clip").expect("model_type", "pixtral")
    config.with_defaults(vision_feature_layer=-2).expect("vision_feature_layer", -1)
    config.expect("vision_feature_select_strategy", "full")
    return _plan(checkpoint, merge=None)


def plan_mistral3(checkpoint: Checkpoint) -> ConversionPlan:
    config = checkpoint.config
    config.expect("vision_feature_layer", -1)
    return _plan(checkpoint, config.positive("spatial_merge_size", int, 2))


def _plan(checkpoint: Checkpoint, merge: int | None) -> ConversionPlan:
    config = checkpoint.config
    processor = image_processor(checkpoint)
    config.expect("projector_hidden_act", "gelu")
    vision = config.section("vision_config").with_defaults(**_USUAL, patch_size=16, hidden_act="gelu")
    vision.expect("hidden_act", "gelu", "silu")
    vision.expect("rope_theta", 10000)
    vision.section("rope_parameters").expect("rope_theta", 10000)
    tower = Tower(vision, text_width(config))
    D = tower.width
    layer = [
        *tower.norms(ln1="attention_norm", ln2="ffn_norm"),
        *tower.attention("attention", "o_proj", partial(interleave_pairs, head_dim=tower.head_dim)),
        *tower.gated_feed_forward("feed_forward"),
    ]
    head = module("mm.1", "multi_modal_projector.linear_1", (tower.out_width, D))
    head += module("mm.2", "multi_modal_projector.linear_2", (tower.out_width, tower.out_width))
    if merge:
        head += module("mm.input_norm", "multi_modal_projector.norm", (D,))
        head += module(
            "mm.patch_merger", "multi_modal_projector.patch_merger.merging_layer", (D, merge**2 * D)
        )
    size = vision.positive("image_size", int, 1024)
    keys = {
        "image_size": size,
        "preproc_image_size": processor.section("size").positive("longest_edge", int, size),
        "spatial_merge_size": merge,
        "attention.layer_norm_epsilon": 1e-5,
    }
    plan = tower.plan(
        "pixtral",
        processor,
        keys,
        tower.patch_kernel("vision_tower.patch_conv"),
        module("v.pre_ln", "vision_tower.ln_pre", (D,)),
        tower.stack(layer, "vision_tower.transformer.layers"),
        head,
        [_row_break(checkpoint, tower.out_width)],
        activation=vision.get("hidden_act", str),
    )
    return replace(plan, renames={**plan.renames, _EMBEDDINGS: "embed_tokens."})


def _row_break(checkpoint: Checkpoint, width: int) -> Weight:
    """The text model's embedding of [IMG_BREAK]."""
    n_vocab = checkpoint.config.section("text_config").positive("vocab_size", int)
    added = checkpoint.settings("tokenizer.json").sections("added_tokens")
    token = next((each.get("id", int) for each in added if each.values.get("content") == "[IMG_BREAK]"), -1)
    if not 0 <= token < n_vocab:
        raise ModelFileError(f"the tokenizer.json of {checkpoint.folder} lacks the token [IMG_BREAK]")
    return Weight(ROW_BREAK, (width,), {"embed_tokens.weight": (n_vocab, width)}, lambda table: table[token])
