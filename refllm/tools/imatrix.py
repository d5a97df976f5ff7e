"""Measure an importance matrix (imatrix): each weight matrix's mean squared inputs on calibration text.

The forward pass is the usual one. A hook sees each matmul's input.
Counterpart: llama-imatrix.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from refllm.api.loading import LoadOptions, load_runner
from refllm.backends.ops import Tensor
from refllm.engine.hooks import Hook, Intermediate
from refllm.errors import NumericalError, UnsupportedError
from refllm.files.imatrix import ImportanceMatrix
from refllm.files.opening import ModelSource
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
        runner.hooks.append(Hook("*", _ActivationCollector(matrix, process_output)))
        for done, tokens in enumerate(parts, 1):
            runner.logits(tokens, n_outputs=len(tokens) if process_output else 1)
            if progress:
                progress(done, len(parts))
    return matrix


class _ActivationCollector:
    """Adds each matmul's input to the imatrix."""

    def __init__(self, matrix: ImportanceMatrix, process_output: bool) -> None:
        self._matrix = matrix
        self._prefix = "" if process_output else "blk."  # of the weights to measure
        self._last: tuple[str | None, Tensor] = (None, None)

    def __call__(self, result: Intermediate) -> None:
        weights = result._model.weights
        if not (result.op.startswith("matmul") and result.weight and result.weight.startswith(self._prefix)):
            return
        if weights.loaded[result.weight] is not result._arguments[1]:  # only its bias is from the file
            return
        name = weights.source(result.weight).name
        x = result._arguments[0]
        inputs = weights.backend.to_numpy(x)
        if not np.isfinite(inputs).all():
            raise NumericalError(f"the input of {name} holds NaN or infinity")
        if result.op == "matmul_experts":  # each expert sees only the tokens that chose it
            chosen = weights.backend.to_numpy(result._arguments[2])[:, 0].astype(int)  # [T, k]
            n_experts, _, n_in = weights.tensors[name].shape
            inputs = np.broadcast_to(inputs.reshape(len(chosen), -1, n_in), (*chosen.shape, n_in))
            for expert in np.unique(chosen):
                self._matrix.add(name, inputs[chosen == expert], expert, n_experts)
        elif result.op == "matmul_heads":  # every head sees every token, so they share one count
            self._matrix.add(name, inputs.reshape(len(inputs), -1))
        elif self._last[0] != name or self._last[1] is not x:  # the parts of a fused tensor count once
            self._matrix.add(name, inputs)
            self._last = name, x
