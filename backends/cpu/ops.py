"""The ops on the CPU. Each checks its shapes, since kernels check nothing, and then launches kernels.

Whether a launch runs at once or goes on a tape is up to the subclass: see `backend.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from refllm.backends.batch import PAGE_SIZE, Batch
from refllm.backends.cache import LayerCache
from refllm.backends.cpu.cache import CpuCache
from refllm.backends.cpu.calls import Kernel
from refllm.backends.cpu.formats.layout import GROUP, Layout
from refllm.backends.cpu.kernels import activations, attention, matmul, rows
from refllm.backends.cpu.simd import LANES
from refllm.backends.cpu.tape import Launch
from refllm.backends.cpu.tensor import CpuTensor, Size
from refllm.backends.cpu.weights import CpuMatrix
from refllm.backends.ops import Ops, Rope
from refllm.errors import InvalidInputError

T = TypeVar("T")
NO_SINK = -1e38  # a score whose weight is zero, but finite so that differences are not NaN


class CpuOps(Ops, ABC):
    tensor_type = CpuTensor
    threads: int

    @abstractmethod
    def launch(self, *launches: Launch) -> None:
        """Run them, now or at every replay."""

    @abstractmethod
    def new(self, *shape: Size, dtype: DTypeLike = np.float32) -> CpuTensor:
        """A tensor with nothing in it yet."""

    @abstractmethod
    def count(self, batch: Batch, of: Callable[[Batch], int]) -> Size:
        """A size that depends on the batch."""

    @abstractmethod
    def read(
        self, batch: Batch, fill: Callable[[Batch], np.ndarray], *shape: Size, dtype: DTypeLike = np.int32
    ) -> CpuTensor:
        """An array that Python makes from the batch."""

    @abstractmethod
    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` returns, perhaps remembered from an earlier op with the same key."""

    def embed(self, table: CpuMatrix, batch: Batch) -> CpuTensor:
        return self.read(batch, table.look_up, self.count(batch, n_tokens), table.shape[1], dtype=np.float32)

    def add(self, x: CpuTensor, y: CpuTensor) -> CpuTensor:
        _expect("+", y, x.shape)
        return self._by_token(rows.add, x, _flat(x), _flat(y))

    def scale(self, x: CpuTensor, factor: float) -> CpuTensor:
        return self._by_token(rows.scale, x, _flat(x), float(factor))

    def swiglu(self, gate: CpuTensor, up: CpuTensor) -> CpuTensor:
        _expect("swiglu", up, gate.shape)
        return self._by_token(rows.swiglu, gate, _flat(gate), _flat(up))

    def rms_norm(self, x: CpuTensor, weight: np.ndarray, eps: float) -> CpuTensor:
        parts = x.reshape(-1, x.width // x.shape[-1], x.shape[-1])
        return self._by_token(rows.rms_norm, x, parts, _vector("rms_norm", weight, x.shape[-1]), float(eps))

    def rope(self, x: CpuTensor, batch: Batch, rope: Rope) -> CpuTensor:
        tokens, pairs = self.count(batch, n_tokens), len(rope.frequencies)
        _expect("rope", x, (tokens, x.shape[1], max(x.shape[-1], 2 * pairs)))
        turns = self.once(
            rope,
            lambda: self.read(batch, lambda b: rope.turns(b.positions), tokens, 2, pairs, dtype=np.float32),
        )
        return self._by_token(rows.rope, x, x, turns, rope.neox)

    def select(self, x: CpuTensor, batch: Batch) -> CpuTensor:
        _expect("select", x, (self.count(batch, n_tokens), *x.shape[1:]))
        wanted = self.read(batch, lambda b: b.outputs, self.count(batch, n_outputs))
        out = self.new(wanted.shape[0], *x.shape[1:])
        self.launch(Launch(rows.select, (_flat(x), wanted, _flat(out)), out.shape[0]))
        return out

    def matmul(self, x: CpuTensor, weight: CpuMatrix, bias: np.ndarray | None = None) -> CpuTensor:
        (n_out, n_in), layout = weight.shape, weight.layout
        _expect(f"a product with {weight.tensor.name or 'a matrix'}", x, (x.shape[0], n_in))
        biases = _vector("a bias", np.empty(0) if bias is None else bias, 0 if bias is None else n_out)
        prepared, out = self._prepare(x, layout), self.new(x.shape[0], n_out)
        room = 0 if layout.is_float else n_in // GROUP * layout.expanded.block_bytes
        expanded = self.new(self.threads, room, dtype=np.uint8)
        launches = []
        if weight.streamed:
            panels = self.new(self.threads, LANES * weight.rows.shape[1], dtype=np.uint8)
            arguments = layout, CpuTensor.holding(weight.rows), panels, True
            launches.append(Launch(matmul.interleave, arguments, weight.n_panels))
        else:
            panels = weight.panels
        operands = layout, panels, weight.streamed, prepared, biases, out, expanded
        self.launch(*launches, Launch(matmul.matmul, operands, weight.n_panels, chained=weight.streamed))
        return out

    def store(self, cache: LayerCache, k: CpuTensor, v: CpuTensor, batch: Batch) -> None:
        assert isinstance(cache, CpuCache)
        tokens = self.count(batch, n_tokens)
        for tensor in (k, v):
            _expect("this cache", tensor, (tokens, cache.spec.n_kv_heads, cache.spec.head_dim))
        slots = self._from_pages(batch, cache, "slots", tokens)
        converted = self.new(tokens, cache.padded_head, dtype=cache.key_tensor.dtype)
        arguments = k, v, slots, cache.key_tensor, cache.value_tensor, converted
        self.launch(Launch(attention.store_kv, arguments, tokens))

    def attend(
        self, q: CpuTensor, cache: LayerCache, batch: Batch, scale: float, sinks: np.ndarray | None = None
    ) -> CpuTensor:
        assert isinstance(cache, CpuCache)
        spec, tokens = cache.spec, self.count(batch, n_tokens)
        group = q.shape[1] // spec.n_kv_heads
        _expect("attention", q, (tokens, group * spec.n_kv_heads, spec.head_dim))
        tiles = self.once("tiles", lambda: self.read(batch, _tiles, self.count(batch, _n_tiles), 3))
        key_ranges = self.once(
            ("keys", spec.window), lambda: self.read(batch, lambda b: b.key_ranges(spec.window), tokens, 2)
        )
        table_shape = self.count(batch, _n_spans), self.count(batch, _n_table_columns)
        page_table = self._from_pages(batch, cache, "page_table", *table_shape)
        sink_scores = _vector("sinks", np.full(q.shape[1], NO_SINK) if sinks is None else sinks, q.shape[1])
        out, height = self.new(*q.shape), attention.TILE_TOKENS * group + 2 * attention.MANY_ROWS
        scratch = (
            self.new(self.threads, height, cache.padded_head),
            self.new(self.threads, height, cache.padded_head),
            self.new(self.threads, height, attention.STATE_WORDS),
            self.new(self.threads, height, 2, dtype=np.int32),
            self.new(self.threads, attention.MANY_ROWS, PAGE_SIZE),
        )
        inputs = (
            q,
            float(scale),
            sink_scores,
            cache.key_tensor,
            cache.value_tensor,
            tiles,
            key_ranges,
            page_table,
        )
        self.launch(Launch(attention.attend, (*inputs, out, *scratch), tiles.shape[0], spec.n_kv_heads))
        return out

    def _by_token(self, kernel: Kernel, like: CpuTensor, first: CpuTensor, *others: Any) -> CpuTensor:
        """Launch a kernel whose result has the shape of `like`, and is indexed as its first argument is."""
        out = self.new(*like.shape)
        self.launch(Launch(kernel, (first, *others, out.reshape(*first.shape)), like.shape[0]))
        return out

    def _prepare(self, x: CpuTensor, layout: Layout) -> CpuTensor:
        """Activations as products read them. Rows are padded, or a tile's would fight over one cache set."""

        def make() -> CpuTensor:
            if layout.is_float:
                out = self.new(x.shape[0], x.width + LANES)
                self.launch(Launch(rows.scale, (x, 1.0, out), x.shape[0]))
            else:
                out = self.new(x.shape[0], (x.width // GROUP + 4) * activations.RECORD_WORDS, dtype=np.int32)
                self.launch(
                    Launch(activations.quantize, (activations.Order(layout.stride), x, out), x.shape[0])
                )
            return out

        return self.once((x.buffer, layout.is_float, layout.stride), make)

    def _from_pages(self, batch: Batch, cache: LayerCache, attribute: str, *shape: Size) -> CpuTensor:
        n_pages = cache.n_pages

        def checked(batch: Batch) -> np.ndarray:
            batch.check_pages(n_pages)
            return getattr(batch, attribute)

        return self.once((attribute, n_pages), lambda: self.read(batch, checked, *shape))


def n_tokens(batch: Batch) -> int:
    return batch.size


def n_outputs(batch: Batch) -> int:
    return len(batch.outputs)


def _n_spans(batch: Batch) -> int:
    return len(batch.spans)


def _n_table_columns(batch: Batch) -> int:
    return batch.page_table.shape[1]


def _n_tiles(batch: Batch) -> int:
    return sum(-(-span.length // attention.TILE_TOKENS) for span in batch.spans)


def _tiles(batch: Batch) -> np.ndarray:
    """Each span cut into runs of a few tokens: (span, first token, count)."""
    tiles, token, step = [], 0, attention.TILE_TOKENS
    for number, span in enumerate(batch.spans):
        tiles += [(number, token + i, min(step, span.length - i)) for i in range(0, span.length, step)]
        token += span.length
    return np.array(tiles, np.int32)


def _flat(x: CpuTensor) -> CpuTensor:
    return x.reshape(-1, x.width)


def _vector(user: str, values: np.ndarray, size: int) -> CpuTensor:
    if values.shape != (size,):
        raise InvalidInputError(f"{user} needs a vector of {size} values, not shape {values.shape}")
    return CpuTensor.holding(np.ascontiguousarray(values, np.float32))


def _expect(user: str, x: CpuTensor, shape: tuple[Size, ...]) -> None:
    if x.shape != shape:
        wanted, found = ([size if isinstance(size, int) else "T" for size in s] for s in (shape, x.shape))
        raise InvalidInputError(f"{user} needs a tensor of shape {wanted}, not {found}")
