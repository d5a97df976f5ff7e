"""One layer's keys and values, in pages that any sequence can own. Counterpart: `llama_kv_cache`."""

from dataclasses import dataclass

import numpy as np

from refllm.backends.batch import PAGE_SIZE
from refllm.backends.memory import lazy_zeros
from refllm.errors import UnsupportedError

CACHE_TYPES = {"f32": np.dtype(np.float32), "f16": np.dtype(np.float16)}


@dataclass(frozen=True)
class CacheSpec:
    """What a layer remembers about each token."""

    n_kv_heads: int
    head_dim: int
    type_k: str = "f16"
    type_v: str = "f16"
    window: int = 0  # if set, a token sees this many keys at most, its own included

    def __post_init__(self) -> None:
        for name in (self.type_k, self.type_v):
            if name not in CACHE_TYPES:
                raise UnsupportedError(f"cache type {name} is not supported; use {' or '.join(CACHE_TYPES)}")

    @property
    def bytes_per_token(self) -> int:
        itemsize = CACHE_TYPES[self.type_k].itemsize + CACHE_TYPES[self.type_v].itemsize
        return self.n_kv_heads * self.head_dim * itemsize


class LayerCache:
    """The plain layout, [slot, Hkv, Dh]. A backend with another layout overrides `read` and `write`."""

    def __init__(self, spec: CacheSpec, n_pages: int) -> None:
        self.spec, self.n_pages = spec, n_pages
        self.keys, self.values = self.allocate()

    def allocate(self) -> tuple[np.ndarray, np.ndarray]:
        spec = self.spec
        shape = (self.n_pages * PAGE_SIZE, spec.n_kv_heads, spec.head_dim)
        return lazy_zeros(shape, CACHE_TYPES[spec.type_k]), lazy_zeros(shape, CACHE_TYPES[spec.type_v])

    def read(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Keys and values as float32 [S, Hkv, Dh]. Writing them back changes nothing."""
        return self.keys[slots].astype(np.float32), self.values[slots].astype(np.float32)

    def write(self, slots: np.ndarray, k: np.ndarray, v: np.ndarray) -> None:
        self.keys[slots] = saturate(k, self.keys.dtype)
        self.values[slots] = saturate(v, self.values.dtype)


def saturate(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert, clipping: float16 ends at 65504, and one infinite key would spoil all later tokens."""
    largest = np.finfo(dtype).max
    return np.clip(x, -largest, largest).astype(dtype)
