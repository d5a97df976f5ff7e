"""Llama 4's attention temperature, which Mistral's models have too.

A query is multiplied by 1 + s ln(1 + position // L), which keeps the softmax sharp as keys accumulate.
Counterpart: `llm_graph_input_attn_temp`.
"""

from dataclasses import dataclass

import numpy as np

from refllm.backends import Batch, Ops
from refllm.backends.ops import Matrix, Tensor
from refllm.models.weights import Weights

MAX_STEPS = 1 << 16  # of L positions each


@dataclass(frozen=True)
class Temperature:
    scale: float  # s
    length: int  # L
    offset: int = 0  # added to positions

    def load(self, weights: Weights) -> Matrix:
        """A table of the factor for each step."""
        return weights.constant("temperatures", 1 + self.scale * np.log1p(np.arange(MAX_STEPS))[:, None])

    def steps(self, batch: Batch) -> np.ndarray:
        return (batch.positions[0] + self.offset) // self.length


def sharpen(ops: Ops, q: Tensor, batch: Batch, temperature: Temperature | None, table: Matrix) -> Tensor:
    """[T, H, Dh] -> [T, H, Dh]"""
    if temperature is None:
        return q
    _, n_heads, head_dim = q.shape
    factors = ops.look_up(table, batch, temperature.steps)  # [T, 1]
    return ops.multiply(q.reshape(-1, n_heads * head_dim), factors).reshape(-1, n_heads, head_dim)
