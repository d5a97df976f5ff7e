"""How an architecture describes its conversion: some metadata, and where each GGUF weight comes from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Weight:
    """One module. Its `.weight` is converted, and so is its `.bias` if the checkpoint has one."""

    name: str  # in GGUF
    source: str  # in the checkpoint
    shape: tuple[int, ...]  # of the weight; a bias has one value per row
    transform: Callable[[np.ndarray], np.ndarray] | None = None  # on float32, keeping the shape
    required: bool = True


@dataclass(frozen=True)
class Plan:
    architecture: str
    hyperparameters: dict[str, Any]  # GGUF keys, without the architecture's name in front
    weights: Iterable[Weight]
    computed: dict[str, np.ndarray] = field(default_factory=dict)  # float32 tensors made from the config
    ignored: tuple[str, ...] = ()  # endings of the names of buffers that are not weights
