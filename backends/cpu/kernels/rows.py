"""Ops that treat each token alone. A run of them is fused into one parallel loop."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refllm.backends.cpu.calls import kernel
from refllm.backends.cpu.simd import (
    LANES,
    Vec,
    erf,
    exp,
    fma,
    load_part,
    maximum,
    minimum,
    simd,
    store_part,
    zeros,
)
from refllm.backends.cpu.slices import own_slice
from refllm.jit import inline


def sigmoid(x: Vec) -> Vec:
    return 1 / (1 + exp(-x))


def _clamped(gate: Vec, up: Vec) -> Vec:
    gate = minimum(gate, 7.0)
    return gate * sigmoid(1.702 * gate) * (minimum(maximum(up, -7.0), 7.0) + 1)


# The same names as in `refllm.backends.activations`.
ACTIVATIONS: dict[str, Callable[[Vec], Vec]] = {
    "silu": lambda x: x / (1 + exp(-x)),
    "gelu": lambda x: x / (1 + exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))),
    "gelu_erf": lambda x: x * (1 + erf(x * math.sqrt(0.5))) * 0.5,
    "relu2": lambda x: maximum(x, 0.0) * maximum(x, 0.0),
    "tanh": lambda x: 2 * sigmoid(2 * x) - 1,
    "sigmoid": sigmoid,
}
GATES: dict[str, Callable[[Vec, Vec], Vec]] = {
    "silu": lambda gate, up: ACTIVATIONS["silu"](gate) * up,
    "gelu": lambda gate, up: ACTIVATIONS["gelu"](gate) * up,
    "sigmoid": lambda gate, up: sigmoid(gate) * up,
    "clamped": _clamped,
}


@simd
def activated(kind: str, x: Vec) -> Vec:
    return ACTIVATIONS[kind](x)


@simd
def gated(kind: str, gate: Vec, up: Vec) -> Vec:
    return GATES[kind](gate, up)


@simd
def clipped(x: Vec, low: float, high: float) -> Vec:
    return minimum(maximum(x, low), high)


@simd
def lane_sum(x: Vec) -> Vec:
    return x.sum()


@inline
def sum_of_squares(row: np.ndarray) -> Any:
    squares = zeros(1)
    for i in range(0, len(row), LANES):
        x = load_part(row, i)
        squares = fma(x, x, squares)
    return lane_sum(squares)


@kernel(writes=["out"], per_token=True)
def rms_norm(
    item: int, thread: int, x: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray, n_slices: int
) -> None:
    """x and out are [T, parts, width]: a norm covers the whole token, or each head."""
    token, parts = own_slice(item, n_slices, x.shape[1])
    for part in parts:
        row = x[token, part]
        factor = 1 / np.sqrt(sum_of_squares(row) / len(row) + eps)
        for i in range(0, len(row), LANES):
            store_part(out[token, part], i, load_part(row, i) * factor * load_part(weight, i))


@kernel(writes=["out"], per_token=True)
def layer_norm(
    token: int, thread: int, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float, out: np.ndarray
) -> None:
    for part in range(x.shape[1]):
        row = x[token, part]
        result = out[token, part]
        total = zeros(1)
        for i in range(0, len(row), LANES):
            total += load_part(row, i)
        mean = lane_sum(total) / len(row)
        for i in range(0, len(row), LANES):
            store_part(result, i, load_part(row, i) - mean)
        factor = 1 / np.sqrt(sum_of_squares(result) / len(row) + eps)
        for i in range(0, len(row), LANES):
            store_part(result, i, load_part(result, i) * factor * load_part(weight, i) + load_part(bias, i))


@kernel(writes=["out"], per_token=True)
def clamp(token: int, thread: int, x: np.ndarray, low: float, high: float, out: np.ndarray) -> None:
    for i in range(0, x.shape[1], LANES):
        store_part(out[token], i, clipped(load_part(x[token], i), low, high))


@kernel(writes=["out"], per_token=True)
def add(token: int, thread: int, x: np.ndarray, y: np.ndarray, out: np.ndarray) -> None:
    for i in range(0, x.shape[1], LANES):
        store_part(out[token], i, load_part(x[token], i) + load_part(y[token], i))


@kernel(writes=["out"], per_token=True)
def scale(token: int, thread: int, x: np.ndarray, factor: float, out: np.ndarray) -> None:
    for i in range(0, x.shape[1], LANES):
        store_part(out[token], i, load_part(x[token], i) * factor)


@kernel(writes=["out"], per_token=True)
def multiply(token: int, thread: int, x: np.ndarray, y: np.ndarray, out: np.ndarray) -> None:
    """All are [T, parts, width], except that x may have one part, and y a width of one."""
    for part in range(out.shape[1]):
        row = x[token, part % x.shape[1]]
        factors = y[token, part]
        for i in range(0, len(row), LANES):
            if len(factors) == 1:
                store_part(out[token, part], i, load_part(row, i) * factors[0])
            else:
                store_part(out[token, part], i, load_part(row, i) * load_part(factors, i))


@kernel(writes=["out"], per_token=True)
def affine(
    token: int, thread: int, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, out: np.ndarray
) -> None:
    for i in range(0, x.shape[1], LANES):
        store_part(out[token], i, fma(load_part(x[token], i), load_part(weight, i), load_part(bias, i)))


@kernel(writes=["out"], per_token=True)
def activate(item: int, thread: int, x: np.ndarray, kind: Any, out: np.ndarray, n_slices: int) -> None:
    token, own = own_slice(item, n_slices, x.shape[1])
    for i in range(own.start, own.stop, LANES):
        store_part(out[token], i, activated(kind, load_part(x[token], i)))


@kernel(writes=["out"], per_token=True)
def glu(
    item: int, thread: int, gate: np.ndarray, up: np.ndarray, kind: Any, out: np.ndarray, n_slices: int
) -> None:
    token, own = own_slice(item, n_slices, gate.shape[1])
    for i in range(own.start, own.stop, LANES):
        store_part(out[token], i, gated(kind, load_part(gate[token], i), load_part(up[token], i)))


@kernel(writes=["out"], per_token=True)
def rope(
    item: int, thread: int, x: np.ndarray, cos_sin: np.ndarray, neox: int, out: np.ndarray, n_slices: int
) -> None:
    """`cos_sin` is [T, 2, pairs]: the cosines, then the sines."""
    token, heads = own_slice(item, n_slices, x.shape[1])
    cos = cos_sin[token, 0]
    sin = cos_sin[token, 1]
    pairs = cos_sin.shape[2]
    for head in heads:
        old = x[token, head]
        new = out[token, head]
        if neox:
            for i in range(pairs):
                a, b = old[i], old[pairs + i]
                new[i] = a * cos[i] - b * sin[i]
                new[pairs + i] = a * sin[i] + b * cos[i]
        else:
            for i in range(pairs):
                a, b = old[2 * i], old[2 * i + 1]
                new[2 * i] = a * cos[i] - b * sin[i]
                new[2 * i + 1] = a * sin[i] + b * cos[i]
        for i in range(2 * pairs, len(old)):
            new[i] = old[i]


@kernel(writes=["out"], per_token=True)
def columns(item: int, thread: int, x: np.ndarray, start: int, out: np.ndarray, n_slices: int) -> None:
    """x and out are [T, parts, width]. If out is the wider, zeros fill it."""
    token, parts = own_slice(item, n_slices, x.shape[1])
    for part in parts:
        for i in range(0, out.shape[2], LANES):
            store_part(out[token, part], i, load_part(x[token, part], start + i))


@kernel(writes=["out"], per_token=True)
def concat(token: int, thread: int, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """All are [T, parts, width], but a may have one part for all."""
    for part in range(out.shape[1]):
        for i in range(0, a.shape[2], LANES):
            store_part(out[token, part], i, load_part(a[token, part % a.shape[1]], i))
        for i in range(0, b.shape[2], LANES):
            store_part(out[token, part], a.shape[2] + i, load_part(b[token, part], i))


@kernel(writes=["out"])
def select(item: int, thread: int, x: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    for i in range(0, x.shape[1], LANES):
        store_part(out[item], i, load_part(x[rows[item]], i))
