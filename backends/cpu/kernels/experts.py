"""The MoE router, and sorting tokens by expert so that each one's weights are read once for a batch."""

import numpy as np

from refllm.backends.cpu.calls import kernel
from refllm.backends.cpu.kernels.matmul import FIRST, MATRIX, SOURCE, STOP, TARGET
from refllm.backends.cpu.kernels.rows import sigmoid
from refllm.backends.cpu.simd import LANES, Vec, exp, fma, load_part, simd, store_part, zeros
from refllm.backends.router import MIN_WEIGHT_SUM
from refllm.jit import inline


@kernel(writes=["out", "taken"], per_token=True)
def route(token: int, thread: int, scores: np.ndarray, out: np.ndarray, taken: np.ndarray) -> None:
    row = scores[token]
    experts = out[token, 0]
    weights = out[token, 1]
    total = np.float32(0)
    for expert in range(len(row)):
        taken[token, expert] = 0
        if np.isnan(row[expert]):  # chosen or not, it must reach the logits
            total = row[expert]
    for rank in range(len(experts)):
        best = -1
        for expert in range(len(row)):
            if not taken[token, expert] and (best < 0 or row[expert] > row[best]):
                best = expert
        taken[token, best] = 1
        experts[rank] = best
        weights[rank] = np.exp(row[best] - row[int(experts[0])])
        total += weights[rank]
    for rank in range(len(experts)):
        weights[rank] /= total


TAKEN = np.float32(np.nan)  # in place of the priority of an expert or group that is no longer to be had


@simd
def sigmoid_of(x: Vec) -> Vec:
    return sigmoid(x)


@simd
def exp_of(x: Vec) -> Vec:
    return exp(x)


@inline
def take_best(priorities: np.ndarray) -> int:
    best = -1
    for i in range(len(priorities)):
        if not np.isnan(priorities[i]) and (best < 0 or priorities[i] > priorities[best]):
            best = i
    priorities[best] = TAKEN
    return best


@inline
def softmax(scores: np.ndarray, out: np.ndarray) -> None:
    peak = scores[0]
    for score in scores:
        peak = max(peak, score)
    for i in range(0, len(scores), LANES):
        store_part(out, i, exp_of(load_part(scores, i) - peak))
    total = np.float32(0)
    for value in out:
        total += value
    for i in range(0, len(scores), LANES):
        store_part(out, i, load_part(out, i) / total)


@inline
def keep_best_groups(priorities: np.ndarray, groups: np.ndarray, n_groups_used: int) -> None:
    size = len(priorities) // len(groups)
    for group in range(len(groups)):
        best = second = np.float32(-np.inf)
        for priority in priorities[group * size : (group + 1) * size]:
            second = max(second, min(best, priority))
            best = max(best, priority)
        groups[group] = -np.inf if np.isnan(best + second) else best + second
    for _ in range(n_groups_used):
        take_best(groups)
    for expert in range(len(priorities)):
        if not np.isnan(groups[expert // size]):  # its group was not taken
            priorities[expert] = TAKEN


@kernel(writes=["out", "scratch"], per_token=True)
def route_by(
    token: int,
    thread: int,
    scores: np.ndarray,
    bias: np.ndarray,
    use_sigmoid: int,
    normalize: int,
    scale: float,
    n_groups: int,
    n_groups_used: int,
    out: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """`scratch` is [T, 3, E]. An empty bias reads as zeros."""
    row = scores[token]
    probabilities = scratch[token, 0]
    priorities = scratch[token, 1]
    if use_sigmoid:
        for i in range(0, len(row), LANES):
            store_part(probabilities, i, sigmoid_of(load_part(row, i)))
    else:
        softmax(row, probabilities)

    ranked = probabilities if len(bias) or n_groups > 1 else row
    for i in range(0, len(row), LANES):
        store_part(priorities, i, load_part(ranked, i) + load_part(bias, i))
    factor = np.float32(scale)
    for expert in range(len(row)):
        if np.isnan(row[expert]):  # chosen or not, it must reach the logits
            factor = row[expert]
        if np.isnan(priorities[expert]):
            priorities[expert] = -np.inf
    if n_groups > 1:
        keep_best_groups(priorities, scratch[token, 2, :n_groups], n_groups_used)

    total = np.float32(0)
    for rank in range(out.shape[2]):
        expert = take_best(priorities)
        out[token, 0, rank] = expert
        out[token, 1, rank] = probabilities[expert]
        total += probabilities[expert]
    if normalize:
        factor /= max(total, np.float32(MIN_WEIGHT_SUM))
    for rank in range(out.shape[2]):
        out[token, 1, rank] *= factor


@inline
def chosen(routing: np.ndarray, token: int, rank: int, n_experts: int) -> int:
    """A hook may have put anything in the routing, and it is about to become an address."""
    return int(routing[token, 0, rank]) if 0 <= routing[token, 0, rank] < n_experts else 0


@kernel(writes=["gemms", "row_map", "ends"])
def sort_by_expert(
    item: int,
    thread: int,
    routing: np.ndarray,
    shared_input: int,
    gemms: np.ndarray,
    row_map: np.ndarray,
    ends: np.ndarray,
) -> None:
    """A counting sort, which fills the tables that `matmul` works from. Spare GEMMs are left empty."""
    k = routing.shape[2]
    n_experts = len(ends)
    for expert in range(n_experts):
        ends[expert] = 0
    for token in range(len(routing)):
        for rank in range(k):
            ends[chosen(routing, token, rank, n_experts)] += 1
    for gemm in gemms:
        gemm[MATRIX] = gemm[FIRST] = gemm[STOP] = 0
    used = start = 0
    for expert in range(n_experts):
        count = ends[expert]
        ends[expert] = start
        if count:
            gemms[used, MATRIX] = expert
            gemms[used, FIRST] = start
            gemms[used, STOP] = start + count
            used += 1
            start += count
    for token in range(len(routing)):
        for rank in range(k):
            expert = chosen(routing, token, rank, n_experts)
            row_map[ends[expert], SOURCE] = token if shared_input else token * k + rank
            row_map[ends[expert], TARGET] = token * k + rank
            ends[expert] += 1


@kernel(writes=["out"], per_token=True)
def scale_experts(
    token: int, thread: int, y: np.ndarray, routing: np.ndarray, scales: np.ndarray, out: np.ndarray
) -> None:
    for rank in range(y.shape[1]):
        factor = scales[chosen(routing, token, rank, len(scales))]
        for i in range(0, y.shape[2], LANES):
            store_part(out[token, rank], i, load_part(y[token, rank], i) * factor)


@kernel(writes=["out"], per_token=True)
def mix(token: int, thread: int, y: np.ndarray, routing: np.ndarray, out: np.ndarray) -> None:
    for i in range(0, out.shape[1], LANES):
        total = zeros(1)
        for rank in range(y.shape[1]):
            total = fma(load_part(y[token, rank], i), routing[token, 1, rank], total)
        store_part(out[token], i, total)
