"""Gemma 3: Gemma with QK norm and sandwich norms, around each branch. Counterpart: `src/models/gemma3.cpp`.

Five layers in six have sliding-window attention (SWA), which costs the same at any depth, and a lower RoPE
base of their own.
"""

from dataclasses import replace

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.files import ModelFile
from refllm.models.blocks import gated_ffn, soft_cap
from refllm.models.config import Config
from refllm.models.gemma import GemmaModel
from refllm.models.llama import LayerWeights, attention
from refllm.models.rope import read_rope
from refllm.models.settings import Settings
from refllm.models.weights import Weights


def query_divisor(n_layers: int, width: int, n_heads: int, head_dim: int) -> int:
    """Hugging Face's `query_pre_attn_scalar`. No key holds it; the 27B model, of 62 layers, has its own."""
    return width // n_heads if n_layers == 62 else head_dim


class SandwichNormWeights(LayerWeights):
    def __init__(self, cfg: Config, weights: Weights) -> None:
        super().__init__(cfg, weights)
        self.post_attention_norm = weights.vector("post_attention_norm", cfg.width)
        self.post_ffw_norm = weights.vector("post_ffw_norm", cfg.width)


class Gemma3Model(GemmaModel):
    # These have no effect without a window.
    ignored_keys: tuple[str, ...] = ("rope.freq_base_swa", "attention.sliding_window_pattern")

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = Config.read(file, neox=True)
        settings = Settings(file)
        if settings.count("attention.sliding_window", 0, at_least=0):
            base = settings.number("rope.freq_base_swa", 10000.0)
            cfg = cfg.with_window(file, 6, read_rope(settings, cfg.head_dim, True, base=base, scaled=False))
        scale = query_divisor(cfg.n_layers, cfg.width, cfg.n_heads, cfg.head_dim) ** -0.5
        cap = settings.number("final_logit_softcapping", 0.0)
        return replace(cfg, qk_norm=True, attention_scale=scale, logit_cap=cap)

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        gathered = attention(ops, cfg, w, ops.rms_norm(x, w.attn_norm, cfg.norm_eps), batch, cache)
        x = x + ops.rms_norm(gathered, w.post_attention_norm, cfg.norm_eps)
        transformed = gated_ffn(ops, w, ops.rms_norm(x, w.ffn_norm, cfg.norm_eps), "gelu")
        return x + ops.rms_norm(transformed, w.post_ffw_norm, cfg.norm_eps)

    def head(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        return soft_cap(ops, super().head(ops, x, batch), self.config.logit_cap)

    def load_layer(self, weights: Weights, index: int) -> SandwichNormWeights:
        return SandwichNormWeights(self.config.layers[index], weights)
