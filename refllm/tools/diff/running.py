"""Run refllm with a hook on everything: all tokens in one pass, or as prefill and then decode steps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from refllm.backends import Backend
from refllm.backends.ops import Matrix, Tensor, Vector
from refllm.backends.reference import ReferenceBackend
from refllm.engine.hooks import Hook, Intermediate
from refllm.engine.pages import CachedSequence
from refllm.engine.runner import Chunk, Runner
from refllm.files import ModelFile
from refllm.files.mapped import round_up
from refllm.models import Model, load_model
from refllm.tools.diff.trace import UNTRACED, Trace

Watch = Callable[[Intermediate], np.ndarray | None]


def context_for(n_tokens: int) -> int:
    """llama.cpp rounds up like this, and a model may choose its RoPE factors by the context."""
    return round_up(n_tokens, 256)


def new_runner(file: ModelFile, backend: Backend, n_tokens: int, cache_type: str) -> Runner:
    n_ctx = context_for(n_tokens)
    return Runner(
        load_model(file, backend, n_ctx=n_ctx), n_ctx, n_tokens, type_k=cache_type, type_v=cache_type
    )


def run_whole(runner: Runner, tokens: Sequence[int] | np.ndarray, watch: Watch | None) -> np.ndarray:
    with _sequence(runner, watch) as feed:
        return feed([int(token) for token in tokens])


def run_copies(model: Model, tokens: Sequence[int] | np.ndarray, n_copies: int, watch: Watch) -> None:
    """One pass over several sequences with the same tokens. A tensor's rows come sequence by sequence."""
    ids = [int(token) for token in tokens]
    runner = Runner(model, context_for(len(ids)), n_copies * len(ids), n_copies, "f32", "f32")
    runner.hooks = [Hook("*", watch)]
    runner.step([Chunk(CachedSequence(), ids, len(ids)) for _ in range(n_copies)], not model.config.causal)


class DryRunBackend(ReferenceBackend):
    """Goes through a forward pass for its names and shapes, and skips the matmuls."""

    def matmul(self, x: Tensor, weight: Matrix, bias: Vector | None = None) -> Tensor:
        return np.ones((len(x), weight.shape[0]), np.float32)

    def matmul_experts(
        self, x: Tensor, weights: Matrix, routing: Tensor, bias: Vector | None = None
    ) -> Tensor:
        return np.ones((len(x), routing.shape[2], weights.shape[1]), np.float32)


def dry_run(file: ModelFile, threads: int | None) -> tuple[Model, list[Intermediate]]:
    """The model, and what it computes for one token. Only the names, shapes and arguments mean anything."""
    intermediates: list[Intermediate] = []
    runner = new_runner(file, DryRunBackend(threads), 1, "f32")
    run_whole(runner, [0], intermediates.append)
    return runner.model, intermediates


def record_backend(runner: Runner, prompt: Sequence[int], steps: int) -> Trace:
    """Each step feeds the most likely token. Then the same tokens run again, as they do with no hook."""
    parts: dict[str, list[np.ndarray]] = {}
    batches = [list(prompt)]
    with _sequence(runner, lambda tensor: parts.setdefault(tensor.name, []).append(tensor.values)) as feed:
        for _ in range(steps):
            batches.append([int(feed(batches[-1])[-1].argmax())])
        feed(batches[-1])
    if "logits" in parts:
        with _sequence(runner, None) as feed:
            parts[UNTRACED] = [feed(batch) for batch in batches]
    tensors = {name: np.concatenate(parts.pop(name)) for name in list(parts)}
    return Trace(np.concatenate(batches), tensors, len(prompt), runner.backend.describe(), runner.type_k)


@contextmanager
def _sequence(runner: Runner, watch: Watch | None) -> Iterator[Callable[[list[int]], np.ndarray]]:
    sequence = CachedSequence()
    hidden = not runner.model.config.causal
    runner.hooks = [Hook("*", watch)] if watch else []
    try:
        yield lambda tokens: runner.step([Chunk(sequence, tokens, len(tokens))], hidden)
    finally:
        runner.hooks = []
        runner.page_manager.truncate(sequence, 0)
