"""The paged KV cache in the layout that attention reads, with keys transposed.

Each page and head has keys [units, PAGE_SIZE] and values [PAGE_SIZE, units]. A unit is a float32, or else
16 bits of the encoded row. A latent cache has only the keys.
"""

import numpy as np

from refllm.backends.batch import PAGE_SIZE
from refllm.backends.cache import CacheSpec, Encoding, LayerCache
from refllm.backends.cpu.simd import LANES
from refllm.backends.memory import lazy_zeros
from refllm.backends.recording import TapeTensor, round_up


class CpuCache(LayerCache):
    def __init__(self, spec: CacheSpec, n_pages: int) -> None:
        super().__init__(spec, n_pages)
        self.key_tensor = TapeTensor.holding(self.keys)
        self.value_tensor = TapeTensor.holding(self.values)

    def allocate(self) -> tuple[np.ndarray, np.ndarray]:
        k = self.spec.keys
        v = self.spec.values
        value_units = 0 if self.spec.latent else padded_units(v)
        pages = (self.n_pages, self.spec.n_kv_heads)
        return (
            lazy_zeros((*pages, n_units(k), PAGE_SIZE), unit(k)),
            lazy_zeros((*pages, PAGE_SIZE, value_units), unit(v)),
        )

    def read_bytes(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        page, place = np.divmod(slots, PAGE_SIZE)
        k = self.keys[page, :, :, place]
        v = self.values[page, :, place, : n_units(self.spec.values)]
        return np.ascontiguousarray(k).view(np.uint8), np.ascontiguousarray(v).view(np.uint8)

    def write_bytes(self, slots: np.ndarray, k: np.ndarray, v: np.ndarray) -> None:
        page, place = np.divmod(slots, PAGE_SIZE)
        k = np.ascontiguousarray(k).view(self.keys.dtype)
        v = np.ascontiguousarray(v).view(self.values.dtype)
        self.keys[page, :, :, place] = k
        self.values[page, :, place, : n_units(self.spec.values)] = v


def unit(encoding: Encoding) -> np.dtype:
    return np.dtype(np.float32 if encoding.format.name == "F32" else np.uint16)  # Numba has no float16


def n_units(encoding: Encoding) -> int:
    return encoding.row_bytes // unit(encoding).itemsize


def padded_units(encoding: Encoding) -> int:
    """A row of floats is read and written in whole vectors."""
    return n_units(encoding) if encoding.format.block_size > 1 else round_up(encoding.width, LANES)
