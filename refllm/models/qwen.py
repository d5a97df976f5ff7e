"""Qwen2 and Qwen3, dense, MoE and VL, and Mellum: llama's blocks with other settings.

All pair RoPE's dimensions as GPT-NeoX does. Qwen2 has biases on Q, K and V, which `linear` finds by itself.
Qwen3, and so the small Bonsai models, have no biases but QK norm: an RMSNorm on each query and key head.
The VL models' text side has M-RoPE. Counterparts: llama.cpp's `src/models/qwen*.cpp` and `mellum.cpp`.
"""

from dataclasses import replace
from typing import TypeVar

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.backends.router import Router
from refllm.errors import UnsupportedError
from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.experts import (
    SOFTMAX_GATING,
    GatedSharedExpertWeights,
    MixtralModel,
    MixtralWeights,
    SharedExpertConfig,
    gated_shared_expert,
    moe,
)
from refllm.models.llama import LlamaModel, attention
from refllm.models.rope import unscaled_rope, with_sections
from refllm.models.settings import Settings
from refllm.models.weights import Weights

AnyConfig = TypeVar("AnyConfig", bound=SharedExpertConfig)


class Qwen2Model(LlamaModel):
    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        return Config.read(file, neox=True)


class Qwen3Model(LlamaModel):
    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        return replace(Config.read(file, neox=True), qk_norm=True)


class Qwen3MoeModel(MixtralModel):
    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        return Qwen3Model.read_config(file).with_experts(file)


class Qwen2VLModel(LlamaModel):
    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = Qwen2Model.read_config(file)
        return replace(cfg, rope=with_sections(cfg.rope, Settings(file), interleaved=False))


class Qwen3VLModel(LlamaModel):
    ignored_keys = ("n_deepstack_layers",)  # DeepStack adds to the first layers' output for images only

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = Qwen3Model.read_config(file)
        return replace(cfg, rope=with_sections(cfg.rope, Settings(file)))


class Qwen3VLMoeModel(MixtralModel):
    ignored_keys = Qwen3VLModel.ignored_keys

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        return Qwen3VLModel.read_config(file).with_experts(file)


class MellumModel(MixtralModel):
    """Qwen3's MoE with sliding-window attention, whose RoPE is never scaled, in three layers of four."""

    ignored_keys = ("rope.freq_base_swa",)  # if there is no window

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = Qwen3MoeModel.read_config(file)
        settings = Settings(file)
        for key, usual in (("expert_gating_func", SOFTMAX_GATING), ("expert_weights_norm", True)):
            if (value := settings.get(key, type(usual), usual)) != usual:
                raise UnsupportedError(f"{settings.prefix}{key} = {value} is not supported")
        if not settings.count("attention.sliding_window", 0, at_least=0):
            return cfg
        base = settings.number("rope.freq_base_swa", settings.number("rope.freq_base", 10000.0))
        return cfg.with_window(file, 4, unscaled_rope(cfg.head_dim, base, neox=True))


def with_shared_expert(cfg: AnyConfig, file: ModelFile) -> AnyConfig:
    """In files that do not state the experts' widths, they follow from the dense one."""
    settings = Settings(file)
    shared = settings.count("expert_shared_feed_forward_length", 0, at_least=0) or cfg.ffn_width
    routed = cfg.ffn_width // max(settings.counts("expert_used_count"))
    return replace(cfg, shared_ffn_width=shared, ffn_width=routed).with_experts(file)


class Qwen2MoeWeights(MixtralWeights):
    def __init__(self, cfg: SharedExpertConfig, weights: Weights) -> None:
        super().__init__(cfg, weights)
        self.shared = GatedSharedExpertWeights(cfg, weights)


class Qwen2MoeModel(LlamaModel):
    """It has a shared expert, and the weights of its top k are not normalized to a sum of one."""

    config: SharedExpertConfig

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = with_shared_expert(SharedExpertConfig.read(file, neox=True), file)
        return replace(cfg, router=Router(normalize=False))

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        x = x + attention(ops, cfg, w, ops.rms_norm(x, w.attn_norm, cfg.norm_eps), batch, cache)
        normed = ops.rms_norm(x, w.ffn_norm, cfg.norm_eps)
        return x + (moe(ops, cfg, w.moe, normed) + gated_shared_expert(ops, w.shared, normed))

    def load_layer(self, weights: Weights, index: int) -> Qwen2MoeWeights:
        return Qwen2MoeWeights(self.config.layers[index], weights)
