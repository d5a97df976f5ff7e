"""Mixture of experts (MoE): a layer has E FFNs, and a router picks the top k of them for each token.

So the model has the parameters of E and the cost of k. Mixtral is llama with this block. Later models add a
shared expert, an ordinary FFN that every token uses, and other rules for routing, which `backends/router.py`
defines. Counterpart: llama.cpp's `build_moe_ffn`.
"""

import operator
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeVar, cast

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.backends.router import Router
from refllm.errors import InvalidInputError, ModelFileError, UnsupportedError
from refllm.files import ModelFile
from refllm.models.blocks import GatedFfnWeights, gated_ffn
from refllm.models.config import Config
from refllm.models.llama import AttentionWeights, LlamaModel, attention
from refllm.models.settings import Settings
from refllm.models.weights import Weights, linear, linear_experts

SOFTMAX_GATING, SIGMOID_GATING = 1, 2  # GGUF's `expert_gating_func`


@dataclass(frozen=True)
class SharedExpertConfig(Config):
    shared_ffn_width: int = 0


AnyConfig = TypeVar("AnyConfig", bound=Config)
AnySharedConfig = TypeVar("AnySharedConfig", bound=SharedExpertConfig)


def with_router(cfg: AnyConfig, file: ModelFile, *, sigmoid: bool, normalize: bool) -> AnyConfig:
    """Add the file's routing to a config `with_experts`. The options hold where the file has no key."""
    settings = Settings(file)
    router = replace(
        _read_router(cfg, settings, sigmoid),
        normalize=settings.get("expert_weights_norm", bool, normalize),
        scale=settings.number("expert_weights_scale", 0.0) or 1.0,
    )
    return replace(cfg, router=router)


def with_normalized_router(cfg: AnyConfig, file: ModelFile) -> AnyConfig:
    """`with_router` for architectures whose experts' weights always sum to one."""
    return replace(cfg, router=_read_router(cfg, Settings(file), sigmoid=True))


def _read_router(cfg: Config, settings: Settings, sigmoid: bool) -> Router:
    gating = settings.get("expert_gating_func", int, 0) or (SIGMOID_GATING if sigmoid else SOFTMAX_GATING)
    if gating not in (SOFTMAX_GATING, SIGMOID_GATING):
        raise UnsupportedError(f"{settings.prefix}expert_gating_func = {gating} is not supported")
    n_groups = settings.count("expert_group_count", 0, at_least=0) or 1
    n_groups_used = settings.count("expert_group_used_count", 0, at_least=0)
    router = Router(
        sigmoid=gating == SIGMOID_GATING,
        n_groups=n_groups,
        n_groups_used=n_groups_used if n_groups > 1 else 1,
    )
    try:
        router.check(cfg.n_experts, cfg.n_experts_used)
    except InvalidInputError as error:
        raise ModelFileError(f"{settings.prefix}expert_group_count does not fit: {error}") from None
    return router


class ExpertWeights:
    """Experts that are not `gated` have no gate matrix. They may work in a `width` other than the model's."""

    def __init__(self, cfg: Config, weights: Weights, gated: bool = True, width: int | None = None) -> None:
        E, D, F = cfg.n_experts, width or cfg.width, cfg.ffn_width
        self.ffn_gate_up_exps = None
        if gated and weights.has("ffn_gate_up_exps"):
            self.ffn_gate_up_exps = weights.experts("ffn_gate_up_exps", E, 2 * F, D)
        else:
            self.ffn_gate_exps = weights.experts("ffn_gate_exps", E, F, D) if gated else None
            self.ffn_up_exps = weights.experts("ffn_up_exps", E, F, D)
        self.ffn_down_exps = weights.experts("ffn_down_exps", E, D, F)


class MoeWeights(ExpertWeights):
    def __init__(self, cfg: Config, weights: Weights, gated: bool = True, width: int | None = None) -> None:
        self.ffn_gate_inp = weights.linear("ffn_gate_inp", cfg.n_experts, cfg.width)  # the MoE router
        self.exp_probs_b = None  # its selection bias
        if cfg.router and weights.has("exp_probs_b", ".bias"):
            self.exp_probs_b = weights.vector("exp_probs_b", cfg.n_experts, ".bias")
        super().__init__(cfg, weights, gated, width)


def moe(ops: Ops, cfg: Config, w: MoeWeights, x: Tensor, gating: str = "silu") -> Tensor:
    """Route each token to its top-k experts, and take the weighted sum of their outputs. [T, D] -> [T, D]"""
    routing = choose_experts(ops, cfg, w, x)
    return ops.mix(expert_outputs(ops, cfg, w, x, routing, gating), routing)


def moe_weighted_before(ops: Ops, cfg: Config, w: MoeWeights, x: Tensor) -> Tensor:
    """Llama 4's form, in which an expert's weight multiplies its input. [T, D] -> [T, D]"""
    k, D = cfg.n_experts_used, cfg.width
    routing = choose_experts(ops, cfg, w, x)
    weights = ops.columns(routing.reshape(-1, 2 * k), k, 2 * k).reshape(-1, k, 1)
    weighted = ops.multiply(x.reshape(-1, 1, D), weights)  # [T, k, D]
    outputs = expert_outputs(ops, cfg, w, weighted, routing, "silu").reshape(-1, k * D)
    return reduce(operator.add, (ops.columns(outputs, rank * D, (rank + 1) * D) for rank in range(k)))


