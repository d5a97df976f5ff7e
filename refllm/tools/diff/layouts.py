"""Hugging Face's order of the values in a Q or K head, and GGUF's.

Hugging Face's RoPE rotates value i of a head with value i + Dh/2. For llama and some others, the converter
permutes the rows of `attn_q` and `attn_k` so that each such pair lies side by side.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from refllm.engine.hooks import Intermediate
from refllm.tools.diff.trace import Trace


def to_pairs(values: np.ndarray, head_dim: int) -> np.ndarray:
    """From Hugging Face's order to GGUF's. The last axis holds whole heads."""
    return values.reshape(-1, 2, head_dim // 2).swapaxes(1, 2).reshape(values.shape)


def to_halves(values: np.ndarray, head_dim: int) -> np.ndarray:
    """The inverse of `to_pairs`."""
    return values.reshape(-1, head_dim // 2, 2).swapaxes(1, 2).reshape(values.shape)


def in_file_order(trace: Trace, intermediates: Sequence[Intermediate]) -> Trace:
    """Where the file pairs neighbours, reorder the tensors from each Q or K matmul up to its RoPE."""
    by_name = {tensor.name: tensor for tensor in intermediates}
    tensors = dict(trace.tensors)
    for rope in intermediates:
        if rope.op != "rope" or rope._arguments[2].neox:
            continue
        chain = [rope]
        while chain[-1].op != "matmul" and chain[-1].inputs:
            chain.append(by_name[chain[-1].inputs[0]])
        for tensor in chain:
            if tensor.name in tensors and tensor.values.size == rope.values.size:
                tensors[tensor.name] = to_pairs(trace.like(tensor.name, tensor.values), rope.values.shape[-1])
    return replace(trace, tensors=tensors, qk_order="gguf")
