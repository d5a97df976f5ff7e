"""Log-probabilities (logprobs) from the model's raw logits, before any sampler changes them."""

from dataclasses import dataclass

import numpy as np

from refllm.engine.sampler import all_ids
from refllm.engine.samplers import Candidates, top_k


@dataclass(frozen=True)
class Logprobs:
    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens at this position, best first


def log_softmax(logits: np.ndarray, axis: int = -1) -> np.ndarray:
    shifted = logits - logits.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def logprobs_of(token: int, logits: np.ndarray, n_top: int) -> Logprobs:
    logprobs = log_softmax(logits)
    if not n_top:
        return Logprobs(token, float(logprobs[token]), [])
    best = top_k(Candidates(all_ids(len(logits)), logprobs), n_top)
    top = zip(best.ids.tolist(), best.logits.tolist(), strict=True)
    return Logprobs(token, float(logprobs[token]), list(top))
