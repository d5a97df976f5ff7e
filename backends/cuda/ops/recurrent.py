"""The ops that carry a state from token to token."""

import numpy as np

from refllm.backends.batch import Batch
from refllm.backends.cuda.cache import CudaState
from refllm.backends.cuda.compiler import Kernel, Source
from refllm.backends.cuda.launch import ceil_div
from refllm.backends.cuda.ops.attention import by_warp, team_size
from refllm.backends.cuda.ops.base import rows_of
from refllm.backends.cuda.ops.rows import RowOps
from refllm.backends.recording import TapeTensor, expect_shape, n_tokens
from refllm.backends.state import LayerState, StateSpec

COLUMNS = 4  # of a head's matrix, in one team's registers
SPANS_AT_ONCE = 8  # a batch with more has them take turns


class RecurrentOps(RowOps):
    def causal_conv(self, x: TapeTensor, kernel: TapeTensor, state: LayerState, batch: Batch) -> TapeTensor:
        assert isinstance(state, CudaState)
        spec, tokens = state.spec, self.count(batch, n_tokens)
        expect_shape("this state's convolution", x, (tokens, spec.conv_channels))
        expect_shape("the convolution's kernel", kernel, (spec.conv_taps, spec.conv_channels))
        return self.by_value(
            Kernel(state_source(spec), "convolve"),
            self.new(*x.shape),
            x=x,
            kernel=kernel,
            history=state.history.buffer,
            channels=spec.conv_channels,
            **self._slots(state, batch),
            span_of=self.once("span_of", lambda: self.read(batch, lambda b: b.span_of, tokens)),
        )

    def delta_rule(
        self,
        q: TapeTensor,
        k: TapeTensor,
        v: TapeTensor,
        alpha: TapeTensor,
        beta: TapeTensor,
        rates: TapeTensor,
        state: LayerState,
        batch: Batch,
        eps: float,
    ) -> TapeTensor:
        assert isinstance(state, CudaState)
        spec, tokens = state.spec, self.count(batch, n_tokens)
        for tensor in (q, k):
            expect_shape("the delta rule's keys", tensor, (tokens, k.shape[1], spec.head_dim))
        expect_shape("the delta rule's values", v, (tokens, spec.n_heads, spec.head_dim))
        for tensor in (alpha, beta):
            expect_shape("the delta rule's gates", tensor, (tokens, spec.n_heads))
        expect_shape("the delta rule's rates", rates, (spec.n_heads,))
        out, spans_at_once = self.new(*v.shape), min(rows_of(v), SPANS_AT_ONCE)
        job = {
            **{"q": q, "k": k, "v": v, "alpha": alpha, "beta": beta, "rates": rates},
            **self._slots(state, batch),
            "memory": state.memory.buffer,
            "out": out,
            "n_spans": rows_of(v),
            "spans_at_once": spans_at_once,
            "n_heads": spec.n_heads,
            "n_key_heads": k.shape[1],
            "eps": float(eps),
        }
        warps_per_head = ceil_div(spec.head_dim, COLUMNS * 32 // team_size(spec.head_dim))
        warps = spans_at_once * spec.n_heads * warps_per_head
        self.launch(by_warp(Kernel(state_source(spec), "delta_rule"), warps, job))
        return out

    def _slots(self, state: LayerState, batch: Batch) -> dict[str, TapeTensor]:
        """Which state each span starts from, and after which tokens it is kept."""
        tokens = self.count(batch, n_tokens)
        self.check(batch, Batch.check_states, state.n_slots)
        self.verify("recurrence", state.spec.head_dim, state.spec.conv_taps)
        return {
            "spans": self.once("spans", lambda: self.read(batch, _spans, tokens, 3)),
            "keep": self.once("keep", lambda: self.read(batch, lambda b: b.state_out, tokens)),
        }


def state_source(spec: StateSpec) -> Source:
    return Source.of("kernels/recurrent.cu", HEAD_DIM=spec.head_dim, TAPS=spec.conv_taps, COLUMNS=COLUMNS)


def _spans(batch: Batch) -> np.ndarray:
    spans = [
        (rows.start, rows.stop, slot) for rows, slot in zip(batch.span_rows(), batch.state_in, strict=True)
    ]
    return np.array(spans + [(0, 0, 0)] * (batch.size - len(spans)), np.int32)
