"""The ops that treat each token alone."""

from typing import Any

import numpy as np

from refllm.backends.batch import Batch
from refllm.backends.cuda.compiler import Kernel, Source, enumerators
from refllm.backends.cuda.launch import Launch, ceil_div
from refllm.backends.cuda.ops.base import Fill, Launcher, size_of
from refllm.backends.cuda.weights import CudaMatrix
from refllm.backends.ops import Rope, checked_rows
from refllm.backends.recording import TapeTensor, expect_shape, n_outputs, n_tokens
from refllm.errors import InvalidInputError, UnsupportedError

POINTWISE, NORMALIZE, ROPE, GATHER = (
    Kernel(Source.of("kernels/rows.cu"), name) for name in ("pointwise", "normalize", "rope", "gather")
)
THREADS = 256


def function_number(name: str) -> int:
    if (number := enumerators("kernels/functions.cuh").get(name.upper())) is None:
        raise UnsupportedError(f"the cuda backend has no function {name}")
    return number


class RowOps(Launcher):
    def embed(self, table: CudaMatrix, batch: Batch) -> TapeTensor:
        return self._from_host(batch, table.look_up, table.shape[1])

    def look_up(self, table: CudaMatrix, batch: Batch, rows: Fill) -> TapeTensor:
        n_rows, width = table.shape
        return self._from_host(batch, lambda b: table.decode_rows(checked_rows(rows(b), n_rows)), width)

    def given(self, batch: Batch, width: int) -> TapeTensor:
        self.check(batch, Batch.check_embeddings, width)
        return self._from_host(batch, lambda b: np.asarray(b.embeddings), width)

    def add(self, x: TapeTensor, y: TapeTensor) -> TapeTensor:
        expect_shape("+", y, x.shape)
        return self._pointwise("add", x, y=y)

    def scale(self, x: TapeTensor, factor: float) -> TapeTensor:
        return self._pointwise("scale", x, constant=float(factor))

    def activate(self, x: TapeTensor, kind: str) -> TapeTensor:
        return self._pointwise(f"activate_{kind}", x)

    def glu(self, gate: TapeTensor, up: TapeTensor, kind: str) -> TapeTensor:
        expect_shape("a gate", up, gate.shape)
        return self._pointwise(f"gate_{kind}", gate, y=up)

    def rms_norm(self, x: TapeTensor, weight: TapeTensor, eps: float) -> TapeTensor:
        return self._normalize(x, weight, None, eps)

    def layer_norm(self, x: TapeTensor, weight: TapeTensor, bias: TapeTensor, eps: float) -> TapeTensor:
        expect_shape("a norm's bias", bias, x.shape[-1:])
        return self._normalize(x, weight, bias, eps)

    def rope(self, x: TapeTensor, batch: Batch, rope: Rope) -> TapeTensor:
        tokens, pairs = self.count(batch, n_tokens), len(rope.frequencies)
        expect_shape("rope", x, (tokens, x.shape[1], max(x.shape[-1], 2 * pairs)))
        turns = self.once(
            rope,
            lambda: self.read(batch, lambda b: rope.turns(b.positions), tokens, 2, pairs, dtype=np.float32),
        )
        turn = {"turns": turns, "pairs": pairs, "neox": int(rope.neox)}
        return self.by_value(ROPE, self.new(*x.shape), x=x, n_heads=x.shape[1], head_dim=x.shape[2], **turn)

    def select(self, x: TapeTensor, batch: Batch) -> TapeTensor:
        expect_shape("select", x, (self.count(batch, n_tokens), *x.shape[1:]))
        wanted = self.read(batch, lambda b: b.outputs, self.count(batch, n_outputs))
        out = self.new(wanted.shape[0], *x.shape[1:])
        return self.by_value(GATHER, out, x=x, rows=wanted, width_in=x.width, width_out=x.width)

    def columns(self, x: TapeTensor, start: int, stop: int) -> TapeTensor:
        if not 0 <= start < stop <= x.shape[-1]:
            raise InvalidInputError(f"rows of {x.shape[-1]} values have no columns {start} to {stop}")
        return self.padded_columns(x, start, stop)

    def padded_columns(self, x: TapeTensor, start: int, stop: int) -> TapeTensor:
        out = self.new(*x.shape[:-1], stop - start)
        return self.by_value(
            GATHER, out, x=x, width_in=x.shape[-1], width_out=stop - start, first_column=start
        )

    def by_value(self, kernel: Kernel, out: TapeTensor, /, **fields: Any) -> TapeTensor:
        """Launch a kernel that has a thread for each value of its result."""
        size = size_of(out)
        self.launch(Launch(kernel, ceil_div(size, THREADS), THREADS, out=out, size=size, **fields))
        return out

    def round_to_int8(self, x: TapeTensor) -> TapeTensor:
        rounded = self.new(x.shape[0], x.width // 32, 48, dtype=np.uint8)  # the size of a `Rounded`
        self._launch_pointwise("copy", x, rounded=rounded)
        return rounded

    def _from_host(self, batch: Batch, fill: Fill, width: int) -> TapeTensor:
        return self.read(batch, fill, self.count(batch, n_tokens), width, dtype=np.float32)

    def _pointwise(self, function: str, x: TapeTensor, **fields: Any) -> TapeTensor:
        out = self.new(*x.shape)
        self._launch_pointwise(function, x, out=out, **fields)
        return out

    def _launch_pointwise(self, function: str, x: TapeTensor, **fields: Any) -> None:
        size, number = size_of(x), function_number(function)
        blocks = ceil_div(size, 8 * THREADS)
        self.launch(Launch(POINTWISE, blocks, THREADS, x=x, width=size, function=number, **fields))

    def _normalize(
        self, x: TapeTensor, weight: TapeTensor, bias: TapeTensor | None, eps: float
    ) -> TapeTensor:
        width, out = x.shape[-1], self.new(*x.shape)
        expect_shape("a norm's weight", weight, (width,))
        threads = min(32 * ceil_div(width, 8 * 32), 1024)
        fields = {"x": x, "weight": weight, "bias": bias, "out": out, "width": width, "eps": float(eps)}
        self.launch(Launch(NORMALIZE, size_of(x) // width, threads, **fields))
        return out
