"""Measure an importance matrix (imatrix): each weight matrix's mean squared inputs on calibration text.

The forward pass is the usual one. It runs on a proxy for the backend, which sees each matmul's input.
Counterpart: llama-imatrix.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np

from refllm.api.loading import LoadOptions, load_runner
from refllm.backends import Backend
from refllm.backends.interface import Forward, Program
from refllm.backends.ops import Matrix, Tensor, Vector
from refllm.engine.stage import LocalStage
from refllm.errors import NumericalError, UnsupportedError
from refllm.files.imatrix import ImportanceMatrix
from refllm.files.opening import ModelSource
from refllm.models import Weights
from refllm.tools.corpus import open_causal_model, text_chunks

__all__ = ["measure_importance"]


def measure_importance(
    model: ModelSource,
    text: str,
    *,
    n_ctx: int = 512,
    chunks: int | None = None,
    process_output: bool = False,
    parse_special: bool = False,
    options: LoadOptions | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> ImportanceMatrix:
    """The importance of the layers' matrices, and with `process_output` of the output matrix too.

    `progress` is called with the chunks done and their number.
    """
    options = replace(options or LoadOptions(), n_ctx=n_ctx, n_sequences=1)
    if options.ray is not None:
        raise UnsupportedError("an importance matrix is measured on one machine; leave out --ray")
    file = open_causal_model(model, options)
    parts = text_chunks(file, text, n_ctx, chunks, parse_special)
    matrix = ImportanceMatrix(chunk_count=len(parts), chunk_size=n_ctx)
    with load_runner(file, options) as runner:
        for stage in runner.stages:
            assert isinstance(stage, LocalStage)
            stage.backend = cast(Backend, _ActivationCollector(stage.model.weights, matrix, process_output))
        runner.allocate()  # records the forward pass again
        for done, tokens in enumerate(parts, 1):
            runner.logits(tokens, n_outputs=len(tokens) if process_output else 1)
            if progress:
                progress(done, len(parts))
    return matrix


class _ActivationCollector:
    """Forwards every call to the weights' backend, and adds each matmul's input to the imatrix."""

    def __init__(self, weights: Weights, matrix: ImportanceMatrix, process_output: bool) -> None:
        self._backend = weights.backend
        self._tensors = weights.tensors
        self._matrix = matrix
        self._names = {
            id(weight): weights.source(name).name
            for name, weight in weights.loaded.items()
            if process_output or name.startswith("blk.")
        }
        self._last: tuple[str | None, Tensor] = (None, None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def record(self, forward: Forward, max_tokens: int) -> Program:
        return Backend.record(cast(Backend, self), forward, max_tokens)  # eager, so that `matmul` runs

    def matmul(self, x: Tensor, weight: Matrix, bias: Vector | None = None) -> Tensor:
        if name := self._names.get(id(weight)):
            if self._last[0] != name or self._last[1] is not x:  # the parts of a fused tensor count once
                self._matrix.add(name, self._finite(name, x))
            self._last = name, x
        return self._backend.matmul(x, weight, bias)

    def matmul_experts(
        self, x: Tensor, weights: Matrix, routing: Tensor, bias: Vector | None = None
    ) -> Tensor:
        """Each expert sees only the tokens that chose it."""
        name = self._names[id(weights)]
        chosen = self._backend.to_numpy(routing)[:, 0].astype(int)  # [T, k]
        n_experts, _, n_in = self._tensors[name].shape
        inputs = np.broadcast_to(self._finite(name, x).reshape(len(chosen), -1, n_in), (*chosen.shape, n_in))
        for expert in np.unique(chosen):
            self._matrix.add(name, inputs[chosen == expert], expert, n_experts)
        return self._backend.matmul_experts(x, weights, routing, bias)

    def _finite(self, name: str, x: Tensor) -> np.ndarray:
        inputs = self._backend.to_numpy(x)
        if not np.isfinite(inputs).all():
            raise NumericalError(f"the input of {name} holds NaN or infinity")
        return inputs
