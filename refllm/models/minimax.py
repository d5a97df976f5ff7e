"""MiniMax M2: Mixtral with partial NeoX RoPE, and OLMo's QK norm across all heads together.

Its router has sigmoid scores and a selection bias. Counterpart: `src/models/minimax-m2.cpp`.
"""

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.experts import MoeWeights, moe, with_normalized_router
from refllm.models.llama import LlamaModel
from refllm.models.olmo2 import Olmo2Projections, olmo_heads
from refllm.models.weights import Weights, linear


class MiniMaxWeights(Olmo2Projections):
    def __init__(self, cfg: Config, weights: Weights) -> None:
        super().__init__(cfg, weights)
        self.attn_norm = weights.vector("attn_norm", cfg.width)
        self.ffn_norm = weights.vector("ffn_norm", cfg.width)
        self.moe = MoeWeights(cfg, weights)


class MiniMaxM2Model(LlamaModel):
    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        return with_normalized_router(Config.read(file, neox=True).with_experts(file), file)

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        heads = olmo_heads(ops, cfg, w, ops.rms_norm(x, w.attn_norm, cfg.norm_eps), batch, cache)
        x = x + linear(ops, heads, w.attn_output)
        return x + moe(ops, cfg, w.moe, ops.rms_norm(x, w.ffn_norm, cfg.norm_eps))

    def load_layer(self, weights: Weights, index: int) -> MiniMaxWeights:
        return MiniMaxWeights(self.config.layers[index], weights)
