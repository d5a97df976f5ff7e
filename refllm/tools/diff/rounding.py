"""How far rounding alone would move each tensor: Monte Carlo arithmetic on the reference.

Where a trace leaves ops out, a bound on their error is far too loose, since what a layer does to an error
depends on the weights and the tokens. So measure it. Several copies of the sequence run in one batch. The
first is exact. In the others, every op's result gets random noise as large as a sound engine's rounding.
"""

import math
from collections.abc import Collection

import numpy as np

from refllm.engine.hooks import ROUTERS, Intermediate
from refllm.models import Model
from refllm.tools.diff.routing import is_valid, keep_experts
from refllm.tools.diff.running import run_copies
from refllm.tools.diff.tolerances import DEVIATIONS, Tolerances, op_error, weight_error
from refllm.tools.diff.trace import Trace

MAX_NOISY_COPIES = 4
TOKEN_BUDGET = 128  # of all noisy copies together; a longer text is its own large sample
CORRELATED_TOKENS = 256  # at a time, since the cost grows with the cube


def rms(values: np.ndarray) -> np.ndarray:
    """Of each token's values. [T, ...] -> [T]"""
    return np.sqrt(np.square(values, dtype=np.float64).reshape(len(values), -1).mean(axis=1))


def distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return rms(a - b)


def simulate(
    model: Model, trace: Trace, tolerances: Tolerances, names: Collection[str], restart: bool
) -> dict[str, np.ndarray]:
    """The `distance` [T] that rounding causes in each of the named tensors.

    With `restart`, every copy goes on from each tensor that the trace holds, as the judge does, and all use
    the same experts. Without it, errors accumulate from the first op to the last.
    """
    n_tokens = len(trace.tokens)
    n_copies = 1 + max(1, min(MAX_NOISY_COPIES, TOKEN_BUDGET // n_tokens))
    rng = np.random.default_rng(0)
    precision = max(map(trace.rounding_of, trace.tensors))  # an engine that stores halves may compute in them
    found = {}

    def add_noise(values: np.ndarray, deviation: np.ndarray) -> np.ndarray:
        noise = rng.standard_normal(values.shape, np.float32) * deviation.astype(np.float32)
        noise[:n_tokens] = 0
        return values + noise

    def watch(tensor: Intermediate) -> np.ndarray:
        values = tensor.values
        if tensor.op not in ROUTERS:
            deviation = op_error(tensor, trace, tolerances) / DEVIATIONS
            if trace.weights == "original" and tensor.op == "matmul":
                noise = _correlated_noise(tensor._arguments[0][:n_tokens], values.shape[1], n_copies, rng)
                values = values + noise * weight_error(tensor)
            elif trace.weights == "original":
                deviation = np.hypot(deviation, weight_error(tensor))
            values = add_noise(values, deviation + np.abs(values) * precision / math.sqrt(3))
        elif restart:
            values = keep_experts(values, n_tokens)
        if tensor.name in names:
            exact, *noisy = np.split(values, n_copies)
            found[tensor.name] = np.sqrt(np.mean([distance(copy, exact) ** 2 for copy in noisy], axis=0))
        if not restart or tensor.name == "logits" or tensor.name not in trace.tensors:
            return values
        theirs = np.concatenate([trace.like(tensor.name, values)] * n_copies)
        if tensor.op in ROUTERS:
            return theirs if is_valid(theirs, tensor).all() else values
        return add_noise(theirs, np.abs(theirs) * trace.rounding_of(tensor.name) / math.sqrt(3))

    run_copies(model, trace.tokens, n_copies, watch)
    return found


def _correlated_noise(x: np.ndarray, n_out: int, n_copies: int, rng: np.random.Generator) -> np.ndarray:
    """Noise of deviation 1 that is distributed as `x @ errors.T` is; none for the first copy.

    A weight's error is the same for every token, so tokens with similar inputs x [T, in] get similar errors,
    which attention does not average away. -> [copies * T, out]
    """
    noise = rng.standard_normal((n_copies, len(x), n_out), np.float32)
    noise[0] = 0
    for start in range(0, len(x), CORRELATED_TOKENS):
        rows = slice(start, start + CORRELATED_TOKENS)
        directions = np.nan_to_num(
            x[rows] / np.linalg.norm(x[rows].astype(np.float64), axis=1, keepdims=True)
        )
        variances, axes = np.linalg.eigh(directions @ directions.T)
        noise[:, rows] = (axes * np.sqrt(variances.clip(0))).astype(np.float32) @ noise[:, rows]
    return noise.reshape(-1, n_out)
