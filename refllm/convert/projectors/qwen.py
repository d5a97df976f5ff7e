"""The encoders of Qwen2.5-VL, Qwen3-VL and Qwen3.5. Counterparts: conversion/qwenvl.py and qwen3vl.py."""

import math
from functools import partial

import numpy as np

from refllm.convert.checkpoint import Checkpoint, JsonConfig
from refllm.convert.plan import ConversionPlan, Weight, module
from refllm.convert.projectors.tower import Tower, image_processor
from refllm.errors import ModelFileError, UnsupportedError
from refllm.models.config import MAX_LAYERS
from refllm.models.vision.qwen import FRAME_KERNELS, MERGE


def _tower(config: JsonConfig, activation: str) -> Tower:
    vision = config.section("vision_config")
    usual = {
        "hidden_act": activation,
        "in_channels": 3,
        "spatial_merge_size": MERGE,
        "temporal_patch_size": 2,
    }
    for key, value in usual.items():
        vision.expect(key, value)
    vision.section("rope_parameters").expect("rope_theta", 10000)
    if (depth := vision.positive("depth", int)) > MAX_LAYERS:
        raise ModelFileError(f"{vision.source}: {depth} layers are too many")
    vision = vision.with_defaults(
        num_hidden_layers=depth, num_attention_heads=vision.positive("num_heads", int)
    )
    return Tower(vision, vision.positive("out_hidden_size", int))


def _frames(tower: Tower) -> list[Weight]:
    """The model was made for video, and has a kernel for each of two frames."""
    source = {"visual.patch_embed.proj.weight": (tower.width, 3, 2, tower.patch, tower.patch)}
    return [
        Weight(name, tower.kernel_shape, source, partial(np.take, indices=index, axis=2), format="F32")
        for index, name in enumerate(FRAME_KERNELS)
    ]


def _merger(tower: Tower, names: tuple[str, str], sources: tuple[str, str]) -> list[Weight]:
    merged = MERGE**2 * tower.width
    up = module(names[0], f"visual.{sources[0]}", (merged, merged))
    return up + module(names[1], f"visual.{sources[1]}", (tower.out_width, merged))


def plan_qwen25(checkpoint: Checkpoint) -> ConversionPlan:
    config = checkpoint.config
    processor = image_processor(checkpoint)
    tower = _tower(config, "silu")
    D = tower.width
    full = tower.config.get("fullatt_block_indexes", list, [7, 15, 23, 31])
    period = next((index + 1 for index in range(tower.layers) if index in full), tower.layers + 1)
    if any((index in full) != ((index + 1) % period == 0) for index in range(tower.layers)):
        raise UnsupportedError(f"{config.source}: fullatt_block_indexes must be evenly spaced")

    def third(name: str, index: int, suffix: str, shape: tuple[int, ...]) -> Weight:
        sources = {f"attn.qkv.{suffix}": (3 * D, *shape[1:])}
        return Weight(f"attn_{name}.{suffix}", shape, sources, lambda fused: np.split(fused, 3)[index])

    layer = [
        *tower.norms(ln1="norm1", ln2="norm2"),
        *(third(name, index, "weight", (D, D)) for index, name in enumerate("qkv")),
        *(third(name, index, "bias", (D,)) for index, name in enumerate("qkv")),
        *module("attn_out", "attn.proj", (D, D)),
        *tower.gated_feed_forward("mlp"),
    ]
    window = tower.config.positive("window_size", int, 112)
    return tower.plan(
        "qwen2.5vl_merger",
        processor,
        {"image_size": 560, "n_wa_pattern": period, "window_size": window},  # llama.cpp wants an image_size
        _frames(tower),
        tower.stack(layer, "visual.blocks"),
        module("v.post_ln", "visual.merger.ln_q", (D,)),
        _merger(tower, ("mm.0", "mm.2"), ("merger.mlp.0", "merger.mlp.2")),
        activation="silu",
    )


def plan_qwen3(checkpoint: Checkpoint) -> ConversionPlan:
    config = checkpoint.config
    processor = image_processor(checkpoint)
    tower = _tower(config, "gelu_pytorch_tanh")
    D = tower.width
    n_positions = tower.config.positive("num_position_embeddings", int)
    tapped = tower.config.get("deepstack_visual_indexes", list, [])
    if tapped != [index for index in range(tower.layers) if index in tapped]:
        raise UnsupportedError(f"{config.source}: deepstack_visual_indexes must be layers, in order")
    layer = [
        *tower.norms(ln1="norm1", ln2="norm2"),
        *module("attn_qkv", "attn.qkv", (3 * D, D)),
        *module("attn_out", "attn.proj", (D, D)),
        *tower.feed_forward("mlp.linear_fc1", "mlp.linear_fc2"),
    ]
    deepstack = []
    for number, index in enumerate(tapped):
        name = f"v.deepstack.{index}"
        source = f"deepstack_merger_list.{number}"
        deepstack += module(f"{name}.norm", f"visual.{source}.norm", (MERGE**2 * D,))
        deepstack += _merger(
            tower, (f"{name}.fc1", f"{name}.fc2"), (f"{source}.linear_fc1", f"{source}.linear_fc2")
        )
    keys = {
        "image_size": math.isqrt(n_positions) * tower.patch,
        "spatial_merge_size": MERGE,
        "is_deepstack_layers": np.isin(range(tower.layers), tapped) if tapped else None,
    }
    return tower.plan(
        "qwen3vl_merger",
        processor,
        keys,
        _frames(tower),
        [Weight("v.patch_embd.bias", (D,), {"visual.patch_embed.proj.bias": (D,)})],
        module("v.position_embd", "visual.pos_embed", (n_positions, D), format="F32"),
        tower.stack(layer, "visual.blocks"),
        module("v.post_ln", "visual.merger.norm", (D,)),
        _merger(tower, ("mm.0", "mm.2"), ("merger.linear_fc1", "merger.linear_fc2")),
        deepstack,
    )
