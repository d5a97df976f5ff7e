"""Llama's attention and FFN taken apart, for architectures that put something between the steps."""

import numpy as np

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor, Vector
from refllm.models.config import Config
from refllm.models.weights import Weights, linear


class Projections:
    """Attention's four matrices, without any norm."""

    def __init__(self, cfg: Config, weights: Weights) -> None:
        q_width, kv_width = cfg.n_heads * cfg.head_dim, cfg.n_kv_heads * cfg.head_dim
        weights.unfuse("attn_qkv", attn_q=q_width, attn_k=kv_width, attn_v=kv_width)
        self.attn_q = weights.linear("attn_q", q_width, cfg.width)
        self.attn_k = weights.linear("attn_k", kv_width, cfg.width)
        self.attn_v = weights.linear("attn_v", kv_width, cfg.width)
        self.attn_output = weights.linear("attn_output", cfg.width, q_width)


class QkNormProjections(Projections):
    def __init__(self, cfg: Config, weights: Weights) -> None:
        super().__init__(cfg, weights)
        self.attn_q_norm = weights.vector("attn_q_norm", cfg.head_dim)
        self.attn_k_norm = weights.vector("attn_k_norm", cfg.head_dim)


def project_qkv(ops: Ops, cfg: Config, w: Projections, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[T, D] -> [T, H, Dh], [T, Hkv, Dh] and [T, Hkv, Dh]"""
    q = linear(ops, x, w.attn_q).reshape(-1, cfg.n_heads, cfg.head_dim)
    k = linear(ops, x, w.attn_k).reshape(-1, cfg.n_kv_heads, cfg.head_dim)
    v = linear(ops, x, w.attn_v).reshape(-1, cfg.n_kv_heads, cfg.head_dim)
    return q, k, v


def attend(ops: Ops, cfg: Config, q: Tensor, k: Tensor, v: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
    """Add the keys and values to the KV cache, and attend to it. -> [T, H * Dh]"""
    ops.store(cache, k, v, batch)
    return ops.attend(q, cache, batch, cfg.attention_scale).reshape(-1, cfg.n_heads * cfg.head_dim)


def rope_attention(
    ops: Ops, cfg: Config, w: Projections, x: Tensor, batch: Batch, cache: LayerCache
) -> Tensor:
    """Llama's attention. [T, D] -> [T, D]"""
    q, k, v = project_qkv(ops, cfg, w, x)
    q, k = ops.rope(q, batch, cfg.rope), ops.rope(k, batch, cfg.rope)
    return linear(ops, attend(ops, cfg, q, k, v, batch, cache), w.attn_output)


def qk_norm_heads(
    ops: Ops, cfg: Config, w: QkNormProjections, x: Tensor, batch: Batch, cache: LayerCache
) -> Tensor:
    """Qwen3's attention, up to the output projection. [T, D] -> [T, H * Dh]"""
    q, k, v = project_qkv(ops, cfg, w, x)
    q = ops.rope(ops.rms_norm(q, w.attn_q_norm, cfg.norm_eps), batch, cfg.rope)
    k = ops.rope(ops.rms_norm(k, w.attn_k_norm, cfg.norm_eps), batch, cfg.rope)
    return attend(ops, cfg, q, k, v, batch, cache)


class GatedFfnWeights:
    def __init__(self, weights: Weights, width: int, ffn_width: int, suffix: str = "") -> None:
        self.ffn_gate = weights.linear("ffn_gate" + suffix, ffn_width, width)
        self.ffn_up = weights.linear("ffn_up" + suffix, ffn_width, width)
        self.ffn_down = weights.linear("ffn_down" + suffix, width, ffn_width)


def gated_ffn(ops: Ops, w: GatedFfnWeights, x: Tensor, gating: str = "silu") -> Tensor:
    """SwiGLU, or with "gelu" GeGLU. [T, D] -> [T, D]"""
    gate, up = linear(ops, x, w.ffn_gate), linear(ops, x, w.ffn_up)  # [T, F]
    return linear(ops, ops.swiglu(gate, up) if gating == "silu" else ops.glu(gate, up, gating), w.ffn_down)


def soft_cap(ops: Ops, logits: Tensor, cap: float) -> Tensor:
    """Logit softcapping: cap * tanh(logits / cap). A cap of 0 means none."""
    return ops.scale(ops.activate(ops.scale(logits, 1 / cap), "tanh"), cap) if cap else logits


def unit_weight(weights: Weights, size: int) -> Vector:
    """For an RMSNorm that has no learned weight."""
    return weights.constant(f"{size} ones", np.ones(size))
