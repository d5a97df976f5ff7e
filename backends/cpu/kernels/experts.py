"""The MoE router, and sorting tokens by expert so that each one's weights are read once for a batch."""

import numpy as np

from refllm.backends.cpu.calls import kernel
from refllm.backends.cpu.kernels.matmul import FIRST, MATRIX, SOURCE, STOP, TARGET
from refllm.backends.cpu.simd import LANES, fma, load_part, store_part, zeros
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
def mix(token: int, thread: int, y: np.ndarray, routing: np.ndarray, out: np.ndarray) -> None:
    for i in range(0, out.shape[1], LANES):
        total = zeros(1)
        for rank in range(y.shape[1]):
            total = fma(load_part(y[token, rank], i), routing[token, 1, rank], total)
        store_part(out[token], i, total)
