"""BERT, an encoder: it turns a text into an embedding. Counterpart: `src/models/bert.cpp`.

It has GPT-2's parts, but attention is bidirectional, and it is post-norm: a LayerNorm follows each residual
sum. It has no LM head. Its GELU is the exact one, where llama.cpp uses the tanh form.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.errors import InvalidInputError, UnsupportedError
from refllm.files import ModelFile
from refllm.models.config import LAYER_NORM_EPS, Config
from refllm.models.gpt2 import BlockWeights, attention, feed_forward, learned_positions
from refllm.models.model import Model
from refllm.models.weights import Weights, layer_norm


def _token_types(batch: Batch) -> np.ndarray:
    """Token type (segment) ids tell the two texts of a pair apart. A single text has type 0 throughout."""
    if batch.causal or any(span.start for span in batch.spans):
        raise InvalidInputError("this model needs each text whole, in a batch that is not causal")
    return np.zeros(batch.size, np.int32)


class BertModel(Model):
    ignored_keys = ("classifier.output_labels",)  # without a classifier's tensors

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = Config.read(file, eps_key=LAYER_NORM_EPS, causal=False)
        n_types = file.get("tokenizer.ggml.token_type_count", int, 2)
        return replace(cfg, max_positions=cfg.n_ctx_train, n_token_types=n_types)

    def embed(self, ops: Ops, batch: Batch) -> Tensor:
        x = ops.embed(self.token_embd, batch) + ops.look_up(self.token_types, batch, _token_types)
        x = x + ops.look_up(self.position_embd, batch, partial(learned_positions, self.config))
        return layer_norm(ops, x, self.token_embd_norm, self.config.norm_eps)

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        x = layer_norm(ops, x + attention(ops, cfg, w, x, batch, cache), w.attn_norm, cfg.norm_eps)
        return layer_norm(ops, x + feed_forward(ops, w, x, "gelu_erf"), w.ffn_norm, cfg.norm_eps)

    def final_hidden(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        return ops.select(x, batch)

    def head(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        raise UnsupportedError("a bert model gives embeddings, and cannot generate or score text")

    def load_input(self, weights: Weights) -> None:
        cfg = self.config
        self.token_embd = weights.matrix("token_embd", cfg.n_vocab, cfg.width)
        self.token_types = weights.matrix("token_types", cfg.n_token_types, cfg.width)
        self.position_embd = weights.matrix("position_embd", cfg.n_ctx_train, cfg.width)
        self.token_embd_norm = weights.layer_norm("token_embd_norm", cfg.width)

    def load_layer(self, weights: Weights, index: int) -> BlockWeights:
        return BlockWeights(self.config.layers[index], weights, "attn_output_norm", "layer_output_norm")

    def load_output(self, weights: Weights) -> None:
        """The last layer's output is the result."""
