"""How an architecture describes its conversion: some metadata, and where each GGUF tensor comes from."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from refllm.quant import PackedTensor

TensorShape = tuple[int, ...]
Transform = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Weight:
    """One GGUF tensor: the concatenation of its sources, each read as float32 and put through `transform`."""

    name: str
    shape: TensorShape
    sources: Mapping[str, TensorShape]  # by their names in the checkpoint
    transform: Transform | None = None
    required: bool = True
    format: str | None = None  # overrides the file's type for this tensor
    repack: Callable[..., Iterator[PackedTensor]] | None = None  # for sources that are already quantized
    alternatives: tuple["Weight", ...] = ()  # the same tensor, from checkpoints with another layout

    def within(self, prefix: str, source_prefix: str) -> "Weight":
        sources = {source_prefix + name: shape for name, shape in self.sources.items()}
        alternatives = tuple(other.within(prefix, source_prefix) for other in self.alternatives)
        return replace(self, name=prefix + self.name, sources=sources, alternatives=alternatives)


def module(
    name: str, source: str, shape: TensorShape, transform: Transform | None = None, **options: Any
) -> list[Weight]:
    """A `.weight`, and its `.bias` if the checkpoint has one. A bias has a value per row."""
    return [
        Weight(f"{name}.weight", shape, {f"{source}.weight": shape}, transform, **options),
        Weight(f"{name}.bias", shape[:1], {f"{source}.bias": shape[:1]}, transform, required=False),
    ]


def stack_layers(
    n_layers: int, layer: Callable[[int], list[Weight]], source_prefix: str, prefix: str = "blk"
) -> Iterator[Weight]:
    for index in range(n_layers):
        for weight in layer(index):
            yield weight.within(f"{prefix}.{index}.", f"{source_prefix}.{index}.")


@dataclass(frozen=True)
class ConversionPlan:
    architecture: str
    hyperparameters: dict[str, Any]  # GGUF keys, without the architecture's name in front
    weights: Iterable[Weight]
    computed: dict[str, np.ndarray] = field(default_factory=dict)  # float32 tensors made from the config
    ignored: str = "^$"  # a pattern for the names of tensors that this file does not need
    renames: Mapping[str, str] = field(default_factory=dict)  # patterns for other spellings of the sources
    metadata: dict[str, Any] = field(default_factory=dict)  # keys outside the architecture's name
