"""Gemma 4: Gemma 3's sandwich norms and sliding windows, with wider heads in the full layers.

Q, K and V all have an RMSNorm, scores are not scaled, and a layer without `attn_v` takes its values from the
key projection. E2B and E4B add two things. With KV sharing, the last layers compute only queries, and attend
to an earlier layer's cache. With per-layer embeddings (PLE), each layer gets a small input of its own, of
width P, for each token. In 26B-A4B, routed experts work beside the dense FFN.
Counterpart: `src/models/gemma4.cpp`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.cache_interface import CacheOf, LayerSpecs
from refllm.backends.ops import Tensor
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import ModelFile
from refllm.models.blocks import GatedFfnWeights, gated_ffn, unit_weight
from refllm.models.config import Config
from refllm.models.experts import ExpertWeights, expert_outputs
from refllm.models.gemma3 import Gemma3Model
from refllm.models.rope import unscaled_rope
from refllm.models.settings import Settings
from refllm.models.weights import Weights, linear


@dataclass(frozen=True)
class Gemma4Config(Config):
    ple_width: int = 0  # P
    expert_width: int = 0  # the F of the routed experts
    kv_source: int | None = None  # the layer whose KV cache this one reads, if it has none of its own


class RoutedWeights(ExpertWeights):
    def __init__(self, cfg: Gemma4Config, weights: Weights) -> None:
        D = cfg.width
        super().__init__(replace(cfg, ffn_width=cfg.expert_width), weights)
        self.router_norm = weights.vector("ffn_gate_inp", D, ".scale")
        self.ffn_gate_inp = weights.matrix("ffn_gate_inp", cfg.n_experts, D)
        self.pre_ffw_norm_2 = weights.vector("pre_ffw_norm_2", D)
        self.post_ffw_norm_1 = weights.vector("post_ffw_norm_1", D)
        self.post_ffw_norm_2 = weights.vector("post_ffw_norm_2", D)


class Gemma4Weights(GatedFfnWeights):
    def __init__(self, cfg: Gemma4Config, weights: Weights) -> None:
        D, Dh, P = cfg.width, cfg.head_dim, cfg.ple_width
        q_width, kv_width = cfg.n_heads * Dh, cfg.n_kv_heads * Dh
        super().__init__(weights, D, cfg.ffn_width)
        weights.unfuse("attn_qkv", attn_q=q_width, attn_k=kv_width, attn_v=kv_width)
        self.attn_norm = weights.vector("attn_norm", D)
        self.attn_q = weights.linear("attn_q", q_width, D)
        self.attn_q_norm = weights.vector("attn_q_norm", Dh)
        if cfg.kv_source is None:
            self.attn_k = weights.linear("attn_k", kv_width, D)
            self.attn_k_norm = weights.vector("attn_k_norm", Dh)
            self.attn_v = weights.linear("attn_v", kv_width, D) if weights.has("attn_v") else None
            self.attn_v_norm = unit_weight(weights, Dh)
        else:  # some files keep these, though the model never uses them
            weights.skip(attn_k=(kv_width, D), attn_v=(kv_width, D), attn_k_norm=(Dh,))
        self.attn_output = weights.linear("attn_output", D, q_width)
        self.post_attention_norm = weights.vector("post_attention_norm", D)
        self.ffn_norm = weights.vector("ffn_norm", D)
        self.routed = RoutedWeights(cfg, weights) if cfg.n_experts else None
        self.post_ffw_norm = weights.vector("post_ffw_norm", D)
        if P:
            self.inp_gate = weights.linear("inp_gate", P, D)
            self.proj = weights.linear("proj", D, P)
            self.post_norm = weights.vector("post_norm", D)
        self.layer_output_scale = weights.scalar("layer_output_scale", ".weight")


def attention(
    ops: Ops, cfg: Gemma4Config, w: Gemma4Weights, x: Tensor, batch: Batch, cache: LayerCache
) -> Tensor:
    """[T, D] -> [T, D]"""
    q = linear(ops, x, w.attn_q).reshape(-1, cfg.n_heads, cfg.head_dim)
    q = ops.rope(ops.rms_norm(q, w.attn_q_norm, cfg.norm_eps), batch, cfg.rope)
    if cfg.kv_source is None:
        k = linear(ops, x, w.attn_k).reshape(-1, cfg.n_kv_heads, cfg.head_dim)
        v = linear(ops, x, w.attn_v).reshape(-1, cfg.n_kv_heads, cfg.head_dim) if w.attn_v else k
        k = ops.rope(ops.rms_norm(k, w.attn_k_norm, cfg.norm_eps), batch, cfg.rope)
        ops.store(cache, k, ops.rms_norm(v, w.attn_v_norm, cfg.norm_eps), batch)
    heads = ops.attend(q, cache, batch, cfg.attention_scale)
    return linear(ops, heads.reshape(-1, cfg.n_heads * cfg.head_dim), w.attn_output)


def with_routed_experts(ops: Ops, cfg: Gemma4Config, w: RoutedWeights, x: Tensor, dense: Tensor) -> Tensor:
    """The dense FFN's result plus the experts', each normed. x is the residual stream. -> [T, D]"""
    router_input = ops.scale(ops.rms_norm(x, w.router_norm, cfg.norm_eps), cfg.width**-0.5)
    routing = ops.route(ops.matmul(router_input, w.ffn_gate_inp), cfg.n_experts_used)
    normed = ops.rms_norm(x, w.pre_ffw_norm_2, cfg.norm_eps)
    routed = ops.mix(expert_outputs(ops, cfg, w, normed, routing, "gelu"), routing)
    dense = ops.rms_norm(dense, w.post_ffw_norm_1, cfg.norm_eps)
    return dense + ops.rms_norm(routed, w.post_ffw_norm_2, cfg.norm_eps)


def _token_ids(batch: Batch) -> np.ndarray:
    """Given embeddings count as token 0, the padding."""
    return np.zeros(batch.size, np.int32) if batch.tokens is None else batch.tokens


class Gemma4Model(Gemma3Model):
    config: Gemma4Config
    ignored_keys = ("expert_used_count", "expert_feed_forward_length")  # 0 in some files without experts

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = Gemma4Config.read(file, neox=True)
        settings = Settings(file)
        if settings.get("expert_count", int, 0):
            sparse = cfg.with_experts(file).layers
            cfg = cfg.with_layers(
                n_experts=[layer.n_experts for layer in sparse],
                n_experts_used=[layer.n_experts_used for layer in sparse],
                expert_width=[layer.ffn_width for layer in sparse],
            )
        sliding_dim = settings.count("attention.key_length_swa", at_most=4096)
        if settings.count("attention.value_length_swa") != sliding_dim:
            raise UnsupportedError("keys and values of different widths are not supported")
        n_rotated = settings.count("rope.dimension_count_swa", sliding_dim, at_most=sliding_dim)
        base = settings.number("rope.freq_base_swa", 10000.0)
        cfg = replace(
            cfg.with_window(file, 6, unscaled_rope(n_rotated, base, neox=True)),
            attention_scale=1.0,
            logit_cap=settings.number("final_logit_softcapping", 30.0),
            ple_width=settings.count("embedding_length_per_layer_input", at_least=0),
        )
        cfg = cfg.with_layers(head_dim=[sliding_dim if each.window else cfg.head_dim for each in cfg.layers])
        return cfg.with_layers(kv_source=_kv_sources(cfg, settings))

    @classmethod
    def cache_specs(cls, config: Any, type_k: str = "f16", type_v: str = "f16") -> list[LayerSpecs]:
        own = super().cache_specs(config, type_k, type_v)
        return [
            own[i] if cfg.kv_source is None else CacheOf(cfg.kv_source) for i, cfg in enumerate(config.layers)
        ]

    def forward(
        self,
        ops: Ops,
        batch: Batch,
        cache: Sequence[Any] | Mapping[int, Any],
        layers: range | None = None,
        **options: Any,
    ) -> Tensor:
        """Hands every layer the per-layer embeddings along with its cache.

        A range of layers that ends early passes those of the later layers on, after the residual stream.
        """
        layers = self.layer_range if layers is None else layers
        cfg = self.config
        ple = None
        if cfg.ple_width and layers:
            ple = (
                self._given(ops, batch, layers.start)[1]
                if layers.start
                else self.per_layer_embeddings(ops, batch)
            )
        x = super().forward(ops, batch, {index: (cache[index], ple) for index in layers}, layers, **options)
        if ple is None or layers.stop == cfg.n_layers:
            return x
        return ops.concat(x, ops.columns(ple, len(layers) * cfg.ple_width, ple.shape[1]))

    def layer_input(self, ops: Ops, batch: Batch, index: int) -> Tensor:
        if self.config.ple_width and 0 < index < self.config.n_layers:
            return self._given(ops, batch, index)[0]
        return super().layer_input(ops, batch, index)

    def _given(self, ops: Ops, batch: Batch, index: int) -> tuple[Tensor, Tensor]:
        """The residual stream before this layer, and the per-layer embeddings from it on."""
        D = self.config.width
        width = D + (self.config.n_layers - index) * self.config.ple_width
        rows = ops.given(batch, width)
        return ops.columns(rows, 0, D), ops.columns(rows, D, width)

    def per_layer_embeddings(self, ops: Ops, batch: Batch) -> Tensor:
        """From a table, and from a projection of the token's embedding. -> [T, layers * P]"""
        cfg = self.config
        L, P = cfg.n_layers, cfg.ple_width
        projected = ops.scale(linear(ops, self.embed(ops, batch), self.per_layer_model_proj), cfg.width**-0.5)
        projected = ops.rms_norm(projected.reshape(-1, L, P), self.per_layer_proj_norm, cfg.norm_eps)
        looked_up = ops.scale(ops.look_up(self.per_layer_token_embd, batch, _token_ids), math.sqrt(P))
        return ops.scale(projected.reshape(-1, L * P) + looked_up, math.sqrt(0.5))

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: Any) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        kv_cache, ple = cache
        gathered = attention(ops, cfg, w, ops.rms_norm(x, w.attn_norm, cfg.norm_eps), batch, kv_cache)
        x = x + ops.rms_norm(gathered, w.post_attention_norm, cfg.norm_eps)
        transformed = gated_ffn(ops, w, ops.rms_norm(x, w.ffn_norm, cfg.norm_eps), "gelu")
        if w.routed:
            transformed = with_routed_experts(ops, cfg, w.routed, x, transformed)
        x = x + ops.rms_norm(transformed, w.post_ffw_norm, cfg.norm_eps)
        if P := cfg.ple_width:
            start = ple.shape[1] - (cfg.n_layers - index) * P  # it ends with the last layer's
            gated = ops.glu(linear(ops, x, w.inp_gate), ops.columns(ple, start, start + P), "gelu")
            x = x + ops.rms_norm(linear(ops, gated, w.proj), w.post_norm, cfg.norm_eps)
        return x if w.layer_output_scale is None else ops.scale(x, w.layer_output_scale)

    def load_input(self, weights: Weights) -> None:
        super().load_input(weights)
        cfg = self.config
        if width := cfg.n_layers * cfg.ple_width:
            self.per_layer_token_embd = weights.matrix("per_layer_token_embd", cfg.n_vocab, width)
            self.per_layer_model_proj = weights.linear("per_layer_model_proj", width, cfg.width)
            self.per_layer_proj_norm = weights.vector("per_layer_proj_norm", cfg.ple_width)

    def load_layer(self, weights: Weights, index: int) -> Any:
        return Gemma4Weights(self.config.layers[index], weights)


def _kv_sources(cfg: Config, settings: Settings) -> list[int | None]:
    """Of the layers with a cache, the last has full attention and the one before it a window."""
    n_shared = settings.count("attention.shared_kv_layers", 0, at_least=0, at_most=max(cfg.n_layers - 2, 0))
    n_own = cfg.n_layers - n_shared
    sources: list[int | None] = [None] * n_own
    for index, layer in enumerate(cfg.layers[n_own:], n_own):
        source = n_own - 2 if layer.window else n_own - 1
        if (layer.window, layer.n_kv_heads) != (cfg.layers[source].window, cfg.layers[source].n_kv_heads):
            raise ModelFileError(
                f"layer {index} cannot share the KV cache of layer {source}, which is unlike it"
            )
        sources.append(source)
    return sources
