"""The ops that carry a state from token to token."""

from typing import Any

from refllm.backends.kernels import StateSlots
from refllm.backends.recording import TapeTensor as T
from refllm.backends.recording import ceil_div, rows_of
from refllm.backends.webgpu import shader
from refllm.backends.webgpu.ops.rows import RowKernels
from refllm.backends.webgpu.state import WebGpuState

COLUMNS = 16  # of a head's state, in one workgroup
SPANS_AT_ONCE = 8


class RecurrentKernels(RowKernels):
    def causal_conv(self, out: T, x: T, kernel: T, state: WebGpuState, slots: StateSlots) -> None:
        n_taps = kernel.shape[0]
        self.verify("recurrence", 32, n_taps)
        (history,) = state.history.shards.values()
        convolve = shader.kernel("convolve", "kernels/convolve", TAPS=n_taps)
        workgroups = ceil_div(rows_of(slots.spans) * x.width, shader.THREADS)
        fields = {"x": x, "taps": kernel, "history": history, "out": out, "channels": x.width}
        self.launch(convolve, workgroups, **fields, **_span_fields(slots))

    def delta_rule(
        self, out: T, inputs: tuple[T, ...], state: WebGpuState, slots: StateSlots, eps: float
    ) -> None:
        q, k, v, alpha, beta, rates = inputs
        self.verify("recurrence", k.shape[2], 4)
        gates = self._gates(alpha, rates=rates, beta=beta)
        self._scan(out, state, slots, True, q=q, k=k, v=v, gates=gates, eps=eps)

    def selective_scan(self, out: T, inputs: tuple[T, ...], state: WebGpuState, slots: StateSlots) -> None:
        x, B, C, dt, rates, skip = inputs
        self.verify("scan", *state.spec.memory_shape[1:])
        self._scan(out, state, slots, False, q=C, k=B, v=x, gates=self._gates(dt, rates=rates, skip=skip))

    def _gates(self, time_steps: T, **fields: T) -> T:
        gates = self.ops.new(*time_steps.shape, 4)
        size = rows_of(time_steps) * time_steps.width
        sizes = {"size": size, "n_heads": time_steps.width}
        kernel = shader.kernel("gates", "kernels/gates")
        self.launch(
            kernel, ceil_div(size, shader.THREADS), time_steps=time_steps, out=gates, **sizes, **fields
        )
        return gates

    def _scan(self, out: T, state: WebGpuState, slots: StateSlots, delta: bool, **fields: Any) -> None:
        n_heads, key_dim, width = state.spec.memory_shape
        scan = shader.kernel("scan", "kernels/scan", DELTA=delta, KEY_DIM=key_dim, COLUMNS=COLUMNS)
        spans_at_once = min(rows_of(slots.spans), SPANS_AT_ONCE)
        fields |= _span_fields(slots) | {"spans_at_once": spans_at_once, "out": out}
        fields |= {"n_heads": n_heads, "n_key_heads": fields["k"].shape[1], "width": width}
        for heads, memory in state.memory.shards.items():
            workgroups = spans_at_once * len(heads) * ceil_div(width, COLUMNS)
            self.launch(
                scan, workgroups, memory=memory, first_head=heads.start, n_shard_heads=len(heads), **fields
            )


def _span_fields(slots: StateSlots) -> dict[str, Any]:
    return {"spans": slots.spans, "state_out": slots.state_out, "n_spans": rows_of(slots.spans)}
