"""How an architecture describes its conversion: some metadata, and where each GGUF tensor comes from."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from refllm.quant import PackedTensor

Shape = tuple[int, ...]
Transform = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Weight:
    """One GGUF tensor: its sources one after another, each in float32 and put through `transform`."""

    name: str
    shape: Shape
    sources: Mapping[str, Shape]  # by their names in the checkpoint
    transform: Transform | None = None
    required: bool = True
    format: str | None = None  # if it must not be the file's usual one
    repack: Callable[..., Iterator[PackedTensor]] | None = None  # or else: from sources that are bytes

    def within(self, prefix: str, source_prefix: str) -> "Weight":
        sources = {source_prefix + name: shape for name, shape in self.sources.items()}
        return replace(self, name=prefix + self.name, sources=sources)


def module(
    name: str, source: str, shape: Shape, transform: Transform | None = None, **options: Any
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
class Plan:
    architecture: str
    hyperparameters: dict[str, Any]  # GGUF keys, without the architecture's name in front
    weights: Iterable[Weight]
    computed: dict[str, np.ndarray] = field(default_factory=dict)  # float32 tensors made from the config
    ignored: str = "^$"  # a pattern for the names of tensors that this file does not need
    renames: Mapping[str, str] = field(default_factory=dict)  # patterns for other spellings of the sources
    metadata: dict[str, Any] = field(default_factory=dict)  # keys outside the architecture's name
