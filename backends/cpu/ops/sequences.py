"""Ops through which a token depends on the tokens before it: attention and the recurrent layers."""

import operator
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from refllm.backends.batch import PAGE_SIZE, Batch
from refllm.backends.cache import Encoding, LayerCache
from refllm.backends.cpu.cache import CpuCache, padded_units, unit, whole_vectors
from refllm.backends.cpu.kernels import attention, pages, recurrent
from refllm.backends.cpu.ops.base import Launcher, constant
from refllm.backends.cpu.ops.pieces import EXTRA_RESULTS, plan_attention
from refllm.backends.cpu.tape import Launch
from refllm.backends.recording import Size, TapeTensor, expect_shape, flat, n_tokens
from refllm.backends.state import LayerState

PIECES_PER_THREAD = 8


class SequenceOps(Launcher):
    def store(self, cache: LayerCache, k: TapeTensor, v: TapeTensor, batch: Batch) -> None:
        assert isinstance(cache, CpuCache)
        spec, tokens, encoded = cache.spec, self.count(batch, n_tokens), []
        for x, encoding in ((k, spec.keys), (v, spec.values)):
            expect_shape("this cache", x, (tokens, spec.n_kv_heads, spec.head_dim))
            encoded.append(self.new(tokens, spec.n_kv_heads, padded_units(encoding), dtype=unit(encoding)))
            self.launch(
                Launch(pages.encode, (_stored(encoding), self._rotate(x, encoding), encoded[-1]), tokens)
            )
        slots = self._checked(batch, Batch.check_pages, cache.n_pages, _slots, tokens)
        self.launch(Launch(pages.put, (*encoded, slots, cache.key_tensor, cache.value_tensor), tokens))

    def attend(
        self, q: TapeTensor, cache: LayerCache, batch: Batch, scale: float, sinks: np.ndarray | None = None
    ) -> TapeTensor:
        assert isinstance(cache, CpuCache)
        spec, tokens = cache.spec, self.count(batch, n_tokens)
        group, width = q.shape[1] // spec.n_kv_heads, whole_vectors(spec.head_dim)
        expect_shape("attention", q, (tokens, group * spec.n_kv_heads, spec.head_dim))
        sinks = np.full(q.shape[1], attention.NO_SCORE) if sinks is None else sinks

        wanted = PIECES_PER_THREAD * self.threads // spec.n_kv_heads
        pieces, owned, key_ranges = self.once(
            ("pieces", spec.window, wanted), partial(self._plan, batch, spec.window, wanted)
        )
        table_shape = self.count(batch, _n_spans), self.count(batch, _n_table_columns)
        page_table = self._checked(batch, Batch.check_pages, cache.n_pages, _page_table, *table_shape)
        results = self.new(
            self.derive(tokens, operator.add, EXTRA_RESULTS), q.shape[1], attention.MIXED + width
        )
        height = attention.TILE_TOKENS * group + 2 * attention.MANY_ROWS
        scratch = (
            self.new(self.threads, height, width),
            self.new(self.threads, height, attention.MIXED + width),
            self.new(self.threads, height, 2, dtype=np.int32),
            self.new(self.threads, attention.SEGMENT_PAGES, height, PAGE_SIZE),
            self.new(self.threads, spec.head_dim, PAGE_SIZE),
            self.new(self.threads, PAGE_SIZE, spec.head_dim),
        )
        stored = (
            _stored(spec.keys, transposed=True),
            cache.key_tensor,
            _stored(spec.values),
            cache.value_tensor,
        )
        inputs = self._rotate(q, spec.keys), float(scale), *stored, pieces, key_ranges, page_table
        out = self.new(*q.shape)
        self.launch(
            Launch(attention.attend, (*inputs, results, *scratch), pieces.shape[0], spec.n_kv_heads),
            Launch(attention.finish, (results, owned, constant("sinks", sinks, q.shape[1]), out), tokens),
        )
        return self._rotate(out, spec.values)

    def causal_conv(self, x: TapeTensor, kernel: np.ndarray, state: LayerState, batch: Batch) -> TapeTensor:
        taps, channels = state.spec.conv_taps, state.spec.conv_channels
        expect_shape("this convolution", x, (self.count(batch, n_tokens), channels))
        spans, state_out = self._state_slots(batch, state)
        weights, history = (
            constant("a convolution", kernel, taps, channels),
            TapeTensor.holding(state.history),
        )
        out, windows = self.new(*x.shape), self.new(self.threads, taps, recurrent.CHANNELS)
        arguments = x, weights, spans, state_out, history, out, windows
        self.launch(
            Launch(recurrent.causal_conv, arguments, spans.shape[0], -(-channels // recurrent.CHANNELS))
        )
        return out

    def delta_rule(
        self,
        q: TapeTensor,
        k: TapeTensor,
        v: TapeTensor,
        alpha: TapeTensor,
        beta: TapeTensor,
        rates: np.ndarray,
        state: LayerState,
        batch: Batch,
        eps: float,
    ) -> TapeTensor:
        tokens, heads, width = self.count(batch, n_tokens), state.spec.n_heads, state.spec.head_dim
        for x, shape in zip(
            (q, k, v, alpha, beta), [(q.shape[1], width)] * 2 + [(heads, width)] + [(heads,)] * 2, strict=True
        ):
            expect_shape("the delta rule", x, (tokens, *shape))
        spans, state_out = self._state_slots(batch, state)
        inputs = q, k, v, alpha, beta, constant("the delta rule", rates, heads), float(eps), spans, state_out
        scratch = self.new(self.threads, width, width), self.new(self.threads, 2, whole_vectors(width))
        out = self.new(*v.shape)
        arguments = *inputs, TapeTensor.holding(state.memory), out, *scratch
        self.launch(Launch(recurrent.delta_rule, arguments, spans.shape[0], heads))
        return out

    def _rotate(self, x: TapeTensor, encoding: Encoding) -> TapeTensor:
        return x if encoding.rotation == 1 else self.by_token(pages.rotate, x, flat(x), encoding.rotation)

    def _plan(self, batch: Batch, window: int, wanted: int) -> tuple[TapeTensor, ...]:
        plan, tokens = lru_cache(1)(lambda b: plan_attention(b, window, wanted)), self.count(batch, n_tokens)
        n_pieces = self.count(batch, lambda b: len(plan(b).pieces))
        return (
            self.read(batch, lambda b: plan(b).pieces, n_pieces, attention.PIECE_WORDS),
            self.read(batch, lambda b: plan(b).owned, self.derive(tokens, operator.add, 1)),
            self.read(batch, lambda b: b.key_ranges(window), tokens, 2),
        )

    def _state_slots(self, batch: Batch, state: LayerState) -> tuple[TapeTensor, TapeTensor]:
        checked = partial(self._checked, batch, Batch.check_states, state.n_slots)
        n_spans, tokens = self.count(batch, _n_spans), self.count(batch, n_tokens)
        return checked(_spans, n_spans, 3), checked(_state_out, tokens)

    def _checked(
        self,
        batch: Batch,
        check: Callable[[Batch, int], None],
        limit: int,
        get: Callable[[Batch], np.ndarray],
        *shape: Size,
    ) -> TapeTensor:
        """An array of page or slot numbers, which are about to become addresses."""

        def fill(batch: Batch) -> np.ndarray:
            check(batch, limit)
            return get(batch)

        return self.once((get, limit), lambda: self.read(batch, fill, *shape))


_slots, _page_table, _state_out = map(operator.attrgetter, ("slots", "page_table", "state_out"))


def _spans(batch: Batch) -> np.ndarray:
    return np.array([(r.start, r.stop, s) for r, s in zip(batch.span_rows(), batch.state_in, strict=True)])


def _n_spans(batch: Batch) -> int:
    return len(batch.spans)


def _n_table_columns(batch: Batch) -> int:
    return batch.page_table.shape[1]


def _stored(encoding: Encoding, transposed: bool = False) -> pages.Stored:
    return pages.Stored(encoding.format.name.lower(), transposed)
