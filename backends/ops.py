"""The operations that a forward pass is written in, each defined in plain NumPy.

These definitions are the `reference` backend, the oracle for every other one, and the default for any op
that a backend does not override. Activations are float32 tensors with one row per token; a backend may use
any type for them that has `shape`, `reshape` and `+`. Counterpart: ggml's ops.

Shapes: T tokens in this step, S cached positions, D model width, H query heads, Hkv key/value heads,
Dh head width, F feed-forward width, V vocabulary, E experts, k experts per token. Weights are [out, in].
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from refllm.backends.activations import ACTIVATIONS, GATES, sigmoid, softplus
from refllm.backends.batch import Batch, cache_slots
from refllm.backends.cache import LayerCache
from refllm.backends.hadamard import Hadamard
from refllm.backends.router import Router, best_first
from refllm.backends.state import LayerState
from refllm.errors import InvalidInputError
from refllm.quant import PackedTensor, dequantize

Tensor: TypeAlias = Any  # activations, in the backend's own type
Matrix: TypeAlias = Any  # what `load_matrix` returned
Vector: TypeAlias = Any  # what `load_vector` returned
Op = TypeVar("Op", bound=Callable[..., Any])

WEIGHTS_AT_A_TIME = 1 << 22  # dequantized at once, so that a whole matrix is never held in float


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary position embedding (RoPE): pair i of each head rotates by position * frequencies[i]."""

    frequencies: np.ndarray  # [pairs]; dimensions beyond 2 * pairs stay as they are
    neox: bool = False  # GPT-NeoX pairs dimensions (i, i + pairs); the default is (2i, 2i + 1)
    magnitude: float = 1.0  # multiplies cos and sin: YaRN's attention factor
    axes: np.ndarray | None = None  # M-RoPE: the position axis that each pair follows, [pairs]

    def cos_sin(self, positions: np.ndarray) -> np.ndarray:
        """The cosines and sines for positions [axes, T]. -> [T, 2, pairs]"""
        if self.axes is None or len(positions) == 1:  # text has one position for all axes
            angles = positions[0, :, None] * self.frequencies
        else:
            angles = positions[self.axes].T * self.frequencies
        return (self.magnitude * np.stack([np.cos(angles), np.sin(angles)], axis=1)).astype(np.float32)

    turns = cos_sin  # its name in 0.1.0


