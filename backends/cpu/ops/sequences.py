"""Ops through which a token depends on the tokens before it: attention and the recurrent layers."""

import operator
from functools import lru_cache

import numpy as np

from refllm.backends.batch import PAGE_SIZE, Batch
from refllm.backends.cache import Encoding
from refllm.backends.cpu.cache import CpuCache, padded_units, unit
from refllm.backends.cpu.executable import Launch
from refllm.backends.cpu.kernels import attention, page_products, pages, recurrent
from refllm.backends.cpu.ops.base import CpuLauncher, flat
from refllm.backends.cpu.ops.pieces import EXTRA_RESULTS, split_attention, tokens_in_a_tile
from refllm.backends.cpu.simd import LANES
from refllm.backends.kernels import StateSlots, VisibleKeys
from refllm.backends.recording import TapeTensor, ceil_div, round_up
from refllm.backends.state import LayerState


class SequenceKernels(CpuLauncher):
    def store(self, cache: CpuCache, k: TapeTensor, v: TapeTensor | None, slots: TapeTensor) -> None:
        self._put(k, cache.spec.keys, slots, cache.key_tensor, transposed=True)
        if v is not None:  # a latent cache has none
            self._put(v, cache.spec.values, slots, cache.value_tensor, transposed=False)

    def attend(
        self,
        out: TapeTensor,
        q: TapeTensor,
        cache: CpuCache,
        batch: Batch,
        keys: VisibleKeys,
        scale: float,
        sinks: TapeTensor | None,
    ) -> None:
        spec = cache.spec
        new = self.ops.new
        tokens, n_heads, head_dim = q.shape
        group = n_heads // spec.n_kv_heads
        tile = tokens_in_a_tile(spec, group)
        settings = spec.window, group, self.threads / spec.n_kv_heads, tile

        def read_split() -> tuple[TapeTensor, TapeTensor]:
            split = lru_cache(1)(lambda b: split_attention(b, *settings))
            n_pieces = self.ops.count(batch, lambda b: len(split(b).pieces))
            return (
                self.ops.read(batch, lambda b: split(b).pieces, n_pieces, attention.PIECE_WORDS),
                self.ops.read(batch, lambda b: split(b).result_starts, self.derive(tokens, operator.add, 1)),
            )

        pieces, result_starts = self.ops.once(("pieces", *settings), read_split)
        width = round_up(spec.values.width, LANES)
        results = new(self.derive(tokens, operator.add, EXTRA_RESULTS), n_heads, page_products.OUTPUT + width)
        height = tile * group + 2 * page_products.MANY_ROWS
        scratch = (
            new(self.threads, height, round_up(head_dim, LANES)),
            new(self.threads, height, page_products.OUTPUT + width),
            new(self.threads, height, 2, dtype=np.int32),
            new(self.threads, attention.SEGMENT_PAGES, height, PAGE_SIZE),
            new(self.threads, page_products.FEW_ROWS, PAGE_SIZE),
            new(self.threads, head_dim if spec.latent else 1, PAGE_SIZE),
            new(self.threads, PAGE_SIZE if spec.latent else 1, width + LANES),  # padded, for L1's sets
        )
        cached_k = _cache_type(spec.keys, transposed=True), cache.key_tensor
        cached_v = cached_k if spec.latent else (_cache_type(spec.values), cache.value_tensor)
        scoring = self._rotated(q, spec.keys), scale, float(spec.score_cap)
        arguments = *scoring, *cached_k, *cached_v, spec.values.width, pieces, *keys, results, *scratch
        sinks = sinks or TapeTensor.holding(np.full(n_heads, attention.NO_SCORE, np.float32))
        heads = out if spec.values.rotation == 1 else new(*out.shape)
        self.ops.launch(
            Launch(attention.attend, arguments, pieces.shape[0], spec.n_kv_heads),
            Launch(attention.finish, (results, result_starts, sinks, heads, self.slices(n_heads)), tokens),
        )
        if heads is not out:  # the rotation is its own inverse
            self.by_token(pages.rotate, flat(heads), spec.values.rotation, flat(out), self.slices(n_heads))

    def causal_conv(
        self, out: TapeTensor, x: TapeTensor, kernel: TapeTensor, state: LayerState, slots: StateSlots
    ) -> None:
        taps, channels = kernel.shape
        windows = self.ops.new(self.threads, taps, recurrent.CHANNELS)
        arguments = x, kernel, slots.spans, slots.state_out, TapeTensor.holding(state.history), out, windows
        parts = ceil_div(channels, recurrent.CHANNELS)
        self.ops.launch(Launch(recurrent.causal_conv, arguments, slots.spans.shape[0], parts))

    def delta_rule(
        self,
        out: TapeTensor,
        inputs: tuple[TapeTensor, ...],
        state: LayerState,
        slots: StateSlots,
        eps: float,
    ) -> None:
        _, n_heads, width = out.shape
        states = self.ops.new(self.threads, width, width)
        rows = self.ops.new(self.threads, 2, round_up(width, LANES))
        memory = TapeTensor.holding(state.memory)
        arguments = *inputs, eps, slots.spans, slots.state_out, memory, out, states, rows
        self.ops.launch(Launch(recurrent.delta_rule, arguments, slots.spans.shape[0], n_heads))

    def selective_scan(
        self, out: TapeTensor, inputs: tuple[TapeTensor, ...], state: LayerState, slots: StateSlots
    ) -> None:
        n_heads, state_size, width = state.spec.memory_shape
        states = self.ops.new(self.threads, state_size, width)
        arguments = *inputs, slots.spans, slots.state_out, TapeTensor.holding(state.memory), out, states
        self.ops.launch(Launch(recurrent.selective_scan, arguments, slots.spans.shape[0], n_heads))

    def _put(
        self, x: TapeTensor, encoding: Encoding, slots: TapeTensor, cached: TapeTensor, transposed: bool
    ) -> None:
        tokens, n_heads, _ = x.shape
        slices = self.slices(n_heads)
        rows = self.ops.new(tokens, n_heads, padded_units(encoding), dtype=unit(encoding))
        arguments = _cache_type(encoding), self._rotated(x, encoding), rows, slices
        self.ops.launch(Launch(pages.encode, arguments, tokens))
        cache_type = _cache_type(encoding, transposed)
        if cache_type.is_quantized:
            self.ops.launch(Launch(pages.put_blocks, (cache_type, rows, slots, cached, slices), tokens))
        else:
            self.ops.launch(Launch(pages.put_floats, (transposed, rows, slots, cached, slices), tokens))

    def _rotated(self, x: TapeTensor, encoding: Encoding) -> TapeTensor:
        """With the Hadamard rotation of a quantized cache."""
        if encoding.rotation == 1:
            return x
        out = self.ops.new(*x.shape)
        self.by_token(pages.rotate, flat(x), encoding.rotation, flat(out), self.slices(x.shape[1]))
        return out


def _cache_type(encoding: Encoding, transposed: bool = False) -> pages.CacheType:
    return pages.CacheType(encoding.format.name.lower(), transposed)
