"""Architectures that differ from llama in one detail at most.

Counterparts: llama.cpp's `src/models/{ernie4-5,smollm3,seed-oss,hunyuan-dense}.cpp`.
"""

from dataclasses import replace

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.files import ModelFile
from refllm.models.blocks import GatedFfnWeights, attend, project_qkv
from refllm.models.config import Config
from refllm.models.llama import AttentionWeights, LlamaModel, feed_forward
from refllm.models.rope import nope, read_rope
from refllm.models.settings import Settings
from refllm.models.weights import Weights, linear

NOPE_PERIOD = 4


class Ernie45Model(LlamaModel):
    """Llama as it is, but never Mixtral: ERNIE's MoE is another architecture."""


class SmolLM3Model(LlamaModel):
    """Every fourth layer has no positional encoding (NoPE)."""

    ignored_keys = ("attention.rope_pattern",)

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = Config.read(file)
        pattern = [cfg.rope] * (NOPE_PERIOD - 1) + [nope(cfg.rope)]
        return cfg.with_layers(rope=[pattern[index % NOPE_PERIOD] for index in range(cfg.n_layers)])


class SeedOssWeights(AttentionWeights, GatedFfnWeights):
    def __init__(self, cfg: Config, weights: Weights) -> None:
        AttentionWeights.__init__(self, cfg, weights)
        self.ffn_norm = weights.vector("post_attention_norm", cfg.width)
        GatedFfnWeights.__init__(self, weights, cfg.width, cfg.ffn_width)


class SeedOssModel(LlamaModel):
    """NeoX RoPE, and another name for the FFN's norm."""

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        return Config.read(file, neox=True)

    def load_layer(self, weights: Weights, index: int) -> SeedOssWeights:
        return SeedOssWeights(self.config.layers[index], weights)


class HunyuanConfig(Config):
    def rope_of(self, index: int) -> None:
        """The norm's weights have scaled the rotated keys, so a context shift cannot rotate them back."""


class HunyuanModel(LlamaModel):
    """NeoX RoPE, and QK norm after it."""

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = HunyuanConfig.read(file, neox=True)
        settings = Settings(file)
        base = settings.number("rope.freq_base", 10000.0)
        base = ntk_base(base, settings.number("rope.scaling.alpha", 0.0) or 1.0, cfg.head_dim)
        return replace(cfg, qk_norm=True, rope=read_rope(settings, cfg.head_dim, neox=True, base=base))

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        q, k, v = project_qkv(ops, cfg, w, ops.rms_norm(x, w.attn_norm, cfg.norm_eps))
        q = ops.rms_norm(ops.rope(q, batch, cfg.rope), w.attn_q_norm, cfg.norm_eps)
        k = ops.rms_norm(ops.rope(k, batch, cfg.rope), w.attn_k_norm, cfg.norm_eps)
        x = x + linear(ops, attend(ops, cfg, q, k, v, batch, cache), w.attn_output)
        return x + feed_forward(ops, w, ops.rms_norm(x, w.ffn_norm, cfg.norm_eps))


def ntk_base(base: float, alpha: float, head_dim: int) -> float:
    """NTK-aware scaling: the RoPE base at which the slowest pair is alpha times slower."""
    return base * alpha ** (head_dim / max(head_dim - 2, 1))
