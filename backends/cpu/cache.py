"""The paged KV cache in the layout that attention reads, with keys transposed.

Each page and head has keys [units, PAGE_SIZE] and values [PAGE_SIZE, units]. A unit is a float32, or else
16 bits of the encoded row. A latent cache has only the keys.
"""

from typing import Any

import numpy as np

from refllm.backends.batch import PAGE_SIZE, Batch
from refllm.backends.cache import CacheSpec, Encoding, LayerCache
from refllm.backends.cpu.simd import LANES
from refllm.backends.memory import NEEDS_COMMIT, CommittedRows, reserve_zeros
from refllm.backends.recording import TapeTensor, round_up
from refllm.backends.state import LayerState


class CpuCache(LayerCache):
    needs_commit = NEEDS_COMMIT

    def __init__(self, spec: CacheSpec, n_pages: int) -> None:
        super().__init__(spec, n_pages)
        self._committed = CommittedRows(self.keys, self.values)
        self.key_tensor = TapeTensor.holding(self.keys)
        self.value_tensor = TapeTensor.holding(self.values)

    def allocate(self) -> tuple[np.ndarray, np.ndarray]:
        k = self.spec.keys
        v = self.spec.values
        value_units = 0 if self.spec.latent else padded_units(v)
        pages = (self.n_pages, self.spec.n_kv_heads)
        return (
            reserve_zeros((*pages, n_units(k), PAGE_SIZE), unit(k)),
            reserve_zeros((*pages, PAGE_SIZE, value_units), unit(v)),
        )

    def commit_for(self, batch: Batch) -> None:
        self._committed.include(batch.for_window(self.spec.window).page_table)

    def read_bytes(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        page, place = np.divmod(slots, PAGE_SIZE)
        self._committed.include(page)
        k = self.keys[page, :, :, place]
        v = self.values[page, :, place, : n_units(self.spec.values)]
        return np.ascontiguousarray(k).view(np.uint8), np.ascontiguousarray(v).view(np.uint8)

    def write_bytes(self, slots: np.ndarray, k: np.ndarray, v: np.ndarray) -> None:
        page, place = np.divmod(slots, PAGE_SIZE)
        self._committed.include(page)
        k = np.ascontiguousarray(k).view(self.keys.dtype)
        v = np.ascontiguousarray(v).view(self.values.dtype)
        self.keys[page, :, :, place] = k
        self.values[page, :, place, : n_units(self.spec.values)] = v


class CpuState(LayerState):
    """Recurrent state in the plain layout. It differs only on Windows, where slots are committed on use."""

    needs_commit = NEEDS_COMMIT

    def allocate(self) -> tuple[np.ndarray, ...]:
        shapes = self.spec.shapes.values()
        arrays = tuple(reserve_zeros((self.n_slots, *shape), np.float32) for shape in shapes)
        self._committed = CommittedRows(*arrays)
        return arrays

    def commit_for(self, batch: Batch) -> None:
        self._committed.include(max(batch.state_in.max(), batch.state_out.max()))

    def read(self, slot: int) -> tuple[np.ndarray, ...]:
        self._committed.include(slot)
        return super().read(slot)

    def write(
        self, slot: int, history: np.ndarray | None = None, memory: np.ndarray | None = None, **others: Any
    ) -> None:
        self._committed.include(slot)
        super().write(slot, history, memory, **others)

    def copy(self, source: int, target: int) -> None:
        self._committed.include(source)
        super().copy(source, target)


def unit(encoding: Encoding) -> np.dtype:
    return np.dtype(np.float32 if encoding.format.name == "F32" else np.uint16)  # Numba has no float16


def n_units(encoding: Encoding) -> int:
    return encoding.row_bytes // unit(encoding).itemsize


def padded_units(encoding: Encoding) -> int:
    """A row of floats is read and written in whole vectors."""
    return n_units(encoding) if encoding.format.block_size > 1 else round_up(encoding.width, LANES)
