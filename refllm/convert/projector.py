"""The image encoder of a Qwen3.5 checkpoint, as an mmproj file. Counterpart: conversion/qwen3vl.py."""

import math
from itertools import chain

import numpy as np

from refllm.convert.checkpoint import JsonConfig
from refllm.convert.plan import ConversionPlan, Weight, module, stack_layers
from refllm.errors import ModelFileError, UnsupportedError
from refllm.models.vision import FRAME_KERNELS, PROJECTOR_TYPE

_CLASS = "Qwen3_5ForConditionalGeneration"


def plan_projector(config: JsonConfig, preprocessor: JsonConfig) -> ConversionPlan:
    if _CLASS not in (classes := config.get("architectures", list)):
        raise UnsupportedError(
            f"cannot make an image projector from {', '.join(map(str, classes))}, only {_CLASS}"
        )
    vision = config.section("vision_config")
    usual = {
        "hidden_act": "gelu_pytorch_tanh",
        "in_channels": 3,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    }
    for key, value in (usual | {"deepstack_visual_indexes": []}).items():
        vision.expect(key, value)
    vision.section("rope_parameters").expect("rope_theta", 10000)
    width = vision.positive("hidden_size", int)
    ffn = vision.positive("intermediate_size", int)
    patch = vision.positive("patch_size", int)
    n_positions = vision.positive("num_position_embeddings", int)
    n_layers = vision.positive("depth", int)
    out_width = vision.positive("out_hidden_size", int)

    def frame(name: str, index: int) -> Weight:
        """The model was made for video, and has a kernel for each of two frames."""
        source = {"patch_embed.proj.weight": (width, 3, 2, patch, patch)}
        return Weight(name, (width, 3, patch, patch), source, lambda both: both[:, :, index], format="F32")

    layer = [
        *module("ln1", "norm1", (width,)),
        *module("attn_qkv", "attn.qkv", (3 * width, width)),
        *module("attn_out", "attn.proj", (width, width)),
        *module("ln2", "norm2", (width,)),
        *module("ffn_up", "mlp.linear_fc1", (ffn, width)),
        *module("ffn_down", "mlp.linear_fc2", (width, ffn)),
    ]
    weights = chain(
        [frame(name, index) for index, name in enumerate(FRAME_KERNELS)],
        [Weight("v.patch_embd.bias", (width,), {"patch_embed.proj.bias": (width,)})],
        module("v.position_embd", "pos_embed", (n_positions, width), format="F32"),
        stack_layers(n_layers, lambda index: layer, "blocks", "v.blk"),
        module("v.post_ln", "merger.norm", (width,)),
        module("mm.0", "merger.linear_fc1", (4 * width, 4 * width)),
        module("mm.2", "merger.linear_fc2", (out_width, 4 * width)),
    )
    keys = {
        "projection_dim": out_width,
        "image_size": math.isqrt(n_positions) * patch,
        "patch_size": patch,
        "embedding_length": width,
        "feed_forward_length": ffn,
        "block_count": n_layers,
        "attention.head_count": vision.positive("num_heads", int),
        "attention.layer_norm_epsilon": 1e-6,
        "spatial_merge_size": 2,
        "image_mean": _per_channel(preprocessor, "image_mean"),
        "image_std": _per_channel(preprocessor, "image_std"),
    }
    kind = {"has_vision_encoder": True, "projector_type": PROJECTOR_TYPE, "use_gelu": True}
    return ConversionPlan(
        "clip",
        kind | {f"vision.{key}": value for key, value in keys.items()},
        (weight.within("", "visual.") for weight in weights),
        ignored=r"^(?!visual\.)",
        renames={r"^model\.visual\.": "visual."},
        metadata={"general.type": "mmproj"},
    )


def _per_channel(preprocessor: JsonConfig, key: str) -> np.ndarray:
    values = preprocessor.get(key, list)
    if len(values) != 3 or not all(type(value) in (int, float) and abs(value) < 1e6 for value in values):
        raise ModelFileError(f"{preprocessor.source}: {key} should be three numbers")
    return np.array(values, np.float32)
