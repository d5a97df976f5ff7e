"""Ops that treat each token alone. A run of them becomes one stage of the tape, with no waiting in between."""

import numpy as np

from refllm.backends.cpu.calls import kernel
from refllm.backends.cpu.kernels.matmul import zero_sums
from refllm.backends.cpu.simd import LANES, Vec, exp, fma, load_part, simd, store_part


@simd
def lane_sum(x: Vec) -> Vec:
    return x.sum()


@kernel(writes=["out"], per_token=True)
def rms_norm(token: int, thread: int, x: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray) -> None:
    """x and out are [T, parts, width]: a norm covers the whole token, or each head."""
    width = len(weight)
    for part in range(x.shape[1]):
        row, squares = x[token, part], zero_sums(1)
        for i in range(0, width, LANES):
            squares = fma(load_part(row, i), load_part(row, i), squares)
        factor = 1 / np.sqrt(lane_sum(squares) / width + eps)
        for i in range(0, width, LANES):
            store_part(out[token, part], i, load_part(row, i) * factor * load_part(weight, i))


@kernel(writes=["out"], per_token=True)
def add(token: int, thread: int, x: np.ndarray, y: np.ndarray, out: np.ndarray) -> None:
    for i in range(0, x.shape[1], LANES):
        store_part(out[token], i, load_part(x[token], i) + load_part(y[token], i))


@kernel(writes=["out"], per_token=True)
def scale(token: int, thread: int, x: np.ndarray, factor: float, out: np.ndarray) -> None:
    """The rows of `out` may be longer than those of `x`."""
    for i in range(0, x.shape[1], LANES):
        store_part(out[token], i, load_part(x[token], i) * factor)


@kernel(writes=["out"], per_token=True)
def swiglu(token: int, thread: int, gate: np.ndarray, up: np.ndarray, out: np.ndarray) -> None:
    for i in range(0, gate.shape[1], LANES):
        g = load_part(gate[token], i)
        store_part(out[token], i, g / (1 + exp(0 - g)) * load_part(up[token], i))


@kernel(writes=["out"], per_token=True)
def rope(token: int, thread: int, x: np.ndarray, turns: np.ndarray, neox: int, out: np.ndarray) -> None:
    """`turns` is [T, 2, pairs]: the cosines, then the sines."""
    cos, sin, pairs = turns[token, 0], turns[token, 1], turns.shape[2]
    for head in range(x.shape[1]):
        old, new = x[token, head], out[token, head]
        if neox:
            for i in range(pairs):
                a, b = old[i], old[pairs + i]
                new[i], new[pairs + i] = a * cos[i] - b * sin[i], a * sin[i] + b * cos[i]
        else:
            for i in range(pairs):
                a, b = old[2 * i], old[2 * i + 1]
                new[2 * i], new[2 * i + 1] = a * cos[i] - b * sin[i], a * sin[i] + b * cos[i]
        for i in range(2 * pairs, len(old)):
            new[i] = old[i]


@kernel(writes=["out"])
def select(item: int, thread: int, x: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    for i in range(0, x.shape[1], LANES):
        store_part(out[item], i, load_part(x[rows[item]], i))
