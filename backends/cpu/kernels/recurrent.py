"""Recurrent layers. Tokens depend on each other, so a thread takes a whole span of some channels or a head.

Prefill and decode run the same recurrence, token by token. A row of `spans` is the first token, the token
after the last, and the state slot to start from.
Counterparts: `ggml_ssm_conv`, `ggml_gated_delta_net`, `ggml_ssm_scan`.
"""

import numpy as np

from refllm.backends.cpu.calls import kernel
from refllm.backends.cpu.kernels.rows import sum_of_squares
from refllm.backends.cpu.simd import LANES, fma, load, load_part, prefetch, store, store_part, zeros
from refllm.jit import inline

CHANNELS = 512  # of the convolution, for one item
PREFETCH_DISTANCE = 1024  # floats
VECTOR_BYTES = 4 * LANES


@inline
def copy(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(0, len(target), LANES):
        store_part(target, i, load_part(source, i))


@inline
def clear(state: np.ndarray) -> None:
    for i in range(len(state)):
        copy(state[i][:0], state[i])


@inline
def softplus(x: float) -> float:
    return max(x, 0) + np.log1p(np.exp(-abs(x)))


@kernel(writes=["history", "out", "all_windows"])
def causal_conv(
    item: int,
    thread: int,
    x: np.ndarray,
    weights: np.ndarray,
    spans: np.ndarray,
    state_out: np.ndarray,
    history: np.ndarray,
    out: np.ndarray,
    all_windows: np.ndarray,
) -> None:
    span = spans[item % len(spans)]
    start = item // len(spans) * CHANNELS
    part = slice(start, start + CHANNELS)
    taps = len(weights)
    window = all_windows[thread]  # a ring: the input of token t is in row t mod taps
    for tap in range(taps - 1):
        earlier = history[max(span[2], 0), tap][part]
        copy(earlier if span[2] >= 0 else earlier[:0], window[(span[0] + 1 + tap) % taps])
    for token in range(span[0], span[1]):
        result = out[token][part]
        oldest = (token + 1) % taps
        copy(x[token][part], window[token % taps])
        for i in range(0, len(result), LANES):
            total = zeros(1)
            row = oldest
            for tap in range(taps):
                total = fma(load(window[row], i), load_part(weights[tap], start + i), total)
                row = row + 1 if row + 1 < taps else 0
            store_part(result, i, total)
        if state_out[token] >= 0:
            for tap in range(taps - 1):
                copy(window[(oldest + 1 + tap) % taps], history[state_out[token], tap][part])


@kernel(writes=["memory", "out", "all_states", "all_rows"])
def delta_rule(
    item: int,
    thread: int,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    alpha: np.ndarray,
    beta: np.ndarray,
    rates: np.ndarray,
    eps: float,
    spans: np.ndarray,
    state_out: np.ndarray,
    memory: np.ndarray,
    out: np.ndarray,
    all_states: np.ndarray,
    all_rows: np.ndarray,
) -> None:
    """Two sweeps over S per token: one computes k @ S, and one corrects S and reads it with the query."""
    span = spans[item % len(spans)]
    head = item // len(spans)
    width = v.shape[2]
    change = all_rows[thread, 0]
    answer = all_rows[thread, 1]
    old = memory[span[2], head] if span[2] >= 0 else all_states[thread]
    if span[2] < 0:
        clear(old)

    for token in range(span[0], span[1]):
        new = memory[state_out[token], head] if state_out[token] >= 0 else all_states[thread]
        from_memory = token == span[0]  # later, a prefetch would take the next thread's scratch from it
        query = q[token, head % k.shape[1]]
        key = k[token, head % k.shape[1]]
        key_scale = 1 / np.sqrt(sum_of_squares(key) + eps)
        query_scale = 1 / np.sqrt((sum_of_squares(query) + eps) * width)
        decay = np.exp(rates[head] * softplus(alpha[token, head]))
        step = 1 / (1 + np.exp(-beta[token, head]))

        for j in range(0, width, LANES):
            store(change, j, zeros(1))
            store(answer, j, zeros(1))
        for i in range(width):
            for j in range(0, width, LANES):
                if from_memory:
                    prefetch(old[i], j + PREFETCH_DISTANCE, VECTOR_BYTES)
                store(change, j, fma(load_part(old[i], j), key[i], load(change, j)))
        for j in range(0, width, LANES):
            error = load_part(v[token, head], j) - load(change, j) * (decay * key_scale)
            store(change, j, error * (step * key_scale))
        for i in range(width):
            for j in range(0, width, LANES):
                row = fma(load(change, j), key[i], load_part(old[i], j) * decay)
                store_part(new[i], j, row)
                store(answer, j, fma(row, query[i], load(answer, j)))
        for j in range(0, width, LANES):
            store_part(out[token, head], j, load(answer, j) * query_scale)
        old = new


@kernel(writes=["memory", "out", "all_states"])
def selective_scan(
    item: int,
    thread: int,
    x: np.ndarray,
    B: np.ndarray,
    C: np.ndarray,
    dt: np.ndarray,
    rates: np.ndarray,
    skip: np.ndarray,
    spans: np.ndarray,
    state_out: np.ndarray,
    memory: np.ndarray,
    out: np.ndarray,
    all_states: np.ndarray,
) -> None:
    """One sweep over S per token. Each lane owns a column, so no sum crosses lanes."""
    span = spans[item % len(spans)]
    head = item // len(spans)
    _, n_heads, state_size, width = memory.shape
    group = head // (n_heads // B.shape[1])
    old = memory[span[2], head] if span[2] >= 0 else all_states[thread]
    if span[2] < 0:
        clear(old)

    for token in range(span[0], span[1]):
        new = memory[state_out[token], head] if state_out[token] >= 0 else all_states[thread]
        from_memory = token == span[0]
        key = B[token, group]
        query = C[token, group]
        step = softplus(dt[token, head])
        decay = np.exp(rates[head] * step)
        for j in range(0, width, LANES):
            value = load_part(x[token, head], j)
            change = value * step
            answer = value * skip[head]
            for i in range(state_size):
                if from_memory:
                    prefetch(old[i], j + PREFETCH_DISTANCE, VECTOR_BYTES)
                row = fma(change, key[i], load_part(old[i], j) * decay)
                store_part(new[i], j, row)
                answer = fma(row, query[i], answer)
            store_part(out[token, head], j, answer)
        old = new
