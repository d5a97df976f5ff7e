"""The KV cache and recurrent state on the GPU. Unlike on the host, all their memory is taken at once."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from refllm.backends.batch import PAGE_SIZE
from refllm.backends.cache import CacheSpec, LayerCache
from refllm.backends.cuda.device import Device, Handle
from refllm.backends.cuda.launch import DeviceBuffer, memory_of
from refllm.backends.state import LayerState, StateShapes
from refllm.errors import InvalidInputError, UnsupportedError

WIDEST_STATE = 256  # a warp's 32 lanes hold 8 values each
WIDEST_HEAD = 3 * WIDEST_STATE  # attention holds a head in parts of that size


class DeviceSlots:
    """An array [slot, ...] on the GPU, of which the host reads and writes whole slots."""

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: type, purpose: str) -> None:
        self._device = device
        self._shape = shape
        self._dtype = dtype
        self._slot_bytes = math.prod(shape[1:]) * np.dtype(dtype).itemsize
        nbytes = shape[0] * self._slot_bytes
        self.buffer = DeviceBuffer(nbytes, memory=device.allocate(nbytes, purpose))
        device.zero(memory_of(self.buffer), nbytes)

    def __getitem__(self, slots: Any) -> np.ndarray:
        values: np.ndarray = np.empty((np.size(slots), *self._shape[1:]), self._dtype)
        for rows, memory in self._runs(slots):
            self._device.download(values[rows], memory)
        return values.reshape(*np.shape(slots), *self._shape[1:])

    def __setitem__(self, slots: Any, values: np.ndarray) -> None:
        whole = np.broadcast_to(values, (np.size(slots), *self._shape[1:]))
        for rows, memory in self._runs(slots):
            self._device.upload(memory, np.ascontiguousarray(whole[rows], self._dtype))

    def copy(self, source: int, target: int) -> None:
        ((_, origin),) = self._runs(source)
        ((_, destination),) = self._runs(target)
        if source != target:
            self._device.copy(destination, origin, self._slot_bytes)

    def _runs(self, slots: Any) -> Iterator[tuple[slice, Handle]]:
        """Neighbouring slots are copied together."""
        numbers = np.ravel(slots)
        if not numbers.size or not self._slot_bytes:  # a latent cache has no values
            return
        if numbers.min() < 0 or numbers.max() >= self._shape[0]:
            raise InvalidInputError(
                f"slots {numbers.min()} to {numbers.max()} are not all below {self._shape[0]}"
            )
        for start, stop in pairwise([0, *np.flatnonzero(np.diff(numbers) != 1) + 1, len(numbers)]):
            yield slice(start, stop), memory_of(self.buffer).at(int(numbers[start]) * self._slot_bytes)


class CudaCache(LayerCache):
    """The plain layout, [slot, Hkv, bytes]."""

    keys: Any
    values: Any

    def __init__(self, device: Device, spec: CacheSpec, n_pages: int) -> None:
        _check_head(max(spec.head_dim, spec.values.width), WIDEST_HEAD)
        if spec.latent and (spec.head_dim - spec.values.width) % 8:  # or its loads would be misaligned
            raise UnsupportedError("the cuda backend needs a multiple of 8 columns before a key's latent")
        self._device = device
        super().__init__(spec, n_pages)

    def allocate(self) -> tuple[Any, Any]:
        keys, values = (
            DeviceSlots(self._device, (self.n_pages * PAGE_SIZE, *shape), np.uint8, "the KV cache")
            for _, shape in self.spec.slot_arrays
        )
        return keys, values


class CudaState(LayerState):
    """Each head's matrix in "memory" is stored transposed, as the kernels read it."""

    def __init__(self, device: Device, spec: StateShapes, n_slots: int) -> None:
        if "memory" in spec.shapes:
            _check_head(spec.memory_shape[-2], WIDEST_STATE)
        self._device = device
        super().__init__(spec, n_slots)

    def allocate(self) -> tuple[Any, ...]:
        shapes = [
            _device_order(name, np.empty(shape, bool)).shape for name, shape in self.spec.shapes.items()
        ]
        return tuple(
            DeviceSlots(self._device, (self.n_slots, *shape), np.float32, "recurrent state")
            for shape in shapes
        )

    def read(self, slot: int) -> tuple[np.ndarray, ...]:
        return tuple(_device_order(name, getattr(self, name)[slot]) for name in self.spec.shapes)

    def write(
        self, slot: int, history: np.ndarray | None = None, memory: np.ndarray | None = None, **others: Any
    ) -> None:
        super().write(slot, history, None if memory is None else _device_order("memory", memory), **others)

    def copy(self, source: int, target: int) -> None:
        for name in self.spec.shapes:
            getattr(self, name).copy(source, target)


def _device_order(name: str, array: np.ndarray) -> np.ndarray:
    """To the order in which the GPU keeps this part of a state, or back."""
    return array.swapaxes(-1, -2).copy() if name == "memory" else array


def _check_head(head_dim: int, widest: int) -> None:
    if head_dim > widest:
        raise UnsupportedError(
            f"the cuda backend takes heads up to {widest} wide, not {head_dim}; -ngl 0 runs on the CPU"
        )
