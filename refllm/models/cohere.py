"""Cohere's Command R and Command A: a parallel block, LayerNorm without a bias, and scaled logits.

In `cohere2` three layers in four have sliding-window attention, and the fourth no positional encoding (NoPE).
Counterparts: `src/models/{command-r,cohere2}.cpp`.
"""

from dataclasses import dataclass, replace

import numpy as np

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.files import ModelFile
from refllm.models.blocks import GatedFfnWeights, Projections, gated_ffn, rope_attention
from refllm.models.config import LAYER_NORM_EPS, Config
from refllm.models.llama import LlamaModel
from refllm.models.rope import nope
from refllm.models.settings import Settings
from refllm.models.weights import LayerNorm, Weights, layer_norm


@dataclass(frozen=True)
class CohereConfig(Config):
    logit_scale: float = 1.0


def norm_without_bias(weights: Weights, name: str, size: int) -> LayerNorm:
    return LayerNorm(weights.vector(name, size), weights.constant("no bias", np.zeros(size)))


class CohereWeights(Projections):
    def __init__(self, cfg: Config, weights: Weights) -> None:
        super().__init__(cfg, weights)
        self.attn_norm = norm_without_bias(weights, "attn_norm", cfg.width)
        self.ffn = GatedFfnWeights(weights, cfg.width, cfg.ffn_width)


class CommandRModel(LlamaModel):
    config: CohereConfig

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = CohereConfig.read(file, eps_key=LAYER_NORM_EPS)
        return replace(cfg, logit_scale=Settings(file).number("logit_scale", 0.0) or 1.0)

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        normed = layer_norm(ops, x, w.attn_norm, cfg.norm_eps)
        return x + rope_attention(ops, cfg, w, normed, batch, cache) + gated_ffn(ops, w.ffn, normed)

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