def in_numpy(op: Op) -> Op:
    """Convert an op's tensors to NumPy and back, so that it serves a backend with its own tensor type."""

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
        """Token embedding: each token's row of the table [V, D], or the batch's embeddings. -> [T, D]"""
        batch.check_input(*table.shape)
        return batch.embeddings if batch.tokens is None else dequantize(table.take_rows(batch.tokens))

    @in_numpy
    def rms_norm(self, x: Tensor, weight: Vector, eps: float) -> Tensor:
        """RMSNorm: scale the last axis to a root mean square of one, then by a learned weight."""
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + np.float32(eps)) * weight

    @in_numpy
    def matmul(self, x: Tensor, weight: Matrix, bias: Vector | None = None) -> Tensor:
        """A linear layer: x @ weight.T + bias. [T, in] -> [T, out]"""
        return _product(x, weight) if bias is None else _product(x, weight) + bias

    @in_numpy
    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * np.float32(factor)

    @in_numpy
    def rope(self, x: Tensor, batch: Batch, rope: Rope) -> Tensor:
        """RoPE: rotate pairs of dimensions by angles that grow with position. [T, H, Dh] -> [T, H, Dh]"""
        pairs = len(rope.frequencies)
        cos, sin = np.split(rope.cos_sin(batch.positions), 2, axis=1)  # [T, 1, pairs]
        first = np.arange(pairs) if rope.neox else 2 * np.arange(pairs)
        second = first + (pairs if rope.neox else 1)
        y = x.copy()
        y[..., first] = x[..., first] * cos - x[..., second] * sin
        y[..., second] = x[..., first] * sin + x[..., second] * cos
        return y

    @in_numpy
    def store(self, cache: LayerCache, k: Tensor, v: Tensor, batch: Batch) -> None:
        """Write the batch's keys and values [T, Hkv, Dh] to the KV cache. For a latent cache, v is None."""
        batch = batch.for_window(cache.spec.window)  # sliding-window layers have their own page table
        batch.check_pages(cache.n_pages)
        cache.write(batch.slots, k, v)

    @in_numpy
    def attend(
        self, q: Tensor, cache: LayerCache, batch: Batch, scale: float, sinks: Vector | None = None
    ) -> Tensor:
        """Attention: average the cached values, weighted by softmax(scale * q.k). -> [T, H, Dh]

        A span is one sequence's tokens in this batch. It attends to that sequence's pages of the KV cache,
        under a causal or sliding-window mask. An attention sink [H] is one more score, with no value.
        """
        batch = batch.for_window(cache.spec.window)
        batch.check_pages(cache.n_pages)
        group = q.shape[1] // cache.spec.n_kv_heads  # GQA: the query heads that share one KV head
        heads = np.empty((*q.shape[:2], cache.spec.values.width), q.dtype)
        for number, span in enumerate(batch.spans):
            rows = np.flatnonzero(batch.span_of == number)
            first, stop = np.split(cache.spec.key_ranges(batch)[rows], 2, axis=1)
            oldest = int(first.min())  # pages before the sliding window may have been given back
            k, v = cache.read(cache_slots(span.pages, oldest, span.stop))  # [S, Hkv, Dh]
            keys = np.arange(oldest, span.stop)
            masked = (keys < first) | (keys >= stop)  # [T, S]
            for head in range(q.shape[1]):
                scores = np.float32(scale) * (q[rows, head] @ k[:, head // group].T)  # [T, S]
                sink = -np.inf if sinks is None else sinks[head]
                weights = attention_weights(scores, masked, sink, cache.spec.score_cap)
                heads[rows, head] = weights @ v[:, head // group]
        return heads

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        """SwiGLU: silu(gate) * up, where silu(g) = g * sigmoid(g)."""
        return self.glu(gate, up, "silu")

    @in_numpy
    def select(self, x: Tensor, batch: Batch) -> Tensor:
        """Keep the rows whose logits are wanted, such as the last token of a prompt."""
        return x[batch.outputs]

    # The ops above are all that llama needs. The rest serve other architectures.

    @in_numpy
    def glu(self, gate: Tensor, up: Tensor, kind: str) -> Tensor:
        """A gated linear unit, such as SwiGLU or GeGLU: activation(gate) * up. `GATES` has the kinds."""
        return GATES[kind](gate, up)

    @in_numpy
    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        """The elementwise product. y may have one value for each token or head, as a last axis of 1.

        If it does, x [T, 1, D] may stand for all the heads or experts of y [T, H, 1].
        """
        return x * y

    @in_numpy
    def activate(self, x: Tensor, kind: str) -> Tensor:
        """An elementwise activation function, one of `ACTIVATIONS`."""
        return ACTIVATIONS[kind](x)

    @in_numpy
    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        """Limit each value to the range from low to high."""
        return np.clip(x, np.float32(low), np.float32(high))

    @in_numpy
    def layer_norm(self, x: Tensor, weight: Vector, bias: Vector, eps: float) -> Tensor:
        """LayerNorm: bring the last axis to mean zero and variance one, then scale and shift it."""
        x = x - np.mean(x, axis=-1, keepdims=True)
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + np.float32(eps)) * weight + bias

    @in_numpy
    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        """A slice of the last axis, as when a fused QKV projection is split."""
        return np.ascontiguousarray(x[..., start:stop])

    @in_numpy
    def concat(self, a: Tensor, b: Tensor) -> Tensor:
        """Join along the last axis. If a is [T, 1, A] and b is [T, H, B], every head gets the same a."""
        return np.concatenate([np.broadcast_to(a, (*b.shape[:-1], a.shape[-1])), b], axis=-1)

    def matmul_heads(self, x: Tensor, weights: Matrix) -> Tensor:
        """`matmul` with a matrix for each head, [H, out, in], loaded as experts are. -> [T, H, out]"""
        return self.matmul_experts(x, weights, self.from_numpy(head_routing(*x.shape[:2])))

    @in_numpy
    def hadamard(self, x: Tensor, rotation: Hadamard) -> Tensor:
        """Rotate the last axis, for a product with weights that are stored rotated."""
        return rotation.rotate(x)

    @in_numpy
    def look_up(self, table: Matrix, batch: Batch, rows: Callable[[Batch], np.ndarray]) -> Tensor:
        """The rows `rows(batch)` [T] of a table, as for learned position embeddings. -> [T, D]"""
        return dequantize(table.take_rows(checked_rows(rows(batch), table.shape[0])))

    @in_numpy
    def given(self, batch: Batch, width: int) -> Tensor:
        """The batch's input embeddings (`inputs_embeds`), for a pass without a table. -> [T, width]"""
        batch.check_embeddings(width)
        return batch.embeddings

    @in_numpy
    def export(self, x: Tensor, into: np.ndarray) -> None:
        """A second output: when the pass ends, the first T rows of the caller's float32 array hold x."""
        into[: len(x)] = x

    @in_numpy
    def route(self, scores: Tensor, k: int) -> Tensor:
        """The MoE router: each token's top k experts, and the softmax of their scores. [T, E] -> [T, 2, k]

        Row 0 has the experts' numbers, best first, and the lower number wins a tie. Row 1 has their weights.
        The numbers are valid even if a score is NaN.
        """
        experts = best_first(scores)[:, :k]
        best = np.take_along_axis(scores, experts, axis=-1)
        weights = np.exp(best - scores.max(axis=-1, keepdims=True))
        return np.stack([experts.astype(np.float32), weights / weights.sum(axis=-1, keepdims=True)], axis=1)

    @in_numpy
    def route_by(self, scores: Tensor, k: int, router: Router, bias: Vector | None = None) -> Tensor:
        """`route` as DeepSeek generalized it, with a selection bias [E] and groups. [T, E] -> [T, 2, k]"""
        router.check(scores.shape[1], k)
        experts = best_first(router.in_best_groups(router.priorities(scores, bias)))[:, :k]
        return np.stack([experts.astype(np.float32), router.weights(scores, experts)], axis=1)

    @in_numpy
    def matmul_experts(
        self, x: Tensor, weights: Matrix, routing: Tensor, bias: Vector | None = None
    ) -> Tensor:
        """`matmul` by each chosen expert of [E, out, in], with its bias [E, out]. -> [T, k, out]

        x is [T, in] if a token's experts share their input, and else [T, k, in].
        """
        experts = routing[:, 0].astype(int)
        _, n_out, n_in = weights.shape
        x = np.broadcast_to(x if x.ndim == 3 else x[:, None], (*experts.shape, n_in))
        y = np.empty((*experts.shape, n_out), np.float32)
        for expert in np.unique(experts):
            matrix = weights.take_rows(slice(expert * n_out, (expert + 1) * n_out))
            y[experts == expert] = _product(x[experts == expert], matrix)
        return y if bias is None else y + bias[experts]

    @in_numpy
    def scale_experts(self, y: Tensor, routing: Tensor, scales: Vector) -> Tensor:
        """Multiply each chosen expert's result by that expert's own factor [E]. [T, k, out] -> [T, k, out]"""
        return y * scales[routing[:, 0].astype(int), None]

    @in_numpy
    def mix(self, y: Tensor, routing: Tensor) -> Tensor:
        """MoE combine: the experts' outputs, weighted by the router, added best first. [T, k, D] -> [T, D]"""
        return np.sum(routing[:, 1, :, None] * y, axis=1)

    @in_numpy
    def causal_conv(self, x: Tensor, kernel: Vector, state: LayerState, batch: Batch) -> Tensor:
        """Causal depthwise conv1d: the last K inputs weighted by kernel [K, C], oldest first. -> [T, C]"""
        batch.check_states(state.n_slots)
        y = np.empty_like(x)
        for rows, slot in zip(batch.span_rows(), batch.state_in, strict=True):
            history = state.read(slot)[0] if slot >= 0 else np.zeros(state.spec.history_shape, np.float32)
            for t in rows:
                window = np.concatenate([history, x[t, None]])  # [K, C]
                y[t] = np.sum(kernel * window, axis=0)
                history = window[1:]
                if batch.state_out[t] >= 0:
                    state.write(batch.state_out[t], history=history)
        return y

    @in_numpy
    def delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        alpha: Tensor,
        beta: Tensor,
        rates: Vector,
        state: LayerState,
        batch: Batch,
        eps: float,
    ) -> Tensor:
        """Gated DeltaNet's linear attention: a head's state S maps keys to values. -> [T, Hv, Dh]

        For every token S decays, is corrected so that k @ S comes nearer to v, and is then read with q.
        q and k are [T, Hk, Dh], and value head h uses their head h mod Hk. v is [T, Hv, Dh]. alpha [T, Hv]
        and the negative rates [Hv] set the decay, and beta [T, Hv] the size of the correction.
        """
        batch.check_states(state.n_slots)
        shared = np.arange(v.shape[1]) % k.shape[1]
        q, k = (x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + np.float32(eps)) for x in (q, k))
        decay = np.exp(rates * softplus(alpha))  # [T, Hv], between 0 and 1
        step = sigmoid(beta)
        y = np.empty_like(v)
        for rows, slot in zip(batch.span_rows(), batch.state_in, strict=True):
            S = state.read(slot)[1] if slot >= 0 else np.zeros(state.spec.memory_shape, np.float32)
            for t in rows:
                query = q[t, shared, None]  # [Hv, 1, Dh]
                key = k[t, shared, None]
                S *= decay[t, :, None, None]
                error = v[t, :, None] - key @ S  # [Hv, 1, Dh]
                S += key.swapaxes(1, 2) * (step[t, :, None, None] * error)
                y[t] = (query @ S)[:, 0]
                if batch.state_out[t] >= 0:
                    state.write(batch.state_out[t], memory=S)
        return y * np.float32(q.shape[-1] ** -0.5)

    @in_numpy
    def selective_scan(
        self,
        x: Tensor,
        B: Tensor,
        C: Tensor,
        dt: Tensor,
        rates: Vector,
        skip: Vector,
        state: LayerState,
        batch: Batch,
    ) -> Tensor:
        """Mamba-2's state space model (SSM): a head's state S [N, Dh] sums its past inputs. -> [T, H, Dh]

        For every token S decays, takes in x along B, and is then read with C. x is [T, H, Dh]. B and C are
        [T, G, N], and H / G neighbouring heads share one. dt [T, H] sets the time step, which scales both
        the input and the decay at the negative rates [H]. The skip connection [H] passes x straight on.
        """
        batch.check_states(state.n_slots)
        group = np.arange(x.shape[1]) // (x.shape[1] // B.shape[1])
        step = softplus(dt)
        decay = np.exp(rates * step)  # [T, H], between 0 and 1
        y = np.empty_like(x)
        for rows, slot in zip(batch.span_rows(), batch.state_in, strict=True):
            S = state.read(slot)[1] if slot >= 0 else np.zeros(state.spec.memory_shape, np.float32)
            for t in rows:
                S *= decay[t, :, None, None]
                S += B[t, group, :, None] * (step[t, :, None, None] * x[t, :, None])
                y[t] = (C[t, group, None] @ S)[:, 0]
                if batch.state_out[t] >= 0:
                    state.write(batch.state_out[t], memory=S)
        return y + skip[:, None] * x

    @in_numpy
    def affine(self, x: Tensor, weight: Vector | None = None, bias: Vector | None = None) -> Tensor:
        """x * weight + bias, with a learned value for each channel of a token. [T, C] -> [T, C]"""
        scaled = x if weight is None else x * weight
        return scaled if bias is None else scaled + bias


