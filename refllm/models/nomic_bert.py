"""Nomic's encoders: BERT with RoPE in place of learned positions. Counterpart: `src/models/nomic-bert*.cpp`.

Versions 1 and 1.5 have a SwiGLU FFN. Version 2 has BERT's FFN, and in every n-th layer a mixture of such FFNs
whose top-k weights are not normalized.
"""

from dataclasses import replace
from functools import partial

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.backends.router import Router
from refllm.files import ModelFile
from refllm.models.bert import BertConfig, BertModel, load_token_types, token_types
from refllm.models.blocks import GatedFfnWeights, Projections, gated_ffn, rope_attention
from refllm.models.config import LAYER_NORM_EPS, Config
from refllm.models.experts import MoeWeights, moe
from refllm.models.settings import Settings
from refllm.models.weights import Weights, layer_norm, linear


class PostNormWeights(Projections):
    def __init__(self, cfg: Config, weights: Weights) -> None:
        super().__init__(cfg, weights)
        self.attn_output_norm = weights.layer_norm("attn_output_norm", cfg.width)
        self.layer_output_norm = weights.layer_norm("layer_output_norm", cfg.width)


class NomicWeights(PostNormWeights):
    def __init__(self, cfg: Config, weights: Weights) -> None:
        super().__init__(cfg, weights)
        self.ffn = GatedFfnWeights(weights, cfg.width, cfg.ffn_width)


class NomicMoeWeights(PostNormWeights):
    def __init__(self, cfg: Config, weights: Weights) -> None:
        super().__init__(cfg, weights)
        if cfg.n_experts:
            self.moe = MoeWeights(cfg, weights, gated=False)
        else:
            self.ffn_up = weights.linear("ffn_up", cfg.ffn_width, cfg.width)
            self.ffn_down = weights.linear("ffn_down", cfg.width, cfg.ffn_width)


class NomicBertModel(BertModel):
    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = BertConfig.read(file, neox=True, eps_key=LAYER_NORM_EPS, causal=False)
        return replace(cfg, n_token_types=file.get("tokenizer.ggml.token_type_count", int, 2))

    def embed(self, ops: Ops, batch: Batch) -> Tensor:
        x = ops.embed(self.token_embd, batch)
        x = x + ops.look_up(self.token_types, batch, partial(token_types, self.config))
        return layer_norm(ops, x, self.token_embd_norm, self.config.norm_eps)

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        x = layer_norm(
            ops, x + rope_attention(ops, cfg, w, x, batch, cache), w.attn_output_norm, cfg.norm_eps
        )
        return layer_norm(ops, x + self.feed_forward(ops, index, x), w.layer_output_norm, cfg.norm_eps)

    def feed_forward(self, ops: Ops, index: int, x: Tensor) -> Tensor:
        return gated_ffn(ops, self.layers[index].ffn, x)

    def load_input(self, weights: Weights) -> None:
        cfg = self.config
        self.token_embd = weights.matrix("token_embd", cfg.n_vocab, cfg.width)
        self.token_types = load_token_types(cfg, weights)
        self.token_embd_norm = weights.layer_norm("token_embd_norm", cfg.width)

    def load_layer(self, weights: Weights, index: int) -> Projections:
        return NomicWeights(self.config.layers[index], weights)


class NomicBertMoeModel(NomicBertModel):
    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = replace(
            super().read_config(file).with_experts(file), router=Router(sigmoid=False, normalize=False)
        )
        period = Settings(file).count("moe_every_n_layers", at_least=2)
        return cfg.with_layers(
            n_experts=[cfg.n_experts if i % period == 1 else 0 for i in range(cfg.n_layers)]
        )

    def feed_forward(self, ops: Ops, index: int, x: Tensor) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        if cfg.n_experts:
            return moe(ops, cfg, w.moe, x, "gelu_erf")
        return linear(ops, ops.activate(linear(ops, x, w.ffn_up), "gelu_erf"), w.ffn_down)

    def load_layer(self, weights: Weights, index: int) -> Projections:
        return NomicMoeWeights(self.config.layers[index], weights)