def choose_experts(ops: Ops, cfg: Config, w: MoeWeights, x: Tensor) -> Tensor:
    """Each token's experts and their weights. [T, D] -> [T, 2, k]"""
    scores = linear(ops, x, w.ffn_gate_inp)  # [T, E]
    if cfg.router:
        return ops.route_by(scores, cfg.n_experts_used, cfg.router, w.exp_probs_b)
    return ops.route(scores, cfg.n_experts_used)


def expert_outputs(ops: Ops, cfg: Config, w: ExpertWeights, x: Tensor, routing: Tensor, kind: str) -> Tensor:
    """The FFN of each chosen expert. `kind` is its GLU, or without a gate its activation. -> [T, k, D]"""
    if w.ffn_gate_up_exps:
        both = linear_experts(ops, x, w.ffn_gate_up_exps, routing)
        F = both.shape[-1] // 2
        hidden = ops.glu(ops.columns(both, 0, F), ops.columns(both, F, 2 * F), kind)  # [T, k, F]
    elif w.ffn_gate_exps:
        gate = linear_experts(ops, x, w.ffn_gate_exps, routing)
        hidden = ops.glu(gate, linear_experts(ops, x, w.ffn_up_exps, routing), kind)
    else:
        hidden = ops.activate(linear_experts(ops, x, w.ffn_up_exps, routing), kind)
    return linear_experts(ops, hidden, w.ffn_down_exps, routing)


def with_leading_dense_layers(cfg: AnySharedConfig, file: ModelFile) -> AnySharedConfig:
    """DeepSeek's layout: a few dense layers, then MoE with shared experts, which are stored as one FFN."""
    settings = Settings(file)
    n_dense = settings.count("leading_dense_block_count", 0, at_least=0)
    sparse = cfg.with_experts(file)
    layers = [*cfg.layers[:n_dense], *sparse.layers[n_dense:]]
    n_shared = settings.count("expert_shared_count", 0, at_least=0)
    return replace(sparse, shared_ffn_width=n_shared * sparse.ffn_width).with_layers(
        ffn_width=[layer.ffn_width for layer in layers], n_experts=[layer.n_experts for layer in layers]
    )


class SparseFfnWeights:
    """Whichever FFN a layer `with_leading_dense_layers` has."""

    def __init__(self, cfg: SharedExpertConfig, weights: Weights) -> None:
        self.moe = MoeWeights(cfg, weights) if cfg.n_experts else None
        self.dense = None  # the FFN that every token uses
        if not cfg.n_experts:
            self.dense = GatedFfnWeights(weights, cfg.width, cfg.ffn_width)
        elif cfg.shared_ffn_width:
            self.dense = GatedFfnWeights(weights, cfg.width, cfg.shared_ffn_width, "_shexp")


def sparse_ffn(ops: Ops, cfg: Config, w: SparseFfnWeights, x: Tensor) -> Tensor:
    """The routed experts plus the shared one, or whichever of the two there is. [T, D] -> [T, D]"""
    if w.moe and w.dense:
        return moe(ops, cfg, w.moe, x) + gated_ffn(ops, w.dense, x)
    return gated_ffn(ops, w.dense, x) if w.dense else moe(ops, cfg, cast(MoeWeights, w.moe), x)


class GatedSharedExpertWeights(GatedFfnWeights):
    def __init__(self, cfg: SharedExpertConfig, weights: Weights) -> None:
        super().__init__(weights, cfg.width, cfg.shared_ffn_width, "_shexp")
        self.ffn_gate_inp_shexp = weights.row("ffn_gate_inp_shexp", cfg.width)


def gated_shared_expert(ops: Ops, w: GatedSharedExpertWeights, x: Tensor) -> Tensor:
    """Qwen's shared expert, scaled by one sigmoid gate for each token. [T, D] -> [T, D]"""
    gate = ops.activate(ops.matmul(x, w.ffn_gate_inp_shexp), "sigmoid")  # [T, 1]
    return ops.multiply(gated_ffn(ops, w, x), gate)


class MixtralWeights(AttentionWeights):
    def __init__(self, cfg: Config, weights: Weights, norm_name: str = "ffn_norm") -> None:
        super().__init__(cfg, weights)
        self.ffn_norm = weights.vector(norm_name, cfg.width)
        self.moe = MoeWeights(cfg, weights)


class MixtralModel(LlamaModel):
    gating = "silu"

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        return Config.read(file).with_experts(file)

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        x = x + attention(ops, cfg, w, ops.rms_norm(x, w.attn_norm, cfg.norm_eps), batch, cache)
        return x + moe(ops, cfg, w.moe, ops.rms_norm(x, w.ffn_norm, cfg.norm_eps), self.gating)

    def load_layer(self, weights: Weights, index: int) -> MixtralWeights:
        return MixtralWeights(self.config.layers[index], weights)
