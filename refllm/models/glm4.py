"""GLM-4: an RMSNorm before and after each branch, partial RoPE, and a fused gate and up matrix.

The text model of GLM-4V has M-RoPE, with NeoX pairs. Counterpart: `src/models/glm4.cpp`.
"""

from dataclasses import replace

import numpy as np

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.gemma3 import SandwichNormWeights
from refllm.models.llama import LlamaModel, attention, feed_forward
from refllm.models.rope import with_sections
from refllm.models.settings import Settings
from refllm.models.weights import Weights


def has_mrope(settings: Settings) -> bool:
    return bool(settings.get("rope.dimension_sections", np.ndarray, np.zeros(4))[:2].all())


class Glm4Model(LlamaModel):
    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        settings = Settings(file)
        if not has_mrope(settings):
            return Config.read(file)
        cfg = Config.read(file, neox=True)
        return replace(cfg, rope=with_sections(cfg.rope, settings, interleaved=False))

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        gathered = attention(ops, cfg, w, ops.rms_norm(x, w.attn_norm, cfg.norm_eps), batch, cache)
        x = x + ops.rms_norm(gathered, w.post_attention_norm, cfg.norm_eps)
        transformed = feed_forward(ops, w, ops.rms_norm(x, w.ffn_norm, cfg.norm_eps))
        return x + ops.rms_norm(transformed, w.post_ffw_norm, cfg.norm_eps)

    def load_layer(self, weights: Weights, index: int) -> SandwichNormWeights:
        cfg = self.config.layers[index]
        weights.unfuse("ffn_up", ffn_gate=cfg.ffn_width, ffn_up=cfg.ffn_width)
        return SandwichNormWeights(cfg, weights)
