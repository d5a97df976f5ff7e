"""The paged KV cache: a layer's keys and values, in pages that any sequence can own.

A head's key or value is stored as a row of a weight format. Before it is quantized it is rotated by a
Hadamard matrix, which spreads outliers over all the other values. A rotation keeps dot products, so a fast
backend can rotate the query instead of rotating every key back. Counterpart: `llama_kv_cache`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from refllm.backends.batch import PAGE_SIZE, Batch
from refllm.backends.cache_interface import Cache, CacheGroup, SlotArray, Spec
from refllm.backends.memory import lazy_zeros
from refllm.errors import InvalidInputError, UnsupportedError
from refllm.quant import Format, get_format

CACHE_TYPES = {name: get_format(name.upper()) for name in ("f32", "f16", "q8_0", "q4_0")}
LARGEST_HALF = 65504.0  # all but f32 clip here: one infinite key would spoil every later token
SMALLEST_ROTATION = 64


@dataclass(frozen=True)
class CacheSpec(Spec):
    """A KV cache, and how attention reads it. A slot holds one token's keys and values."""

    n_kv_heads: int
    head_dim: int
    type_k: str = "f16"
    type_v: str = "f16"
    window: int = 0  # if set, a token sees this many keys at most, its own included
    value_dim: int | None = field(default=None, kw_only=True, repr=False)  # if it is not `head_dim`
    # Multi-head latent attention (MLA): a value is the last `value_dim` columns of its key, so takes no room.
    latent: bool = field(default=False, kw_only=True, repr=False)
    # Chunked attention: the window starts at a multiple of its size, and does not slide.
    chunked: bool = field(default=False, kw_only=True, repr=False)
    score_cap: float = field(default=0.0, kw_only=True, repr=False)  # if set, scores are cap * tanh(s / cap)

    def __post_init__(self) -> None:
        value_dim = self.value_dim or self.head_dim
        if min(self.n_kv_heads, self.head_dim, value_dim) < 1 or not 0 <= self.window < 2**31:
            raise InvalidInputError(f"{self} needs heads, a width, and a window from 0 to 2^31 - 1")
        if (self.latent and value_dim > self.head_dim) or (self.chunked and not self.window):
            raise InvalidInputError(f"{self}: a latent must fit in its key, and chunks need a window")
        for name, width in ((self.type_k, self.head_dim), (self._value_type, value_dim)):
            if name not in CACHE_TYPES:
                raise UnsupportedError(f"cache type {name} is not supported; use {', '.join(CACHE_TYPES)}")
            if width % (size := CACHE_TYPES[name].block_size):
                raise UnsupportedError(
                    f"a {name} cache needs heads whose width is a multiple of {size}, not {width}"
                )

    @property
    def keys(self) -> "Encoding":
        if self.latent:  # no rotation may mix the value with the columns before it
            return replace(self.values, width=self.head_dim)
        largest_power_of_two = self.head_dim & -self.head_dim
        return _encoding(self.type_k, self.head_dim, largest_power_of_two)

    @property
    def values(self) -> "Encoding":
        rotation = 1 if self.latent and self.head_dim % SMALLEST_ROTATION else SMALLEST_ROTATION
        return _encoding(self._value_type, self.value_dim or self.head_dim, rotation)

    @property
    def _value_type(self) -> str:
        return self.type_k if self.latent else self.type_v

    @property
    def bytes_per_token(self) -> int:
        return self.bytes_per_slot

    @property
    def group(self) -> CacheGroup:
        return CacheGroup.WINDOW if self.window else CacheGroup.FULL

    @property
    def slot_arrays(self) -> list[SlotArray]:
        sizes = self.keys.row_bytes, 0 if self.latent else self.values.row_bytes
        return [SlotArray("u1", (self.n_kv_heads, row_bytes)) for row_bytes in sizes]

    def key_ranges(self, batch: Batch) -> np.ndarray:
        """For each token, the indices [first, stop) of the keys that it sees in this cache. -> [T, 2]"""
        ranges = batch.key_ranges(self.window)
        if self.chunked:
            ranges[:, 0] = batch.indices // self.window * self.window
        return ranges

    def create(self, backend: Any, n_slots: int) -> Cache:
        if (self.latent or self.chunked or self.score_cap) and not backend.attention_variants:
            raise UnsupportedError(f"the {backend.name} backend has no latent, chunked or capped attention")
        return backend.new_cache(self, n_slots // PAGE_SIZE)


def _encoding(name: str, width: int, rotation: int) -> "Encoding":
    rotated = CACHE_TYPES[name].block_size > 1 and width % SMALLEST_ROTATION == 0
    return Encoding(CACHE_TYPES[name], width, rotation if rotated else 1)


@dataclass(frozen=True)
class Encoding:
    """How a head's `width` values become bytes."""

    format: Format
    width: int
    rotation: int  # each run of this many values is rotated; 1 is no rotation

    @property
    def row_bytes(self) -> int:
        return self.format.nbytes((self.width,))

    def encode(self, x: np.ndarray) -> np.ndarray:
        """[..., Dh] -> bytes [..., row_bytes]"""
        assert self.format.encode
        with np.errstate(all="ignore"):  # NaN flows through to the logits, where it is reported
            rotated = self._rotate(np.asarray(x, np.float32))
            if self.format.name != "F32":
                rotated = np.clip(rotated, -LARGEST_HALF, LARGEST_HALF)
            blocks = self.format.encode(rotated.reshape(-1, self.format.block_size))
        return np.ascontiguousarray(blocks).view(np.uint8).reshape(*x.shape[:-1], self.row_bytes)

    def decode(self, rows: np.ndarray) -> np.ndarray:
        blocks = np.ascontiguousarray(rows).reshape(-1).view(self.format.block)
        with np.errstate(all="ignore"):
            values = np.asarray(self.format.decode(blocks), np.float32)
            return self._rotate(values.reshape(*rows.shape[:-1], self.width))

    def _rotate(self, x: np.ndarray) -> np.ndarray:
        if self.rotation == 1:
            return x
        return (x.reshape(-1, self.rotation) @ hadamard(self.rotation)).reshape(x.shape)


@cache
def hadamard(size: int) -> np.ndarray:
    """Sylvester's orthonormal matrix, which is its own inverse."""
    signs = np.ones((1, 1), np.float32)
    while len(signs) < size:
        signs = np.block([[signs, signs], [signs, -signs]])
    return signs / np.float32(math.sqrt(size))


class LayerCache(Cache):
    """The plain layout, [slot, Hkv, bytes]. A backend with another overrides `allocate` and `*_bytes`."""

    spec: CacheSpec

    def __init__(self, spec: CacheSpec, n_pages: int) -> None:
        self.spec = spec
        self.n_pages = n_pages
        self.keys, self.values = self.allocate()

    def allocate(self) -> tuple[np.ndarray, np.ndarray]:
        n_slots = self.n_pages * PAGE_SIZE
        keys, values = (lazy_zeros((n_slots, *shape), dtype) for dtype, shape in self.spec.slot_arrays)
        return keys, values

    def read_slots(self, slots: np.ndarray) -> Sequence[np.ndarray]:
        return self.read_bytes(slots)

    def write_slots(self, slots: np.ndarray, arrays: Sequence[np.ndarray]) -> None:
        self.write_bytes(slots, *arrays)

    def read_bytes(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Keys and values as they are encoded, [S, Hkv, row_bytes]: for exact copies, and for files."""
        return self.keys[slots], self.values[slots]

    def write_bytes(self, slots: np.ndarray, k: np.ndarray, v: np.ndarray) -> None:
        self.keys[slots] = k
        self.values[slots] = v

    def read(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Keys and values as float32 [S, Hkv, Dh]."""
        k, v = self.read_bytes(slots)
        keys = self.spec.keys.decode(k)
        if self.spec.latent:
            return keys, keys[..., -self.spec.values.width :]
        return keys, self.spec.values.decode(v)

    def write(self, slots: np.ndarray, k: np.ndarray, v: np.ndarray) -> None:
        """A latent cache does not look at v."""
        keys = self.spec.keys.encode(k)
        self.write_bytes(slots, keys, keys[..., :0] if self.spec.latent else self.spec.values.encode(v))
