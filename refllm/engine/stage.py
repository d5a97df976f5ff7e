"""A pipeline stage: a range of layers with its weights and its caches. A forward pass runs each in turn.

One stage holds a whole model; two split it between a GPU and the CPU. All stages use the same page and slot
numbers, and are told everything in plain values, so a stage may as well be in another process.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from refllm.backends import Batch, Ops
from refllm.backends.cache_interface import Cache, CacheGroup, CacheOf, LayerSpecs, Spec
from refllm.backends.gpu_program import GpuProgram, Rows
from refllm.backends.interface import Program
from refllm.backends.ops import Tensor
from refllm.engine.capacity import CacheCapacity
from refllm.engine.hooks import Hook, run_hooked
from refllm.errors import BackendError, UnsupportedError
from refllm.files.file_guard import FileGuard
from refllm.machine import peak_memory
from refllm.models import Model
from refllm.quant import PackedTensor


class CacheLost(BackendError):
    """A stage has been replaced by an empty one. It works again, and all sequences must be recomputed."""


@dataclass(frozen=True)
class ForwardPass:
    batch: Batch
    hidden: bool = False  # the last stage gives final hidden states, not logits
    hooks: Sequence[Hook] = ()
    sequences: Sequence[int] = ()  # the number by which hooks know each span
    n_candidates: int = 0  # if the head is on a GPU, so many of each row's largest logits will do


class Stage(ABC):
    """A stage may return before its work is done, but does everything in the order it was asked."""

    depth = 1  # the batches that it can work on at once
    window_pages = False  # as for `Backend`
    specs: Sequence[Spec] = ()  # of the caches that its layers own; set by `allocate`

    @abstractmethod
    def allocate(self, capacity: CacheCapacity) -> None:
        """Start with empty caches."""

    @abstractmethod
    def run(self, work: ForwardPass, x: Any) -> Any:
        """Given what the stage before returned, or None in the first, compute this stage's layers."""

    def wait(self, x: Any) -> np.ndarray:
        """Asked of the last stage: the numbers that a result of `run` stands for."""
        return x

    @abstractmethod
    def copy(self, group: CacheGroup, source: np.ndarray, target: np.ndarray) -> None:
        """Copy these slots in every cache of the group."""

    @abstractmethod
    def move_back(self, source: Batch, target: Batch) -> None:
        """Move keys and values from one batch's slots to another's, undoing RoPE by `target.positions`."""

    @abstractmethod
    def read(self, index: int, slots: np.ndarray) -> Sequence[np.ndarray]:
        """`Cache.read_slots`, on the cache of `specs[index]`."""

    @abstractmethod
    def write(self, index: int, slots: np.ndarray, arrays: Sequence[np.ndarray]) -> None: ...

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

    @property
    def gpu_program(self) -> GpuProgram | None:
        """What `run` does with a plain batch, if that is one program on a GPU of this process."""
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
        self.model = model
        self.backend = model.weights.backend
        self.layers = model.layer_range
        self.window_pages = self.backend.window_pages
        self.files = FileGuard(model.weights.tensors.values())
        self._half_replaced = False

    def allocate(self, capacity: CacheCapacity) -> None:
        self.capacity = capacity
        self.cache: dict[int, Any] = {}  # what each layer is given; the old memory is freed first
        self.owned: list[tuple[int, Any]] = []  # each cache, after the layer that owns it
        self._programs: dict[tuple[bool, range, int], Program] = {}
        if self._half_replaced:
            self.model.load(self.model.weights)
            self._half_replaced = False
        wanted = self.model.cache_specs(self.model.config, capacity.params.type_k, capacity.params.type_v)
        for layer in self.layers:
            self.cache[layer] = self._create(layer, wanted[layer])
        self.specs = [cache.spec for _, cache in self.owned]
        self._parts = () if capacity.taps else _storing_and_reading(self.layers, wanted)
        for layers in (self.layers, *self._parts):  # compiles now, not in the first request
            self._program(not self.model.config.causal, layers)

    def run(self, work: ForwardPass, x: np.ndarray | None) -> Rows:
        batch = work.batch if x is None else with_embeddings(work.batch, x)
        width = self.model.config.width
        deepstack = 0
        if x is None and batch.embeddings is not None:  # Gemma 4 passes wide rows between stages too
            deepstack = max(0, batch.embeddings.shape[1] // width - 1)
        with self.files.unchanged():
            if work.hooks:
                forward = self._forward(work.hidden, self.layers, deepstack)
                return run_hooked(self.model, work.hooks, forward, batch, work.sequences)
            if self._parts and batch.causal and len(batch.outputs) < batch.size:
                return self._run_in_parts(batch, work.hidden)
            program = self._program(work.hidden, self.layers, deepstack)
            if isinstance(program, GpuProgram) and self.layers.stop == self.model.config.n_layers:
                return program.start(batch, work.n_candidates)()
            return program(batch)

    @property
    def gpu_program(self) -> GpuProgram | None:
        program = self._program(not self.model.config.causal)
        return program if isinstance(program, GpuProgram) else None

    def copy(self, group: CacheGroup, source: np.ndarray, target: np.ndarray) -> None:
        for _, cache in self.owned:
            if self.capacity.group_of(cache.spec) is group:
                cache.copy_slots(source, target)

    def move_back(self, source: Batch, target: Batch) -> None:
        for layer, cache in self.owned:
            rope = self.model.config.rope_of(layer)
            assert rope is not None
            backwards = replace(rope, frequencies=-rope.frequencies, magnitude=1.0)
            window = cache.spec.window
            keys, values = cache.read(source.for_window(window).slots)
            cache.write(target.for_window(window).slots, Ops().rope(keys, target, backwards), values)

    def read(self, index: int, slots: np.ndarray) -> Sequence[np.ndarray]:
        return self.owned[index][1].read_slots(slots)

    def write(self, index: int, slots: np.ndarray, arrays: Sequence[np.ndarray]) -> None:
        self.owned[index][1].write_slots(slots, arrays)

    @property
    def tensors(self) -> Mapping[str, PackedTensor]:
        weights = self.model.weights
        adapters = {
            f"{name}.lora_{letter}": part
            for name, pair in weights.adapters.items()
            for letter, part in zip("ab", pair, strict=True)
        }
        return weights.tensors | adapters | {row.name: row for row in weights.directions.values()}

    def replace_tensor(self, name: str, tensor: PackedTensor) -> None:
        self._half_replaced = True  # stays so after a Ctrl+C, for `allocate` to see
        self.model.replace_tensor(name, tensor)
        self._programs = {}
        self._half_replaced = False

    def describe(self) -> str:
        if len(self.layers) == self.model.config.n_layers:
            return self.backend.describe()
        return f"layers {self.layers.start} to {self.layers.stop - 1} on {self.backend.describe()}"

    @property
    def problem(self) -> str | None:
        try:
            self.files.check()
        except BackendError as error:
            return str(error)
        return None

    def cancel(self) -> None:
        self.backend.cancel()

    def close(self) -> None:
        self.backend.close()

    def _create(self, layer: int, wanted: LayerSpecs) -> Cache | tuple[Any, ...] | None:
        match wanted:
            case None:
                return None
            case tuple():
                return tuple(self._create(layer, part) for part in wanted)
            case CacheOf(owner):
                if owner not in self.cache:
                    raise UnsupportedError(
                        f"layer {layer} reads the cache of layer {owner}, which must come before it on the "
                        "same device; split the model elsewhere"
                    )
                return self.cache[owner]
        cache = wanted.create(self.backend, self.capacity.n_slots(wanted))
        self.owned.append((layer, cache))
        return cache

    def _run_in_parts(self, batch: Batch, hidden: bool) -> np.ndarray:
        """Last layers that store nothing matter only to the wanted rows, so the other rows skip them."""
        storing, reading = self._parts
        x = self._program(hidden, storing)(batch)
        if not len(batch.outputs):
            return np.empty((0, self.model.config.width if hidden else self.model.config.n_vocab), np.float32)
        return self._program(hidden, reading)(_wanted_rows(batch, x))

    def _program(self, hidden: bool, layers: range | None = None, deepstack: int = 0) -> Program:
        layers = layers or self.layers
        hidden &= layers.stop == self.model.config.n_layers
        if (key := (hidden, layers, deepstack)) not in self._programs:
            self._programs[key] = self.backend.record(
                partial(self._forward(hidden, layers, deepstack), self.model), self.capacity.params.n_batch
            )
        return self._programs[key]

    def _forward(self, hidden: bool, layers: range, deepstack: int) -> Callable[[Model, Ops, Batch], Tensor]:
        cache = self.cache  # a program that held the stage itself would delay its release
        options: dict[str, Any] = {"taps": self.capacity.taps, "hidden": hidden}
        if deepstack:  # an outside architecture's `forward` need not know of it
            options["deepstack"] = deepstack
        return lambda model, ops, batch: model.forward(ops, batch, cache, layers, **options)


def _storing_and_reading(layers: range, specs: Sequence[LayerSpecs]) -> tuple[range, ...]:
    """The layers in two parts, if they end the model with some that only read other layers' caches."""
    cut = max((layer + 1 for layer in layers if not isinstance(specs[layer], CacheOf)), default=layers.stop)
    return (range(layers.start, cut), range(cut, layers.stop)) if cut < layers.stop == len(specs) else ()


def _wanted_rows(batch: Batch, x: np.ndarray) -> Batch:
    """A batch of only the output rows, with theirs of x as its input. Neighbours stay in one span."""
    rows = batch.outputs
    breaks = np.flatnonzero((np.diff(rows) != 1) | (np.diff(batch.span_of[rows]) != 0)) + 1
    spans = [
        replace(batch.spans[batch.span_of[run[0]]], start=int(batch.indices[run[0]]), length=len(run))
        for run in np.split(rows, breaks)
    ]
    return Batch(spans, embeddings=x[rows], positions=batch.positions[:, rows])


def with_embeddings(batch: Batch, x: np.ndarray) -> Batch:
    """The same batch with x [T, D] in place of its input, and without the cost of checking it again."""
    assert len(x) == batch.size
    other = copy.copy(batch)
    other.tokens = None
    other.embeddings = x
    return other
