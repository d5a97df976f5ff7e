"""The ops that carry a state from token to token."""

from typing import Any

from refllm.backends.cuda.cache import CudaState
from refllm.backends.cuda.compiler import Kernel, KernelSource
from refllm.backends.cuda.ops.base import CudaLauncher, team_size
from refllm.backends.kernels import StateSlots
from refllm.backends.recording import TapeTensor, ceil_div, rows_of
from refllm.backends.state import StateShapes

COLUMNS = 4  # of a head's matrix, in one team's registers
SPANS_AT_ONCE = 8  # in a batch with more, each warp loops over several


class RecurrentKernels(CudaLauncher):
    def causal_conv(
        self, out: TapeTensor, x: TapeTensor, kernel: TapeTensor, state: CudaState, slots: StateSlots
    ) -> None:
        fields = {"x": x, "kernel": kernel, "history": state.history.buffer, "channels": x.width}
        self.by_value(self._kernel("convolve", state.spec), out, **fields, **slots._asdict())

    def delta_rule(
        self, out: TapeTensor, inputs: tuple[TapeTensor, ...], state: CudaState, slots: StateSlots, eps: float
    ) -> None:
        fields = dict(zip(("q", "k", "v", "alpha", "beta", "rates"), inputs, strict=True))
        strides = {f"{name}_stride": x.width for name, x in zip("qkv", inputs, strict=False)}
        self._scan(
            "delta_rule", out, state, slots, n_key_heads=inputs[1].shape[1], eps=eps, **fields, **strides
        )

    def selective_scan(
        self, out: TapeTensor, inputs: tuple[TapeTensor, ...], state: CudaState, slots: StateSlots
    ) -> None:
        fields = dict(zip(("x", "B", "C", "dt", "rates", "skip"), inputs, strict=True))
        self.verify("scan", *state.spec.memory_shape[1:])
        self._scan(
            "selective_scan", out, state, slots, n_groups=inputs[1].shape[1], width=out.shape[2], **fields
        )

    def _scan(self, name: str, out: TapeTensor, state: CudaState, slots: StateSlots, **fields: Any) -> None:
        """Launch enough warps for every column of each head's matrix, in several spans."""
        n_heads, key_dim, value_dim = state.spec.memory_shape
        spans_at_once = min(rows_of(slots.spans), SPANS_AT_ONCE)
        fields |= {
            "spans": slots.spans,
            "state_out": slots.state_out,
            "memory": state.memory.buffer,
            "out": out,
            "n_spans": rows_of(slots.spans),
            "spans_at_once": spans_at_once,
            "n_heads": n_heads,
        }
        warps_per_head = ceil_div(value_dim, COLUMNS * 32 // team_size(key_dim))
        self.by_warp(self._kernel(name, state.spec), spans_at_once * n_heads * warps_per_head, fields)

    def _kernel(self, name: str, spec: StateShapes) -> Kernel:
        """One source has all the kernels. A state that serves only one gets any size for the others."""
        head_dim = spec.memory_shape[-2] if "memory" in spec.shapes else 32
        taps = spec.history_shape[0] + 1 if "history" in spec.shapes else 2
        self.verify("recurrence", head_dim, taps)
        return Kernel(state_source(head_dim, taps), name)


def state_source(head_dim: int, taps: int) -> KernelSource:
    return KernelSource.of("kernels/recurrent.cu", HEAD_DIM=head_dim, TAPS=taps, COLUMNS=COLUMNS)
