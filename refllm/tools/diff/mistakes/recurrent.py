"""Mistakes in the ops that carry a state from token to token."""

from collections.abc import Iterator

import numpy as np

from refllm.backends import Batch
from refllm.engine.hooks import Intermediate
from refllm.tools.diff.mistakes.mistake import (
    OPS,
    Evidence,
    Mistake,
    computed_by,
    fresh_batch,
    with_argument,
)


def recurrent_mistakes(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake]:
    n_prompt = len(evidence.trace.prompt)
    n_tokens = len(tensor.values)

    def forgetting(tensor: Intermediate) -> np.ndarray:
        values = tensor.values.copy()
        n_inputs = len(tensor.inputs)  # the activations come first
        for t in range(n_prompt, n_tokens):
            rest = (fresh_batch(1) if isinstance(x, Batch) else x for x in tensor._arguments[n_inputs:])
            values[t] = getattr(OPS, tensor.op)(*(x[t, None] for x in tensor._arguments[:n_inputs]), *rest)
        return values

    if n_prompt < n_tokens:
        yield Mistake(f"the state of {tensor.op} lost before each decode step", forgetting)
    if tensor.op == "causal_conv":
        yield Mistake("the convolution's kernel reversed", with_argument(1, lambda kernel: kernel[::-1]))
    elif tensor.op == "selective_scan":
        yield Mistake("the skip connection (ssm_d) left out", with_argument(5, np.zeros_like))
        x, B = tensor._arguments[:2]
        if 1 < B.shape[1] < x.shape[1]:
            wrong = np.arange(x.shape[1]) % B.shape[1]
            tiled = computed_by(lambda x, B, C, *rest: OPS.selective_scan(x, B[:, wrong], C[:, wrong], *rest))
            yield Mistake("head h reading group h % G, not h // (H / G)", tiled)
    elif (group := tensor._arguments[2].shape[1] // tensor._arguments[1].shape[1]) > 1:
        grouped = computed_by(
            lambda q, k, *rest: OPS.delta_rule(q.repeat(group, 1), k.repeat(group, 1), *rest)
        )
        yield Mistake("value head h reading key head h // (Hv / Hk), not h % Hk", grouped)
