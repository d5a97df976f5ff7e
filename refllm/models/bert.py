"""BERT, an encoder: it turns a text into an embedding. Counterpart: `src/models/bert.cpp`.

It has GPT-2's parts, but attention is bidirectional, and it is post-norm: a LayerNorm follows each residual
sum. It has no LM head. Its GELU is the exact one, where llama.cpp uses the tanh form.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from refllm.backends import Batch, LayerCache, Ops
from refllm.backends.ops import Matrix, Tensor
from refllm.errors import InvalidInputError
from refllm.files import ModelFile
from refllm.models.blocks import Projections
from refllm.models.config import LAYER_NORM_EPS, Config
from refllm.models.encoder import EncoderModel
from refllm.models.gpt2 import BlockWeights, attention, feed_forward, learned_positions
from refllm.models.pooling import has_rank_head
from refllm.models.weights import Weights, layer_norm


@dataclass(frozen=True)
class BertConfig(Config):
    separator: int | None = None  # the token that ends a pair's first text, if the model reads pairs


def token_types(cfg: BertConfig, batch: Batch) -> np.ndarray:
    """Token type (segment) ids: 0, or in a reranker's pair 1 for all that follows the first [SEP]."""
    if batch.causal or any(span.start for span in batch.spans):
        raise InvalidInputError("this model needs each text whole, in a batch that is not causal")
    if cfg.separator is None or batch.tokens is None:
        return np.zeros(batch.size, np.int32)
    is_separator = batch.tokens == cfg.separator
    n_before = np.cumsum(is_separator) - is_separator
    first_rows = np.arange(batch.size) - batch.indices  # of each token's own text
    return (n_before > n_before[first_rows]).astype(np.int32)


def load_token_types(cfg: Config, weights: Weights) -> Matrix:
    if cfg.n_token_types == 1:
        return weights.row("token_types", cfg.width)
    return weights.matrix("token_types", cfg.n_token_types, cfg.width)


class BertModel(EncoderModel):
    config: BertConfig

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = BertConfig.read(file, eps_key=LAYER_NORM_EPS, causal=False)
        n_types = file.get("tokenizer.ggml.token_type_count", int, 2)
        reads_pairs = n_types > 1 and has_rank_head(file)
        separator = file.get("tokenizer.ggml.seperator_token_id", int, 102) if reads_pairs else None
        return replace(cfg, max_positions=cfg.n_ctx_train, n_token_types=n_types, separator=separator)

    def embed(self, ops: Ops, batch: Batch) -> Tensor:
        x = ops.embed(self.token_embd, batch)
        x = x + ops.look_up(self.token_types, batch, partial(token_types, self.config))
        x = x + ops.look_up(self.position_embd, batch, partial(learned_positions, self.config))
        return layer_norm(ops, x, self.token_embd_norm, self.config.norm_eps)

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        x = layer_norm(ops, x + attention(ops, cfg, w, x, batch, cache), w.attn_norm, cfg.norm_eps)
        return layer_norm(ops, x + feed_forward(ops, w, x, "gelu_erf"), w.ffn_norm, cfg.norm_eps)

    def final_hidden(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        return ops.select(x, batch)

    def load_input(self, weights: Weights) -> None:
        cfg = self.config
        self.token_embd = weights.matrix("token_embd", cfg.n_vocab, cfg.width)
        self.token_types = load_token_types(cfg, weights)
        self.position_embd = weights.matrix("position_embd", cfg.n_ctx_train, cfg.width)
        self.token_embd_norm = weights.layer_norm("token_embd_norm", cfg.width)

    def load_layer(self, weights: Weights, index: int) -> Projections:
        return BlockWeights(self.config.layers[index], weights, "attn_output_norm", "layer_output_norm")

    def load_output(self, weights: Weights) -> None:
        """The last layer's output is the result."""
