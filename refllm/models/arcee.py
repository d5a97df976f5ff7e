"""Arcee's AFM: llama with an ungated, squared-ReLU FFN. Counterpart: `src/models/arcee.cpp`."""

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.models.config import Config
from refllm.models.llama import AttentionWeights, LlamaModel, attention
from refllm.models.weights import Weights, linear


class ArceeWeights(AttentionWeights):
    def __init__(self, cfg: Config, weights: Weights) -> None:
        super().__init__(cfg, weights)
        self.ffn_norm = weights.vector("ffn_norm", cfg.width)
        self.ffn_up = weights.linear("ffn_up", cfg.ffn_width, cfg.width)
        self.ffn_down = weights.linear("ffn_down", cfg.width, cfg.ffn_width)


class ArceeModel(LlamaModel):
    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        x = x + attention(ops, cfg, w, ops.rms_norm(x, w.attn_norm, cfg.norm_eps), batch, cache)
        up = linear(ops, ops.rms_norm(x, w.ffn_norm, cfg.norm_eps), w.ffn_up)  # [T, F]
        return x + linear(ops, ops.activate(up, "relu2"), w.ffn_down)

    def load_layer(self, weights: Weights, index: int) -> ArceeWeights:
        return ArceeWeights(self.config.layers[index], weights)
