"""DeepSeek V2 and V3, GLM-4.7-Flash and Mistral Small 4: multi-head latent attention (MLA), and MoE.

All heads' keys and values are linear functions of one small latent vector per token, of width C. So the KV
cache holds only the latent: a head's key matrix is absorbed into its query, and its value matrix is applied
after attention. RoPE would stand in the way of that, so position has R dimensions of its own, and one key
for all heads. The rest of a query head, of width N, is not rotated. The FFNs are a few dense ones, and then
routed experts with a shared one. Counterpart: `src/models/deepseek2.cpp`.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from refllm.backends import Batch, CacheSpec, LayerCache, Ops, Rope
from refllm.backends.cache_interface import LayerSpecs
from refllm.backends.ops import Tensor
from refllm.errors import ModelFileError
from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.experts import (
    SharedExpertConfig,
    SparseFfnWeights,
    sparse_ffn,
    with_leading_dense_layers,
    with_router,
)
from refllm.models.llama import LlamaModel
from refllm.models.rope import read_rope, trained_context
from refllm.models.settings import Settings
from refllm.models.temperature import Temperature, sharpen
from refllm.models.weights import Weights, linear

GLM_FLASH_VOCABULARY = 154880  # its first files do not say that its router has sigmoids


@dataclass(frozen=True)
class MlaConfig(SharedExpertConfig):
    """`head_dim`, `value_dim` and `n_kv_heads` describe the cache."""

    latent_dim: int = 0  # C
    rope_dim: int = 0  # R
    nope_dim: int = 0  # N
    output_dim: int = 0  # of a head's result
    query_rank: int = 0  # if set, the query matrix is a low-rank product
    absorbed: bool = True  # old files expand the latent, and cache every head's keys and values
    temperature: Temperature | None = None


class MlaWeights:
    def __init__(self, cfg: MlaConfig, weights: Weights) -> None:
        D, H, C, R, N = cfg.width, cfg.n_heads, cfg.latent_dim, cfg.rope_dim, cfg.nope_dim
        self.attn_norm = weights.vector("attn_norm", D)
        if cfg.query_rank:
            self.attn_q_a = weights.linear("attn_q_a", cfg.query_rank, D)
            self.attn_q_a_norm = weights.vector("attn_q_a_norm", cfg.query_rank)
            self.attn_q = weights.linear("attn_q_b", H * (N + R), cfg.query_rank)
        else:
            self.attn_q = weights.linear("attn_q", H * (N + R), D)
        self.attn_kv_a_mqa = weights.linear("attn_kv_a_mqa", C + R, D)
        self.attn_kv_a_norm = weights.vector("attn_kv_a_norm", C)
        if cfg.absorbed:
            self.attn_k_b = weights.head_matrices("attn_k_b", H, C, N)
            self.attn_v_b = weights.head_matrices("attn_v_b", H, cfg.output_dim, C)
        else:
            self.attn_kv_b = weights.linear("attn_kv_b", H * (N + cfg.output_dim), C)
        self.attn_output = weights.linear("attn_output", D, H * cfg.output_dim)
        self.temperatures = cfg.temperature and cfg.temperature.load(weights)
        self.ffn_norm = weights.vector("ffn_norm", D)
        self.ffn = SparseFfnWeights(cfg, weights)


def latent_attention(
    ops: Ops, cfg: MlaConfig, w: MlaWeights, x: Tensor, batch: Batch, cache: LayerCache
) -> Tensor:
    """The rotated dimensions go first in a key, where a context shift looks for them. [T, D] -> [T, D]"""
    H, C, R, N = cfg.n_heads, cfg.latent_dim, cfg.rope_dim, cfg.nope_dim
    q = ops.rms_norm(linear(ops, x, w.attn_q_a), w.attn_q_a_norm, cfg.norm_eps) if cfg.query_rank else x
    q = linear(ops, q, w.attn_q).reshape(-1, H, N + R)
    q_nope = ops.columns(q, 0, N)  # [T, H, N]
    q_rope = ops.rope(ops.columns(q, N, N + R), batch, cfg.rope)  # [T, H, R]
    compressed = linear(ops, x, w.attn_kv_a_mqa)  # [T, C + R]
    latent = ops.rms_norm(ops.columns(compressed, 0, C), w.attn_kv_a_norm, cfg.norm_eps)
    k_rope = ops.rope(ops.columns(compressed, C, C + R).reshape(-1, 1, R), batch, cfg.rope)
    if cfg.absorbed:
        ops.store(cache, ops.concat(k_rope, latent.reshape(-1, 1, C)), None, batch)
        q_nope = ops.matmul_heads(q_nope, w.attn_k_b)  # [T, H, C]: q.(K latent) = (K.T q).latent
    else:
        kv = linear(ops, latent, w.attn_kv_b).reshape(-1, H, N + cfg.output_dim)
        k = ops.concat(k_rope, ops.columns(kv, 0, N))
        ops.store(cache, k, ops.columns(kv, N, N + cfg.output_dim), batch)
    q = sharpen(ops, ops.concat(q_rope, q_nope), batch, cfg.temperature, w.temperatures)
    heads = ops.attend(q, cache, batch, cfg.attention_scale)
    if cfg.absorbed:  # each head has an average of latents, [T, H, C]
        heads = ops.matmul_heads(heads, w.attn_v_b)
    return linear(ops, heads.reshape(-1, H * cfg.output_dim), w.attn_output)


class DeepSeek2Model(LlamaModel):
    config: MlaConfig
    # Without experts these have no effect. The last two have none without a temperature.
    ignored_keys = (
        *("leading_dense_block_count", "expert_feed_forward_length", "expert_shared_count"),
        *("expert_used_count", "expert_weights_scale", "expert_weights_norm", "expert_gating_func"),
        *("expert_group_count", "expert_group_used_count", "attention.temperature_length"),
    )

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        settings = Settings(file)
        cfg = _with_latent(MlaConfig.read(file, any_widths=True), settings)
        rope, sharpness = cls.read_yarn(settings, cfg.rope_dim)
        cfg = replace(cfg, rope=rope, attention_scale=sharpness / math.sqrt(cfg.nope_dim + cfg.rope_dim))
        if scale := settings.number("attention.temperature_scale", 0.0):
            length = settings.count("attention.temperature_length", trained_context(settings))
            cfg = replace(cfg, temperature=Temperature(scale, length))
        if settings.get("expert_count", int, 0):
            cfg = with_leading_dense_layers(cfg, file)
        is_glm = cfg.n_layers in (47, 48) and cfg.n_vocab == GLM_FLASH_VOCABULARY
        return with_router(cfg, file, sigmoid=is_glm, normalize=False) if cfg.n_experts else cfg

    @classmethod
    def read_yarn(cls, settings: Settings, rope_dim: int) -> tuple[Rope, float]:
        """RoPE, and a factor on whole scores: YaRN's mscale must reach the unrotated dimensions too."""
        kind = settings.get("rope.scaling.type", str, "linear")
        factor = 1.0 if kind == "none" else settings.number("rope.scaling.factor", 0.0) or 1.0
        strength = 10 * settings.number("rope.scaling.yarn_log_multiplier", 0.0)  # `mscale_all_dim`

        def mscale(strength: float) -> float:
            return 1 + 0.1 * strength * math.log(max(factor, 1))

        rope = read_rope(settings, rope_dim)
        if kind != "yarn":
            return rope, (rope.magnitude * mscale(1) * mscale(strength)) ** 2
        if strength:
            kept = mscale(cls.rope_strength(strength)) / mscale(strength)
            rope = replace(rope, magnitude=rope.magnitude / mscale(1) * kept)
        return rope, (rope.magnitude * mscale(strength)) ** 2

    @staticmethod
    def rope_strength(mscale_all_dim: float) -> float:
        """Hugging Face's `mscale`, which no key holds."""
        return mscale_all_dim

    @classmethod
    def cache_specs(cls, config: Any, type_k: str = "f16", type_v: str = "f16") -> list[LayerSpecs]:
        return [
            CacheSpec(
                cfg.n_kv_heads, cfg.head_dim, type_k, type_v, value_dim=cfg.value_dim, latent=cfg.absorbed
            )
            for cfg in config.layers
        ]

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        x = x + latent_attention(ops, cfg, w, ops.rms_norm(x, w.attn_norm, cfg.norm_eps), batch, cache)
        return x + sparse_ffn(ops, cfg, w.ffn, ops.rms_norm(x, w.ffn_norm, cfg.norm_eps))

    def load_layer(self, weights: Weights, index: int) -> MlaWeights:
        return MlaWeights(self.config.layers[index], weights)


