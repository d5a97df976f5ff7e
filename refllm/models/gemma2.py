"""Gemma 2: Gemma with sandwich norms, a sliding window in every other layer, and softcapping.

Attention's scores and the logits both go through cap * tanh(x / cap). Gemma 3 replaced the first cap with QK
norm, and is otherwise the same block. Counterpart: `src/models/gemma2.cpp`.
"""

from dataclasses import dataclass, replace
from typing import Any

from refllm.backends import CacheSpec
from refllm.backends.cache_interface import LayerSpecs
from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.gemma3 import Gemma3Model
from refllm.models.rope import read_rope
from refllm.models.settings import Settings

USUAL_WINDOW = 4096  # the first files have no key for it


def query_divisor(n_layers: int, width: int, n_heads: int, head_dim: int) -> int:
    """Hugging Face's `query_pre_attn_scalar`. No key holds it; the 27B model, of 46 layers, has its own."""
    return width // n_heads if n_layers == 46 else head_dim


@dataclass(frozen=True)
class Gemma2Config(Config):
    score_cap: float = 0.0


class Gemma2Model(Gemma3Model):
    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = Gemma2Config.read(file, neox=True)
        settings = Settings(file)
        base = settings.number("rope.freq_base_swa", 0.0)
        rope = read_rope(settings, cfg.head_dim, neox=True, base=base) if base else cfg.rope
        return replace(
            cfg.with_window(file, 2, rope, USUAL_WINDOW),
            attention_scale=query_divisor(cfg.n_layers, cfg.width, cfg.n_heads, cfg.head_dim) ** -0.5,
            score_cap=settings.number("attn_logit_softcapping", 50.0),
            logit_cap=settings.number("final_logit_softcapping", 30.0),
        )

    @classmethod
    def cache_specs(cls, config: Any, type_k: str = "f16", type_v: str = "f16") -> list[LayerSpecs]:
        return [
            CacheSpec(cfg.n_kv_heads, cfg.head_dim, type_k, type_v, cfg.window, score_cap=cfg.score_cap)
            for cfg in config.layers
        ]
