"""IBM's Granite: llama with four scale factors, dense or MoE. Counterpart: `src/models/granite.cpp`.

The factors apply to the embeddings, the attention scores, each residual branch and the logits.
"""

from dataclasses import dataclass, replace

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.files import ModelFile
from refllm.models.blocks import GatedFfnWeights, gated_ffn
from refllm.models.experts import MixtralWeights, SharedExpertConfig, moe
from refllm.models.llama import LayerWeights, LlamaModel, attention, feed_forward
from refllm.models.rope import nope
from refllm.models.settings import Settings
from refllm.models.weights import Weights


@dataclass(frozen=True)
class GraniteConfig(SharedExpertConfig):
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0  # divides the logits


class GraniteMoeWeights(MixtralWeights):
    def __init__(self, cfg: GraniteConfig, weights: Weights) -> None:
        super().__init__(cfg, weights)
        if cfg.shared_ffn_width:
            self.shared = GatedFfnWeights(weights, cfg.width, cfg.shared_ffn_width, "_shexp")


class GraniteMoeModel(LlamaModel):
    """A file of either architecture may have experts or not."""

    config: GraniteConfig

    @classmethod
    def read_config(cls, file: ModelFile) -> GraniteConfig:
        cfg = GraniteConfig.read(file)
        settings = Settings(file)
        return replace(
            cfg.with_experts(file) if settings.get("expert_count", int, 0) else cfg,
            shared_ffn_width=settings.count("expert_shared_feed_forward_length", 0, at_least=0),
            attention_scale=settings.number("attention.scale", 0.0) or cfg.attention_scale,
            embedding_scale=settings.number("embedding_scale", 0.0) or 1.0,
            residual_scale=settings.number("residual_scale", 0.0) or 1.0,
            logit_scale=settings.number("logit_scale") or 1.0,
        )

    def embed(self, ops: Ops, batch: Batch) -> Tensor:
        return ops.scale(super().embed(ops, batch), self.config.embedding_scale)

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        gathered = attention(ops, cfg, w, ops.rms_norm(x, w.attn_norm, cfg.norm_eps), batch, cache)
        x = x + ops.scale(gathered, cfg.residual_scale)
        normed = ops.rms_norm(x, w.ffn_norm, cfg.norm_eps)
        transformed = moe(ops, cfg, w.moe, normed) if cfg.n_experts else feed_forward(ops, w, normed)
        if cfg.n_experts and cfg.shared_ffn_width:
            transformed = transformed + gated_ffn(ops, w.shared, normed)
        return x + ops.scale(transformed, cfg.residual_scale)

    def head(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        return ops.scale(super().head(ops, x, batch), 1 / self.config.logit_scale)

    def load_layer(self, weights: Weights, index: int) -> GraniteMoeWeights | LayerWeights:
        cfg = self.config.layers[index]
        return GraniteMoeWeights(cfg, weights) if cfg.n_experts else LayerWeights(cfg, weights)


class GraniteModel(GraniteMoeModel):
    ignored_keys = ("expert_used_count", "deepstack_mapping")  # the second applies to images only

    @classmethod
    def read_config(cls, file: ModelFile) -> GraniteConfig:
        cfg = super().read_config(file)
        has_rope = Settings(file).get("rope.scaling.finetuned", bool, True)  # GGUF reuses this key
        return cfg if has_rope else replace(cfg, rope=nope(cfg.rope), long_rope=None)
