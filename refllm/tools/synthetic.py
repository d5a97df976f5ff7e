"""Model files with seeded random weights: of real shapes for benchmarks, and tiny for tests.

Speed depends on shapes and formats but not on what the weights mean, so no download is needed to
measure it. Counterpart: llama.cpp's `test-llama-archs`.
"""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from refllm.backends import Backend
from refllm.errors import InvalidInputError
from refllm.files import LazyTensor, ModelFile, write_gguf
from refllm.models import architecture_of
from refllm.models.weights import Weights
from refllm.quant import Format, PackedTensor, get_format, quantize, random_tensor

TensorShapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Shape:
    n_layers: int
    width: int
    ffn_width: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    n_vocab: int
    n_ctx: int
    rope_base: float = 10000.0
    architecture: str = "llama"
    optional: tuple[str, ...] = ()  # optional tensors to include, such as "output.weight" or "attn_q.bias"
    settings: Mapping[str, Any] = field(default_factory=dict)  # more keys under the architecture's name

    def metadata(self) -> dict[str, Any]:
        settings = {
            "block_count": self.n_layers,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn_width,
            "attention.head_count": self.n_heads,
            "attention.head_count_kv": self.n_kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "vocab_size": self.n_vocab,
            "context_length": self.n_ctx,
            "rope.freq_base": self.rope_base,
            **self.settings,
        }
        return {
            "general.architecture": self.architecture,
            **{f"{self.architecture}.{key}": value for key, value in settings.items()},
            "tokenizer.ggml.model": "none",
        }


SHAPES = {
    "smollm2-135m": Shape(30, 576, 1536, 9, 3, 64, 49152, 8192, 1e5),
    "llama-3.2-1b": Shape(16, 2048, 8192, 32, 8, 64, 128256, 131072, 5e5, optional=("rope_freqs.weight",)),
    "llama-2-7b": Shape(32, 4096, 11008, 32, 32, 128, 32000, 4096, optional=("output.weight",)),
    "codellama-34b": Shape(48, 8192, 22016, 64, 8, 128, 32000, 16384, 1e6, optional=("output.weight",)),
}


def named_shape(name: str) -> Shape:
    if name.lower() not in SHAPES:
        raise InvalidInputError(f"there is no shape {name!r}; choose from {', '.join(SHAPES)}")
    return SHAPES[name.lower()]


def write_random_model(
    path: Path, shape: Shape, type_name: str = "F32", seed: int = 0, metadata: Mapping[str, Any] | None = None
) -> None:
    """Write a model whose matrices are all in one format. It has no tokenizer unless `metadata` adds one."""
    file = ModelFile((path,), "GGUF v3")
    for key, value in {**shape.metadata(), **(metadata or {})}.items():
        file.set(key, value)
    tensors = []
    for name, size in _tensor_shapes(file, shape).items():
        layout = get_format(type_name if len(size) > 1 else "F32")
        tensors.append(LazyTensor(name, layout, size, partial(_random_weights, name, size, layout, seed)))
    write_gguf(path, file.metadata, tensors, file.metadata_types)


def _random_weights(name: str, size: tuple[int, ...], layout: Format, seed: int) -> PackedTensor:
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if len(size) > 1:  # products keep the size of their input, but logits spread out as real ones do
        gain = 3 if name in ("token_embd.weight", "output.weight") else 1
        return random_tensor(layout, size, rng, gain / size[-1] ** 0.5, name)
    values = rng.normal(0, 0.3, size) if name.endswith(".bias") else rng.uniform(0.5, 1.5, size)
    return quantize(values.astype(np.float32), layout, name=name)


def _tensor_shapes(file: ModelFile, shape: Shape) -> TensorShapes:
    """Whatever the architecture asks for when it loads, so that no second list of tensors is needed."""
    architecture = architecture_of(file)
    wanted = _WishList(shape.optional)
    architecture(architecture.read_config(file), wanted)
    if "rope_freqs.weight" in shape.optional:
        wanted.shapes["rope_freqs.weight"] = (shape.head_dim // 2,)
    return wanted.shapes


class _WishList(Weights):
    def __init__(self, optional: tuple[str, ...]) -> None:
        super().__init__({}, Backend())
        self.optional = optional
        self.shapes: TensorShapes = {}

    def has(self, name: str, suffix: str = ".weight") -> bool:
        return name + suffix in self.optional

    def _load(self, name: str, shape: tuple[int, ...], load: Callable[[PackedTensor], Any]) -> None:
        self.shapes[self._prefix + name] = shape
