"""Qwen3-Next: Qwen3.5's MoE hybrid in an earlier layout, without M-RoPE. Counterpart: `qwen3next.cpp`.

Its value head h uses key head h // (Hv / Hk), where `delta_rule` uses h mod Hk. The two are the same if
Hk = Hv, so each query and key head's rows are repeated when they are loaded.
"""

from dataclasses import dataclass, replace

import numpy as np

from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.experts import SharedExpertConfig
from refllm.models.qwen import with_shared_expert
from refllm.models.qwen35 import Qwen35MoeModel, Qwen35MoeWeights, with_delta_net
from refllm.models.weights import Weights


@dataclass(frozen=True)
class Qwen3NextConfig(SharedExpertConfig):
    n_stored_key_heads: int = 0  # Hk, as the file has them


class Qwen3NextModel(Qwen35MoeModel):
    config: Qwen3NextConfig

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = with_shared_expert(with_delta_net(Qwen3NextConfig.read(file, neox=True), file), file)
        assert cfg.state
        Hv, Dh = cfg.state.n_heads, cfg.state.head_dim
        state = replace(cfg.state, conv_channels=3 * Hv * Dh)
        return replace(cfg, state=state, n_state_key_heads=Hv, n_stored_key_heads=cfg.n_state_key_heads)

    def load_layer(self, weights: Weights, index: int) -> Qwen35MoeWeights:
        cfg = self.config.layers[index]
        if cfg.state:
            _gather_rows(weights, cfg.n_stored_key_heads, cfg.state.n_heads, cfg.state.head_dim)
        return super().load_layer(weights, index)


def qkvz_rows(Hk: int, Hv: int, Dh: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of Q, K and V, and those of the gate, in a matrix that has all four for each key head."""
    by_key_head = np.arange(2 * (Hk + Hv) * Dh).reshape(Hk, -1)
    q, k, v, z = (part.ravel() for part in np.split(by_key_head, [Dh, 2 * Dh, (2 + Hv // Hk) * Dh], axis=1))
    return np.concatenate([q, k, v]), z


def _gather_rows(weights: Weights, Hk: int, Hv: int, Dh: int) -> None:
    n_channels = (2 * Hk + Hv) * Dh
    qk_heads, v_heads = np.split(np.arange(n_channels).reshape(-1, Dh), [2 * Hk])
    channels = np.concatenate([qk_heads.repeat(Hv // Hk, axis=0), v_heads]).ravel()
    weights.gather("ssm_conv1d", n_channels, ssm_conv1d=channels)
    if weights.has("ssm_in"):  # the first published files
        qkv, z = qkvz_rows(Hk, Hv, Dh)
        weights.gather("ssm_in", len(qkv) + len(z), attn_qkv=qkv[channels], attn_gate=z)
    else:
        weights.gather("attn_qkv", n_channels, attn_qkv=channels)
    beta, alpha = np.arange(2 * Hv).reshape(Hk, 2, -1).swapaxes(0, 1).reshape(2, Hv)
    weights.gather("ssm_ba", 2 * Hv, ssm_beta=beta, ssm_alpha=alpha)
