"""Measure an importance matrix (imatrix): each weight matrix's mean squared inputs on calibration text.

The forward pass is the usual one. A hook sees each matmul's input.
Counterpart: llama-imatrix.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from refllm.api.loading import LoadOptions, load_runner
from refllm.engine.hooks import Hook
from refllm.errors import UnsupportedError
from refllm.files.imatrix import ImportanceMatrix
from refllm.files.opening import ModelSource
from refllm.tools.corpus import open_causal_model, text_chunks
from refllm.tools.matmul_inputs import matmul_inputs_hook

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
        runner.hooks.append(importance_hook(matrix, prefix="" if process_output else "blk."))
        for done, tokens in enumerate(parts, 1):
            runner.logits(tokens, n_outputs=len(tokens) if process_output else 1)
            if progress:
                progress(done, len(parts))
    return matrix


def importance_hook(matrix: ImportanceMatrix, prefix: str = "") -> Hook:
    def add(name: str, inputs: np.ndarray, expert: int, n_experts: int) -> None:
        # Every head sees every token, so a matrix for each head still has one count.
        matrix.add(name, inputs.reshape(len(inputs), math.prod(inputs.shape[1:])), expert, n_experts)

    return matmul_inputs_hook(add, prefix)
