"""Ops that treat each token alone."""

import numpy as np

from refllm.backends.cpu.executable import Launch
from refllm.backends.cpu.kernels import hadamard, rows
from refllm.backends.cpu.ops.base import CpuLauncher, flat, in_parts
from refllm.backends.cpu.simd import LANES
from refllm.backends.hadamard import walsh_hadamard
from refllm.backends.recording import TapeTensor


class RowKernels(CpuLauncher):
    def add(self, out: TapeTensor, x: TapeTensor, y: TapeTensor) -> None:
        self.by_token(rows.add, flat(x), flat(y), flat(out))

    def scale(self, out: TapeTensor, x: TapeTensor, factor: float) -> None:
        self.by_token(rows.scale, flat(x), factor, flat(out))

    def clamp(self, out: TapeTensor, x: TapeTensor, low: float, high: float) -> None:
        self.by_token(rows.clamp, flat(x), low, high, flat(out))

    def multiply(self, out: TapeTensor, x: TapeTensor, y: TapeTensor) -> None:
        self.by_token(rows.multiply, in_parts(x), in_parts(y), in_parts(out))

    def affine(
        self, out: TapeTensor, x: TapeTensor, weight: TapeTensor | None, bias: TapeTensor | None
    ) -> None:
        weight = weight or TapeTensor.holding(np.ones(x.width, np.float32))
        bias = bias or TapeTensor.holding(np.zeros(x.width, np.float32))
        self.by_token(rows.affine, x, weight, bias, out)

    def activate(self, out: TapeTensor, x: TapeTensor, kind: str) -> None:
        self.by_token(rows.activate, flat(x), kind, flat(out), self.column_slices(out))

    def glu(self, out: TapeTensor, gate: TapeTensor, up: TapeTensor, kind: str) -> None:
        self.by_token(rows.glu, flat(gate), flat(up), kind, flat(out), self.column_slices(out))

    def rms_norm(self, out: TapeTensor, x: TapeTensor, weight: TapeTensor, eps: float) -> None:
        x = in_parts(x)
        self.by_token(rows.rms_norm, x, weight, eps, in_parts(out), self.slices(x.shape[1]))

    def layer_norm(
        self, out: TapeTensor, x: TapeTensor, weight: TapeTensor, bias: TapeTensor, eps: float
    ) -> None:
        self.by_token(rows.layer_norm, in_parts(x), weight, bias, eps, in_parts(out))

    def rope(self, out: TapeTensor, x: TapeTensor, cos_sin: TapeTensor, neox: bool) -> None:
        self.by_token(rows.rope, x, cos_sin, neox, out, self.slices(x.shape[1]))

    def columns(self, out: TapeTensor, x: TapeTensor, start: int) -> None:
        x = in_parts(x)
        self.by_token(rows.columns, x, start, in_parts(out), self.slices(x.shape[1]))

    def concat(self, out: TapeTensor, a: TapeTensor, b: TapeTensor) -> None:
        self.by_token(rows.concat, in_parts(a), in_parts(b), in_parts(out))

    def hadamard(
        self, out: TapeTensor, x: TapeTensor, order: TapeTensor, signs: TapeTensor, block_size: int
    ) -> None:
        size = min(block_size, LANES)
        matrix = walsh_hadamard(np.eye(LANES, dtype=np.float32), size) * np.float32(
            (size / block_size) ** 0.5
        )
        within_vector = TapeTensor.holding(matrix)
        self.by_token(hadamard.hadamard, in_parts(x), order, signs, within_vector, block_size, in_parts(out))

    def select(self, out: TapeTensor, x: TapeTensor, wanted: TapeTensor) -> None:
        self.ops.launch(Launch(rows.select, (flat(x), wanted, flat(out)), out.shape[0]))
