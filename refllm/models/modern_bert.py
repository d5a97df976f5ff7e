"""ModernBERT: an encoder of llama's parts. Counterpart: `src/models/modern-bert.cpp`.

It is pre-norm, with RoPE, GeGLU and no biases, though its norms are LayerNorms. Two layers in three have a
sliding window that reaches as far forward as back, and a RoPE base of their own.
"""

from dataclasses import dataclass, replace

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.errors import UnsupportedError
from refllm.files import ModelFile
from refllm.models.blocks import GatedFfnWeights, Projections, rope_attention
from refllm.models.cohere import norm_without_bias
from refllm.models.config import LAYER_NORM_EPS, Config
from refllm.models.encoder import EncoderModel, with_symmetric_window
from refllm.models.settings import Settings
from refllm.models.weights import Weights, layer_norm, linear

ACTIVATIONS = {
    "gelu": "gelu_erf",
    "gelu_pytorch_tanh": "gelu",
    "gelu_new": "gelu",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True)
class ModernBertConfig(Config):
    activation: str = "gelu_erf"


class ModernBertWeights(Projections):
    def __init__(self, cfg: Config, weights: Weights, has_norm: bool) -> None:
        super().__init__(cfg, weights)
        self.attn_norm = norm_without_bias(weights, "attn_norm", cfg.width) if has_norm else None
        self.ffn_norm = norm_without_bias(weights, "ffn_norm", cfg.width)
        weights.unfuse("ffn_up", ffn_gate=cfg.ffn_width, ffn_up=cfg.ffn_width)
        self.ffn = GatedFfnWeights(weights, cfg.width, cfg.ffn_width)


class ModernBertModel(EncoderModel):
    config: ModernBertConfig
    ignored_keys = ("rope.freq_base_swa", "attention.sliding_window_pattern")  # without a window

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        settings = Settings(file)
        if (name := settings.get("hidden_activation", str, "gelu")) not in ACTIVATIONS:
            raise UnsupportedError(f"{settings.prefix}hidden_activation = {name!r:.60} is not supported")
        cfg = ModernBertConfig.read(file, neox=True, eps_key=LAYER_NORM_EPS, causal=False)
        if settings.count("attention.sliding_window", 0, at_least=0):
            cfg = with_symmetric_window(cfg, file, period=3, full_layer_first=True)
        return replace(cfg, activation=ACTIVATIONS[name])

    def embed(self, ops: Ops, batch: Batch) -> Tensor:
        return layer_norm(ops, ops.embed(self.token_embd, batch), self.token_embd_norm, self.config.norm_eps)

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        normed = layer_norm(ops, x, w.attn_norm, cfg.norm_eps) if w.attn_norm else x
        x = x + rope_attention(ops, cfg, w, normed, batch, cache)
        normed = layer_norm(ops, x, w.ffn_norm, cfg.norm_eps)
        gate = ops.activate(linear(ops, normed, w.ffn.ffn_gate), cfg.activation)
        return x + linear(ops, ops.multiply(gate, linear(ops, normed, w.ffn.ffn_up)), w.ffn.ffn_down)

    def final_hidden(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        return layer_norm(ops, ops.select(x, batch), self.output_norm, self.config.norm_eps)

    def load_input(self, weights: Weights) -> None:
        self.token_embd = weights.matrix("token_embd", self.config.n_vocab, self.config.width)
        self.token_embd_norm = norm_without_bias(weights, "token_embd_norm", self.config.width)

    def load_layer(self, weights: Weights, index: int) -> ModernBertWeights:
        has_norm = index > 0 or weights.has("attn_norm")  # the first layer's input has just been normalized
        return ModernBertWeights(self.config.layers[index], weights, has_norm)

    def load_output(self, weights: Weights) -> None:
        self.output_norm = norm_without_bias(weights, "output_norm", self.config.width)
