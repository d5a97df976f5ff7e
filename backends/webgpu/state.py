"""Recurrent state on the GPU. All its memory is taken at once."""

import math
from typing import Any

import numpy as np

from refllm.backends.state import LayerState, StateShapes
from refllm.backends.webgpu.device import Device, DeviceBuffer
from refllm.backends.webgpu.submission import Read
from refllm.errors import InvalidInputError


class Slots:
    """A float32 array [slot, head, ...]. If it is larger than a buffer, each shard has some of the heads."""

    def __init__(self, device: Device, n_slots: int, shape: tuple[int, ...], divisible: bool) -> None:
        self._device = device
        self._n_slots = n_slots
        self._shape = shape
        self._head_bytes = 4 * math.prod(shape[1:])
        step = max(1, device.max_bytes // (n_slots * self._head_bytes) if divisible else shape[0])
        self.shards: dict[range, DeviceBuffer] = {}
        for start in range(0, shape[0] or 1, step):
            heads = range(start, min(start + step, shape[0]))
            nbytes = n_slots * len(heads) * self._head_bytes
            self.shards[heads] = DeviceBuffer(memory=device.allocate(nbytes, "recurrent state"))

    def __getitem__(self, slot: int) -> np.ndarray:
        values = np.empty(self._shape, np.float32)
        self._device.run(reads=self._copies(slot, values))
        return values

    def __setitem__(self, slot: int, values: np.ndarray) -> None:
        for part, memory, offset in self._copies(slot, np.full(self._shape, values, np.float32)):
            self._device.write(memory, part, offset)

    def copy(self, source: int, target: int) -> None:
        for heads, shard in self.shards.items():
            offsets = self._offset(source, heads), self._offset(target, heads)
            self._device.move(shard.memory, *offsets, len(heads) * self._head_bytes)

    def _copies(self, slot: int, values: np.ndarray) -> list[Read]:
        return [
            Read(values[heads.start : heads.stop], shard.memory, self._offset(slot, heads))
            for heads, shard in self.shards.items()
        ]

    def _offset(self, slot: int, heads: range) -> int:
        if not 0 <= slot < self._n_slots:
            raise InvalidInputError(f"state slot {slot} is outside a store of {self._n_slots} slots")
        return int(slot) * len(heads) * self._head_bytes


class WebGpuState(LayerState):
    def __init__(self, device: Device, spec: StateShapes, n_slots: int) -> None:
        self._device = device
        super().__init__(spec, n_slots)

    def allocate(self) -> tuple[Any, ...]:
        return tuple(
            Slots(self._device, self.n_slots, shape, divisible=name != "history")
            for name, shape in self.spec.shapes.items()
        )

    def copy(self, source: int, target: int) -> None:
        for name in self.spec.shapes:
            getattr(self, name).copy(source, target)
