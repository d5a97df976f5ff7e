"""The cache as the attention kernel reads it: per page and head, keys [Dh, PAGE_SIZE], values [PAGE_SIZE, Dh]."""

import numpy as np

from refllm.backends.batch import PAGE_SIZE
from refllm.backends.cache import CACHE_TYPES, CacheSpec, LayerCache, saturate
from refllm.backends.cpu.simd import LANES
from refllm.backends.cpu.tensor import CpuTensor
from refllm.backends.memory import lazy_zeros


class CpuCache(LayerCache):
    def __init__(self, spec: CacheSpec, n_pages: int) -> None:
        super().__init__(spec, n_pages)
        # Numba has no float16 arrays, so the kernels get the bits.
        self.key_tensor, self.value_tensor = (
            CpuTensor.holding(array.view(np.uint16) if array.dtype == np.float16 else array)
            for array in (self.keys, self.values)
        )

    @property
    def padded_head(self) -> int:
        """Dh, rounded up to whole vectors."""
        return -(-self.spec.head_dim // LANES) * LANES

    def allocate(self) -> tuple[np.ndarray, np.ndarray]:
        spec, pages = self.spec, (self.n_pages, self.spec.n_kv_heads)
        return (
            lazy_zeros((*pages, spec.head_dim, PAGE_SIZE), CACHE_TYPES[spec.type_k]),
            lazy_zeros((*pages, PAGE_SIZE, self.padded_head), CACHE_TYPES[spec.type_v]),
        )

    def read(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        page, place = np.divmod(slots, PAGE_SIZE)
        k, v = self.keys[page, :, :, place], self.values[page, :, place, : self.spec.head_dim]
        return k.astype(np.float32), v.astype(np.float32)

    def write(self, slots: np.ndarray, k: np.ndarray, v: np.ndarray) -> None:
        page, place = np.divmod(slots, PAGE_SIZE)
        self.keys[page, :, :, place] = saturate(k, self.keys.dtype)
        self.values[page, :, place, : self.spec.head_dim] = saturate(v, self.values.dtype)
