"""The llama architecture. Counterpart: llama.cpp's `src/models/llama.cpp`.

Each token is a vector of width D, the residual stream. A layer adds two things to it, each computed from an
RMSNorm of the stream: what attention gathers from earlier tokens, and what a feed-forward network (FFN) makes
of the token alone. `backends/ops.py` defines each op and the shape legend.
"""

from typing import Any

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.model import Model
from refllm.models.weights import Weights, linear


class AttentionWeights:
    """Tensors keep their GGUF names. Matrices are [out, in]."""

    def __init__(self, cfg: Config, weights: Weights) -> None:
        D = cfg.width
        q_width = cfg.n_heads * cfg.head_dim
        k_width = cfg.n_kv_heads * cfg.head_dim
        v_width = cfg.n_kv_heads * cfg.value_head_dim
        weights.unfuse("attn_qkv", attn_q=q_width, attn_k=k_width, attn_v=v_width)  # if QKV is one tensor
        self.attn_norm = weights.vector("attn_norm", D)
        self.attn_q = weights.linear("attn_q", q_width, D)
        self.attn_k = weights.linear("attn_k", k_width, D)
        self.attn_v = weights.linear("attn_v", v_width, D)
        self.attn_output = weights.linear("attn_output", D, cfg.n_heads * cfg.value_head_dim)
        self.attn_sinks = None  # attention sinks, which only gpt-oss has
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
    """Causal self-attention: each token reads from itself and the tokens before it. [T, D] -> [T, D]"""
    q = linear(ops, x, w.attn_q).reshape(-1, cfg.n_heads, cfg.head_dim)  # [T, H, Dh]
    k = linear(ops, x, w.attn_k).reshape(-1, cfg.n_kv_heads, cfg.head_dim)  # [T, Hkv, Dh]
    v = linear(ops, x, w.attn_v).reshape(-1, cfg.n_kv_heads, cfg.value_head_dim)  # [T, Hkv, Dh]
    if cfg.qk_norm:
        q = ops.rms_norm(q, w.attn_q_norm, cfg.norm_eps)
        k = ops.rms_norm(k, w.attn_k_norm, cfg.norm_eps)
    q = ops.rope(q, batch, cfg.rope)  # RoPE: after rotation, q.k depends on relative position
    k = ops.rope(k, batch, cfg.rope)
    ops.store(cache, k, v, batch)  # into the KV cache, so that later steps need not compute them again
    # Grouped-query attention (GQA): every H / Hkv query heads share one KV head.
    heads = ops.attend(q, cache, batch, cfg.attention_scale, w.attn_sinks)  # [T, H, Dh]
    return linear(ops, heads.reshape(-1, cfg.n_heads * cfg.value_head_dim), w.attn_output)


def feed_forward(ops: Ops, w: LayerWeights, x: Tensor) -> Tensor:
    """The SwiGLU FFN: transform each token on its own, through a wider, gated space. [T, D] -> [T, D]"""
    gate = linear(ops, x, w.ffn_gate)  # [T, F]
    up = linear(ops, x, w.ffn_up)  # [T, F]
    return linear(ops, ops.swiglu(gate, up), w.ffn_down)


class LlamaModel(Model):
    ignored_keys: tuple[str, ...] = ("expert_used_count",)  # metadata that needs no warning

    def embed(self, ops: Ops, batch: Batch) -> Tensor:
        return ops.embed(self.token_embd, batch)  # [T, D]

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        x = x + attention(ops, cfg, w, ops.rms_norm(x, w.attn_norm, cfg.norm_eps), batch, cache)
        return x + feed_forward(ops, w, ops.rms_norm(x, w.ffn_norm, cfg.norm_eps))

    def final_hidden(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        return ops.rms_norm(ops.select(x, batch), self.output_norm, self.config.norm_eps)  # [outputs, D]

    def head(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        return linear(ops, self.final_hidden(ops, x, batch), self.output)  # the logits [outputs, V]

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        return Config.read(file, any_widths=True)

    def load_input(self, weights: Weights) -> None:
        self.token_embd = weights.matrix("token_embd", self.config.n_vocab, self.config.width)

    def load_layer(self, weights: Weights, index: int) -> Any:
        return LayerWeights(self.config.layers[index], weights)

    def load_output(self, weights: Weights) -> None:
        self.output_norm = weights.vector("output_norm", self.config.width)
        self.output = weights.output(self.config.n_vocab, self.config.width)
