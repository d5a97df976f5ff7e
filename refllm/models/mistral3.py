"""Ministral 3, Devstral 2 and Mistral Small 3: llama with an attention temperature.

Beyond the original context L, a query is multiplied by 1 + s ln(1 + position // L), which keeps the softmax
sharp as keys accumulate. This takes the place of YaRN's own factor. Counterpart: `src/models/mistral3.cpp`.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.files import ModelFile
from refllm.models.blocks import attend, project_qkv
from refllm.models.config import Config
from refllm.models.experts import MixtralWeights, moe
from refllm.models.llama import LayerWeights, LlamaModel, feed_forward
from refllm.models.rope import read_rope, trained_context
from refllm.models.settings import Settings
from refllm.models.weights import Weights, linear

MAX_STEPS = 1 << 16  # of L positions each


@dataclass(frozen=True)
class Mistral3Config(Config):
    temperature_scale: float = 0.0  # s
    original_context: int = 1  # L


def _temperature_steps(cfg: Mistral3Config, batch: Batch) -> np.ndarray:
    return batch.positions[0] // cfg.original_context


class Mistral3Model(LlamaModel):
    config: Mistral3Config

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = Mistral3Config.read(file)
        settings = Settings(file)
        return replace(
            cfg.with_experts(file) if settings.get("expert_count", int, 0) else cfg,
            rope=read_rope(settings, cfg.head_dim, tuned_yarn=True),
            temperature_scale=settings.number("attention.temperature_scale", 0.0),
            original_context=trained_context(settings),
        )

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        q, k, v = project_qkv(ops, cfg, w, ops.rms_norm(x, w.attn_norm, cfg.norm_eps))
        q, k = ops.rope(q, batch, cfg.rope), ops.rope(k, batch, cfg.rope)
        if cfg.temperature_scale:
            factor = ops.look_up(self.temperatures, batch, partial(_temperature_steps, cfg))  # [T, 1]
            q = ops.multiply(q.reshape(-1, cfg.n_heads * cfg.head_dim), factor).reshape(-1, *q.shape[1:])
        x = x + linear(ops, attend(ops, cfg, q, k, v, batch, cache), w.attn_output)
        normed = ops.rms_norm(x, w.ffn_norm, cfg.norm_eps)
        return x + (moe(ops, cfg, w.moe, normed) if cfg.n_experts else feed_forward(ops, w, normed))

    def load_layer(self, weights: Weights, index: int) -> MixtralWeights | LayerWeights:
        cfg = self.config.layers[index]
        return MixtralWeights(cfg, weights) if cfg.n_experts else LayerWeights(cfg, weights)

    def load(self, weights: Weights) -> None:
        super().load(weights)
        factors = 1 + self.config.temperature_scale * np.log1p(np.arange(MAX_STEPS))
        self.temperatures = weights.constant("temperatures", factors[:, None])
