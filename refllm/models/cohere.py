"""Cohere's Command R and Command A: a parallel block, LayerNorm without a bias, and scaled logits.

In `cohere2` three layers in four have sliding-window attention, and the fourth no positional encoding (NoPE).
Command R+ has QK norm: a LayerNorm with its own weights for each head.
Counterparts: `src/models/{command-r,cohere2}.cpp`.
"""

from dataclasses import dataclass, replace

import numpy as np

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor, Vector
from refllm.files import ModelFile
from refllm.models.blocks import GatedFfnWeights, Projections, attend, gated_ffn, project_qkv, unit_weight
from refllm.models.config import LAYER_NORM_EPS, Config
from refllm.models.llama import LlamaModel
from refllm.models.rope import nope
from refllm.models.settings import Settings
from refllm.models.weights import LayerNorm, Weights, layer_norm, linear


@dataclass(frozen=True)
class CohereConfig(Config):
    logit_scale: float = 1.0


def _no_bias(weights: Weights, size: int) -> Vector:
    return weights.constant(f"{size} zeros", np.zeros(size))


def norm_without_bias(weights: Weights, name: str, size: int) -> LayerNorm:
    return LayerNorm(weights.vector(name, size), _no_bias(weights, size))


class CohereWeights(Projections):
    def __init__(self, cfg: Config, weights: Weights) -> None:
        super().__init__(cfg, weights)
        self.attn_norm = norm_without_bias(weights, "attn_norm", cfg.width)
        self.ffn = GatedFfnWeights(weights, cfg.width, cfg.ffn_width)
        self.head_norm = None
        if weights.has("attn_q_norm"):
            self.head_norm = LayerNorm(unit_weight(weights, cfg.head_dim), _no_bias(weights, cfg.head_dim))
            self.attn_q_norm = weights.flattened("attn_q_norm.weight", (cfg.n_heads, cfg.head_dim))
            self.attn_k_norm = weights.flattened("attn_k_norm.weight", (cfg.n_kv_heads, cfg.head_dim))


def attention(ops: Ops, cfg: Config, w: CohereWeights, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
    """[T, D] -> [T, D]"""
    q, k, v = project_qkv(ops, cfg, w, x)
    if w.head_norm:
        q = _scale_heads(ops, layer_norm(ops, q, w.head_norm, cfg.norm_eps), w.attn_q_norm)
        k = _scale_heads(ops, layer_norm(ops, k, w.head_norm, cfg.norm_eps), w.attn_k_norm)
    q, k = ops.rope(q, batch, cfg.rope), ops.rope(k, batch, cfg.rope)
    return linear(ops, attend(ops, cfg, q, k, v, batch, cache), w.attn_output)


def _scale_heads(ops: Ops, x: Tensor, weight: Vector) -> Tensor:
    _, n_heads, head_dim = x.shape
    return ops.affine(x.reshape(-1, n_heads * head_dim), weight).reshape(-1, n_heads, head_dim)


class CommandRModel(LlamaModel):
    config: CohereConfig

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = CohereConfig.read(file, eps_key=LAYER_NORM_EPS)
        return replace(cfg, logit_scale=Settings(file).number("logit_scale", 0.0) or 1.0)

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        normed = layer_norm(ops, x, w.attn_norm, cfg.norm_eps)
        return x + attention(ops, cfg, w, normed, batch, cache) + gated_ffn(ops, w.ffn, normed)

    def final_hidden(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        return layer_norm(ops, ops.select(x, batch), self.output_norm, self.config.norm_eps)

    def head(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        return ops.scale(super().head(ops, x, batch), self.config.logit_scale)

    def load_layer(self, weights: Weights, index: int) -> CohereWeights:
        return CohereWeights(self.config.layers[index], weights)

    def load_output(self, weights: Weights) -> None:
        self.output_norm = norm_without_bias(weights, "output_norm", self.config.width)
        self.output = weights.output(self.config.n_vocab, self.config.width)


class Cohere2Model(CommandRModel):
    ignored_keys = ("rope.freq_base_swa",)

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = super().read_config(file)
        return replace(cfg.with_window(file, 4, cfg.rope), rope=nope(cfg.rope))
