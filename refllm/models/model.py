"""What every architecture has in common: a model is embed, layers, head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from refllm.backends import Batch, CacheSpec, LayerCache, Ops
from refllm.backends.ops import Tensor
from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.weights import Weights
from refllm.quant import PackedTensor


class Model(ABC):
    def __init__(self, config: Config, weights: Weights) -> None:
        self.config, self.weights = config, weights
        self.load(weights)
        weights.refuse_unused()

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        return Config.read(file)

    @classmethod
    def cache_specs(cls, config: Config, type_k: str = "f16", type_v: str = "f16") -> list[CacheSpec]:
        """What each layer keeps between steps."""
        return [CacheSpec(config.n_kv_heads, config.head_dim, type_k, type_v)] * config.n_layers

    @abstractmethod
    def load(self, weights: Weights) -> None:
        """Fetch every weight, stating the shape that it must have."""

    @abstractmethod
    def embed(self, ops: Ops, batch: Batch) -> Tensor:
        """Token ids to vectors. -> [T, D]"""

    @abstractmethod
    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        """[T, D] -> [T, D]"""

    @abstractmethod
    def final_hidden(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        """The wanted rows of the last layer's output, normalized. [T, D] -> [outputs, D]"""

    @abstractmethod
    def head(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        """Scores for the token that follows each wanted row. [T, D] -> [outputs, V]"""

    def forward(
        self, ops: Ops, batch: Batch, cache: Sequence[LayerCache], layers: range | None = None
    ) -> Tensor:
        """The whole model, or a range of its layers.

        A range that starts after layer 0 takes its input from the batch's embeddings, and one that ends
        early returns hidden states.
        """
        layers = range(self.config.n_layers) if layers is None else layers
        x = self.embed(ops, batch)
        for index in layers:
            x = self.layer(ops, index, x, batch, cache[index])
        return self.head(ops, x, batch) if layers.stop == self.config.n_layers else x

    def replace_tensor(self, name: str, tensor: PackedTensor) -> None:
        """Use another tensor of the same shape from now on. Programs recorded earlier keep the old one."""
        self.weights.replace(name, tensor)
        self.load(self.weights)
