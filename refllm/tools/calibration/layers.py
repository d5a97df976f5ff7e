"""Run some of a model's layers, on hidden states that the layers before them gave earlier."""

import gc
from collections.abc import Sequence

import numpy as np

from refllm.backends import open_backend
from refllm.engine.pages import CachedSequence
from refllm.engine.runner import Chunk, Runner
from refllm.errors import UnsupportedError
from refllm.files import ModelFile
from refllm.models import load_model
from refllm.tools.recipes import layer_index


def layer_of(name: str, n_layers: int) -> int:
    """The layer with which a tensor's inputs are collected. The head goes with the last."""
    index = layer_index(name)
    return index if index >= 0 else n_layers - 1


def load_layers(file: ModelFile, layers: range | None, n_ctx: int, threads: int | None) -> Runner:
    gc.collect()  # a runner is full of cycles, so the weights of the last may still be in memory
    backend = open_backend(None, threads)
    try:
        return Runner(load_model(file, backend, layers, n_ctx), n_ctx, n_batch=n_ctx)
    except BaseException:
        backend.close()
        raise


def layers_run_alone(file: ModelFile, n_layers: int) -> bool:
    """Not if they share a KV cache or read the tokens. The whole model must then run each time."""
    try:
        load_layers(file, range(n_layers - 1, n_layers), 1, 1).close()
    except UnsupportedError:
        return False
    return True


def run_alone(runner: Runner, tokens: Sequence[int], hidden: np.ndarray | None, n_outputs: int) -> np.ndarray:
    """Every token's hidden state, or if the layers end the model, the logits of the last `n_outputs`."""
    sequence = CachedSequence()
    output = np.array(runner.step([Chunk(sequence, tokens, n_outputs, embeddings=hidden)]))
    runner.page_manager.truncate(sequence, 0)
    return output
