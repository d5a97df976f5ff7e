"""The tensors that an architecture asks for when it loads, so that no second list of them is needed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refllm.files import ModelFile
from refllm.models.loading import architecture_of
from refllm.models.rope import FREQUENCY_TENSORS
from refllm.models.weights import DryRunWeights
from refllm.quant import PackedTensor

TensorShapes = dict[str, tuple[int, ...]]


def tensor_shapes(file: ModelFile, optional: tuple[str, ...]) -> TensorShapes:
    """From the file's metadata alone. `optional` names the optional and fused tensors to include."""
    architecture = architecture_of(file)
    wanted = ShapeCollector(optional)
    config = architecture.read_config(file)
    architecture(config, wanted)
    factors = sorted(FREQUENCY_TENSORS.intersection(optional))
    return wanted.shapes | dict.fromkeys(factors, config.rope.frequencies.shape)


class ShapeCollector(DryRunWeights):
    """Notes the shape of each tensor that is asked for."""

    def __init__(self, optional: tuple[str, ...]) -> None:
        super().__init__({})
        self.optional = optional
        self.shapes: TensorShapes = {}
        self._fused: dict[str, tuple[str, int]] = {}

    def has(self, name: str, suffix: str = ".weight") -> bool:
        return name + suffix in self.optional

    def unfuse(self, fused: str, **rows: int) -> None:
        if self.has(fused):
            self._fused |= {self._prefix + part: (self._prefix + fused, sum(rows.values())) for part in rows}

    def gather(self, whole: str, n_rows: int, **rows: np.ndarray) -> None:
        self._fused |= {self._prefix + part: (self._prefix + whole, n_rows) for part in rows}

    def _load(self, name: str, shape: tuple[int, ...], load: Callable[[PackedTensor], Any]) -> None:
        stem, dot, suffix = (self._prefix + name).rpartition(".")
        stem, n_rows = self._fused.get(stem, (stem, shape[0]))
        self.shapes[stem + dot + suffix] = (n_rows, *shape[1:])
