"""NVIDIA's Nemotron-H, Nemotron Nano 2 and Nemotron 3. Counterpart: `src/models/nemotron-h.cpp`.

A layer has just one branch: an FFN if it has an FFN width, attention if it has KV heads, and else Mamba-2.
Attention has no positional encoding (NoPE), since the recurrent layers know the order of the tokens.
The FFN is a squared ReLU with no gate. In `nemotron_h_moe` it is such experts, chosen by sigmoid scores,
plus a shared one; the routed experts may work in a latent space that is narrower than the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from refllm.backends import Batch, CacheSpec, LayerCache, Ops
from refllm.backends.cache_interface import LayerSpecs
from refllm.backends.ops import Tensor
from refllm.errors import ModelFileError
from refllm.files import ModelFile
from refllm.models.blocks import Projections, attend, project_qkv
from refllm.models.config import LAYER_NORM_EPS, RMS_NORM_EPS, Config
from refllm.models.experts import MoeWeights, SharedExpertConfig, choose_experts, expert_outputs, with_router
from refllm.models.llama import LlamaModel
from refllm.models.mamba2 import MambaWeights, mamba, with_mamba
from refllm.models.settings import Settings
from refllm.models.weights import Linear, Weights, linear


@dataclass(frozen=True)
class NemotronConfig(SharedExpertConfig):
    latent_width: int = 0


class Relu2Weights:
    def __init__(self, weights: Weights, width: int, ffn_width: int, suffix: str = "") -> None:
        self.ffn_up = weights.linear("ffn_up" + suffix, ffn_width, width)
        self.ffn_down = weights.linear("ffn_down" + suffix, width, ffn_width)


def relu2_ffn(ops: Ops, w: Relu2Weights, x: Tensor) -> Tensor:
    return linear(ops, ops.activate(linear(ops, x, w.ffn_up), "relu2"), w.ffn_down)


class LatentMoeWeights:
    def __init__(self, cfg: NemotronConfig, weights: Weights) -> None:
        self.moe = MoeWeights(cfg, weights, gated=False, width=cfg.latent_width)
        self.shared = Relu2Weights(weights, cfg.width, cfg.shared_ffn_width, "_shexp")
        self.ffn_latent_down: Linear | None = None
        self.ffn_latent_up: Linear | None = None
        if cfg.latent_width or weights.has("ffn_latent_down"):
            self.ffn_latent_down = weights.linear("ffn_latent_down", cfg.latent_width or cfg.width, cfg.width)
            self.ffn_latent_up = weights.linear("ffn_latent_up", cfg.width, cfg.latent_width or cfg.width)


def latent_moe(ops: Ops, cfg: Config, w: LatentMoeWeights, x: Tensor) -> Tensor:
    """The router and the shared expert see the whole of x. [T, D] -> [T, D]"""
    routing = choose_experts(ops, cfg, w.moe, x)
    latent = linear(ops, x, w.ffn_latent_down) if w.ffn_latent_down else x
    mixed = ops.mix(expert_outputs(ops, cfg, w.moe, latent, routing, "relu2"), routing)
    routed = linear(ops, mixed, w.ffn_latent_up) if w.ffn_latent_up else mixed
    return routed + relu2_ffn(ops, w.shared, x)


def nope_attention(
    ops: Ops, cfg: Config, w: Projections, x: Tensor, batch: Batch, cache: LayerCache
) -> Tensor:
    return linear(ops, attend(ops, cfg, *project_qkv(ops, cfg, w, x), batch, cache), w.attn_output)


class NemotronHWeights:
    def __init__(self, cfg: NemotronConfig, weights: Weights) -> None:
        self.attn_norm = weights.vector("attn_norm", cfg.width)  # whichever branch follows
        self.branch: Any
        if cfg.n_experts:
            self.branch = LatentMoeWeights(cfg, weights)
        elif cfg.ffn_width:
            self.branch = Relu2Weights(weights, cfg.width, cfg.ffn_width)
        else:
            self.branch = MambaWeights(cfg, weights) if cfg.state else Projections(cfg, weights)


class NemotronHModel(LlamaModel):
    config: NemotronConfig
    # The first if the other epsilon is there too; the shared experts are stored as one, of a stated width.
    ignored_keys = (LAYER_NORM_EPS, "expert_shared_count")

    @classmethod
    def read_config(cls, file: ModelFile) -> NemotronConfig:
        eps_key = RMS_NORM_EPS if Settings(file).has(RMS_NORM_EPS) else LAYER_NORM_EPS
        cfg = NemotronConfig.read(file, eps_key=eps_key, hybrid=True)
        recurrent = (i for i, layer in enumerate(cfg.layers) if not (layer.ffn_width or layer.n_kv_heads))
        cfg = with_mamba(cfg, file, frozenset(recurrent))
        return _with_experts(cfg, file) if Settings(file).get("expert_count", int, 0) else cfg

    @classmethod
    def cache_specs(cls, config: Config, type_k: str = "f16", type_v: str = "f16") -> Sequence[LayerSpecs]:
        return [
            None if cfg.ffn_width else cfg.state or CacheSpec(cfg.n_kv_heads, cfg.head_dim, type_k, type_v)
            for cfg in config.layers
        ]

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: Any) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        normed = ops.rms_norm(x, w.attn_norm, cfg.norm_eps)
        if cfg.n_experts:
            return x + latent_moe(ops, cfg, w.branch, normed)
        if cfg.ffn_width:
            return x + relu2_ffn(ops, w.branch, normed)
        return x + (mamba if cfg.state else nope_attention)(ops, cfg, w.branch, normed, batch, cache)

    def load_layer(self, weights: Weights, index: int) -> NemotronHWeights:
        return NemotronHWeights(self.config.layers[index], weights)


def _with_experts(cfg: NemotronConfig, file: ModelFile) -> NemotronConfig:
    """In the layers with an FFN. Pruned models have other numbers and widths in each, and 0 in the rest."""
    settings = Settings(file)
    most = settings.count("expert_count", at_most=2**16)
    n_used = settings.counts("expert_used_count", at_least=0, at_most=most)
    stated_widths = settings.counts("expert_feed_forward_length", [0] * cfg.n_layers, at_least=0)
    n_experts = [0] * cfg.n_layers
    widths = [0] * cfg.n_layers
    for index, layer in enumerate(cfg.layers):
        if not layer.ffn_width:
            continue
        router = file.directory.get(f"blk.{index}.ffn_gate_inp.weight")
        n_experts[index] = router.shape[0] if router else most
        if not 1 <= n_used[index] <= n_experts[index] <= most:
            raise ModelFileError(f"layer {index} cannot use {n_used[index]} of {n_experts[index]} experts")
        widths[index] = stated_widths[index] or max(1, layer.ffn_width // n_used[index])
    cfg = replace(
        cfg,
        shared_ffn_width=settings.count("expert_shared_feed_forward_length"),
        latent_width=settings.count("moe_latent_size", 0, at_least=0),
    ).with_layers(n_experts=n_experts, n_experts_used=n_used, ffn_width=widths)
    return with_router(cfg, file, sigmoid=True, normalize=False)
