"""What a recurrent layer remembers: a state of fixed size, whatever the length of the sequence.

A state cannot be cut back to an earlier token as keys and values can. So states live in numbered slots, and a
batch says which slot each span starts from and after which tokens a copy is kept. That is enough to take
snapshots, to undo rejected drafts and to survive a cancelled step. Counterpart: `llama_memory_recurrent`.
"""

import math
from dataclasses import dataclass

import numpy as np

from refllm.backends.memory import lazy_zeros
from refllm.errors import InvalidInputError


@dataclass(frozen=True)
class StateSpec:
    n_heads: int  # value heads
    head_dim: int
    conv_channels: int
    conv_taps: int

    def __post_init__(self) -> None:
        if min(self.n_heads, self.head_dim, self.conv_channels, self.conv_taps) < 1:
            raise InvalidInputError(f"every size of {self} must be at least 1")

    @property
    def history_shape(self) -> tuple[int, int]:
        """The convolution's last inputs, oldest first."""
        return self.conv_taps - 1, self.conv_channels

    @property
    def memory_shape(self) -> tuple[int, int, int]:
        """The delta rule's matrices: [head, key dimension, value dimension]."""
        return self.n_heads, self.head_dim, self.head_dim

    @property
    def bytes_per_slot(self) -> int:
        return 4 * (math.prod(self.history_shape) + math.prod(self.memory_shape))


class LayerState:
    """One layer's slots, in float32. A backend with another layout overrides all four methods."""

    def __init__(self, spec: StateSpec, n_slots: int) -> None:
        self.spec, self.n_slots = spec, n_slots
        self.history, self.memory = self.allocate()

    def allocate(self) -> tuple[np.ndarray, np.ndarray]:
        return (
            lazy_zeros((self.n_slots, *self.spec.history_shape), np.float32),
            lazy_zeros((self.n_slots, *self.spec.memory_shape), np.float32),
        )

    def read(self, slot: int) -> tuple[np.ndarray, np.ndarray]:
        """Copies of the slot's history and memory."""
        return self.history[slot].copy(), self.memory[slot].copy()

    def write(self, slot: int, history: np.ndarray | None = None, memory: np.ndarray | None = None) -> None:
        if history is not None:
            self.history[slot] = history
        if memory is not None:
            self.memory[slot] = memory

    def copy(self, source: int, target: int) -> None:
        self.write(target, self.history[source], self.memory[source])
