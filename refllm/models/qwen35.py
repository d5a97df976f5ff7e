"""Qwen3.5, and so Bonsai-27B: a hybrid of linear and full attention. Counterpart: `src/models/qwen35.cpp`.

Most layers are Gated DeltaNets, a linear attention that folds all keys and values into a recurrent state of
one matrix per head, so a token costs the same at any depth. Every fourth layer has full attention with an
output gate. Norm weights in the file already include their +1, and `ssm_a` is already -exp(A_log).
The MoE models have routed experts and a gated shared expert in place of the FFN.
"""

from dataclasses import replace
from typing import Any, TypeVar

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.backends.state import LayerState, StateSpec
from refllm.errors import ModelFileError
from refllm.files import ModelFile
from refllm.models.blocks import GatedFfnWeights, gated_ffn
from refllm.models.config import Config, all_but_every
from refllm.models.experts import (
    GatedSharedExpertWeights,
    MoeWeights,
    SharedExpertConfig,
    gated_shared_expert,
    moe,
)
from refllm.models.llama import LlamaModel
from refllm.models.qwen import with_shared_expert
from refllm.models.rope import with_sections
from refllm.models.settings import Settings
from refllm.models.weights import Weights, linear

AnyConfig = TypeVar("AnyConfig", bound=Config)


class DeltaNetWeights:
    def __init__(self, cfg: Config, weights: Weights, spec: StateSpec) -> None:
        D, C, Hv = cfg.width, spec.conv_channels, spec.n_heads
        v_width = Hv * spec.head_dim
        weights.unfuse("attn_qkv_gate", attn_qkv=C, attn_gate=v_width)
        weights.unfuse("ssm_beta_alpha", ssm_beta=Hv, ssm_alpha=Hv)
        self.attn_qkv = weights.linear("attn_qkv", C, D)
        self.attn_gate = weights.linear("attn_gate", v_width, D)
        self.ssm_conv1d = weights.array("ssm_conv1d.weight", (C, spec.conv_taps), transpose=True)
        self.ssm_alpha = replace(weights.linear("ssm_alpha", Hv, D), bias=weights.array("ssm_dt.bias", (Hv,)))
        self.ssm_beta = weights.linear("ssm_beta", Hv, D)
        self.ssm_a = weights.array("ssm_a", (Hv,))
        self.ssm_norm = weights.vector("ssm_norm", spec.head_dim)
        self.ssm_out = weights.linear("ssm_out", D, v_width)


class GatedAttentionWeights:
    def __init__(self, cfg: Config, weights: Weights) -> None:
        D = cfg.width
        q_width, kv_width = cfg.n_heads * cfg.head_dim, cfg.n_kv_heads * cfg.head_dim
        weights.unfuse("attn_qkv", attn_q=2 * q_width, attn_k=kv_width, attn_v=kv_width)
        self.attn_q = weights.linear("attn_q", 2 * q_width, D)  # head by head: its query, then its gate
        self.attn_k = weights.linear("attn_k", kv_width, D)
        self.attn_v = weights.linear("attn_v", kv_width, D)
        self.attn_q_norm = weights.vector("attn_q_norm", cfg.head_dim)
        self.attn_k_norm = weights.vector("attn_k_norm", cfg.head_dim)
        self.attn_output = weights.linear("attn_output", D, q_width)


def delta_net(
    ops: Ops, cfg: Config, w: DeltaNetWeights, x: Tensor, batch: Batch, state: LayerState
) -> Tensor:
    """Gated DeltaNet: write each token into the recurrent state, then query the state. [T, D] -> [T, D]"""
    Hk, Hv, Dh = cfg.n_state_key_heads, state.spec.n_heads, state.spec.head_dim
    qkv = linear(ops, x, w.attn_qkv)
    gate = linear(ops, x, w.attn_gate)
    alpha = linear(ops, x, w.ssm_alpha)  # [T, Hv]: sets the state's decay
    beta = linear(ops, x, w.ssm_beta)  # [T, Hv]: sets the strength of the write
    qkv = ops.activate(ops.causal_conv(qkv, w.ssm_conv1d, state, batch), "silu")  # over the last few tokens
    q = ops.columns(qkv, 0, Hk * Dh).reshape(-1, Hk, Dh)
    k = ops.columns(qkv, Hk * Dh, 2 * Hk * Dh).reshape(-1, Hk, Dh)
    v = ops.columns(qkv, 2 * Hk * Dh, (2 * Hk + Hv) * Dh).reshape(-1, Hv, Dh)
    heads = ops.delta_rule(q, k, v, alpha, beta, w.ssm_a, state, batch, cfg.norm_eps)  # [T, Hv, Dh]
    heads = ops.rms_norm(heads, w.ssm_norm, cfg.norm_eps).reshape(-1, Hv * Dh)
    return linear(ops, ops.swiglu(gate, heads), w.ssm_out)


