"""The llama architecture. Counterpart: llama.cpp's `src/models/llama.cpp`.

Each token is a vector of width D. A layer adds two things to it: what attention gathers from earlier
tokens, and what a feed-forward network makes of the token alone. `backends/ops.py` defines each op and
the shape legend.
"""

from typing import Any

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.models.config import Config
from refllm.models.model import Model
from refllm.models.weights import Weights, linear


class AttentionWeights:
    """Tensors keep their GGUF names. Matrices are [out, in]."""

    def __init__(self, cfg: Config, weights: Weights) -> None:
        D, q_width, kv_width = cfg.width, cfg.n_heads * cfg.head_dim, cfg.n_kv_heads * cfg.head_dim
        weights.unfuse("attn_qkv", attn_q=q_width, attn_k=kv_width, attn_v=kv_width)
        self.attn_norm = weights.vector("attn_norm", D)
        self.attn_q = weights.linear("attn_q", q_width, D)
        self.attn_k = weights.linear("attn_k", kv_width, D)
        self.attn_v = weights.linear("attn_v", kv_width, D)
        self.attn_output = weights.linear("attn_output", D, q_width)
        self.attn_sinks = None  # only gpt-oss has them
        if cfg.qk_norm:
            self.attn_q_norm = weights.vector("attn_q_norm", cfg.head_dim)
            self.attn_k_norm = weights.vector("attn_k_norm", cfg.head_dim)


class LayerWeights(AttentionWeights):
    def __init__(self, cfg: Config, weights: Weights) -> None:
        super().__init__(cfg, weights)
        D, F = cfg.width, cfg.ffn_width
        self.ffn_norm = weights.vector("ffn_norm", D)
        self.ffn_gate = weights.linear("ffn_gate", F, D)
        self.ffn_up = weights.linear("ffn_up", F, D)
        self.ffn_down = weights.linear("ffn_down", D, F)


def attention(
    ops: Ops, cfg: Config, w: AttentionWeights, x: Tensor, batch: Batch, cache: LayerCache
) -> Tensor:
    """Let each token read from itself and the earlier tokens of its sequence. [T, D] -> [T, D]"""
    q = linear(ops, x, w.attn_q).reshape(-1, cfg.n_heads, cfg.head_dim)  # [T, H, Dh]
    k = linear(ops, x, w.attn_k).reshape(-1, cfg.n_kv_heads, cfg.head_dim)  # [T, Hkv, Dh]
    v = linear(ops, x, w.attn_v).reshape(-1, cfg.n_kv_heads, cfg.head_dim)  # [T, Hkv, Dh]
    if cfg.qk_norm:
        q, k = ops.rms_norm(q, w.attn_q_norm, cfg.norm_eps), ops.rms_norm(k, w.attn_k_norm, cfg.norm_eps)
    q = ops.rope(q, batch, cfg.rope)  # with both turned, q.k depends on how far apart two tokens are
    k = ops.rope(k, batch, cfg.rope)
    ops.store(cache, k, v, batch)
    heads = ops.attend(q, cache, batch, cfg.attention_scale, w.attn_sinks)  # H / Hkv heads share one KV head
    return linear(ops, heads.reshape(-1, cfg.n_heads * cfg.head_dim), w.attn_output)


def feed_forward(ops: Ops, w: LayerWeights, x: Tensor) -> Tensor:
    """Transform each token on its own, through a wider, gated space. [T, D] -> [T, D]"""
    gate = linear(ops, x, w.ffn_gate)  # [T, F]
    up = linear(ops, x, w.ffn_up)  # [T, F]
    return linear(ops, ops.swiglu(gate, up), w.ffn_down)


class LlamaModel(Model):
    def embed(self, ops: Ops, batch: Batch) -> Tensor:
        return ops.embed(self.token_embd, batch)  # [T, D]

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        x = x + attention(ops, cfg, w, ops.rms_norm(x, w.attn_norm, cfg.norm_eps), batch, cache)
        return x + feed_forward(ops, w, ops.rms_norm(x, w.ffn_norm, cfg.norm_eps))

    def final_hidden(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        return ops.rms_norm(ops.select(x, batch), self.output_norm, self.config.norm_eps)  # [outputs, D]

    def head(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        return linear(ops, self.final_hidden(ops, x, batch), self.output)  # [outputs, V]

    def load_input(self, weights: Weights) -> None:
        self.token_embd = weights.matrix("token_embd", self.config.n_vocab, self.config.width)

    def load_layer(self, weights: Weights, index: int) -> Any:
        return LayerWeights(self.config.layers[index], weights)

    def load_output(self, weights: Weights) -> None:
        self.output_norm = weights.vector("output_norm", self.config.width)
        self.output = weights.output(self.config.n_vocab, self.config.width)
