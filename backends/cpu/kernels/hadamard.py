"""The Walsh-Hadamard transform: a small product within each vector, then butterflies between vectors."""

import numpy as np

from refllm.backends.cpu.calls import kernel
from refllm.backends.cpu.simd import LANES, fma, load_part, store_part, zeros


@kernel(writes=["out"], per_token=True)
def hadamard(
    token: int,
    thread: int,
    x: np.ndarray,
    order: np.ndarray,
    signs: np.ndarray,
    within_vector: np.ndarray,
    block_size: int,
    out: np.ndarray,
) -> None:
    """x and out are [T, parts, width]. `within_vector` [LANES, LANES] is the first steps, and the scale."""
    width = x.shape[2]
    for part in range(x.shape[1]):
        row = x[token, part]
        result = out[token, part]
        for start in range(0, width, LANES):
            total = zeros(1)
            for i in range(start, min(start + LANES, width)):
                total = fma(load_part(within_vector[i - start], 0), row[order[i]] * signs[i], total)
            store_part(result, start, total)
        distance = LANES
        while distance < block_size:
            for start in range(0, width, 2 * distance):
                for i in range(start, start + distance, LANES):
                    first = load_part(result, i)
                    second = load_part(result, i + distance)
                    store_part(result, i, first + second)
                    store_part(result, i + distance, first - second)
            distance *= 2
