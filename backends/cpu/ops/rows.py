"""Ops that treat each token alone."""

from collections.abc import Callable, Collection

import numpy as np

from refllm.backends.batch import Batch
from refllm.backends.cpu.kernels import rows
from refllm.backends.cpu.ops.base import Launcher, constant, in_parts
from refllm.backends.cpu.tape import Launch
from refllm.backends.ops import Rope, checked_rows
from refllm.backends.recording import TapeTensor, expect_shape, flat, n_outputs, n_tokens, upper_bound
from refllm.backends.table import HostTable
from refllm.errors import InvalidInputError


class RowOps(Launcher):
    def embed(self, table: HostTable, batch: Batch) -> TapeTensor:
        return self._read_rows(batch, table.look_up, table.shape[1])

    def look_up(self, table: HostTable, batch: Batch, rows: Callable[[Batch], np.ndarray]) -> TapeTensor:
        def fill(batch: Batch) -> np.ndarray:
            return table.decode_rows(checked_rows(rows(batch).reshape(batch.size), table.shape[0]))

        return self._read_rows(batch, fill, table.shape[1])

    def given(self, batch: Batch, width: int) -> TapeTensor:
        def fill(batch: Batch) -> np.ndarray:
            batch.check_embeddings(width)
            return np.asarray(batch.embeddings)

        return self._read_rows(batch, fill, width)

    def export(self, x: TapeTensor, into: np.ndarray) -> None:
        fits = into.shape[1:] == x.shape[1:] and len(into) >= upper_bound(x.shape[0])
        if not (fits and into.dtype == np.float32 and into.flags.c_contiguous and into.flags.writeable):
            raise InvalidInputError(f"rows of {x.shape[1:]} cannot be exported to {into.dtype} {into.shape}")
        self.launch(Launch(rows.scale, (flat(x), 1.0, flat(TapeTensor.holding(into))), x.shape[0]))

    def add(self, x: TapeTensor, y: TapeTensor) -> TapeTensor:
        expect_shape("+", y, x.shape)
        return self.by_token(rows.add, x, flat(x), flat(y))

    def scale(self, x: TapeTensor, factor: float) -> TapeTensor:
        return self.by_token(rows.scale, x, flat(x), float(factor))

    def glu(self, gate: TapeTensor, up: TapeTensor, kind: str) -> TapeTensor:
        expect_shape("glu", up, gate.shape)
        return self.by_token(rows.glu, gate, flat(gate), flat(up), _one_of(rows.GATES, kind))

    def activate(self, x: TapeTensor, kind: str) -> TapeTensor:
        return self.by_token(rows.activate, x, flat(x), _one_of(rows.ACTIVATIONS, kind))

    def rms_norm(self, x: TapeTensor, weight: np.ndarray, eps: float) -> TapeTensor:
        return self.by_token(
            rows.rms_norm, x, in_parts(x), constant("a norm", weight, x.shape[-1]), float(eps)
        )

    def layer_norm(self, x: TapeTensor, weight: np.ndarray, bias: np.ndarray, eps: float) -> TapeTensor:
        learned = (constant("a norm", values, x.shape[-1]) for values in (weight, bias))
        return self.by_token(rows.layer_norm, x, in_parts(x), *learned, float(eps))

    def rope(self, x: TapeTensor, batch: Batch, rope: Rope) -> TapeTensor:
        tokens, pairs = self.count(batch, n_tokens), len(rope.frequencies)
        expect_shape("rope", x, (tokens, x.shape[1], max(x.shape[-1], 2 * pairs)))
        turns = self.once(rope, lambda: self._read_rows(batch, lambda b: rope.turns(b.positions), 2, pairs))
        return self.by_token(rows.rope, x, x, turns, rope.neox)

    def columns(self, x: TapeTensor, start: int, stop: int) -> TapeTensor:
        if not 0 <= start < stop <= x.shape[-1]:
            raise InvalidInputError(f"columns {start} to {stop} are not all among {x.shape[-1]}")
        out = self.new(*x.shape[:-1], stop - start)
        self.launch(Launch(rows.columns, (in_parts(x), int(start), in_parts(out)), x.shape[0]))
        return out

    def select(self, x: TapeTensor, batch: Batch) -> TapeTensor:
        expect_shape("select", x, (self.count(batch, n_tokens), *x.shape[1:]))
        wanted = self.read(batch, lambda b: b.outputs, self.count(batch, n_outputs))
        out = self.new(wanted.shape[0], *x.shape[1:])
        self.launch(Launch(rows.select, (flat(x), wanted, flat(out)), out.shape[0]))
        return out

    def _read_rows(self, batch: Batch, fill: Callable[[Batch], np.ndarray], *shape: int) -> TapeTensor:
        return self.read(batch, fill, self.count(batch, n_tokens), *shape, dtype=np.float32)


def _one_of(known: Collection[str], kind: str) -> str:
    if kind not in known:
        raise InvalidInputError(f"there is no activation {kind!r}; choose from {', '.join(known)}")
    return kind
