"""IBM's Granite 4.0-H: Granite with Mamba-2 in place of attention in the layers that have no KV heads.

Counterpart: `src/models/granite-hybrid.cpp`.
"""

from typing import Any

from refllm.backends import Batch, Ops
from refllm.backends.ops import Tensor
from refllm.files import ModelFile
from refllm.models.blocks import Projections, rope_attention
from refllm.models.granite import GraniteConfig, GraniteModel
from refllm.models.mamba2 import MambaWeights, mamba, with_mamba
from refllm.models.weights import Weights


class GraniteHybridModel(GraniteModel):
    hybrid = True

    @classmethod
    def read_config(cls, file: ModelFile) -> GraniteConfig:
        cfg = super().read_config(file)
        return with_mamba(
            cfg, file, frozenset(i for i, layer in enumerate(cfg.layers) if not layer.n_kv_heads)
        )

    def mixer(self, ops: Ops, cfg: GraniteConfig, w: Any, x: Tensor, batch: Batch, cache: Any) -> Tensor:
        return (mamba if cfg.state else rope_attention)(ops, cfg, w, x, batch, cache)

    def load_mixer(self, cfg: GraniteConfig, weights: Weights) -> MambaWeights | Projections:
        return MambaWeights(cfg, weights) if cfg.state else Projections(cfg, weights)
