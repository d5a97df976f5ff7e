"""Llama 4 Scout and Maverick: llama with chunked attention, and one routed expert beside a shared one.

In three layers of four, a token sees only its own chunk of 8,192. The fourth sees everything, with no
positional encoding (NoPE) and an attention temperature. Scout has a weightless QK norm after RoPE. The
router's sigmoid weighs an expert's input, not its output. Counterpart: `src/models/llama4.cpp`.
"""

from dataclasses import dataclass, replace
from typing import Any

from refllm.backends import Batch, CacheSpec, LayerCache, Ops
from refllm.backends.cache_interface import LayerSpecs
from refllm.backends.ops import Tensor
from refllm.backends.router import Router
from refllm.files import ModelFile
from refllm.models.blocks import GatedFfnWeights, Projections, attend, gated_ffn, project_qkv, unit_weight
from refllm.models.config import Config
from refllm.models.experts import MoeWeights, moe_weighted_before
from refllm.models.llama import LlamaModel
from refllm.models.rope import nope, read_rope
from refllm.models.settings import Settings
from refllm.models.temperature import Temperature, sharpen
from refllm.models.weights import Weights, linear

# Published files have no keys for these.
CHUNK = 8192
NOPE_PERIOD = 4
TEMPERATURE = Temperature(0.1, 8192, offset=1)
MAVERICK_EXPERTS = 128  # the model without QK norm


@dataclass(frozen=True)
class Llama4Config(Config):
    temperature: Temperature | None = None  # in the layers without RoPE


class Llama4Weights(Projections):
    def __init__(self, cfg: Llama4Config, weights: Weights) -> None:
        super().__init__(cfg, weights)
        self.attn_norm = weights.vector("attn_norm", cfg.width)
        self.qk_norm = unit_weight(weights, cfg.head_dim)
        self.temperatures = cfg.temperature and cfg.temperature.load(weights)
        self.ffn_norm = weights.vector("ffn_norm", cfg.width)
        self.moe = MoeWeights(cfg, weights) if cfg.n_experts else None
        self.ffn = GatedFfnWeights(weights, cfg.width, cfg.ffn_width, "_shexp" if cfg.n_experts else "")


def attention(
    ops: Ops, cfg: Llama4Config, w: Llama4Weights, x: Tensor, batch: Batch, cache: LayerCache
) -> Tensor:
    """[T, D] -> [T, D]"""
    q, k, v = project_qkv(ops, cfg, w, x)
    if cfg.temperature:
        q = sharpen(ops, q, batch, cfg.temperature, w.temperatures)
    else:
        q, k = ops.rope(q, batch, cfg.rope), ops.rope(k, batch, cfg.rope)
        if cfg.qk_norm:
            q, k = ops.rms_norm(q, w.qk_norm, cfg.norm_eps), ops.rms_norm(k, w.qk_norm, cfg.norm_eps)
    return linear(ops, attend(ops, cfg, q, k, v, batch, cache), w.attn_output)


class Llama4Model(LlamaModel):
    config: Llama4Config

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        settings = Settings(file)
        dense = Llama4Config.read(file)
        base = settings.number("rope.freq_base_swa", 0.0)
        rope = read_rope(settings, dense.head_dim, base=base) if base else dense.rope
        dense = dense.with_window(file, NOPE_PERIOD, rope, CHUNK)
        sparse = dense.with_experts(file)
        step = settings.count("interleave_moe_layer_step")
        layers = [(dense if (index + 1) % step else sparse).layers[index] for index in range(dense.n_layers)]
        rotates = [(index + 1) % NOPE_PERIOD > 0 for index in range(dense.n_layers)]
        temperature = replace(
            TEMPERATURE,
            scale=settings.number("attention.temperature_scale", TEMPERATURE.scale),
            length=settings.count("attention.temperature_length", TEMPERATURE.length),
        )
        cfg = replace(
            sparse, router=Router(sigmoid=True, normalize=False), qk_norm=sparse.n_experts != MAVERICK_EXPERTS
        )
        return cfg.with_layers(
            ffn_width=[layer.ffn_width for layer in layers],
            n_experts=[layer.n_experts for layer in layers],
            rope=[layer.rope if turns else nope(rope) for layer, turns in zip(layers, rotates, strict=True)],
            temperature=[None if turns else temperature for turns in rotates],
        )

    @classmethod
    def cache_specs(cls, config: Any, type_k: str = "f16", type_v: str = "f16") -> list[LayerSpecs]:
        return [
            CacheSpec(cfg.n_kv_heads, cfg.head_dim, type_k, type_v, cfg.window, chunked=cfg.window > 0)
            for cfg in config.layers
        ]

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        x = x + attention(ops, cfg, w, ops.rms_norm(x, w.attn_norm, cfg.norm_eps), batch, cache)
        normed = ops.rms_norm(x, w.ffn_norm, cfg.norm_eps)
        if w.moe:
            return x + (moe_weighted_before(ops, cfg, w.moe, normed) + gated_ffn(ops, w.ffn, normed))
        return x + gated_ffn(ops, w.ffn, normed)

    def load_layer(self, weights: Weights, index: int) -> Llama4Weights:
        return Llama4Weights(self.config.layers[index], weights)
