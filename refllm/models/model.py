"""What every architecture has in common: a model is embed, layers, head."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refllm.backends import Batch, CacheSpec, Ops
from refllm.backends.cache_interface import LayerSpecs
from refllm.backends.ops import Tensor
from refllm.errors import InvalidInputError, UnsupportedError
from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.weights import Weights
from refllm.quant import PackedTensor


class Model(ABC):
    """The three `load_` methods fetch weights, stating the shape of each. The rest is the forward pass."""

    ignored_keys: tuple[str, ...] = ()  # in this architecture's files, and without effect in llama.cpp too

    def __init__(self, config: Config, weights: Weights, layers: range | None = None) -> None:
        self.config = config
        self.weights = weights
        self.layer_range = _within(layers, range(config.n_layers))
        self.load(weights)

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        return Config.read(file)

    @classmethod
    def cache_specs(cls, config: Config, type_k: str = "f16", type_v: str = "f16") -> Sequence[LayerSpecs]:
        """What each layer keeps between steps: a spec, `CacheOf` an earlier layer, several, or None."""
        return [
            cfg.state
            or CacheSpec(cfg.n_kv_heads, cfg.head_dim, type_k, type_v, cfg.window, value_dim=cfg.value_dim)
            for cfg in config.layers
        ]

    @abstractmethod
    def load_input(self, weights: Weights) -> None:
        """What `embed` needs."""

    @abstractmethod
    def load_layer(self, weights: Weights, index: int) -> Any:
        """What `layer` needs. It is kept as `self.layers[index]`."""

    @abstractmethod
    def load_output(self, weights: Weights) -> None:
        """What `final_hidden` and `head` need."""

    @abstractmethod
    def embed(self, ops: Ops, batch: Batch) -> Tensor:
        """Token ids to vectors. -> [T, D]"""

    @abstractmethod
    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: Any) -> Tensor:
        """`cache` is what `cache_specs` asked for, usually the layer's KV cache. [T, D] -> [T, D]"""

    @abstractmethod
    def final_hidden(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        """The wanted rows of the last layer's output, normalized. [T, D] -> [outputs, D]"""

    @abstractmethod
    def head(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        """The LM head: logits for the token that follows each wanted row. [T, D] -> [outputs, V]"""

    def forward(
        self,
        ops: Ops,
        batch: Batch,
        cache: Sequence[Any] | Mapping[int, Any],
        layers: range | None = None,
        *,
        taps: Mapping[int, np.ndarray] | None = None,
        hidden: bool = False,
        deepstack: int = 0,
    ) -> Tensor:
        """Logits, or with `hidden` the final hidden states. `cache` is indexed by layer.

        A range of layers that starts after layer 0 takes its input from the batch's embeddings, and one that
        ends early returns its output [T, D]. `taps[i]` is an array that receives the input of layer i.
        With `deepstack`, each embedding has that many more beside it, to add after the first layers.
        """
        layers, taps = _within(layers, self.layer_range), taps or {}
        x, *additions = self._inputs(ops, batch, layers, deepstack)
        for index in layers:
            if index in taps:
                ops.export(x, taps[index])
            x = self.layer(ops, index, x, batch, cache[index])
            if index < len(additions):
                x = x + additions[index]
            if index in self._directions:  # a control vector: a table of one row, added to every token
                x = x + ops.look_up(self._directions[index], batch, _first_row)
        if layers.stop in taps:
            ops.export(x, taps[layers.stop])
        if layers.stop < self.config.n_layers:
            return x
        return self.final_hidden(ops, x, batch) if hidden else self.head(ops, x, batch)

    def layer_input(self, ops: Ops, batch: Batch, index: int) -> Tensor:
        """The residual stream for a pass that starts at this layer. -> [T, D]"""
        return self.embed(ops, batch) if index == 0 else ops.given(batch, self.config.width)

    def _inputs(self, ops: Ops, batch: Batch, layers: range, deepstack: int) -> list[Tensor]:
        D = self.config.width
        if not deepstack:
            return [self.layer_input(ops, batch, layers.start)]
        if layers.start or layers.stop < deepstack:
            raise UnsupportedError(f"for images, this model's first {deepstack} layers must be on one device")
        given = ops.given(batch, (1 + deepstack) * D)
        return [ops.columns(given, i * D, (i + 1) * D) for i in range(1 + deepstack)]

    def load(self, weights: Weights) -> None:
        if self.layer_range.start == 0:
            self.load_input(weights)
        self.layers = {index: self.load_layer(weights.layer(index), index) for index in self.layer_range}
        self._directions = {i: weights.backend.load_matrix(row) for i, row in weights.directions.items()}
        if self.layer_range.stop == self.config.n_layers:
            self.load_output(weights)

    def replace_tensor(self, name: str, tensor: PackedTensor) -> None:
        """Use another tensor of the same shape from now on. Programs recorded earlier keep the old one."""
        self.weights.replace(name, tensor)
        self.load(self.weights)


def _first_row(batch: Batch) -> np.ndarray:
    return np.zeros(batch.size, np.int32)


def _within(layers: range | None, available: range) -> range:
    if layers is None:
        return available
    if layers.step != 1 or not available.start <= layers.start <= layers.stop <= available.stop:
        raise InvalidInputError(f"{layers} is not a run of the layers in {available}")
    return layers
