"""The first Gemma, and CodeGemma: llama with GeGLU, and embeddings scaled by sqrt(D).

Norm weights in the file already include Gemma's +1. Counterpart: `src/models/gemma.cpp`.
"""

import math

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.files import ModelFile
from refllm.models.blocks import gated_ffn
from refllm.models.config import Config
from refllm.models.llama import LlamaModel, attention


class GemmaModel(LlamaModel):
    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        return Config.read(file, neox=True)

    def embed(self, ops: Ops, batch: Batch) -> Tensor:
        return ops.scale(super().embed(ops, batch), math.sqrt(self.config.width))

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        x = x + attention(ops, cfg, w, ops.rms_norm(x, w.attn_norm, cfg.norm_eps), batch, cache)
        return x + gated_ffn(ops, w, ops.rms_norm(x, w.ffn_norm, cfg.norm_eps), "gelu")
