"""Mistakes in matmuls, table look-ups, scales and residual connections."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from refllm.backends import Batch
from refllm.engine.hooks import Intermediate
from refllm.quant import PackedTensor, dequantize
from refllm.tools.diff.layouts import to_halves, to_pairs
from refllm.tools.diff.mistakes.mistake import (
    Evidence,
    Make,
    Mistake,
    computed_by,
    constant,
    role_of,
    similar_weights,
    with_argument,
)

TAILS = (8, 32)  # a kernel's loop that stops one AVX2 vector or one block early


def matmul_mistakes(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake]:
    weight = tensor._arguments[1]
    role = role_of(tensor)
    bias_at = 2 if tensor.op == "matmul" else 3
    if len(tensor._arguments) > bias_at and tensor._arguments[bias_at] is not None:
        yield Mistake(f"no bias in {role}", with_argument(bias_at, constant(None)))
        yield Mistake(f"the bias of {role} added twice", with_argument(bias_at, lambda bias: 2 * bias))
    for text, other in similar_weights(tensor, evidence):
        yield Mistake(text, with_argument(1, constant(other)))
    if tensor.op != "matmul" or tensor.layer is None:
        return
    yield from _one_channel(tensor, evidence, f"other weights in row {{}} of {role} alone")
    for count in () if evidence.spans_layers else TAILS:
        yield Mistake(f"{role} skipping its last {count} inputs", _without_tail(count), "tail")
        if evidence.theirs is None:
            yield Mistake(f"every matmul skipping its last {count} inputs", _without_tail(count), "tail")

    def transposed(x: np.ndarray, weight: PackedTensor, bias: np.ndarray | None = None) -> np.ndarray:
        return x @ dequantize(weight).reshape(weight.shape[::-1]) + (0 if bias is None else bias)

    def stored_transposed(x: np.ndarray, weight: PackedTensor, bias: np.ndarray | None = None) -> np.ndarray:
        return x @ dequantize(weight).T.reshape(weight.shape).T + (0 if bias is None else bias)

    if not evidence.spans_layers or weight.shape[0] == weight.shape[1]:
        yield Mistake(f"the weight of {role} transposed", computed_by(transposed), f"{role}.T")
    if not evidence.spans_layers and weight.shape[0] != weight.shape[1]:
        yield Mistake(
            f"the weight of {role} transposed in memory", computed_by(stored_transposed), f"{role}.T"
        )
    head_dim = tensor._model.config.head_dim
    if role in ("attn_q", "attn_k") and weight.shape[0] % head_dim == 0 and head_dim % 2 == 0:
        text = 'the rows of Q and K in Hugging Face\'s order (a trace can say so: qk_order "hf")'
        yield Mistake(text, lambda tensor: to_halves(tensor.values, head_dim))
        text = "the rows of Q and K permuted once more, as llama's converter does"
        yield Mistake(text, lambda tensor: to_pairs(tensor.values, head_dim))


def look_up_mistakes(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake]:
    def shifted(shift: int) -> Make:
        def make(table: PackedTensor, batch: Batch, rows: Any = lambda batch: batch.tokens) -> np.ndarray:
            return dequantize(table.take_rows((rows(batch) + shift) % table.shape[0]))

        return computed_by(make)

    for shift, word in ((1, "high"), (-1, "low")):
        yield Mistake(f"the rows of {role_of(tensor)} one too {word}", shifted(shift))


def scale_mistakes(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake]:
    yield Mistake(f"no scale in {role_of(tensor)}", lambda tensor: tensor._arguments[0])


def residual_mistakes(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake]:
    yield Mistake(f"no residual connection in {role_of(tensor)}", lambda tensor: tensor._arguments[1])
    yield Mistake(f"nothing added to the residual in {role_of(tensor)}", lambda tensor: tensor._arguments[0])
    yield from _one_channel(
        tensor, evidence, "another value in channel {0} alone, as if row {0} of a weight were damaged"
    )


def _one_channel(tensor: Intermediate, evidence: Evidence, text: str) -> Iterator[Mistake]:
    """Take the channel that is furthest off from the engine, and see if all the rest is right."""
    theirs = evidence.theirs
    if theirs is None or theirs.shape != tensor.values.shape or theirs.ndim != 2:
        return
    channel = int(np.argmax(np.square(theirs - tensor.values, dtype=np.float64).sum(axis=0)))
    is_taken = np.arange(theirs.shape[1]) == channel
    yield Mistake(
        text.format(channel), lambda each: np.where(is_taken, theirs, each.values), last_resort=True
    )


def _without_tail(count: int) -> Make:
    return with_argument(0, lambda x: np.where(np.arange(x.shape[1]) < x.shape[1] - count, x, np.float32(0)))
