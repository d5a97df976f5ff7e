"""KL divergence: how far one model's predictions are from another's. All sums are in float64."""

import numpy as np

from refllm.engine import logprobs

__all__ = ["kl_divergence", "log_softmax"]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Log-probabilities along the last axis."""
    return logprobs.log_softmax(logits.astype(np.float64))


def kl_divergence(truth: np.ndarray, other: np.ndarray) -> np.ndarray:
    """KL(truth || other) in nats for each token, from two arrays of logits. [T, V] -> [T]"""
    rows = zip(map(log_softmax, truth), map(log_softmax, other), strict=True)  # one row in float64 at a time
    return np.array([np.exp(p) @ (p - q) for p, q in rows])