class Mistral4Model(DeepSeek2Model):
    @staticmethod
    def rope_strength(mscale_all_dim: float) -> float:
        return 1.0


def _with_latent(cfg: MlaConfig, settings: Settings) -> MlaConfig:
    """The usual keys describe the cache, and the `_mla` keys a head. In old files the two are the same."""
    latent_dim = settings.count("attention.kv_lora_rank", at_most=4096)
    rope_dim = settings.count("rope.dimension_count", at_most=cfg.head_dim)
    query_dim = settings.count("attention.key_length_mla", 0, at_least=0)
    output_dim = settings.count("attention.value_length_mla", 0, at_least=0)
    absorbed = bool(query_dim and output_dim)
    nope_dim = (query_dim if absorbed else cfg.head_dim) - rope_dim
    if nope_dim < 1:
        raise ModelFileError(f"a head must be wider than its {rope_dim} rotated dimensions")
    for layer in cfg.layers:
        found = layer.n_kv_heads, layer.head_dim, layer.value_head_dim
        wanted = (
            (1, rope_dim + latent_dim, latent_dim)
            if absorbed
            else (layer.n_heads, cfg.head_dim, cfg.value_head_dim)
        )
        if found != wanted:
            raise ModelFileError(
                f"MLA needs (head_count_kv, key_length, value_length) = {wanted}, not {found}"
            )
    return replace(
        cfg,
        latent_dim=latent_dim,
        rope_dim=rope_dim,
        nope_dim=nope_dim,
        output_dim=output_dim if absorbed else cfg.value_head_dim,
        query_rank=settings.count("attention.q_lora_rank", 0, at_least=0),
        absorbed=absorbed,
        per_layer={
            name: each for name, each in cfg.per_layer.items() if name not in ("rope", "attention_scale")
        },
    )
