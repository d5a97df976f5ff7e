"""Multi-token prediction (MTP): one more layer, after the model's last, that predicts a token further ahead.

Its input is a token's embedding beside the hidden state that predicted that token, and its output is the
hidden state for the next one. So, fed its own output, it drafts any number of tokens at the cost of one layer
and the output matrix each. The layer is like the model's last with attention, and has a KV cache of its own.
Counterpart: `graph_mtp` in llama.cpp's `src/models/{qwen35,glm4-moe,deepseek2}.cpp`.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from refllm.backends import Batch, Ops
from refllm.backends.cache_interface import LayerSpecs
from refllm.backends.ops import Tensor
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.model import Model
from refllm.models.rotations import read_rotations
from refllm.models.settings import Settings
from refllm.models.weights import Weights, linear
from refllm.quant import dequantize

MTP_ARCHITECTURES = ("deepseek2", "glm4moe", "qwen35", "qwen35moe", "qwen3next")
_HOST = Ops()  # the norms of the input are in NumPy, as the hidden states are kept on the host


class MtpModel(Model):
    """It borrows the layer's forward pass from the target, and any table or norm that the block lacks."""

    def __init__(self, file: ModelFile, target: Sequence[Any]) -> None:
        """`target` is the model that it drafts for, as ranges of layers. It runs where the last one does."""
        self._target = target
        self._prefix = _block_prefix(file)
        config = target[-1].config
        index = max((i for i, cfg in enumerate(config.layers) if not cfg.state), default=None)
        if index is None:
            raise ModelFileError(f"{file.path} has no layer with attention for its MTP block to resemble")
        tensors = {name: tensor for name, tensor in file.tensors.items() if name.startswith(self._prefix)}
        weights = Weights(tensors, target[-1].weights.backend, read_rotations(file))
        super().__init__(config, weights, range(index, index + 1))
        self.weights.refuse_unused()

    def target_hidden(self, last_layer_output: np.ndarray) -> np.ndarray:
        """The hidden states from which the target's logits come. [T, D] -> [T, D]"""
        return _HOST.rms_norm(last_layer_output, self._target_norm, self.config.norm_eps)

    def block_input(self, embeddings: np.ndarray, hidden: np.ndarray) -> np.ndarray:
        """From tokens' embeddings, and the hidden state before each. [T, D] and [T, D] -> [T, 2 * D]"""
        eps = self.config.norm_eps
        return np.hstack(
            [_HOST.rms_norm(embeddings, self.enorm, eps), _HOST.rms_norm(hidden, self.hnorm, eps)]
        )

    def forward(self, ops: Ops, batch: Batch, cache: Any, *_: Any, **options: Any) -> Tensor:
        """From `block_input` to the next hidden states. [T, 2 * D] -> [outputs, D]"""
        index = self.layer_range.start
        x = linear(ops, ops.given(batch, 2 * self.config.width), self.eh_proj)
        return self.final_hidden(ops, self.layer(ops, index, x, batch, cache[index]), batch)

    def embed(self, ops: Ops, batch: Batch) -> Tensor:
        """For the backend of `embedder`."""
        return ops.embed(self.token_embd, batch) if self.embedder is self else self.embedder.embed(ops, batch)

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: Any) -> Tensor:
        block = copy.copy(self._target[-1])
        block.layers = self.layers
        return block.layer(ops, index, x, batch, cache)

    def final_hidden(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        return ops.rms_norm(ops.select(x, batch), self.output_norm, self.config.norm_eps)

    def head(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        """Here x is what `forward` gave, so it is already normalized."""
        return linear(ops, x, self.output)

    def cache_specs(  # type: ignore[override]
        self, config: Config, type_k: str = "f16", type_v: str = "f16"
    ) -> Sequence[LayerSpecs]:
        return self._target[-1].cache_specs(config, type_k, type_v)

    def load(self, weights: Weights) -> None:
        block = weights.under(self._prefix)
        self.load_input(block.under("nextn."))
        self.layers = {index: self.load_layer(block, index) for index in self.layer_range}
        self.load_output(block.under("nextn."))

    def load_input(self, weights: Weights) -> None:
        V, D = self.config.n_vocab, self.config.width
        self.embedder: Model = self._target[0]
        if weights.has("embed_tokens"):
            self.token_embd = weights.matrix("embed_tokens", V, D)
            self.embedder = self
        self._target_norm = dequantize(self._target[-1].weights.tensors["output_norm.weight"])
        self.enorm = dequantize(weights.packed("enorm.weight", (D,)))
        self.hnorm = dequantize(weights.packed("hnorm.weight", (D,)))
        self.eh_proj = weights.linear("eh_proj", D, 2 * D)

    def load_layer(self, weights: Weights, index: int) -> Any:
        return self._target[-1].load_layer(weights, index)

    def load_output(self, weights: Weights) -> None:
        V, D = self.config.n_vocab, self.config.width
        self.output_norm = self._target[-1].output_norm
        if weights.has("shared_head_norm"):
            self.output_norm = weights.vector("shared_head_norm", D)
        self.output = self._target[-1].output
        if weights.has("shared_head_head"):
            self.output = weights.linear("shared_head_head", V, D)


def is_mtp_alone(file: ModelFile) -> bool:
    """Some models are published without their MTP block, and the block as a file of its own."""
    return Settings(file).has("nextn_predict_layers") and "blk.0.attn_norm.weight" not in file.tensors


def _block_prefix(file: ModelFile) -> str:
    settings = Settings(file)
    if (architecture := file.get("general.architecture", str)) not in MTP_ARCHITECTURES:
        raise UnsupportedError(
            f"{file.path} has the architecture {architecture}; MTP drafts for {', '.join(MTP_ARCHITECTURES)}"
        )
    n_blocks = settings.count("nextn_predict_layers", 0, at_least=0)
    if n_blocks > 1:
        raise UnsupportedError(
            f"{file.path} has {n_blocks} MTP blocks; refllm drafts with files that have one"
        )
    prefix = f"blk.{settings.count('block_count') - 1}."
    if not n_blocks or prefix + "nextn.eh_proj.weight" not in file.tensors:
        raise ModelFileError(f"{file.path} has no MTP block; if that is a file of its own, give it with -md")
    return prefix
