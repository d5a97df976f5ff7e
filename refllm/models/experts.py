"""Mixture of experts (MoE): a layer has E FFNs, and a router picks the top k of them for each token.

So the model has the parameters of E and the cost of k. Mixtral is llama with this block. Later models add a
shared expert, an ordinary FFN that every token uses. Counterpart: llama.cpp's `build_moe_ffn`.
"""

from dataclasses import dataclass

import numpy as np

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.files import ModelFile
from refllm.models.blocks import GatedFfnWeights, gated_ffn
from refllm.models.config import Config
from refllm.models.llama import AttentionWeights, LlamaModel, attention
from refllm.models.weights import Experts, Weights, linear


@dataclass(frozen=True)
class SharedExpertConfig(Config):
    shared_ffn_width: int = 0


class MoeWeights:
    def __init__(self, cfg: Config, weights: Weights) -> None:
        E, D, F = cfg.n_experts, cfg.width, cfg.ffn_width
        self.ffn_gate_inp = weights.linear("ffn_gate_inp", E, D)  # the MoE router
        self.ffn_gate_up_exps = None
        if weights.has("ffn_gate_up_exps"):
            self.ffn_gate_up_exps = weights.experts("ffn_gate_up_exps", E, 2 * F, D)
        else:
            self.ffn_gate_exps = weights.experts("ffn_gate_exps", E, F, D)
            self.ffn_up_exps = weights.experts("ffn_up_exps", E, F, D)
        self.ffn_down_exps = weights.experts("ffn_down_exps", E, D, F)


def moe(ops: Ops, cfg: Config, w: MoeWeights, x: Tensor, gating: str = "silu") -> Tensor:
    """Route each token to its top-k experts, and take the weighted sum of their outputs. [T, D] -> [T, D]"""
    routing = ops.route(linear(ops, x, w.ffn_gate_inp), cfg.n_experts_used)  # [T, 2, k]
    return routed_experts(ops, cfg, w, x, routing, gating)


def routed_experts(ops: Ops, cfg: Config, w: MoeWeights, x: Tensor, routing: Tensor, gating: str) -> Tensor:
    def product(x: Tensor, experts: Experts) -> Tensor:
        return ops.matmul_experts(x, experts.weight, routing, experts.bias)

    if w.ffn_gate_up_exps is None:
        gate, up = product(x, w.ffn_gate_exps), product(x, w.ffn_up_exps)  # [T, k, F]
    else:
        both = product(x, w.ffn_gate_up_exps)
        gate, up = ops.columns(both, 0, cfg.ffn_width), ops.columns(both, cfg.ffn_width, 2 * cfg.ffn_width)
    return ops.mix(product(ops.glu(gate, up, gating), w.ffn_down_exps), routing)


class GatedSharedExpertWeights(GatedFfnWeights):
    def __init__(self, cfg: SharedExpertConfig, weights: Weights) -> None:
        super().__init__(weights, cfg.width, cfg.shared_ffn_width, "_shexp")
        self.ffn_gate_inp_shexp = weights.row("ffn_gate_inp_shexp", cfg.width)
        self.broadcast = weights.constant("broadcast", np.ones((cfg.width, 1)))


def gated_shared_expert(ops: Ops, w: GatedSharedExpertWeights, x: Tensor) -> Tensor:
    """Qwen's shared expert, scaled by one sigmoid gate for each token. [T, D] -> [T, D]"""
    gate = ops.matmul(ops.matmul(x, w.ffn_gate_inp_shexp), w.broadcast)  # [T, 1], repeated to [T, D]
    return ops.glu(gate, gated_ffn(ops, w, x), "sigmoid")


class MixtralWeights(AttentionWeights):
    def __init__(self, cfg: Config, weights: Weights, norm_name: str = "ffn_norm") -> None:
        super().__init__(cfg, weights)
        self.ffn_norm = weights.vector(norm_name, cfg.width)
        self.moe = MoeWeights(cfg, weights)


class MixtralModel(LlamaModel):
    gating = "silu"

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        return Config.read(file).with_experts(file)

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        x = x + attention(ops, cfg, w, ops.rms_norm(x, w.attn_norm, cfg.norm_eps), batch, cache)
        return x + moe(ops, cfg, w.moe, ops.rms_norm(x, w.ffn_norm, cfg.norm_eps), self.gating)

    def load_layer(self, weights: Weights, index: int) -> MixtralWeights:
        return MixtralWeights(self.config.layers[index], weights)
