"""The KV cache on the GPU, in the layout of `kernels/cache.wgsl`. All its memory is taken at once."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from refllm.backends.batch import PAGE_SIZE
from refllm.backends.cache import CacheSpec, Encoding, LayerCache
from refllm.backends.recording import ceil_div, round_up
from refllm.backends.webgpu.device import LIMITS, Device, DeviceBuffer
from refllm.backends.webgpu.submission import Read
from refllm.errors import InvalidInputError, UnsupportedError


def quads_that_fit(spec: CacheSpec) -> int:
    """In `attend`'s workgroup memory. Four queries take a vector for each dimension, score and statistic."""
    vectors = round_up(max(spec.head_dim, spec.values.width), 4) + PAGE_SIZE + 2
    return LIMITS["max-compute-workgroup-storage-size"] // (16 * vectors)


def row_words(encoding: Encoding) -> int:
    """Kernels read four values at a time, so a head is padded to a multiple of that."""
    return ceil_div(encoding.format.nbytes((round_up(encoding.width, 4),)), 4)


def _byte_places(encoding: Encoding) -> np.ndarray:
    """Where each byte of a plain row goes. The scales come last, so that the codes start at whole words."""
    places = np.arange(encoding.row_bytes)
    if encoding.format.block_size == 1:
        return places
    blocks = places.reshape(-1, encoding.format.block.itemsize)
    return np.argsort(np.concatenate([blocks[:, 2:].ravel(), blocks[:, :2].ravel()]))


class Pages:
    """Keys or values. The host sees the plain layout [slot, Hkv, bytes], and moves whole pages."""

    def __init__(self, cache: "WebGpuCache", encoding: Encoding, is_key: bool) -> None:
        self._device = cache.device
        self._is_key = is_key
        self._n_pages = cache.n_pages
        self._shard_size = len(cache.shard_pages[0])
        self._places = _byte_places(encoding)
        self._row_shape = cache.spec.n_kv_heads, row_words(encoding)
        self._page_bytes = _page_bytes(cache.spec, encoding)
        self.shards = [
            DeviceBuffer(memory=self._device.allocate(len(pages) * self._page_bytes, "the KV cache"))
            for pages in cache.shard_pages
        ]

    def __getitem__(self, slots: np.ndarray) -> np.ndarray:
        pages, which = np.unique(slots // PAGE_SIZE, return_inverse=True)
        words = np.ascontiguousarray(self._by_slot(self._download(pages))[which, slots % PAGE_SIZE])
        return np.ascontiguousarray(words.view(np.uint8)[..., self._places])

    def __setitem__(self, slots: np.ndarray, rows: np.ndarray) -> None:
        pages, which = np.unique(slots // PAGE_SIZE, return_inverse=True)
        words = np.zeros((len(slots), *self._row_shape), np.uint32)
        words.view(np.uint8)[..., self._places] = rows
        contents = self._download(pages)
        self._by_slot(contents)[which, slots % PAGE_SIZE] = words
        for content, memory, offset in self._copies(pages, contents):
            self._device.write(memory, content, offset)

    def _download(self, pages: np.ndarray) -> np.ndarray:
        if pages.size and not 0 <= pages[0] <= pages[-1] < self._n_pages:
            raise InvalidInputError(f"pages {pages[0]} to {pages[-1]} are not all below {self._n_pages}")
        contents = np.empty((len(pages), self._page_bytes // 4), np.uint32)
        self._device.run(reads=list(self._copies(pages, contents)))
        return contents

    def _copies(self, pages: np.ndarray, contents: np.ndarray) -> Iterator[Read]:
        for page, content in zip(pages.tolist(), contents, strict=True):
            shard, within = divmod(page, self._shard_size)
            yield Read(content, self.shards[shard].memory, within * self._page_bytes)

    def _by_slot(self, contents: np.ndarray) -> np.ndarray:
        """A view [page, slot, Hkv, word]."""
        n_heads, n_words = self._row_shape
        if self._is_key:
            return contents.reshape(len(contents), n_heads, n_words, PAGE_SIZE).transpose(0, 3, 1, 2)
        return contents.reshape(len(contents), n_heads, PAGE_SIZE, n_words).transpose(0, 2, 1, 3)


def _page_bytes(spec: CacheSpec, encoding: Encoding) -> int:
    return 4 * PAGE_SIZE * spec.n_kv_heads * row_words(encoding)


class WebGpuCache(LayerCache):
    """A cache that is larger than a buffer is cut into shards, each with a range of pages."""

    keys: Any
    values: Any

    def __init__(self, device: Device, spec: CacheSpec, n_pages: int) -> None:
        if not quads_that_fit(spec):
            raise UnsupportedError("the webgpu backend takes heads up to 956 wide; -ngl 0 runs on the CPU")
        if spec.latent and (spec.head_dim - spec.values.width) % 4:
            raise UnsupportedError("the webgpu backend needs a multiple of 4 columns before a key's latent")
        self.device = device
        step = max(1, device.max_bytes // max(_page_bytes(spec, spec.keys), _page_bytes(spec, spec.values)))
        self.shard_pages = [range(start, min(start + step, n_pages)) for start in range(0, n_pages, step)]
        super().__init__(spec, n_pages)

    def allocate(self) -> tuple[Any, Any]:
        keys = Pages(self, self.spec.keys, is_key=True)
        if self.spec.latent:  # its values take no bytes
            return keys, np.empty((self.n_pages * PAGE_SIZE, self.spec.n_kv_heads, 0), np.uint8)
        return keys, Pages(self, self.spec.values, is_key=False)

    def shard_fields(self) -> Iterator[dict[str, Any]]:
        """What a launch needs to know about each shard."""
        for number, pages in enumerate(self.shard_pages):
            yield {
                "keys": self.keys.shards[number],
                "values": None if self.spec.latent else self.values.shards[number],
                "key_dim": self.spec.head_dim,
                "n_kv_heads": self.spec.n_kv_heads,
                "first_page": pages.start,
                "n_pages": len(pages),
            }
