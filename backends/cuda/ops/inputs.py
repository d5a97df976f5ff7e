"""What the host would otherwise compute for each batch and upload: embeddings, and RoPE's table."""

import numpy as np

from refllm.backends.cuda.compiler import Kernel, KernelSource
from refllm.backends.cuda.ops.base import CudaLauncher
from refllm.backends.cuda.weights import CudaMatrix
from refllm.backends.kernels import InputKernels
from refllm.backends.ops import Rope
from refllm.backends.recording import TapeTensor, ceil_div, rows_of

COS_SIN = Kernel(KernelSource.of("kernels/angles.cu"), "cos_sin")
EMBED_THREADS = 128


class CudaInputKernels(CudaLauncher, InputKernels):
    def embed(self, out: TapeTensor, table: CudaMatrix, tokens: TapeTensor) -> None:
        layout = table.layout
        self.verify("embeddings", layout.format.name)
        n_groups = ceil_div(out.width, layout.group_size)
        self.launch(
            layout.kernel("embed"),
            ceil_div(rows_of(out) * n_groups, EMBED_THREADS),
            EMBED_THREADS,
            table=table.panels,
            tokens=tokens,
            out=out,
            n_tokens=rows_of(out),
            width=out.width,
            n_groups=n_groups,
            blocks_per_row=layout.blocks_per_row(out.width),
        )

    def cos_sin(self, out: TapeTensor, positions: TapeTensor, rope: Rope) -> None:
        turns = np.asarray(rope.frequencies, np.float64) / (2 * np.pi)
        steps = (turns % 1 * 2.0**63).astype(np.uint64) << np.uint64(1)  # `% 1` may round up to 1
        axes = np.zeros(len(steps)) if rope.axes is None else rope.axes
        self.by_value(
            COS_SIN,
            out,
            positions=positions,
            steps=self.ops.constant(steps),
            axes=self.ops.constant(axes.astype(np.int32)),
            pairs=len(steps),
            n_axes=positions.width,
            magnitude=float(rope.magnitude),
        )
