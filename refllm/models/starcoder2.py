"""StarCoder2 and Phi-2: GPT-2's LayerNorm, biases and GELU FFN, with NeoX RoPE for positions.

Phi-2 has a parallel block: attention and the FFN read the same norm, and both are added at once. Its RoPE is
partial. Counterparts: `src/models/{starcoder2,phi2}.cpp`.
"""

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.files import ModelFile
from refllm.models.blocks import rope_attention
from refllm.models.config import LAYER_NORM_EPS, Config
from refllm.models.gpt2 import BlockWeights, Gpt2Model, feed_forward
from refllm.models.weights import Weights, layer_norm


class StarCoder2Model(Gpt2Model):
    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        return Config.read(file, neox=True, eps_key=LAYER_NORM_EPS)

    def embed(self, ops: Ops, batch: Batch) -> Tensor:
        return ops.embed(self.token_embd, batch)

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        x = x + rope_attention(ops, cfg, w, layer_norm(ops, x, w.attn_norm, cfg.norm_eps), batch, cache)
        return x + feed_forward(ops, w, layer_norm(ops, x, w.ffn_norm, cfg.norm_eps), "gelu")

    def load_input(self, weights: Weights) -> None:
        self.token_embd = weights.matrix("token_embd", self.config.n_vocab, self.config.width)


class Phi2Model(StarCoder2Model):
    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        normed = layer_norm(ops, x, w.attn_norm, cfg.norm_eps)
        return x + rope_attention(ops, cfg, w, normed, batch, cache) + feed_forward(ops, w, normed, "gelu")

    def load_layer(self, weights: Weights, index: int) -> BlockWeights:
        return BlockWeights(self.config.layers[index], weights, attn_norm="attn_norm", ffn_norm="attn_norm")
