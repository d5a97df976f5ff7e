"""The SigLIP encoders of SmolVLM, Gemma 3 and LFM2-VL. Counterpart: conversion/smolvlm.py and others."""

import math
from itertools import chain

from refllm.convert.checkpoint import Checkpoint, JsonConfig
from refllm.convert.decoder import plus_one
from refllm.convert.plan import ConversionPlan, Weight, module
from refllm.convert.projectors.tower import Tower, image_processor, text_width
from refllm.errors import UnsupportedError
from refllm.models.vision.siglip import SCALE_FACTOR

_RESAMPLING = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_USUAL = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}


def _tower(config: JsonConfig, **defaults: int) -> Tower:
    vision = config.section("vision_config").with_defaults(**(_USUAL | {"patch_size": 16} | defaults))
    vision.expect("hidden_act", "gelu_pytorch_tanh")
    return Tower(vision, text_width(config))


def _weights(tower: Tower, prefix: str, n_positions: int, flat: bool = False) -> chain[Weight]:
    layer = [
        *tower.norms(ln1="layer_norm1", ln2="layer_norm2"),
        *tower.attention("self_attn", "out_proj"),
        *tower.feed_forward("mlp.fc1", "mlp.fc2"),
    ]
    table = n_positions, tower.width
    return chain(
        tower.patch_kernel(f"{prefix}.embeddings.patch_embedding", flat),
        module("v.position_embd", f"{prefix}.embeddings.position_embedding", table, format="F32"),
        tower.stack(layer, f"{prefix}.encoder.layers"),
        module("v.post_ln", f"{prefix}.post_layernorm", (tower.width,)),
    )


def plan_idefics3(checkpoint: Checkpoint) -> ConversionPlan:
    config = checkpoint.config
    processor = image_processor(checkpoint)
    tower = _tower(config, hidden_size=1152, num_attention_heads=16, patch_size=32)
    size = tower.config.positive("image_size", int, 224)
    merge = config.positive("scale_factor", int, 2)
    processor.expect("resample", 1)
    processor.section("max_image_size").expect("longest_edge", size)
    longest = processor.section("size").positive("longest_edge", int, 4 * size)
    keys = {
        "image_size": size,
        "preproc_image_size": longest if processor.get("do_image_splitting", bool, True) else size,
        SCALE_FACTOR: merge,
    }
    head = module(
        "mm.model.fc", "connector.modality_projection.proj", (tower.out_width, merge**2 * tower.width)
    )
    return tower.plan(
        "idefics3", processor, keys, _weights(tower, "vision_model", (size // tower.patch) ** 2), head
    )


def plan_gemma3(checkpoint: Checkpoint) -> ConversionPlan:
    config = checkpoint.config
    processor = image_processor(checkpoint)
    tower = _tower(config)
    processor.expect("do_pan_and_scan", False)
    size = tower.config.positive("image_size", int, 224)
    side = size // tower.patch
    keys = {
        "image_size": size,
        SCALE_FACTOR: side // math.isqrt(config.positive("mm_tokens_per_image", int, 256)),
    }
    shape = tower.width, tower.out_width
    sources = {"multi_modal_projector.mm_input_projection_weight": shape}
    head = [
        *module("mm.soft_emb_norm", "multi_modal_projector.mm_soft_emb_norm", (tower.width,), plus_one),
        Weight("mm.input_projection.weight", shape, sources, format="F32"),  # its rows are not the outputs
    ]
    return tower.plan("gemma3", processor, keys, _weights(tower, "vision_tower", side**2), head)


def plan_lfm2(checkpoint: Checkpoint) -> ConversionPlan:
    config = checkpoint.config
    processor = image_processor(checkpoint)
    config.expect("projector_hidden_act", "gelu")
    config.expect("vision_feature_layer", -1)
    config.expect("use_image_special_tokens", True)
    tower = _tower(config)
    n_positions = tower.config.positive("num_patches", int, 256)
    merge = config.positive("downsample_factor", int, 2)
    if (resample := processor.get("resample", int, 2)) not in _RESAMPLING:
        raise UnsupportedError(f"{processor.source}: refllm cannot convert resample = {resample}")
    splits = processor.get("do_image_splitting", bool, True)
    if splits:
        processor.expect("use_thumbnail", True)
    area = (merge * tower.patch) ** 2
    keys = {
        "image_size": math.isqrt(n_positions) * tower.patch,
        SCALE_FACTOR: merge,
        "image_resize_algo": _RESAMPLING[resample],
        "image_min_pixels": processor.positive("min_image_tokens", int, 64) * area,
        "image_max_pixels": processor.positive("max_image_tokens", int, 256) * area,
        "preproc_min_tiles": processor.positive("min_tiles", int, 2) if splits else 1,
        "preproc_max_tiles": processor.positive("max_tiles", int, 10) if splits else 1,
        "preproc_tile_size": processor.positive("tile_size", int, 512),
        "preproc_max_pixels_tolerance": processor.positive("max_pixels_tolerance", float, 2.0),
    }
    merged = merge**2 * tower.width
    hidden = config.positive("projector_hidden_size", int, 2560)
    has_norm = config.get("projector_use_layernorm", bool, True)
    head = [
        *(module("mm.input_norm", "multi_modal_projector.layer_norm", (merged,)) if has_norm else []),
        *module("mm.1", "multi_modal_projector.linear_1", (hidden, merged)),
        *module("mm.2", "multi_modal_projector.linear_2", (tower.out_width, hidden)),
    ]
    return tower.plan("lfm2", processor, keys, _weights(tower, "vision_tower", n_positions, flat=True), head)
