"""OLMo 2, Olmo 3 and EXAONE 4: an RMSNorm on each branch's output, and none on its input.

All have QK norm: OLMo across all heads together, EXAONE on each head. Olmo 3 and EXAONE 4 32B have
sliding-window attention in three layers of four. Counterparts: `src/models/{olmo2,exaone4}.cpp`.
"""

from dataclasses import replace

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.files import ModelFile
from refllm.models.blocks import (
    GatedFfnWeights,
    Projections,
    QkNormProjections,
    attend,
    gated_ffn,
    qk_norm_heads,
)
from refllm.models.config import Config
from refllm.models.llama import LlamaModel
from refllm.models.rope import nope, unscaled_rope
from refllm.models.settings import Settings
from refllm.models.weights import Weights, linear

EXAONE_32B_LAYERS = 64  # no key says whether a file's window applies; llama.cpp tells by this


class Olmo2Projections(Projections):
    def __init__(self, cfg: Config, weights: Weights) -> None:
        super().__init__(cfg, weights)
        self.attn_q_norm = weights.vector("attn_q_norm", cfg.n_heads * cfg.head_dim)
        self.attn_k_norm = weights.vector("attn_k_norm", cfg.n_kv_heads * cfg.head_dim)


class PostNormWeights:
    def __init__(self, cfg: Config, weights: Weights, attn: Projections) -> None:
        self.attn = attn
        self.post_attention_norm = weights.vector("post_attention_norm", cfg.width)
        self.ffn = GatedFfnWeights(weights, cfg.width, cfg.ffn_width)
        self.post_ffw_norm = weights.vector("post_ffw_norm", cfg.width)


def olmo_heads(
    ops: Ops, cfg: Config, w: Olmo2Projections, x: Tensor, batch: Batch, cache: LayerCache
) -> Tensor:
    """Attention, up to the output projection. [T, D] -> [T, H * Dh]"""
    q = ops.rms_norm(linear(ops, x, w.attn_q), w.attn_q_norm, cfg.norm_eps)
    k = ops.rms_norm(linear(ops, x, w.attn_k), w.attn_k_norm, cfg.norm_eps)
    v = linear(ops, x, w.attn_v).reshape(-1, cfg.n_kv_heads, cfg.head_dim)
    q = ops.rope(q.reshape(-1, cfg.n_heads, cfg.head_dim), batch, cfg.rope)
    k = ops.rope(k.reshape(-1, cfg.n_kv_heads, cfg.head_dim), batch, cfg.rope)
    return attend(ops, cfg, q, k, v, batch, cache)


class Olmo2Model(LlamaModel):
    ignored_keys: tuple[str, ...] = ("rope.freq_base_swa",)

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = Config.read(file, neox=True)
        settings = Settings(file)
        if not settings.count("attention.sliding_window", 0, at_least=0):
            return cfg
        base = settings.number("rope.freq_base", 10000.0)
        return cfg.with_window(file, 4, unscaled_rope(cfg.head_dim, base, neox=True))

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        heads = (qk_norm_heads if cfg.qk_norm else olmo_heads)(ops, cfg, w.attn, x, batch, cache)
        x = x + ops.rms_norm(linear(ops, heads, w.attn.attn_output), w.post_attention_norm, cfg.norm_eps)
        return x + ops.rms_norm(gated_ffn(ops, w.ffn, x), w.post_ffw_norm, cfg.norm_eps)

    def load_layer(self, weights: Weights, index: int) -> PostNormWeights:
        cfg = self.config.layers[index]
        attn = QkNormProjections(cfg, weights) if cfg.qk_norm else Olmo2Projections(cfg, weights)
        return PostNormWeights(cfg, weights, attn)


class Exaone4Model(Olmo2Model):
    ignored_keys = ("rope.freq_base_swa", "attention.sliding_window", "attention.sliding_window_pattern")

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = replace(Config.read(file, neox=True), qk_norm=True)
        if cfg.n_layers != EXAONE_32B_LAYERS:
            return cfg
        return replace(cfg.with_window(file, 4, cfg.rope), rope=nope(cfg.rope))  # NoPE in the full layers
