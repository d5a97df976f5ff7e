"""Measure an importance matrix: run a text through a model, and note what each weight matrix is given.

The forward pass is the usual one. It runs on a stand-in for the backend, which listens to the products.
Counterpart: llama-imatrix.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from refllm.backends import Backend, open_backend
from refllm.backends.interface import Forward, Program
from refllm.backends.ops import Matrix, Tensor, Vector
from refllm.engine.runner import Runner
from refllm.errors import NumericalError
from refllm.files import ModelFile, open_model
from refllm.files.imatrix import ImportanceMatrix
from refllm.models import load_model
from refllm.quant import PackedTensor
from refllm.tools.corpus import ModelSource, text_chunks

__all__ = ["measure_importance"]


def measure_importance(
    model: ModelSource,
    text: str,
    *,
    n_ctx: int = 512,
    chunks: int | None = None,
    process_output: bool = False,
    parse_special: bool = False,
    backend: str | None = None,
    threads: int | None = None,
    n_batch: int = 512,
    progress: Callable[[int, int], None] | None = None,
) -> ImportanceMatrix:
    """The importance of the layers' matrices, and with `process_output` of the output matrix too.

    `progress` is called with the chunks done and their number.
    """
    file = model if isinstance(model, ModelFile) else open_model(model)
    parts = text_chunks(file, text, n_ctx, chunks, parse_special)
    matrix = ImportanceMatrix(chunk_count=len(parts), chunk_size=n_ctx)
    with open_backend(backend, threads) as opened:
        listener = _Listener(opened, matrix, lambda name: process_output or name.startswith("blk."))
        runner = Runner(load_model(file, cast(Backend, listener)), n_ctx, n_batch)
        for done, tokens in enumerate(parts, 1):
            runner.logits(tokens, n_outputs=len(tokens) if process_output else 1)
            if progress:
                progress(done, len(parts))
    return matrix


class _Listener:
    """Passes everything on to a backend, and adds the inputs of the wanted products to a matrix."""

    def __init__(self, backend: Backend, matrix: ImportanceMatrix, wanted: Callable[[str], bool]) -> None:
        self._backend, self._matrix, self._wanted = backend, matrix, wanted
        self._tensors: dict[int, PackedTensor] = {}  # by the id of a loaded weight
        self._last: tuple[str, Tensor] = ("", None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def record(self, forward: Forward, max_tokens: int) -> Program:
        return Backend.record(cast(Backend, self), forward, max_tokens)  # op by op: a replay shows nothing

    def load_matrix(self, tensor: PackedTensor) -> Matrix:
        return self._named(self._backend.load_matrix(tensor), tensor)

    def load_experts(self, tensor: PackedTensor) -> Matrix:
        return self._named(self._backend.load_experts(tensor), tensor)

    def matmul(self, x: Tensor, weight: Matrix, bias: Vector | None = None) -> Tensor:
        name = self._tensors[id(weight)].name
        is_repeat = self._last[0] == name and self._last[1] is x  # the next part of a fused tensor
        if self._wanted(name) and not is_repeat:
            self._matrix.add(name, self._finite(name, x))
        self._last = name, x
        return self._backend.matmul(x, weight, bias)

    def matmul_experts(
        self, x: Tensor, weights: Matrix, routing: Tensor, bias: Vector | None = None
    ) -> Tensor:
        """Each expert sees only the tokens that chose it."""
        tensor, chosen = (
            self._tensors[id(weights)],
            self._backend.to_numpy(routing)[:, 0].astype(int),
        )  # [T, k]
        n_experts, _, n_in = tensor.shape
        inputs = self._finite(tensor.name, x).reshape(len(chosen), -1, n_in)
        inputs = np.broadcast_to(inputs, (*chosen.shape, n_in))
        for expert in np.unique(chosen):
            self._matrix.add(tensor.name, inputs[chosen == expert], expert, n_experts)
        return self._backend.matmul_experts(x, weights, routing, bias)

    def _named(self, weight: Matrix, tensor: PackedTensor) -> Matrix:
        self._tensors[id(weight)] = tensor
        return weight

    def _finite(self, name: str, x: Tensor) -> np.ndarray:
        inputs = self._backend.to_numpy(x)
        if not np.isfinite(inputs).all():
            raise NumericalError(f"the input of {name} holds NaN or infinity")
        return inputs
