"""Recurrent state: arrays of fixed size, whatever the length of the sequence.

A state cannot be cut back to an earlier token as a KV cache can. So states live in numbered slots, and a
batch says which slot each span starts from and after which tokens a copy is kept. That is enough to take
checkpoints, to undo rejected drafts and to survive a cancelled step. Counterpart: `llama_memory_recurrent`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refllm.backends.cache_interface import Cache, CacheGroup, SlotArray, Spec
from refllm.backends.memory import lazy_zeros
from refllm.errors import InvalidInputError


class StateShapes(Spec):
    """A state as a set of named float32 arrays. `causal_conv` uses "history", and the scans "memory"."""

    group = CacheGroup.STATE

    def __init__(self, **shapes: tuple[int, ...]) -> None:
        self._shapes = shapes

    def __repr__(self) -> str:
        return f"StateShapes({self.shapes})"

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        return self._shapes

    @property
    def history_shape(self) -> tuple[int, ...]:
        """The convolution's last inputs, oldest first: [taps - 1, channels]."""
        return self.shapes["history"]

    @property
    def memory_shape(self) -> tuple[int, ...]:
        """The matrices of `delta_rule` or `selective_scan`: [head, key dimension, value dimension]."""
        return self.shapes["memory"]

    @property
    def slot_arrays(self) -> list[SlotArray]:
        return [SlotArray("<f4", shape) for shape in self.shapes.values()]

    def create(self, backend: Any, n_slots: int) -> Cache:
        return backend.new_state(self, n_slots)


@dataclass(frozen=True)
class StateSpec(StateShapes):
    """The state of a gated delta net."""

    n_heads: int  # value heads
    head_dim: int
    conv_channels: int
    conv_taps: int

    def __post_init__(self) -> None:
        if min(self.n_heads, self.head_dim, self.conv_channels, self.conv_taps) < 1:
            raise InvalidInputError(f"every size of {self} must be at least 1")

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {
            "history": (self.conv_taps - 1, self.conv_channels),
            "memory": (self.n_heads, self.head_dim, self.head_dim),
        }


@dataclass(frozen=True)
class ScanStateSpec(StateSpec):
    """The state of a Mamba-2 layer, whose matrices are not square."""

    state_size: int  # N

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {**super().shapes, "memory": (self.n_heads, self.state_size, self.head_dim)}


class LayerState(Cache):
    """One layer's slots: an attribute [slot, ...] for each named shape.

    A backend with another layout overrides `allocate`, `read`, `write` and `copy`.
    """

    history: Any
    memory: Any

    def __init__(self, spec: StateShapes, n_slots: int) -> None:
        self.spec = spec
        self.n_slots = n_slots
        for name, array in zip(spec.shapes, self.allocate(), strict=True):
            setattr(self, name, array)

    def allocate(self) -> tuple[np.ndarray, ...]:
        return tuple(lazy_zeros((self.n_slots, *shape), np.float32) for shape in self.spec.shapes.values())

    def read(self, slot: int) -> tuple[np.ndarray, ...]:
        """Copies of the slot's arrays."""
        return tuple(getattr(self, name)[slot].copy() for name in self.spec.shapes)

    def write(
        self, slot: int, history: np.ndarray | None = None, memory: np.ndarray | None = None, **others: Any
    ) -> None:
        for name, values in {"history": history, "memory": memory, **others}.items():
            if values is not None:
                getattr(self, name)[slot] = values

    def copy(self, source: int, target: int) -> None:
        self.write(target, **{name: getattr(self, name)[source] for name in self.spec.shapes})

    def read_slots(self, slots: np.ndarray) -> Sequence[np.ndarray]:
        return [np.stack(arrays) for arrays in zip(*map(self.read, slots.tolist()), strict=True)]

    def write_slots(self, slots: np.ndarray, arrays: Sequence[np.ndarray]) -> None:
        for slot, *values in zip(slots.tolist(), *arrays, strict=True):
            self.write(slot, **dict(zip(self.spec.shapes, values, strict=True)))

    def copy_slots(self, source: np.ndarray, target: np.ndarray) -> None:
        for pair in zip(source.tolist(), target.tolist(), strict=True):
            self.copy(*pair)
