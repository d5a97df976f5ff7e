"""The paged KV cache in the layout that attention reads. A latent cache has only the keys.

In float, each page and head has keys [Dh, PAGE_SIZE] and values [PAGE_SIZE, Dh]. Quantized, it has for each
block of 32 columns the scales [PAGE_SIZE] and then the bytes of signed codes. Those are in fours along the
axis that is summed over, as `dot16` takes them: keys are [bytes / 4, PAGE_SIZE, 4], and values
[2, 8, bytes, 4] with token 32 i + j + 8 k at [i, j, :, k]. No two tokens share a byte.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from refllm.backends.batch import PAGE_SIZE, Batch
from refllm.backends.cache import CacheSpec, Encoding, LayerCache
from refllm.backends.cpu.simd import LANES
from refllm.backends.memory import NEEDS_COMMIT, CommittedRows, reserve_zeros
from refllm.backends.recording import TapeTensor, round_up
from refllm.backends.state import LayerState

CODE_SIGNS = {"Q8_0": 0, "Q4_0": 0x88}  # flipping them turns a byte's codes into two's complement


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
        value_page = (value_units, PAGE_SIZE) if is_quantized(v) else (PAGE_SIZE, value_units)
        pages = (self.n_pages, self.spec.n_kv_heads)
        return (
            reserve_zeros((*pages, n_units(k), PAGE_SIZE), unit(k)),
            reserve_zeros((*pages, *value_page), unit(v)),
        )

    def commit_for(self, batch: Batch) -> None:
        self._committed.include(batch.for_window(self.spec.window).page_table)

    def read_bytes(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        page, place = np.divmod(slots, PAGE_SIZE)
        self._committed.include(page)
        k = _read(self.keys, self.spec.keys, page, place, transposed=True)
        if self.spec.latent:
            return k, k[..., :0].copy()
        return k, _read(self.values, self.spec.values, page, place, transposed=False)

    def write_bytes(self, slots: np.ndarray, k: np.ndarray, v: np.ndarray) -> None:
        page, place = np.divmod(slots, PAGE_SIZE)
        self._committed.include(page)
        _write(self.keys, self.spec.keys, page, place, np.ascontiguousarray(k), transposed=True)
        if not self.spec.latent:
            _write(self.values, self.spec.values, page, place, np.ascontiguousarray(v), transposed=False)


def _read(
    pages: np.ndarray, encoding: Encoding, page: np.ndarray, place: np.ndarray, transposed: bool
) -> np.ndarray:
    rows = np.empty((len(page), pages.shape[1], encoding.row_bytes), np.uint8)
    for plain, cached, index in _fields(rows, pages, encoding, page, place, transposed):
        plain[...] = cached[index]
    return _flip_signs(rows, encoding)


def _write(
    pages: np.ndarray,
    encoding: Encoding,
    page: np.ndarray,
    place: np.ndarray,
    rows: np.ndarray,
    transposed: bool,
) -> None:
    for plain, cached, index in _fields(
        _flip_signs(rows, encoding), pages, encoding, page, place, transposed
    ):
        cached[index] = plain


def _flip_signs(rows: np.ndarray, encoding: Encoding) -> np.ndarray:
    if not (bits := CODE_SIGNS.get(encoding.format.name)):
        return rows
    block = [0, 0] + [bits] * (encoding.format.block.itemsize - 2)
    return rows ^ np.resize(np.array(block, np.uint8), encoding.row_bytes)


def _fields(
    rows: np.ndarray,
    pages: np.ndarray,
    encoding: Encoding,
    page: np.ndarray,
    place: np.ndarray,
    transposed: bool,
) -> Iterator[tuple[np.ndarray, np.ndarray, Any]]:
    """Each is a view of the plain rows, a view of the pages, and the index in it that has those rows."""
    if not is_quantized(encoding):
        index = np.s_[page, :, :, place] if transposed else np.s_[page, :, place, : encoding.width]
        yield rows.view(pages.dtype), pages, index
        return
    n_blocks = encoding.width // encoding.format.block_size
    block_units = n_units(encoding) // n_blocks
    plain = rows.view(np.uint16).reshape(*rows.shape[:2], n_blocks, block_units)
    blocks = pages.reshape(*pages.shape[:2], n_blocks, block_units * PAGE_SIZE)
    yield plain[..., 0], blocks, np.s_[page, :, :, place]
    codes = blocks[..., PAGE_SIZE:]
    if transposed:
        words = codes.view(np.uint32).reshape(*blocks.shape[:3], -1, PAGE_SIZE)
        yield plain[..., 1:].view(np.uint32), words, np.s_[page, ..., place]
    else:
        fours = codes.view(np.uint8).reshape(*blocks.shape[:3], PAGE_SIZE // 32, 8, -1, 4)
        i, k, j = np.unravel_index(place, (PAGE_SIZE // 32, 4, 8))
        yield plain[..., 1:].view(np.uint8), fours, np.s_[page, :, :, i, j, :, k]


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


def is_quantized(encoding: Encoding) -> bool:
    return encoding.format.block_size > 1


def unit(encoding: Encoding) -> np.dtype:
    return np.dtype(np.float32 if encoding.format.name == "F32" else np.uint16)  # Numba has no float16


def n_units(encoding: Encoding) -> int:
    return encoding.row_bytes // unit(encoding).itemsize


def padded_units(encoding: Encoding) -> int:
    """A row of floats is read and written in whole vectors."""
    return n_units(encoding) if is_quantized(encoding) else round_up(encoding.width, LANES)
