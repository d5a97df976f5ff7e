"""Mixture of experts (MoE): a layer has E FFNs, and a router picks the top k of them for each token.

So the model has the parameters of E and the cost of k. Mixtral is llama with this block.
Counterpart: llama.cpp's `build_moe_ffn`.
"""

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.llama import AttentionWeights, LlamaModel, attention
from refllm.models.weights import Weights, linear


class ExpertWeights(AttentionWeights):
    def __init__(self, cfg: Config, weights: Weights, norm_name: str = "ffn_norm") -> None:
        super().__init__(cfg, weights)
        E, D, F = cfg.n_experts, cfg.width, cfg.ffn_width
        self.ffn_norm = weights.vector(norm_name, D)
        self.ffn_gate_inp = weights.linear("ffn_gate_inp", E, D)  # the MoE router
        self.ffn_gate_exps = weights.experts("ffn_gate_exps", E, F, D)
        self.ffn_up_exps = weights.experts("ffn_up_exps", E, F, D)
        self.ffn_down_exps = weights.experts("ffn_down_exps", E, D, F)


def experts(ops: Ops, cfg: Config, w: ExpertWeights, x: Tensor, gating: str) -> Tensor:
    """Route each token to its top-k experts, and take the weighted sum of their outputs. [T, D] -> [T, D]"""
    routing = ops.route(linear(ops, x, w.ffn_gate_inp), cfg.n_experts_used)  # [T, 2, k]
    gate = ops.matmul_experts(x, w.ffn_gate_exps.weight, routing, w.ffn_gate_exps.bias)  # [T, k, F]
    up = ops.matmul_experts(x, w.ffn_up_exps.weight, routing, w.ffn_up_exps.bias)  # [T, k, F]
    gated = ops.glu(gate, up, gating)
    return ops.mix(ops.matmul_experts(gated, w.ffn_down_exps.weight, routing, w.ffn_down_exps.bias), routing)


class MixtralModel(LlamaModel):
    gating = "silu"

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        return Config.read(file).with_experts(file)

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        x = x + attention(ops, cfg, w, ops.rms_norm(x, w.attn_norm, cfg.norm_eps), batch, cache)
        return x + experts(ops, cfg, w, ops.rms_norm(x, w.ffn_norm, cfg.norm_eps), self.gating)

    def load_layer(self, weights: Weights, index: int) -> ExpertWeights:
        return ExpertWeights(self.config.layers[index], weights)
