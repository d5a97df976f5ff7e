"""One interface for all that a layer keeps between steps, be it a KV cache or recurrent state.

Either is a row of numbered slots. The engine hands slots out, copies them and saves them without knowing what
they hold. Counterparts: llama.cpp's `llama_memory_i`, vLLM's `KVCacheSpec`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from refllm.backends.batch import Batch


class CacheGroup(Enum):
    """The caches of one group use the same slot numbers, in every layer."""

    FULL = "a slot for each token"
    WINDOW = "a slot for each token that is still in the sliding window"
    STATE = "a slot for each sequence, and for each checkpoint"


class SlotArray(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class Spec(ABC):
    """Describes a cache, before any memory is taken."""

    window = 0  # the sliding window, if it has one

    @property
    @abstractmethod
    def group(self) -> CacheGroup: ...

    @property
    @abstractmethod
    def slot_arrays(self) -> list[SlotArray]:
        """The arrays in one slot."""

    @property
    def bytes_per_slot(self) -> int:
        return sum(np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in self.slot_arrays)

    @abstractmethod
    def create(self, backend: Any, n_slots: int) -> "Cache": ...


class Cache(ABC):
    spec: Any
    needs_commit = False  # whether kernels may touch a batch's slots only after `commit_for`

    def commit_for(self, batch: Batch) -> None:  # noqa: B027
        """Take the memory for the slots that a batch uses, on a system that must be asked for it."""

    @abstractmethod
    def read_slots(self, slots: np.ndarray) -> Sequence[np.ndarray]:
        """Exact copies of the spec's `slot_arrays`, each [slots, ...], whatever the backend's layout."""

    @abstractmethod
    def write_slots(self, slots: np.ndarray, arrays: Sequence[np.ndarray]) -> None: ...

    def copy_slots(self, source: np.ndarray, target: np.ndarray) -> None:
        self.write_slots(target, self.read_slots(source))


@dataclass(frozen=True)
class CacheOf:
    """Stands for the cache of an earlier layer: cross-layer KV sharing."""

    layer: int


# What a layer asks for. It is given caches in the same arrangement.
LayerSpecs: TypeAlias = Spec | CacheOf | tuple[Spec | CacheOf, ...] | None


def split_points(layers: Sequence[LayerSpecs]) -> list[int]:
    """The layers at which a stage may start or stop: no later one reads the cache of an earlier one."""
    shared = [
        range(part.layer + 1, index + 1)
        for index, wanted in enumerate(layers)
        for part in (wanted if isinstance(wanted, tuple) else [wanted])
        if isinstance(part, CacheOf)
    ]
    return [index for index in range(len(layers) + 1) if not any(index in span for span in shared)]


def owned_specs(layers: Iterable[LayerSpecs]) -> list[Spec]:
    """The caches that take memory, in order."""
    parts = (part for wanted in layers for part in (wanted if isinstance(wanted, tuple) else [wanted]))
    return [part for part in parts if isinstance(part, Spec)]
