"""Model files with seeded random weights: of real shapes for benchmarks, and tiny for tests.

Speed depends on shapes and formats but not on what the weights mean, so no download is needed to
measure it. Counterpart: llama.cpp's `test-llama-archs`.
"""

import math
import zlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from refllm.errors import InvalidInputError, UnsupportedError
from refllm.files import LazyTensor, ModelFile, write_gguf
from refllm.models.tensor_shapes import ShapeCollector, TensorShapes, tensor_shapes
from refllm.models.vision.qwen import FRAME_KERNELS, Qwen3Encoder
from refllm.quant import Format, PackedTensor, get_format, quantize, random_tensor
from refllm.tools.recipes import Recipe, choose_formats, get_recipe
from refllm.tools.shapes import PROJECTOR_SHAPES, named_shape, tiny_shape
from refllm.tools.shapes.real import SHAPES
from refllm.tools.shapes.shape import LOGIT_GAIN, Shape
from refllm.tools.shapes.tiny import TINY_SHAPES
from refllm.tools.tiny_vocabulary import vocabulary_for

__all__ = [
    "SHAPES",
    "TINY_SHAPES",
    "Shape",
    "named_shape",
    "tiny_shape",
    "write_random_model",
    "write_random_projector",
    "write_tiny_model",
]


def write_tiny_model(path: Path, architecture: str = "llama", type_name: str = "F32", seed: int = 0) -> None:
    """Write one of `TINY_SHAPES`, with a tokenizer and, if it generates, a chat template."""
    shape = tiny_shape(architecture)
    write_random_model(path, shape, type_name, seed, vocabulary_for(shape.architecture, shape.n_vocab))


def write_random_model(
    path: Path, shape: Shape, type_name: str = "F32", seed: int = 0, metadata: Mapping[str, Any] | None = None
) -> None:
    """Write a model that has no tokenizer unless `metadata` adds one.

    The name of a format, such as Q4_K, is used for every matrix. One that is only a recipe's, such as
    Q4_K_M, gives the mix of formats that `refllm quantize` would.
    """
    file = ModelFile((path,), "GGUF v3")
    for key, value in {**shape.metadata(), **(metadata or {})}.items():
        file.set(key, value)
    _write_random_tensors(file, tensor_shapes(file, shape.optional), type_name, seed, shape.embedding_gain)


def write_random_projector(
    path: Path, shape_name: str = "tiny", type_name: str = "F32", seed: int = 0
) -> None:
    """Write an mmproj file: "tiny" suits the tiny qwen35 model, and "bonsai-27b" that one."""
    file = ModelFile((path,), "GGUF v3")
    half = np.full(3, 0.5, np.float32)
    vision = {"image_mean": half, "image_std": half, "attention.layer_norm_epsilon": 1e-6}
    keys = {"has_vision_encoder": True, "projector_type": "qwen3vl_merger", "use_gelu": True}
    keys |= {f"vision.{key}": value for key, value in (vision | PROJECTOR_SHAPES[shape_name]).items()}
    file.set("general.architecture", "clip")
    for key, value in keys.items():
        file.set(f"clip.{key}", value)
    biased = ("v.patch_embd", "attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down", "mm.0", "mm.2")
    cfg = Qwen3Encoder.read_config(file)
    wanted = ShapeCollector(("attn_qkv.weight", *(f"{name}.bias" for name in biased)))
    Qwen3Encoder(cfg, wanted)
    frames = dict.fromkeys(FRAME_KERNELS, (cfg.width, 3, cfg.patch_size, cfg.patch_size))
    _write_random_tensors(file, wanted.shapes | frames, type_name, seed)


def _write_random_tensors(
    file: ModelFile, shapes: TensorShapes, type_name: str, seed: int, embedding_gain: float = LOGIT_GAIN
) -> None:
    def lazy(name: str, layout: Format) -> Any:
        produce = partial(_random_weights, name, shapes[name], layout, seed, embedding_gain)
        return LazyTensor(name, layout, shapes[name], produce)

    try:
        recipe = Recipe(type_name, get_format(type_name), None)
        pure = True
    except UnsupportedError:
        recipe = get_recipe(type_name)
        pure = False
        if recipe.base is None:
            raise InvalidInputError(
                f"{recipe.name} needs weights to copy; name a format or a recipe"
            ) from None
        file.set("general.file_type", recipe.file_type)
    file.tensors = {name: lazy(name, get_format("F32")) for name in shapes}
    formats = {choice.name: choice.format for choice in choose_formats(file, recipe, pure=pure)}
    write_gguf(file.path, file.metadata, [lazy(name, formats[name]) for name in shapes], file.metadata_types)


def _random_weights(
    name: str, size: tuple[int, ...], layout: Format, seed: int, embedding_gain: float
) -> PackedTensor:
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if name.endswith(".bias"):
        values = rng.normal(0, 0.3, size)
    elif name.endswith("ssm_a"):  # from heads that forget at once to heads that remember a hundred tokens
        values = -(10 ** rng.uniform(-2, 0.5, size))
    elif len(size) == 1 or name.endswith(("ssm_d", "ssm_norm.weight")):
        values = rng.uniform(0.5, 1.5, size)
    else:  # a matmul keeps the variance of its input, but logits spread out as real ones do
        gain = {"token_embd.weight": embedding_gain, "output.weight": LOGIT_GAIN}.get(name, 1)
        n_in = math.prod(size[1:]) if name in FRAME_KERNELS else size[-1]
        return random_tensor(layout, size, rng, gain / n_in**0.5, name)
    return quantize(values.astype(np.float32), layout, name=name)
