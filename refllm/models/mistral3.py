"""Ministral 3, Devstral 2 and Mistral Small 3: llama with an attention temperature.

The temperature (`temperature.py`) starts beyond the original context, and takes the place of YaRN's own
factor. Counterpart: `src/models/mistral3.cpp`.
"""

from dataclasses import dataclass, replace

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.files import ModelFile
from refllm.models.blocks import attend, project_qkv
from refllm.models.config import Config
from refllm.models.experts import MixtralWeights, moe
from refllm.models.llama import LayerWeights, LlamaModel, feed_forward
from refllm.models.rope import read_rope, trained_context
from refllm.models.settings import Settings
from refllm.models.temperature import Temperature, sharpen
from refllm.models.weights import Weights, linear


@dataclass(frozen=True)
class Mistral3Config(Config):
    temperature: Temperature | None = None


class Mistral3Model(LlamaModel):
    config: Mistral3Config

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = Mistral3Config.read(file)
        settings = Settings(file)
        scale = settings.number("attention.temperature_scale", 0.0)
        return replace(
            cfg.with_experts(file) if settings.get("expert_count", int, 0) else cfg,
            rope=read_rope(settings, cfg.head_dim, tuned_yarn=True),
            temperature=Temperature(scale, trained_context(settings)) if scale else None,
        )

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        q, k, v = project_qkv(ops, cfg, w, ops.rms_norm(x, w.attn_norm, cfg.norm_eps))
        q, k = ops.rope(q, batch, cfg.rope), ops.rope(k, batch, cfg.rope)
        q = sharpen(ops, q, batch, cfg.temperature, self.temperatures)
        x = x + linear(ops, attend(ops, cfg, q, k, v, batch, cache), w.attn_output)
        normed = ops.rms_norm(x, w.ffn_norm, cfg.norm_eps)
        return x + (moe(ops, cfg, w.moe, normed) if cfg.n_experts else feed_forward(ops, w, normed))

    def load_layer(self, weights: Weights, index: int) -> MixtralWeights | LayerWeights:
        cfg = self.config.layers[index]
        return MixtralWeights(cfg, weights) if cfg.n_experts else LayerWeights(cfg, weights)

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self.temperatures = self.config.temperature and self.config.temperature.load(weights)
