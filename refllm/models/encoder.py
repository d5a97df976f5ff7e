"""What encoders share: they read a whole text at once, in both directions, and have no LM head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from refllm.backends import Batch, CacheSpec, Ops
from refllm.backends.cache_interface import LayerSpecs
from refllm.backends.ops import Tensor
from refllm.errors import UnsupportedError
from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.model import Model
from refllm.models.rope import read_rope
from refllm.models.settings import Settings

AnyConfig = TypeVar("AnyConfig", bound=Config)


@dataclass(frozen=True)
class SymmetricWindowSpec(CacheSpec):
    """A sliding window that reaches as far forward as back."""

    def key_ranges(self, batch: Batch) -> np.ndarray:
        ranges = super().key_ranges(batch)
        ranges[:, 1] = np.minimum(ranges[:, 1], batch.indices.astype(np.int64) + self.window)
        return ranges

    def create(self, backend: Any, n_slots: int) -> Any:
        if not backend.attention_variants:
            raise UnsupportedError(f"the {backend.name} backend has no symmetric sliding window")
        return super().create(backend, n_slots)


def with_symmetric_window(
    cfg: AnyConfig, file: ModelFile, period: int, full_layer_first: bool = False
) -> AnyConfig:
    """The file gives a window's whole width. A token sees half of it on each side, and itself."""
    settings = Settings(file)
    base = settings.number("rope.freq_base_swa", 10000.0)
    cfg = cfg.with_window(file, period, read_rope(settings, cfg.head_dim, neox=True, base=base, scaled=False))
    key = "attention.sliding_window_pattern"
    if full_layer_first and settings.flagged_layers(key, cfg.n_layers) is None:
        period = settings.count(key, period, at_least=0)
        cfg = replace(
            cfg, sliding_layers=frozenset(i for i in range(cfg.n_layers) if not period or i % period)
        )
    return replace(cfg, window=cfg.window // 2 + 1)


class EncoderModel(Model):
    @classmethod
    def cache_specs(cls, config: Config, type_k: str = "f16", type_v: str = "f16") -> Sequence[LayerSpecs]:
        specs = []
        for cfg in config.layers:
            kind = SymmetricWindowSpec if cfg.window else CacheSpec
            specs.append(kind(cfg.n_kv_heads, cfg.head_dim, type_k, type_v, cfg.window))
        return specs

    def head(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        raise UnsupportedError("an encoder gives embeddings, and cannot generate or score text")
