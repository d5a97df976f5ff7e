"""A vision transformer (ViT), which turns a tile of pixels into input embeddings for a text model.

Square patches are its tokens, and attention is bidirectional. At the end the patches of each small square are
merged into one token, and a head brings that to the text model's width. P counts the patches, and N the
tokens. Counterpart: llama.cpp's `mtmd_graph::build_vit`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.errors import ModelFileError
from refllm.files import ModelFile
from refllm.models.vision.config import VisionConfig
from refllm.models.weights import LayerNorm, Weights, layer_norm, linear
from refllm.quant import PackedTensor

PATCH_KERNEL = "v.patch_embd.weight"
Tensors = dict[str, PackedTensor]


class VisionEncoder(ABC):
    """Methods that take `ops` run on a backend. The others arrange rows, in NumPy."""

    rms_norms = False  # RMSNorm in place of LayerNorm
    gated = False  # the FFN is a GLU
    learns_positions = True

    def __init__(self, config: VisionConfig, weights: Weights) -> None:
        self.config = config
        self.weights = weights
        self.patch_embd = weights.linear("v.patch_embd", config.width, config.patch_width)
        self.pre_ln = self.load_optional_norm(weights, "v.pre_ln")
        self.layers = [self.load_layer(weights.under(f"v.blk.{i}.")) for i in range(config.n_layers)]
        self.load(weights)

    @classmethod
    @abstractmethod
    def read_config(cls, file: ModelFile) -> VisionConfig: ...

    @classmethod
    def tensors_of(cls, cfg: VisionConfig, file: ModelFile, read: bool) -> Tensors:
        """The file's tensors as the encoder wants them. Without `read`, only the shapes need be right."""
        tensors = {
            name: t for name, t in file.tensors.items() if not name.startswith(("a.", "mm.a."))
        }  # audio
        kernel = required(tensors, PATCH_KERNEL, (cfg.width, 3, cfg.patch_size, cfg.patch_size))
        tensors[PATCH_KERNEL] = reshaped(kernel, cfg.width, cfg.patch_width)
        down = cfg.shapes.get("v.blk.0.ffn_down.weight")
        if down == (cfg.ffn_width, cfg.width) and cfg.ffn_width != cfg.width:  # early converters swapped them
            return {_with_up_and_down_swapped(name): tensor for name, tensor in tensors.items()}
        return tensors

    @abstractmethod
    def load(self, weights: Weights) -> None:
        """What `learned_positions`, `final` and `head` need."""

    def load_layer(self, weights: Weights) -> Any:
        return VisionLayerWeights(self, weights)

    def load_norm(self, weights: Weights, name: str) -> Any:
        return (weights.vector if self.rms_norms else weights.layer_norm)(name, self.config.width)

    def load_optional_norm(self, weights: Weights, name: str) -> Any:
        return self.load_norm(weights, name) if weights.has(name) else None

    def patch_order(self, n_rows: int, n_columns: int) -> np.ndarray:
        """Each patch's row and column, in the order in which they go through the layers. -> [2, P]"""
        return np.indices((n_rows, n_columns)).reshape(2, -1)

    def learned_positions(self, positions: np.ndarray) -> np.ndarray:
        """If it `learns_positions`: each patch's position embedding. [2, P] -> [P, D]"""
        raise NotImplementedError

    def inputs(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each patch's pixels, with any learned position beside them, and its row and column [2, P]."""
        cfg = self.config
        size = cfg.patch_size
        n_rows, n_columns = pixels.shape[0] // size, pixels.shape[1] // size
        rows, columns = positions = self.patch_order(n_rows, n_columns)
        patches = pixels.reshape(n_rows, size, n_columns, size, 3)[rows, :, columns]  # [P, y, x, colour]
        patches = patches.transpose(0, 3, 1, 2).reshape(len(rows), 3, -1)
        patches = (patches / np.float32(255) - cfg.mean[:, None]) / cfg.deviation[:, None]
        learned = [self.learned_positions(positions)] if self.learns_positions else []
        return np.concatenate([patches.reshape(len(rows), -1), *learned], axis=1), positions

    def embed(self, ops: Ops, batch: Batch) -> Tensor:
        """From `inputs` to [P, D]."""
        n_pixels = self.config.patch_width
        if self.learns_positions:
            given = ops.given(batch, n_pixels + self.config.width)
            x = linear(ops, ops.columns(given, 0, n_pixels), self.patch_embd)
            x = x + ops.columns(given, n_pixels, given.shape[1])
        else:
            x = linear(ops, ops.given(batch, n_pixels), self.patch_embd)
        return x if self.pre_ln is None else self.norm(ops, x, self.pre_ln)

    def attention_groups(self, index: int, positions: np.ndarray) -> list[range]:
        """Runs of patches that attend to each other in this layer."""
        return [range(positions.shape[1])]

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache, store: bool) -> Tensor:
        """Without `store`, the cache already has the keys and values of all patches. [P, D] -> [P, D]"""
        w = self.layers[index]
        normed = self.norm(ops, x, w.ln1)
        if store:
            self.store_keys(ops, w, normed, batch, cache)
        x = x + self.attention(ops, w, normed, batch, cache)
        return x + self.feed_forward(ops, w, self.norm(ops, x, w.ln2))

    def store_keys(self, ops: Ops, w: Any, x: Tensor, batch: Batch, cache: LayerCache) -> None:
        k = self.rotate(ops, self.split_heads(linear(ops, x, w.attn_k)), batch)
        ops.store(cache, k, self.split_heads(linear(ops, x, w.attn_v)), batch)

    def attention(self, ops: Ops, w: Any, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        q = self.rotate(ops, self.split_heads(linear(ops, x, w.attn_q)), batch)
        heads = ops.attend(q, cache, batch, 1 / math.sqrt(self.config.head_dim))
        return linear(ops, heads.reshape(-1, self.config.width), w.attn_out)

    def feed_forward(self, ops: Ops, w: Any, x: Tensor) -> Tensor:
        up = linear(ops, x, w.ffn_up)
        kind = self.config.activation
        hidden = ops.glu(linear(ops, x, w.ffn_gate), up, kind) if self.gated else ops.activate(up, kind)
        return linear(ops, hidden, w.ffn_down)

    @abstractmethod
    def final(self, ops: Ops, x: Tensor) -> Tensor:
        """The last step for each patch, usually a norm. [P, D] -> [P, D]"""

    def merge(self, patches: np.ndarray) -> np.ndarray:
        """Put each token's patches side by side: the pixel shuffle. [N, merge², D] -> [N, merge² D]"""
        return patches.reshape(len(patches), -1)

    @abstractmethod
    def head(self, ops: Ops, x: Tensor) -> Tensor:
        """From the result of `merge` to [N, the text model's width]."""

    def deepstack_head(self, ops: Ops, index: int, x: Tensor) -> Tensor:
        """As `head`, for the output of one of the `deepstack_layers`."""
        raise NotImplementedError

    def finish(self, tokens: np.ndarray) -> np.ndarray:
        """[rows, columns, width] -> the embeddings that go into the prompt."""
        return tokens.reshape(-1, tokens.shape[-1])

    def norm(self, ops: Ops, x: Tensor, weight: Any) -> Tensor:
        eps = self.config.norm_eps
        return (
            layer_norm(ops, x, weight, eps) if isinstance(weight, LayerNorm) else ops.rms_norm(x, weight, eps)
        )

    def split_heads(self, x: Tensor) -> Tensor:
        return x.reshape(-1, self.config.n_heads, self.config.head_dim)

    def rotate(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        return x if self.config.rope is None else ops.rope(x, batch, self.config.rope)


class VisionLayerWeights:
    def __init__(self, encoder: VisionEncoder, weights: Weights) -> None:
        D, F = encoder.config.width, encoder.config.ffn_width
        weights.unfuse("attn_qkv", attn_q=D, attn_k=D, attn_v=D)
        self.ln1 = encoder.load_norm(weights, "ln1")
        self.attn_q = weights.linear("attn_q", D, D)
        self.attn_k = weights.linear("attn_k", D, D)
        self.attn_v = weights.linear("attn_v", D, D)
        self.attn_out = weights.linear("attn_out", D, D)
        self.ln2 = encoder.load_norm(weights, "ln2")
        self.ffn_gate = weights.linear("ffn_gate", F, D) if encoder.gated else None
        self.ffn_up = weights.linear("ffn_up", F, D)
        self.ffn_down = weights.linear("ffn_down", D, F)


class Mlp:
    """The usual head: two matrices, with the exact GELU between them."""

    def __init__(
        self, weights: Weights, names: tuple[str, str], n_in: int, n_hidden: int, n_out: int
    ) -> None:
        self.up = weights.linear(names[0], n_hidden, n_in)
        self.down = weights.linear(names[1], n_out, n_hidden)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return linear(ops, ops.activate(linear(ops, x, self.up), "gelu_erf"), self.down)


def required(tensors: Mapping[str, PackedTensor], name: str, shape: tuple[int, ...]) -> PackedTensor:
    if name not in tensors or tensors[name].shape != shape:
        raise ModelFileError(f"the projector needs a tensor {name} of shape {shape}")
    return tensors[name]


def reshaped(tensor: PackedTensor, *shape: int) -> PackedTensor:
    return PackedTensor(tensor.format, shape, tensor.data, tensor.name)


def _with_up_and_down_swapped(name: str) -> str:
    return name.replace("ffn_up", "ffn_down") if "ffn_up" in name else name.replace("ffn_down", "ffn_up")