def attention_weights(
    scores: np.ndarray, masked: np.ndarray, sink: float = -np.inf, cap: float = 0.0
) -> np.ndarray:
    """One head's softmax over the keys that are not masked. [T, S] -> [T, S]"""
    if cap:  # softcapping
        scores = np.float32(cap) * np.tanh(scores / np.float32(cap))
    scores = np.where(masked, np.float32(-np.inf), scores)
    peak = np.maximum(scores.max(axis=-1, keepdims=True), np.float32(sink))  # keeps exp from overflowing
    weights = np.exp(scores - peak)
    return weights / (weights.sum(axis=-1, keepdims=True) + np.exp(np.float32(sink) - peak))


def head_routing(n_tokens: int, n_heads: int) -> np.ndarray:
    """The routing that makes `matmul_experts` give each head its own matrix. -> [T, 2, H]"""
    one_token = np.stack([np.arange(n_heads), np.ones(n_heads)]).astype(np.float32)
    return np.tile(one_token, (n_tokens, 1, 1))


def checked_rows(rows: np.ndarray, n_rows: int) -> np.ndarray:
    """The rows that `look_up` is asked for, if its table has them all."""
    if rows.min() < 0 or rows.max() >= n_rows:
        raise InvalidInputError(f"rows {rows.min()} to {rows.max()} are not all in a table of {n_rows}")
    return rows


def _product(x: np.ndarray, weight: PackedTensor) -> np.ndarray:
    n_out, n_in = weight.shape
    y = np.empty((len(x), n_out), np.float32)
    step = max(1, WEIGHTS_AT_A_TIME // n_in)
    for start in range(0, n_out if len(x) else 0, step):
        rows = slice(start, start + step)
        y[:, rows] = x @ dequantize(weight.take_rows(rows)).T
    return y
