"""GPT-2, llama's ancestor. Counterpart: `src/models/gpt2.cpp`.

It has learned position embeddings in place of RoPE, so the context has a hard limit; LayerNorm in place of
RMSNorm; a bias on everything; and an ungated GELU FFN.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.errors import ContextOverflowError
from refllm.files import ModelFile
from refllm.models.blocks import Projections, attend, project_qkv
from refllm.models.config import LAYER_NORM_EPS, Config
from refllm.models.model import Model
from refllm.models.weights import Weights, layer_norm, linear


class BlockWeights(Projections):
    """Shared with BERT and Phi-2, which name the two norms differently."""

    def __init__(self, cfg: Config, weights: Weights, attn_norm: str, ffn_norm: str) -> None:
        D, F = cfg.width, cfg.ffn_width
        self.attn_norm = weights.layer_norm(attn_norm, D)
        super().__init__(cfg, weights)
        self.ffn_norm = weights.layer_norm(ffn_norm, D)
        self.ffn_up = weights.linear("ffn_up", F, D)
        self.ffn_down = weights.linear("ffn_down", D, F)


def attention(ops: Ops, cfg: Config, w: BlockWeights, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
    """Llama's, without RoPE. [T, D] -> [T, D]"""
    q, k, v = project_qkv(ops, cfg, w, x)
    return linear(ops, attend(ops, cfg, q, k, v, batch, cache), w.attn_output)


def feed_forward(ops: Ops, w: BlockWeights, x: Tensor, activation: str) -> Tensor:
    return linear(ops, ops.activate(linear(ops, x, w.ffn_up), activation), w.ffn_down)


def learned_positions(cfg: Config, batch: Batch) -> np.ndarray:
    if (last := batch.positions[0].max()) >= cfg.n_ctx_train:
        raise ContextOverflowError(f"{last + 1} tokens do not fit this model's {cfg.n_ctx_train} positions")
    return batch.positions[0]


class Gpt2Model(Model):
    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = Config.read(file, eps_key=LAYER_NORM_EPS)
        return replace(cfg, max_positions=cfg.n_ctx_train)

    def embed(self, ops: Ops, batch: Batch) -> Tensor:
        positions = partial(learned_positions, self.config)
        return ops.embed(self.token_embd, batch) + ops.look_up(self.position_embd, batch, positions)

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        x = x + attention(ops, cfg, w, layer_norm(ops, x, w.attn_norm, cfg.norm_eps), batch, cache)
        return x + feed_forward(ops, w, layer_norm(ops, x, w.ffn_norm, cfg.norm_eps), "gelu")

    def final_hidden(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        return layer_norm(ops, ops.select(x, batch), self.output_norm, self.config.norm_eps)

    def head(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        return linear(ops, self.final_hidden(ops, x, batch), self.output)

    def load_input(self, weights: Weights) -> None:
        cfg = self.config
        self.token_embd = weights.matrix("token_embd", cfg.n_vocab, cfg.width)
        self.position_embd = weights.matrix("position_embd", cfg.n_ctx_train, cfg.width)

    def load_layer(self, weights: Weights, index: int) -> BlockWeights:
        return BlockWeights(self.config.layers[index], weights, "attn_norm", "ffn_norm")

    def load_output(self, weights: Weights) -> None:
        cfg = self.config
        self.output_norm = weights.layer_norm("output_norm", cfg.width)
        self.output = weights.output(cfg.n_vocab, cfg.width)