def gated_attention(
    ops: Ops, cfg: Config, w: GatedAttentionWeights, x: Tensor, batch: Batch, cache: LayerCache
) -> Tensor:
    """Qwen3's attention, with a sigmoid gate on each value of its output. [T, D] -> [T, D]"""
    H, Hkv, Dh = cfg.n_heads, cfg.n_kv_heads, cfg.head_dim
    q_and_gate = linear(ops, x, w.attn_q).reshape(-1, H, 2 * Dh)
    k = linear(ops, x, w.attn_k).reshape(-1, Hkv, Dh)
    v = linear(ops, x, w.attn_v).reshape(-1, Hkv, Dh)
    q, gate = ops.columns(q_and_gate, 0, Dh), ops.columns(q_and_gate, Dh, 2 * Dh)  # [T, H, Dh]
    q, k = ops.rms_norm(q, w.attn_q_norm, cfg.norm_eps), ops.rms_norm(k, w.attn_k_norm, cfg.norm_eps)
    q, k = ops.rope(q, batch, cfg.rope), ops.rope(k, batch, cfg.rope)
    ops.store(cache, k, v, batch)
    heads = ops.glu(gate, ops.attend(q, cache, batch, cfg.attention_scale), "sigmoid")
    return linear(ops, heads.reshape(-1, H * Dh), w.attn_output)


def with_delta_net(cfg: AnyConfig, file: ModelFile) -> AnyConfig:
    settings = Settings(file)
    recurrent = settings.flagged_layers("attention.recurrent_layers", cfg.n_layers)
    if recurrent is None:
        recurrent = all_but_every(settings.count("full_attention_interval", 4), cfg.n_layers)
    # GGUF reuses Mamba's key names for the key heads, the value heads and their width.
    Hk, Hv, Dh = (settings.count(f"ssm.{key}") for key in ("group_count", "time_step_rank", "state_size"))
    if Hv % Hk or settings.count("ssm.inner_size") != Hv * Dh:
        raise ModelFileError(f"{Hv} value heads of width {Dh} do not fit {Hk} key heads and ssm.inner_size")
    state = StateSpec(Hv, Dh, (2 * Hk + Hv) * Dh, settings.count("ssm.conv_kernel", at_least=2))
    return replace(cfg, state=state, recurrent_layers=recurrent, n_state_key_heads=Hk)


class Qwen35Weights:
    def __init__(self, cfg: Config, weights: Weights) -> None:
        self.attn_norm = weights.vector("attn_norm", cfg.width)
        self.post_attention_norm = weights.vector("post_attention_norm", cfg.width)  # llama's ffn_norm
        self.load_ffn(cfg, weights)
        self.mixer = (
            DeltaNetWeights(cfg, weights, cfg.state) if cfg.state else GatedAttentionWeights(cfg, weights)
        )

    def load_ffn(self, cfg: Any, weights: Weights) -> None:
        self.ffn = GatedFfnWeights(weights, cfg.width, cfg.ffn_width)


class Qwen35MoeWeights(Qwen35Weights):
    def load_ffn(self, cfg: SharedExpertConfig, weights: Weights) -> None:
        self.moe = MoeWeights(cfg, weights)
        self.shared = GatedSharedExpertWeights(cfg, weights)


class Qwen35Model(LlamaModel):
    ignored_keys = ("full_attention_interval",)  # if the recurrent layers are listed

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = with_delta_net(Config.read(file, neox=True), file)
        return replace(cfg, rope=with_sections(cfg.rope, Settings(file)))

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: Any) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        mixer = delta_net if cfg.state else gated_attention
        x = x + mixer(ops, cfg, w.mixer, ops.rms_norm(x, w.attn_norm, cfg.norm_eps), batch, cache)
        return x + self.ffn(ops, cfg, w, ops.rms_norm(x, w.post_attention_norm, cfg.norm_eps))

    def ffn(self, ops: Ops, cfg: Config, w: Any, x: Tensor) -> Tensor:
        return gated_ffn(ops, w.ffn, x)

    def load_layer(self, weights: Weights, index: int) -> Qwen35Weights:
        return Qwen35Weights(self.config.layers[index], weights)


class Qwen35MoeModel(Qwen35Model):
    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = with_shared_expert(with_delta_net(SharedExpertConfig.read(file, neox=True), file), file)
        return replace(cfg, rope=with_sections(cfg.rope, Settings(file)))

    def ffn(self, ops: Ops, cfg: Config, w: Qwen35MoeWeights, x: Tensor) -> Tensor:
        return moe(ops, cfg, w.moe, x) + gated_shared_expert(ops, w.shared, x)

    def load_layer(self, weights: Weights, index: int) -> Qwen35MoeWeights:
        return Qwen35MoeWeights(self.config.layers[index], weights)
