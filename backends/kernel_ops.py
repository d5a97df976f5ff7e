"""The ops of every fast backend. Each checks shapes, reads what it needs of the batch, and calls a kernel.

Kernels check nothing, so no wrong shape, page or slot may get past here. Launches run at once in
`KernelBackend` (eager mode), and go on a tape in `Recorder`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from refllm.backends.activations import ACTIVATIONS, GATES
from refllm.backends.batch import PAGE_SIZE, Batch, pages_for
from refllm.backends.cache import CacheSpec, LayerCache
from refllm.backends.hadamard import Hadamard
from refllm.backends.kernels import InputKernels, Kernels, StateSlots, VisibleKeys
from refllm.backends.ops import Ops, Rope, Tensor, Vector, checked_rows, head_routing
from refllm.backends.recording import Fill, Size, TapeTensor, upper_bound
from refllm.backends.router import Router
from refllm.backends.state import LayerState
from refllm.backends.table import HostTable
from refllm.errors import InvalidInputError, UnsupportedError

P = ParamSpec("P")
R = TypeVar("R")


class KernelOps(Ops, ABC):
    tensor_type = TapeTensor

    @property
    @abstractmethod
    def kernels(self) -> Kernels: ...

    @abstractmethod
    def launch(self, *launches: Any) -> None:
        """Run the backend's launches, now or at every replay."""

    @abstractmethod
    def new(self, *shape: Size, dtype: DTypeLike = np.float32) -> TapeTensor:
        """An uninitialized tensor."""

    @abstractmethod
    def constant(self, array: np.ndarray) -> TapeTensor:
        """A tensor that is the same for every batch."""

    # These five are eager here. `Recorder` defers them to each replay.

    def count(self, batch: Batch, of: Callable[[Batch], int], per_token: int = 1) -> Size:
        """A size that depends on the batch, and is at most `per_token` for each of its tokens."""
        return of(batch)

    def read(
        self, batch: Batch, fill: Fill, *shape: Size, dtype: DTypeLike = np.int32, padding: int | None = 0
    ) -> TapeTensor:
        """A tensor that the host makes from the batch. See `Input`."""
        return self.constant(np.ascontiguousarray(fill(batch), dtype))

    def takes_tokens(self, batch: Batch) -> bool:
        """Whether a kernel may count on token ids, as opposed to embeddings."""
        return batch.tokens is not None

    def check(self, batch: Batch, function: Callable[..., None], *arguments: int) -> None:
        """Check the batch before any kernel sees it."""
        function(batch, *arguments)

    def once(self, key: Hashable, make: Callable[[], R]) -> R:
        """What `make` returns. On a tape, ops with the same key share one result."""
        return make()

    def embed(self, table: HostTable, batch: Batch) -> TapeTensor:
        kernels = self.kernels
        if not (isinstance(kernels, InputKernels) and table.embeds_on_device and self.takes_tokens(batch)):
            return self._read_rows(batch, table.look_up, table.shape[1])
        self.check(batch, _check_tokens, table.shape[0])
        tokens = self.read(batch, lambda b: np.asarray(b.tokens), self.count(batch, n_tokens))
        return self._result((*tokens.shape, table.shape[1]), kernels.embed, table, tokens)

    def look_up(self, table: HostTable, batch: Batch, rows: Fill) -> TapeTensor:
        def fill(batch: Batch) -> np.ndarray:
            return table.decode_rows(checked_rows(rows(batch).reshape(batch.size), table.shape[0]))

        return self._read_rows(batch, fill, table.shape[1])

    def given(self, batch: Batch, width: int) -> TapeTensor:
        self.check(batch, Batch.check_embeddings, width)
        return self._read_rows(batch, lambda b: np.asarray(b.embeddings), width)

    def add(self, x: TapeTensor, y: TapeTensor) -> TapeTensor:
        _expect("+", y, *x.shape)
        return self._by_row(x.shape, self.kernels.add, x, y)

    def scale(self, x: TapeTensor, factor: float) -> TapeTensor:
        return self._by_row(x.shape, self.kernels.scale, x, float(factor))

    def clamp(self, x: TapeTensor, low: float, high: float) -> TapeTensor:
        return self._by_row(x.shape, self.kernels.clamp, x, float(low), float(high))

    def multiply(self, x: TapeTensor, y: TapeTensor) -> TapeTensor:
        shape = x.shape
        if y.shape != shape:
            if len(x.shape) == len(y.shape) == 3 and x.shape[1] == 1:
                shape = x.shape[0], y.shape[1], x.shape[2]
            _expect("multiply", y, *shape[:-1], 1)
        return self._by_row(shape, self.kernels.multiply, x, y)

    def activate(self, x: TapeTensor, kind: str) -> TapeTensor:
        return self._by_row(x.shape, self.kernels.activate, x, _one_of(ACTIVATIONS, kind))

    def glu(self, gate: TapeTensor, up: TapeTensor, kind: str) -> TapeTensor:
        _expect("glu", up, *gate.shape)
        return self._by_row(gate.shape, self.kernels.glu, gate, up, _one_of(GATES, kind))

    def rms_norm(self, x: TapeTensor, weight: Vector, eps: float) -> TapeTensor:
        weight = self._vector("a norm", weight, x.shape[-1])
        return self._by_row(x.shape, self.kernels.rms_norm, x, weight, float(eps))

    def layer_norm(self, x: TapeTensor, weight: Vector, bias: Vector, eps: float) -> TapeTensor:
        weight, bias = (self._vector("a norm", values, x.shape[-1]) for values in (weight, bias))
        return self._by_row(x.shape, self.kernels.layer_norm, x, weight, bias, float(eps))

    def rope(self, x: TapeTensor, batch: Batch, rope: Rope) -> TapeTensor:
        pairs = len(rope.frequencies)
        _expect("rope", x, self.count(batch, n_tokens), x.shape[1], max(x.shape[-1], 2 * pairs))
        table = self.once(rope, lambda: self._cos_sin(batch, rope))
        return self._by_row(x.shape, self.kernels.rope, x, table, rope.neox)

    def columns(self, x: TapeTensor, start: int, stop: int) -> TapeTensor:
        if not 0 <= start < stop <= x.shape[-1]:
            raise InvalidInputError(f"columns {start} to {stop} are not all among {x.shape[-1]}")
        return self._by_row((*x.shape[:-1], int(stop - start)), self.kernels.columns, x, int(start))

    def concat(self, a: TapeTensor, b: TapeTensor) -> TapeTensor:
        shared = len(a.shape) == len(b.shape) == 3 and a.shape[1] == 1
        _expect("concat", a, *((b.shape[0], 1) if shared else b.shape[:-1]), a.shape[-1])
        return self._by_row((*b.shape[:-1], a.shape[-1] + b.shape[-1]), self.kernels.concat, a, b)

    def hadamard(self, x: TapeTensor, rotation: Hadamard) -> TapeTensor:
        _expect("this rotation", x, *x.shape[:-1], len(rotation.signs))
        arrays = rotation.order.astype(np.int32), rotation.signs.astype(np.float32)
        order, signs = self.once(rotation, lambda: [self.constant(array) for array in arrays])
        rotate = partial(self._by_row, x.shape, self.kernels.hadamard, x, order, signs, rotation.block_size)
        return self.once((rotation, x.buffer), rotate)  # Q, K and V share one

    def select(self, x: TapeTensor, batch: Batch) -> TapeTensor:
        _expect("select", x, self.count(batch, n_tokens), *x.shape[1:])
        rows = self.read(batch, lambda b: b.outputs, self.count(batch, n_outputs))
        return self._result((*rows.shape, *x.shape[1:]), self.kernels.select, x, rows)

    def matmul(self, x: TapeTensor, weight: HostTable, bias: Vector | None = None) -> TapeTensor:
        n_out, n_in = weight.shape
        _expect(f"a product with {weight.tensor.name or 'a matrix'}", x, x.shape[0], n_in)
        bias = self._vector("a bias", bias, n_out)
        return self._by_row((x.shape[0], n_out), self.kernels.matmul, x, weight, bias)

    def route(self, scores: TapeTensor, k: int) -> TapeTensor:
        _expect("route", scores, scores.shape[0], scores.width)
        if not 1 <= k <= scores.width:
            raise InvalidInputError(f"{k} experts cannot be chosen from {scores.width}")
        return self._by_row((scores.shape[0], 2, k), self.kernels.route, scores)

    def route_by(self, scores: TapeTensor, k: int, router: Router, bias: Vector | None = None) -> TapeTensor:
        _expect("route_by", scores, scores.shape[0], scores.width)
        router.check(scores.width, k)
        bias = self._vector("a router's bias", bias, scores.width)
        return self._by_row((scores.shape[0], 2, k), self.kernels.route_by, scores, router, bias)

    def matmul_experts(
        self, x: TapeTensor, weights: HostTable, routing: TapeTensor, bias: Vector | None = None
    ) -> TapeTensor:
        n_experts, n_out, n_in = weights.shape
        tokens, k = _routed(x, routing)
        _expect("a product with experts", x, *((tokens, n_in) if len(x.shape) == 2 else (tokens, k, n_in)))
        bias = self._vector("a bias", bias, n_experts, n_out)
        return self._by_row((tokens, k, n_out), self.kernels.matmul_experts, x, weights, routing, bias)

    def scale_experts(self, y: TapeTensor, routing: TapeTensor, scales: Vector) -> TapeTensor:
        _expect("scale_experts", y, *_routed(y, routing), y.shape[-1])
        scales = self._vector("scale_experts", scales, scales.shape[0])
        return self._by_row(y.shape, self.kernels.scale_experts, y, routing, scales)

    def matmul_heads(self, x: TapeTensor, weights: HostTable) -> TapeTensor:
        n_heads, _, n_in = weights.shape
        tokens = x.shape[0]
        _expect("a product for each head", x, tokens, n_heads, n_in)

        def routing() -> TapeTensor:
            longest = self.constant(head_routing(upper_bound(tokens), n_heads))
            return replace(longest, shape=(tokens, 2, n_heads))

        return self.matmul_experts(x, weights, self.once(("every head", tokens, n_heads), routing))

    def mix(self, y: TapeTensor, routing: TapeTensor) -> TapeTensor:
        tokens, k = _routed(y, routing)
        _expect("mix", y, tokens, k, y.shape[-1])
        return self._by_row((tokens, y.shape[-1]), self.kernels.mix, y, routing)

    def store(self, cache: LayerCache, k: TapeTensor, v: TapeTensor | None, batch: Batch) -> None:
        spec = cache.spec
        tokens = self.count(batch, n_tokens)
        if (v is None) != spec.latent:
            raise InvalidInputError("a latent cache takes only keys, and any other takes values too")
        _expect("this cache", k, tokens, spec.n_kv_heads, spec.head_dim)
        if v is not None:
            _expect("this cache", v, tokens, spec.n_kv_heads, spec.values.width)
        self._prepare_pages(cache, batch)
        read = partial(self.read, batch, lambda b: b.for_window(spec.window).slots, tokens, padding=-1)
        self.kernels.store(cache, k, v, self.once(("slots", spec.window), read))

    def attend(
        self, q: TapeTensor, cache: LayerCache, batch: Batch, scale: float, sinks: Vector | None = None
    ) -> TapeTensor:
        spec = cache.spec
        n_heads = max(1, q.shape[1] // spec.n_kv_heads) * spec.n_kv_heads
        _expect("attention", q, self.count(batch, n_tokens), n_heads, spec.head_dim)
        sinks = self._vector("attention sinks", sinks, n_heads)
        self._prepare_pages(cache, batch)
        mask = spec.window, spec.chunked
        keys = self.once(("keys", mask, cache.n_pages), lambda: self._visible_keys(batch, cache))
        shape = (*q.shape[:2], spec.values.width)
        return self._result(shape, self.kernels.attend, q, cache, batch, keys, float(scale), sinks)

    def causal_conv(self, x: TapeTensor, kernel: Vector, state: LayerState, batch: Batch) -> TapeTensor:
        n_earlier, channels = state.spec.history_shape
        _expect("this convolution", x, self.count(batch, n_tokens), channels)
        kernel = self._vector("this convolution", kernel, n_earlier + 1, channels)
        return self._result(x.shape, self.kernels.causal_conv, x, kernel, state, self._slots(batch, state))

    def delta_rule(
        self,
        q: TapeTensor,
        k: TapeTensor,
        v: TapeTensor,
        alpha: TapeTensor,
        beta: TapeTensor,
        rates: Vector,
        state: LayerState,
        batch: Batch,
        eps: float,
    ) -> TapeTensor:
        n_heads, head_dim, value_dim = state.spec.memory_shape
        if value_dim != head_dim:
            raise UnsupportedError("only the reference backend has a delta rule whose state is not square")
        tokens = self.count(batch, n_tokens)
        for x, heads in ((q, k.shape[1]), (k, k.shape[1]), (v, n_heads)):
            _expect("the delta rule", x, tokens, heads, head_dim)
        for gate in (alpha, beta):
            _expect("the delta rule", gate, tokens, n_heads)
        inputs = q, k, v, alpha, beta, self._vector("the delta rule", rates, n_heads)
        slots = self._slots(batch, state)
        return self._result(v.shape, self.kernels.delta_rule, inputs, state, slots, float(eps))

    def selective_scan(
        self,
        x: TapeTensor,
        B: TapeTensor,
        C: TapeTensor,
        dt: TapeTensor,
        rates: Vector,
        skip: Vector,
        state: LayerState,
        batch: Batch,
    ) -> TapeTensor:
        n_heads, state_size, head_dim = state.spec.memory_shape
        tokens = self.count(batch, n_tokens)
        _expect("the scan", x, tokens, n_heads, head_dim)
        _expect("the scan", dt, tokens, n_heads)
        for projection in (B, C):
            _expect("the scan", projection, tokens, B.shape[1], state_size)
        if n_heads % B.shape[1]:
            raise InvalidInputError(f"the scan's {n_heads} heads cannot share {B.shape[1]} groups evenly")
        inputs = x, B, C, dt, *(self._vector("the scan", values, n_heads) for values in (rates, skip))
        return self._result(x.shape, self.kernels.selective_scan, inputs, state, self._slots(batch, state))

    def affine(self, x: TapeTensor, weight: Vector | None = None, bias: Vector | None = None) -> TapeTensor:
        _expect("affine", x, x.shape[0], x.width)
        weight, bias = (self._vector("affine", values, x.width) for values in (weight, bias))
        return self._by_row(x.shape, self.kernels.affine, x, weight, bias)

    def token_tiles(self, batch: Batch, size: int) -> TapeTensor:
        """For kernels that take several tokens of a span at once: first row and count, [T, 2]."""
        read = partial(self.read, batch, partial(_token_tiles, size=size), self.count(batch, n_tokens), 2)
        return self.once(("tiles", size), read)

    def _result(
        self,
        shape: tuple[Size, ...],
        kernel: Callable[Concatenate[TapeTensor, P], None],
        *arguments: P.args,
        **options: P.kwargs,
    ) -> TapeTensor:
        out = self.new(*shape)
        kernel(out, *arguments, **options)
        return out

    _by_row = _result  # for an op that treats each row alone: see `row_ops.py`

    def _vector(self, user: str, values: Vector | None, *shape: int) -> Tensor:
        if isinstance(values, np.ndarray):
            values = self.constant(np.ascontiguousarray(values, np.float32))
        if values is not None:
            _expect(user, values, *shape)
        return values

    def _read_rows(self, batch: Batch, fill: Fill, *shape: int) -> TapeTensor:
        return self.read(batch, fill, self.count(batch, n_tokens), *shape, dtype=np.float32)

    def _cos_sin(self, batch: Batch, rope: Rope) -> TapeTensor:
        pairs = len(rope.frequencies)
        kernels = self.kernels
        if not isinstance(kernels, InputKernels):
            return self._read_rows(batch, lambda b: rope.cos_sin(b.positions), 2, pairs)
        n_axes = 1 if rope.axes is None else int(rope.axes.max()) + 1
        tokens = self.count(batch, n_tokens)
        positions = self.read(batch, partial(_positions, n_axes=n_axes), tokens, n_axes)
        return self._result((tokens, 2, pairs), kernels.cos_sin, positions, rope)

    def _visible_keys(self, batch: Batch, cache: LayerCache) -> VisibleKeys:
        tables = lru_cache(1)(partial(_key_tables, spec=cache.spec))  # once for each batch
        n_pages = self.count(batch, lambda b: len(tables(b)[1]), per_token=cache.n_pages)
        return VisibleKeys(
            self.read(batch, lambda b: tables(b)[0], self.count(batch, n_tokens), 3),
            self.read(batch, lambda b: tables(b)[1], n_pages, padding=None),
        )

    def _prepare_pages(self, cache: LayerCache, batch: Batch) -> None:
        self.check(batch, _check_pages, cache.spec.window, cache.n_pages)
        if cache.needs_commit:
            self.check(batch, cache.commit_for)

    def _slots(self, batch: Batch, state: LayerState) -> StateSlots:
        def read() -> StateSlots:
            tokens = self.count(batch, n_tokens)
            return StateSlots(
                self.read(batch, _spans, self.count(batch, lambda b: len(b.spans)), 3),
                self.read(batch, lambda b: b.span_of, tokens),
                self.read(batch, lambda b: b.state_out, tokens),
            )

        self.check(batch, Batch.check_states, state.n_slots)
        if state.needs_commit:
            self.check(batch, state.commit_for)
        return self.once("state slots", read)


def n_tokens(batch: Batch) -> int:
    return batch.size


def n_outputs(batch: Batch) -> int:
    return len(batch.outputs)


def _check_tokens(batch: Batch, n_vocab: int) -> None:
    assert batch.tokens is not None
    if (last := max(batch.tokens.tolist())) >= n_vocab:  # for a few tokens, quicker than NumPy
        raise InvalidInputError(f"token id {last} is outside the vocabulary of {n_vocab}")


def _positions(batch: Batch, n_axes: int) -> np.ndarray:
    """Text has one position for all axes. -> [T, axes]"""
    axes = [0] * n_axes if len(batch.positions) == 1 else list(range(n_axes))
    return batch.positions[axes].T


def _check_pages(batch: Batch, window: int, n_pages: int) -> None:
    batch.for_window(window).check_pages(n_pages)


def _key_tables(batch: Batch, spec: CacheSpec) -> tuple[np.ndarray, np.ndarray]:
    """The arrays of `VisibleKeys`. Pages before a sliding window are left out: they may have been freed."""
    ranges = np.empty((batch.size, 3), np.int32)
    ranges[:, :2] = spec.key_ranges(batch)
    visible = []
    n_pages = 0
    page_table = batch.for_window(spec.window).page_table
    for span, rows, pages in zip(batch.spans, batch.span_rows(), page_table, strict=True):
        first_page = int(ranges[rows.start, 0]) // PAGE_SIZE
        ranges[rows.start : rows.stop, 2] = n_pages - first_page
        visible.append(pages[first_page : pages_for(span.stop)])
        n_pages += len(visible[-1])
    return ranges, np.concatenate(visible)


def _token_tiles(batch: Batch, size: int) -> np.ndarray:
    """The last come first, as they have the most keys to attend to. Empty ones fill the rest."""
    tiles = [(first, min(size, rows.stop - first)) for rows in batch.span_rows() for first in rows[::size]]
    return np.array(tiles[::-1] + [(0, 0)] * (batch.size - len(tiles)), np.int32)


def _spans(batch: Batch) -> np.ndarray:
    return np.array([(r.start, r.stop, s) for r, s in zip(batch.span_rows(), batch.state_in, strict=True)])


def _routed(x: TapeTensor, routing: TapeTensor) -> tuple[Size, int]:
    """The number of tokens, and of experts for each."""
    _expect("a routing", routing, x.shape[0], 2, routing.shape[-1])
    return x.shape[0], routing.shape[-1]


def _expect(user: str, x: TapeTensor, *shape: Size) -> None:
    if x.shape != shape:
        wanted, found = ([size if isinstance(size, int) else "T" for size in s] for s in (shape, x.shape))
        raise InvalidInputError(f"{user} needs a tensor of shape {wanted}, not {found}")


def _one_of(known: Collection[str], kind: str) -> str:
    if kind not in known:
        raise InvalidInputError(f"there is no activation {kind!r}; choose from {', '.join(known)}")
    return kind
