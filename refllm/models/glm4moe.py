"""GLM-4.5 to 4.7: llama with partial NeoX RoPE, and DeepSeek's MoE after a few dense layers.

The router has sigmoid scores and a selection bias, and there is a shared expert. Only the larger models have
QK norm. The text model of GLM-4.5V has M-RoPE. Counterpart: `src/models/glm4-moe.cpp`.
"""

from dataclasses import replace

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.experts import (
    SharedExpertConfig,
    SparseFfnWeights,
    sparse_ffn,
    with_leading_dense_layers,
    with_router,
)
from refllm.models.glm4 import has_mrope
from refllm.models.llama import AttentionWeights, LlamaModel, attention
from refllm.models.rope import with_sections
from refllm.models.settings import Settings
from refllm.models.weights import Weights


class Glm4MoeWeights(AttentionWeights):
    def __init__(self, cfg: SharedExpertConfig, weights: Weights) -> None:
        self.qk_norm = weights.has("attn_q_norm")  # no key states it
        super().__init__(replace(cfg, qk_norm=self.qk_norm), weights)
        self.post_attention_norm = weights.vector("post_attention_norm", cfg.width)  # llama's `ffn_norm`
        self.ffn = SparseFfnWeights(cfg, weights)


class Glm4MoeModel(LlamaModel):
    config: SharedExpertConfig

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = with_leading_dense_layers(SharedExpertConfig.read(file, neox=True), file)
        if has_mrope(settings := Settings(file)):
            cfg = replace(cfg, rope=with_sections(cfg.rope, settings, interleaved=False))
        return with_router(cfg, file, sigmoid=True, normalize=False)

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        w = self.layers[index]
        cfg = replace(self.config.layers[index], qk_norm=w.qk_norm)
        x = x + attention(ops, cfg, w, ops.rms_norm(x, w.attn_norm, cfg.norm_eps), batch, cache)
        return x + sparse_ffn(ops, cfg, w.ffn, ops.rms_norm(x, w.post_attention_norm, cfg.norm_eps))

    def load_layer(self, weights: Weights, index: int) -> Glm4MoeWeights:
        return Glm4MoeWeights(self.config.layers[index], weights)
