"""The operations that a forward pass is written in, each defined in plain NumPy.

These definitions are the `reference` backend, the oracle for every other one, and the default for any op
that a backend does not override. Activations are float32 tensors with one row per token; a backend may use
any type for them that has `shape`, `reshape` and `+`. Counterpart: ggml's ops.

Shapes: T tokens in this step, S cached positions, D model width, H query heads, Hkv key/value heads,
Dh head width, F feed-forward width, V vocabulary. Weights are [out, in].
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from refllm.backends.batch import Batch, cache_slots
from refllm.backends.cache import LayerCache
from refllm.quant import dequantize

Tensor: TypeAlias = Any  # activations, in the backend's own type
Matrix: TypeAlias = Any  # what `load_matrix` returned
Vector: TypeAlias = Any  # what `load_vector` returned
Op = TypeVar("Op", bound=Callable[..., Any])

WEIGHTS_AT_A_TIME = 1 << 22  # decoded per step of a product, so that a whole matrix is never held in float


@dataclass(frozen=True, eq=False)
class Rope:
    """A rotary embedding: pair i of each head turns by position * frequencies[i]."""

    frequencies: np.ndarray  # [pairs]; dimensions beyond 2 * pairs stay as they are
    neox: bool = False  # pair i is dimensions (i, i + pairs), not (2i, 2i + 1)
    magnitude: float = 1.0  # multiplies cos and sin
    axes: np.ndarray | None = None  # [pairs]: the position axis that each pair follows; default the first

    def turns(self, positions: np.ndarray) -> np.ndarray:
        """The cosines and sines for positions [axes, T]. -> [T, 2, pairs]"""
        if self.axes is None or len(positions) == 1:  # text has one position for all axes
            angles = positions[0, :, None] * self.frequencies
        else:
            angles = positions[self.axes].T * self.frequencies
        return (self.magnitude * np.stack([np.cos(angles), np.sin(angles)], axis=1)).astype(np.float32)


def in_numpy(op: Op) -> Op:
    """Let a NumPy definition serve a backend that has its own tensor type."""

    @wraps(op)
    def convert_and_run(ops: "Ops", *args: Any, **options: Any) -> Tensor:
        def plain(value: Any) -> Any:
            return ops.to_numpy(value) if isinstance(value, ops.tensor_type) else value

        with np.errstate(all="ignore"):  # NaN flows through to the logits, where it is reported
            result = op(ops, *map(plain, args), **{key: plain(value) for key, value in options.items()})
        return None if result is None else ops.from_numpy(result)

    return cast(Op, convert_and_run)


class Ops:
    tensor_type: type = np.ndarray

    def from_numpy(self, array: np.ndarray) -> Tensor:
        return np.asarray(array, np.float32)

    def to_numpy(self, x: Tensor) -> np.ndarray:
        return np.asarray(x)

    @in_numpy
    def embed(self, table: Matrix, batch: Batch) -> Tensor:
        """Each token's row of the table [V, D], unless the batch brings its own embeddings. -> [T, D]"""
        batch.check_input(*table.shape)
        return batch.embeddings if batch.tokens is None else dequantize(table.take_rows(batch.tokens))

    @in_numpy
    def rms_norm(self, x: Tensor, weight: Vector, eps: float) -> Tensor:
        """Scale the last axis to a root mean square of one, then by a learned weight."""
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + np.float32(eps)) * weight

    @in_numpy
    def matmul(self, x: Tensor, weight: Matrix, bias: Vector | None = None) -> Tensor:
        """x @ weight.T + bias. [T, in] -> [T, out]"""
        n_out, n_in = weight.shape
        y = np.empty((len(x), n_out), np.float32)
        step = max(1, WEIGHTS_AT_A_TIME // n_in)
        for start in range(0, n_out if len(x) else 0, step):
            rows = slice(start, start + step)
            y[:, rows] = x @ dequantize(weight.take_rows(rows)).T
        return y if bias is None else y + bias

    @in_numpy
    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * np.float32(factor)

    @in_numpy
    def rope(self, x: Tensor, batch: Batch, rope: Rope) -> Tensor:
        """Turn pairs of dimensions by angles that grow with position. [T, H, Dh] -> [T, H, Dh]"""
        pairs = len(rope.frequencies)
        cos, sin = np.split(rope.turns(batch.positions), 2, axis=1)  # [T, 1, pairs]
        first = np.arange(pairs) if rope.neox else 2 * np.arange(pairs)
        second = first + (pairs if rope.neox else 1)
        y = x.copy()
        y[..., first] = x[..., first] * cos - x[..., second] * sin
        y[..., second] = x[..., first] * sin + x[..., second] * cos
        return y

    @in_numpy
    def store(self, cache: LayerCache, k: Tensor, v: Tensor, batch: Batch) -> None:
        """Remember the batch's keys and values [T, Hkv, Dh]."""
        batch.check_pages(cache.n_pages)
        cache.write(batch.slots, k, v)

    @in_numpy
    def attend(
        self, q: Tensor, cache: LayerCache, batch: Batch, scale: float, sinks: Vector | None = None
    ) -> Tensor:
        """Average the values that each token may see, weighted by softmax(scale * q.k). -> [T, H, Dh]

        A head's sink [H] is one more score in its softmax, with no value attached.
        """
        batch.check_pages(cache.n_pages)
        group = q.shape[1] // cache.spec.n_kv_heads  # query heads that share one KV head
        heads = np.empty_like(q)
        for number, span in enumerate(batch.spans):
            rows = np.flatnonzero(batch.span_of == number)
            k, v = cache.read(cache_slots(span.pages, 0, span.stop))  # [S, Hkv, Dh]
            first, stop = np.split(batch.key_ranges(cache.spec.window)[rows], 2, axis=1)
            hidden = (np.arange(span.stop) < first) | (np.arange(span.stop) >= stop)  # [T, S]
            for head in range(q.shape[1]):
                scores = np.float32(scale) * (q[rows, head] @ k[:, head // group].T)  # [T, S]
                scores[hidden] = -np.inf
                sink = np.float32(-np.inf if sinks is None else sinks[head])
                peak = np.maximum(scores.max(axis=-1, keepdims=True), sink)  # keeps exp from overflowing
                weights = np.exp(scores - peak)
                weights /= weights.sum(axis=-1, keepdims=True) + np.exp(sink - peak)
                heads[rows, head] = weights @ v[:, head // group]
        return heads

    @in_numpy
    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        """silu(gate) * up, where silu(g) = g * sigmoid(g)."""
        return gate / (1 + np.exp(-gate)) * up

    @in_numpy
    def select(self, x: Tensor, batch: Batch) -> Tensor:
        """Keep the rows whose result is wanted."""
        return x[batch.outputs]
