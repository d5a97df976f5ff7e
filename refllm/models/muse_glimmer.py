"""Muse Glimmer: an RMSNorm on the embeddings and around each branch, QK norm, and gated attention.

Three layers in four have sliding-window attention, and the fourth no positional encoding (NoPE). The logits
are scaled, then softcapped. Counterpart: `src/models/muse-glimmer.cpp`.
"""

from dataclasses import dataclass, replace

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.files import ModelFile
from refllm.models.blocks import qk_norm_heads, soft_cap, unit_weight
from refllm.models.config import Config
from refllm.models.gemma3 import SandwichNormWeights
from refllm.models.llama import LlamaModel, feed_forward
from refllm.models.rope import nope, read_rope
from refllm.models.settings import Settings
from refllm.models.weights import Weights, linear

POST_NORM_EPS = 1e-8  # no key holds it


@dataclass(frozen=True)
class MuseGlimmerConfig(Config):
    logit_scale: float = 1.0


class MuseGlimmerWeights(SandwichNormWeights):
    def __init__(self, cfg: Config, weights: Weights) -> None:
        super().__init__(cfg, weights)
        self.attn_gate = weights.linear("attn_gate", cfg.n_heads * cfg.head_dim, cfg.width)


class MuseGlimmerModel(LlamaModel):
    config: MuseGlimmerConfig

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = MuseGlimmerConfig.read(file)
        settings = Settings(file)
        base = settings.number("rope.freq_base_swa", settings.number("rope.freq_base", 10000.0))
        return replace(
            cfg.with_window(file, 4, read_rope(settings, cfg.head_dim, base=base, scaled=False)),
            rope=nope(cfg.rope),
            qk_norm=True,
            logit_scale=settings.number("logit_scale"),
            logit_cap=settings.number("final_logit_softcapping", 30.0),
        )

    def embed(self, ops: Ops, batch: Batch) -> Tensor:
        return ops.rms_norm(super().embed(ops, batch), self.embedding_norm, self.config.norm_eps)

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        normed = ops.rms_norm(x, w.attn_norm, cfg.norm_eps)
        heads = qk_norm_heads(ops, cfg, w, normed, batch, cache)
        heads = ops.glu(linear(ops, normed, w.attn_gate), heads, "sigmoid")
        x = x + ops.rms_norm(linear(ops, heads, w.attn_output), w.post_attention_norm, POST_NORM_EPS)
        transformed = feed_forward(ops, w, ops.rms_norm(x, w.ffn_norm, cfg.norm_eps))
        return x + ops.rms_norm(transformed, w.post_ffw_norm, POST_NORM_EPS)

    def head(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        logits = ops.scale(super().head(ops, x, batch), self.config.logit_scale)
        return soft_cap(ops, logits, self.config.logit_cap)

    def load_input(self, weights: Weights) -> None:
        super().load_input(weights)
        self.embedding_norm = unit_weight(weights, self.config.width)

    def load_layer(self, weights: Weights, index: int) -> MuseGlimmerWeights:
        return MuseGlimmerWeights(self.config.layers[index], weights)
