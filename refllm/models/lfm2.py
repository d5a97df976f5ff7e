"""Liquid's LFM2: a hybrid of gated short convolutions and attention. Counterpart: `src/models/lfm2.cpp`.

A layer with no KV heads mixes tokens by a causal convolution of a few taps, so its recurrent state is just
its last inputs. The other layers have Qwen3's attention. In LFM2-MoE all FFNs but the first few are
experts, whose router has sigmoid scores and a selection bias.
"""

from dataclasses import replace
from typing import Any

from refllm.backends import Batch, Ops
from refllm.backends.ops import Tensor
from refllm.backends.state import LayerState, StateSpec
from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.experts import (
    SharedExpertConfig,
    SparseFfnWeights,
    sparse_ffn,
    with_leading_dense_layers,
    with_normalized_router,
)
from refllm.models.llama import AttentionWeights, LlamaModel, attention
from refllm.models.settings import Settings
from refllm.models.weights import Weights, linear


class ShortConvWeights:
    def __init__(self, cfg: Config, weights: Weights, taps: int) -> None:
        D = cfg.width
        self.attn_norm = weights.vector("attn_norm", D)
        self.in_proj = weights.linear("shortconv.in_proj", 3 * D, D)
        self.conv = weights.array("shortconv.conv.weight", (D, taps), transpose=True)
        self.out_proj = weights.linear("shortconv.out_proj", D, D)


class Lfm2Weights:
    def __init__(self, cfg: SharedExpertConfig, weights: Weights) -> None:
        self.mixer = (
            ShortConvWeights(cfg, weights, cfg.state.conv_taps)
            if cfg.state
            else AttentionWeights(cfg, weights)
        )
        self.ffn_norm = weights.vector("ffn_norm", cfg.width)
        self.ffn = SparseFfnWeights(cfg, weights)


def short_conv(
    ops: Ops, cfg: Config, w: ShortConvWeights, x: Tensor, batch: Batch, state: LayerState
) -> Tensor:
    """c * conv(b * u), where b, c and u are projections of x. [T, D] -> [T, D]"""
    projected = linear(ops, x, w.in_proj)
    b, c, u = (ops.columns(projected, third * cfg.width, (third + 1) * cfg.width) for third in range(3))
    convolved = ops.causal_conv(ops.multiply(b, u), w.conv, state, batch)
    return linear(ops, ops.multiply(c, convolved), w.out_proj)


class Lfm2Model(LlamaModel):
    config: SharedExpertConfig

    @classmethod
    def read_config(cls, file: ModelFile) -> SharedExpertConfig:
        cfg = SharedExpertConfig.read(file, neox=True, hybrid=True)
        settings = Settings(file)
        convolving = frozenset(index for index, layer in enumerate(cfg.layers) if not layer.n_kv_heads)
        taps = settings.count("shortconv.l_cache", at_least=2)
        return replace(
            cfg,
            qk_norm=True,
            state=StateSpec(n_heads=1, head_dim=1, conv_channels=cfg.width, conv_taps=taps),  # no delta rule
            recurrent_layers=convolving,
            window=settings.count("attention.sliding_window", 0, at_least=0),
            sliding_layers=frozenset(range(cfg.n_layers)) - convolving,
        )

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: Any) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        mixer = short_conv if cfg.state else attention
        x = x + mixer(ops, cfg, w.mixer, ops.rms_norm(x, w.mixer.attn_norm, cfg.norm_eps), batch, cache)
        return x + sparse_ffn(ops, cfg, w.ffn, ops.rms_norm(x, w.ffn_norm, cfg.norm_eps))

    def load_layer(self, weights: Weights, index: int) -> Lfm2Weights:
        return Lfm2Weights(self.config.layers[index], weights)

    def load_output(self, weights: Weights) -> None:
        self.output_norm = weights.vector("token_embd_norm", self.config.width)  # misnamed in GGUF
        self.output = weights.output(self.config.n_vocab, self.config.width)


class Lfm2MoeModel(Lfm2Model):
    @classmethod
    def read_config(cls, file: ModelFile) -> SharedExpertConfig:
        return with_normalized_router(with_leading_dense_layers(super().read_config(file), file), file)
