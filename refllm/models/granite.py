"""IBM's Granite: llama with four scale factors, dense or MoE. Counterpart: `src/models/granite.cpp`.

The factors apply to the embeddings, the attention scores, each residual branch and the logits.
"""

from dataclasses import dataclass, replace
from typing import Any

from refllm.backends import Batch, Ops
from refllm.backends.ops import Tensor
from refllm.files import ModelFile
from refllm.models.blocks import GatedFfnWeights, Projections, gated_ffn, rope_attention
from refllm.models.experts import MoeWeights, SharedExpertConfig, moe
from refllm.models.llama import LlamaModel
from refllm.models.rope import nope
from refllm.models.settings import Settings
from refllm.models.weights import Weights

# Granite 4.0's converter writes these even for a model with no Mamba layer.
_SSM_KEYS = ("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank")


@dataclass(frozen=True)
class GraniteConfig(SharedExpertConfig):
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0  # divides the logits


class GraniteWeights:
    def __init__(self, cfg: GraniteConfig, weights: Weights, mixer: Any) -> None:
        self.attn_norm = weights.vector("attn_norm", cfg.width)
        self.mixer = mixer
        self.ffn_norm = weights.vector("ffn_norm", cfg.width)
        if cfg.n_experts:
            self.moe = MoeWeights(cfg, weights)
        else:
            self.ffn = GatedFfnWeights(weights, cfg.width, cfg.ffn_width)
        if cfg.n_experts and cfg.shared_ffn_width:
            self.shared = GatedFfnWeights(weights, cfg.width, cfg.shared_ffn_width, "_shexp")


class GraniteMoeModel(LlamaModel):
    """A file of either architecture may have experts or not."""

    config: GraniteConfig
    hybrid = False  # as for `Config.read`
    ignored_keys: tuple[str, ...] = _SSM_KEYS

    @classmethod
    def read_config(cls, file: ModelFile) -> GraniteConfig:
        cfg = GraniteConfig.read(file, hybrid=cls.hybrid)
        settings = Settings(file)
        return replace(
            cfg.with_experts(file) if settings.get("expert_count", int, 0) else cfg,
            shared_ffn_width=settings.count("expert_shared_feed_forward_length", 0, at_least=0),
            attention_scale=settings.number("attention.scale", 0.0) or cfg.attention_scale,
            embedding_scale=settings.number("embedding_scale", 0.0) or 1.0,
            residual_scale=settings.number("residual_scale", 0.0) or 1.0,
            logit_scale=settings.number("logit_scale", 0.0) or 1.0,
        )

    def embed(self, ops: Ops, batch: Batch) -> Tensor:
        return ops.scale(super().embed(ops, batch), self.config.embedding_scale)

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: Any) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        gathered = self.mixer(ops, cfg, w.mixer, ops.rms_norm(x, w.attn_norm, cfg.norm_eps), batch, cache)
        x = x + ops.scale(gathered, cfg.residual_scale)
        normed = ops.rms_norm(x, w.ffn_norm, cfg.norm_eps)
        transformed = moe(ops, cfg, w.moe, normed) if cfg.n_experts else gated_ffn(ops, w.ffn, normed)
        if cfg.n_experts and cfg.shared_ffn_width:
            transformed = transformed + gated_ffn(ops, w.shared, normed)
        return x + ops.scale(transformed, cfg.residual_scale)

    def mixer(self, ops: Ops, cfg: GraniteConfig, w: Any, x: Tensor, batch: Batch, cache: Any) -> Tensor:
        return rope_attention(ops, cfg, w, x, batch, cache)

    def head(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        return ops.scale(super().head(ops, x, batch), 1 / self.config.logit_scale)

    def load_layer(self, weights: Weights, index: int) -> GraniteWeights:
        cfg = self.config.layers[index]
        return GraniteWeights(cfg, weights, self.load_mixer(cfg, weights))

    def load_mixer(self, cfg: GraniteConfig, weights: Weights) -> Any:
        return Projections(cfg, weights)


class GraniteModel(GraniteMoeModel):
    ignored_keys = (*_SSM_KEYS, "expert_used_count", "deepstack_mapping")  # the last applies to images only

    @classmethod
    def read_config(cls, file: ModelFile) -> GraniteConfig:
        cfg = super().read_config(file)
        has_rope = Settings(file).get("rope.scaling.finetuned", bool, True)  # GGUF reuses this key
        return cfg if has_rope else replace(cfg, rope=nope(cfg.rope), long_rope=None)
