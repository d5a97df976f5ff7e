"""A range of layers with its weights and its cache. A forward pass goes through a list of these.

One stage holds a whole model; two split it between a GPU and the CPU. All stages use the same page and slot
numbers, and are told everything in plain values, so a stage may as well be in another process.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from refllm.backends import Batch, CacheSpec, Ops
from refllm.backends.interface import Program
from refllm.backends.ops import Tensor
from refllm.backends.state import StateSpec
from refllm.engine.hooks import Hook, run_hooked
from refllm.errors import BackendError
from refllm.files.file_guard import FileGuard
from refllm.machine import peak_memory
from refllm.models import Model
from refllm.quant import PackedTensor

Spec = CacheSpec | StateSpec
Place = np.ndarray | int  # the slots of some tokens' keys and values, or the slot of one state


class CacheLost(BackendError):
    """A stage has been replaced by an empty one. It works again, and all sequences must be recomputed."""


@dataclass(frozen=True)
class CacheCapacity:
    """What every stage sets memory aside for."""

    n_batch: int
    n_pages: int
    n_states: int
    type_k: str
    type_v: str
    taps: Mapping[int, np.ndarray] = field(default_factory=dict)  # each pass leaves these layers' inputs here


@dataclass(frozen=True)
class ForwardPass:
    batch: Batch
    hidden: bool = False  # the last stage gives final hidden states, not logits
    hooks: Sequence[Hook] = ()


class Stage(ABC):
    """A stage may return before its work is done, but does everything in the order it was asked."""

    depth = 1  # the batches that it can work on at once, if it does
    specs: Sequence[Spec] = ()  # what each of its layers caches; set by `allocate`

    @abstractmethod
    def allocate(self, room: CacheCapacity) -> None:
        """Start with an empty cache."""

    @abstractmethod
    def run(self, work: ForwardPass, x: Any) -> Any:
        """Given what the stage before returned, or None in the first, compute this stage's layers."""

    def wait(self, x: Any) -> np.ndarray:
        """Asked of the last stage: the numbers that a result of `run` stands for."""
        return x

    @abstractmethod
    def copy(self, source: Place, target: Place) -> None:
        """In every layer that has this kind of place."""

    @abstractmethod
    def move_back(self, source: np.ndarray, target: Batch) -> None:
        """Move keys and values to the batch's slots, turning the keys back by the batch's positions."""

    @abstractmethod
    def read(self, index: int, place: Place) -> tuple[np.ndarray, np.ndarray]:
        """The bytes of keys and values, or the two parts of a state, from the layer of `specs[index]`."""

    @abstractmethod
    def write(self, index: int, place: Place, arrays: Sequence[np.ndarray]) -> None: ...

    @property
    @abstractmethod
    def tensors(self) -> Mapping[str, PackedTensor]:
        """Its weights, as they are stored."""

    @abstractmethod
    def replace_tensor(self, name: str, tensor: PackedTensor) -> None: ...

    @abstractmethod
    def describe(self) -> str: ...

    @property
    def problem(self) -> str | None:
        """Why it cannot run at present, if it cannot. Safe from any thread."""
        return None

    def peak_memory(self) -> int:
        """Of the process that holds it, or of the largest."""
        return peak_memory()

    def cancel(self) -> None:  # noqa: B027
        """From another thread: make a running pass raise `Cancelled`, if this stage can."""

    @abstractmethod
    def close(self) -> None: ...


class LocalStage(Stage):
    """The layers that a model was loaded with, on its backend."""

    def __init__(self, model: Model) -> None:
        self.model, self.backend, self.layers = model, model.weights.backend, model.layer_range
        self.files = FileGuard(model.weights.tensors.values())

    def allocate(self, room: CacheCapacity) -> None:
        backend, specs = self.backend, self.model.cache_specs(self.model.config, room.type_k, room.type_v)
        self.room, self.specs = room, specs[self.layers.start : self.layers.stop]
        self.cache: dict[int, Any] = {}  # the old one goes first
        self._programs: dict[bool, Program] = {}
        for layer, spec in zip(self.layers, self.specs, strict=True):
            if isinstance(spec, StateSpec):
                self.cache[layer] = backend.new_state(spec, room.n_states)
            else:
                self.cache[layer] = backend.new_cache(spec, room.n_pages)
        self._program(hidden=not self.model.config.causal)  # compiles now, not in the first request

    def run(self, work: ForwardPass, x: np.ndarray | None) -> np.ndarray:
        batch = work.batch if x is None else with_embeddings(work.batch, x)
        with self.files.unchanged():
            if work.hooks:
                return run_hooked(self.model, work.hooks, self._forward(work.hidden), batch)
            return self._program(work.hidden)(batch)

    def copy(self, source: Place, target: Place) -> None:
        for cache in self.cache.values():
            if isinstance(cache.spec, StateSpec) and isinstance(source, int):
                cache.copy(source, target)
            elif isinstance(cache.spec, CacheSpec) and not isinstance(source, int):
                cache.write_bytes(target, *cache.read_bytes(source))

    def move_back(self, source: np.ndarray, target: Batch) -> None:
        for layer, cache in self.cache.items():
            rope = self.model.config.rope_of(layer)
            assert rope is not None
            backwards = replace(rope, frequencies=-rope.frequencies, magnitude=1.0)
            keys, values = cache.read(source)
            cache.write(target.slots, Ops().rope(keys, target, backwards), values)

    def read(self, index: int, place: Place) -> tuple[np.ndarray, np.ndarray]:
        cache = self.cache[self.layers[index]]
        return cache.read(place) if isinstance(place, int) else cache.read_bytes(place)

    def write(self, index: int, place: Place, arrays: Sequence[np.ndarray]) -> None:
        cache = self.cache[self.layers[index]]
        (cache.write if isinstance(place, int) else cache.write_bytes)(place, *arrays)

    @property
    def tensors(self) -> Mapping[str, PackedTensor]:
        weights = self.model.weights
        adapters = {
            f"{name}.lora_{letter}": part
            for name, pair in weights.adapters.items()
            for letter, part in zip("ab", pair, strict=True)
        }
        return weights.tensors | adapters

    def replace_tensor(self, name: str, tensor: PackedTensor) -> None:
        self.model.replace_tensor(name, tensor)
        self._programs = {}

    def describe(self) -> str:
        if len(self.layers) == self.model.config.n_layers:
            return self.backend.describe()
        return f"layers {self.layers.start} to {self.layers.stop - 1} on {self.backend.describe()}"

    def cancel(self) -> None:
        self.backend.cancel()

    def close(self) -> None:
        self.backend.close()

    def _program(self, hidden: bool) -> Program:
        hidden &= self.layers.stop == self.model.config.n_layers
        if hidden not in self._programs:
            self._programs[hidden] = self.backend.record(
                partial(self._forward(hidden), self.model), self.room.n_batch
            )
        return self._programs[hidden]

    def _forward(self, hidden: bool) -> Callable[[Model, Ops, Batch], Tensor]:
        cache, taps = self.cache, self.room.taps  # a program that held the stage would delay its release

        def forward(model: Model, ops: Ops, batch: Batch) -> Tensor:
            return model.forward(ops, batch, cache, taps=taps, hidden=hidden)

        return forward


def with_embeddings(batch: Batch, x: np.ndarray) -> Batch:
    """The same batch with x [T, D] in place of its input, and without the cost of checking it again."""
    assert len(x) == batch.size
    other = copy.copy(batch)
    other.tokens, other.embeddings = None, x
    return other
