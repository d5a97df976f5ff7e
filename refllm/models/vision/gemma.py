"""Gemma 3's and Gemma 4's encoders. A token is the mean of its patches, and sees the later ones too.

Gemma 3 has SigLIP at one size. Gemma 4 takes any shape, and its layers are like its text model's: sandwich
norms, and an RMSNorm on Q, K and V. Counterparts: `tools/mtmd/models/siglip.cpp` and `gemma4v.cpp`.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from refllm.backends import Batch, LayerCache, Ops, Rope
from refllm.backends.ops import Tensor
from refllm.errors import InvalidInputError, ModelFileError
from refllm.files import ModelFile
from refllm.models.blocks import unit_weight
from refllm.models.config import Config
from refllm.models.pictures import fit_grid
from refllm.models.vision.config import COLUMN, ROW, VisionConfig
from refllm.models.vision.encoder import Tensors, VisionEncoder, VisionLayerWeights, required, reshaped
from refllm.models.vision.masks import Mask
from refllm.models.vision.preprocessor import TOKEN_LIMIT, Layout, Preprocessor
from refllm.models.vision.siglip import POSITION_TABLE, SCALE_FACTOR, SiglipEncoder, tokens_in_square
from refllm.models.weights import Weights, linear
from refllm.quant import dequantize, quantize

if TYPE_CHECKING:
    from PIL.Image import Image

PROJECTION = "mm.input_projection"
MATRICES = ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_gate", "ffn_up", "ffn_down")


def _unscaled(tokens: np.ndarray) -> np.ndarray:
    """The text model multiplies its input by sqrt(D), which is meant for the embeddings of text alone."""
    width = tokens.shape[-1]
    return tokens.reshape(-1, width) / np.float32(math.sqrt(width))


class Gemma3Preprocessor(Preprocessor):
    markers = ("<start_of_image>", "<end_of_image>")
    filler = "<image_soft_token>"
    margin = "\n\n"
    mask = Mask.BIDIRECTIONAL

    @property
    def largest_tile(self) -> int:
        return tokens_in_square(self.config, self.config.image_size)

    def usual_limits(self) -> tuple[int, int]:
        return self.largest_tile, self.largest_tile

    def check_limits(self) -> None:
        self.need_room_for(self.largest_tile)

    def layout(self, picture: "Image") -> Layout:
        side = math.isqrt(self.largest_tile)
        return [self.markers[0], self.scaled(picture, side, side, "bilinear"), self.markers[1]]


class Gemma3Encoder(SiglipEncoder):
    @classmethod
    def read_config(cls, file: ModelFile) -> VisionConfig:
        return VisionConfig.read(file, SCALE_FACTOR, 4)

    @classmethod
    def tensors_of(cls, cfg: VisionConfig, file: ModelFile, read: bool) -> Tensors:
        """The projection is stored [in, out]."""
        tensors = super().tensors_of(cfg, file, read)
        name = PROJECTION + ".weight"
        stored = required(tensors, name, (cfg.width, cfg.out_width))
        if read:
            return tensors | {name: quantize(np.ascontiguousarray(dequantize(stored).T), "F32", name=name)}
        return tensors | {name: reshaped(stored, cfg.out_width, cfg.width)}

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self.soft_emb_norm = weights.vector("mm.soft_emb_norm", self.config.width)
        self.projection = weights.linear(PROJECTION, self.config.out_width, self.config.width)

    def merge(self, patches: np.ndarray) -> np.ndarray:
        return patches.mean(axis=1)

    def head(self, ops: Ops, x: Tensor) -> Tensor:
        return linear(ops, self.norm(ops, x, self.soft_emb_norm), self.projection)

    def finish(self, tokens: np.ndarray) -> np.ndarray:
        return _unscaled(tokens)


class Gemma4Preprocessor(Preprocessor):
    """An image fills its budget of tokens, as in training. With a lower minimum it may keep its size."""

    markers = ("<|image>", "<image|>")
    filler = "<|image|>"

    def read_settings(self, text: Config) -> None:
        # No key says so, but the models with per-layer embeddings, E2B and E4B, were trained causally.
        self.mask = Mask.CAUSAL if getattr(text, "ple_width", 0) else Mask.BIDIRECTIONAL_IN_WINDOWS

    def usual_limits(self) -> tuple[int, int]:
        return TOKEN_LIMIT, 280  # so the minimum follows any maximum

    def check_limits(self) -> None:
        if (longest := _n_positions(self.config) // self.config.merge) < self.max_tokens:
            raise InvalidInputError(
                f"this projector has positions for {longest} tokens, not {self.max_tokens}"
            )

    def layout(self, picture: "Image") -> Layout:
        unit = self.config.token_size
        if self.min_tokens < self.max_tokens:
            rows, columns = fit_grid(picture.height, picture.width, unit, self.min_tokens, self.max_tokens)
        else:
            growth = math.sqrt(self.max_tokens * unit**2 / (picture.height * picture.width))
            columns, rows = (min(max(1, int(growth * side / unit)), self.max_tokens) for side in picture.size)
        return [self.markers[0], self.scaled(picture, rows, columns, "bicubic"), self.markers[1]]


def _n_positions(cfg: VisionConfig) -> int:
    """Along one axis."""
    if len(shape := cfg.shapes.get(POSITION_TABLE, ())) != 3:
        raise ModelFileError(f"the projector needs a tensor {POSITION_TABLE} with a table for each axis")
    return shape[1]


class Gemma4LayerWeights(VisionLayerWeights):
    def __init__(self, encoder: VisionEncoder, weights: Weights) -> None:
        super().__init__(encoder, weights)
        cfg = encoder.config
        self.attn_q_norm = weights.vector("attn_q_norm", cfg.head_dim)
        self.attn_k_norm = weights.vector("attn_k_norm", cfg.head_dim)
        self.attn_v_norm = unit_weight(weights, cfg.head_dim)
        self.attn_post_norm = weights.vector("attn_post_norm", cfg.width)
        self.ffn_post_norm = weights.vector("ffn_post_norm", cfg.width)
        self.bounds = {
            (name, side): tuple(weights.scalar(name, f".{side}_{end}") for end in ("min", "max"))
            for name in MATRICES
            for side in ("input", "output")
        }

    def clipped(self, ops: Ops, x: Tensor, name: str) -> Tensor:
        """A linear layer. E2B and E4B clamp its input and output to the ranges that they were trained in."""
        x = _clamp(ops, x, *self.bounds[name, "input"])
        return _clamp(ops, linear(ops, x, getattr(self, name)), *self.bounds[name, "output"])


def _clamp(ops: Ops, x: Tensor, low: float | None, high: float | None) -> Tensor:
    if low is None and high is None:
        return x
    return ops.clamp(x, -math.inf if low is None else low, math.inf if high is None else high)


class Gemma4Encoder(VisionEncoder):
    rms_norms = True
    gated = True

    @classmethod
    def read_config(cls, file: ModelFile) -> VisionConfig:
        cfg = VisionConfig.read(file, SCALE_FACTOR, 3, only_activation="gelu")
        half = cfg.deviation / 2  # the model maps its input x to 2 x - 1
        return replace(cfg, mean=cfg.mean + half, deviation=half)

    def load(self, weights: Weights) -> None:
        cfg = self.config
        self.position_embd = weights.packed(POSITION_TABLE, (2, _n_positions(cfg), cfg.width))
        self.standardization = None
        if weights.has("v.std_bias", ""):
            self.standardization = [
                weights.packed(f"v.std_{part}", (cfg.width,)) for part in ("bias", "scale")
            ]
        pairs = cfg.head_dim // 4
        frequencies = 100.0 ** (-np.arange(pairs) / pairs)
        self.ropes = [Rope(frequencies, neox=True, axes=np.full(pairs, axis)) for axis in (COLUMN, ROW)]
        self.head_norm = unit_weight(weights, cfg.width)
        self.projection = weights.linear(PROJECTION, cfg.out_width, cfg.width)

    def load_layer(self, weights: Weights) -> Gemma4LayerWeights:
        return Gemma4LayerWeights(self, weights)

    def learned_positions(self, positions: np.ndarray) -> np.ndarray:
        rows, columns = positions
        table = self.position_embd  # the columns' embeddings, and then the rows'
        return dequantize(table.take_rows(columns)) + dequantize(table.take_rows(table.shape[1] + rows))

    def store_keys(self, ops: Ops, w: Any, x: Tensor, batch: Batch, cache: LayerCache) -> None:
        k = self.norm(ops, self.split_heads(w.clipped(ops, x, "attn_k")), w.attn_k_norm)
        v = self.norm(ops, self.split_heads(w.clipped(ops, x, "attn_v")), w.attn_v_norm)
        ops.store(cache, self.rotate(ops, k, batch), v, batch)

    def attention(self, ops: Ops, w: Any, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        q = self.norm(ops, self.split_heads(w.clipped(ops, x, "attn_q")), w.attn_q_norm)
        heads = ops.attend(self.rotate(ops, q, batch), cache, batch, 1.0).reshape(-1, self.config.width)
        return self.norm(ops, w.clipped(ops, heads, "attn_out"), w.attn_post_norm)

    def rotate(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        """Each half of a head has a RoPE of its own."""
        half = self.config.head_dim // 2
        first = ops.rope(ops.columns(x, 0, half), batch, self.ropes[0])
        return ops.concat(first, ops.rope(ops.columns(x, half, 2 * half), batch, self.ropes[1]))

    def feed_forward(self, ops: Ops, w: Any, x: Tensor) -> Tensor:
        hidden = ops.glu(w.clipped(ops, x, "ffn_gate"), w.clipped(ops, x, "ffn_up"), "gelu")
        return self.norm(ops, w.clipped(ops, hidden, "ffn_down"), w.ffn_post_norm)

    def final(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.scale(x, math.sqrt(self.config.width))

    def merge(self, patches: np.ndarray) -> np.ndarray:
        if self.standardization is None:
            return patches.mean(axis=1)
        bias, scale = map(dequantize, self.standardization)
        return (patches.mean(axis=1) - bias) * scale

    def head(self, ops: Ops, x: Tensor) -> Tensor:
        return linear(ops, self.norm(ops, x, self.head_norm), self.projection)

    def finish(self, tokens: np.ndarray) -> np.ndarray:
        return _unscaled(tokens)
