"""Judge a MoE router. Its result is a choice, so at a near-tie two sound engines may pick other experts.

A routing is [T, 2, k]: the experts' numbers, then their weights.
"""

import numpy as np

from refllm.engine.hooks import Intermediate


def is_valid(routing: np.ndarray, route: Intermediate) -> np.ndarray:
    """Whether each token has k different experts that exist. -> [T]"""
    experts = np.sort(routing[:, 0])
    n_experts = route._arguments[0].shape[1]
    return np.asarray(np.isin(experts, range(n_experts)).all(axis=1) & np.diff(experts).all(axis=1))


def other_experts(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Whether the two chose different sets of experts. -> [T]"""
    return np.asarray((np.sort(a[:, 0]) != np.sort(b[:, 0])).any(axis=1))


def keep_experts(routing: np.ndarray, n_tokens: int) -> np.ndarray:
    """Make each copy of a sequence use the experts of the first copy."""
    first = np.concatenate([routing[:n_tokens]] * (len(routing) // n_tokens))
    return np.where(other_experts(routing, first)[:, None, None], first, routing)


def margin(route: Intermediate) -> np.ndarray:
    """How far the last expert chosen leads the first one left out, relative to the scores' size. -> [T]"""
    scores, k = route._arguments[:2]
    ranked = np.sort(scores) / _size(scores)
    return ranked[:, -k] - ranked[:, -k - 1] if k < scores.shape[1] else np.full(len(scores), np.inf)


def routing_errors(theirs: np.ndarray, route: Intermediate) -> np.ndarray:
    """How far each chosen expert's score is below the best k, and how wrong its weight is. -> [T, 2, k]"""
    scores, k = route._arguments[:2]
    valid = is_valid(theirs, route)
    chosen = np.take_along_axis(scores, np.where(valid[:, None], theirs[:, 0], 0).astype(int), axis=1)
    shortfall = np.maximum(0, np.sort(scores)[:, -k, None] - chosen) / _size(scores)
    weights = np.exp(chosen - chosen.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    errors = np.stack([shortfall, np.abs(theirs[:, 1] - weights)], axis=1)
    return np.where(valid[:, None, None], errors, np.inf)


def by_expert(routing: np.ndarray) -> np.ndarray:
    """The same routing in the order of the experts' numbers, so that two can be subtracted."""
    return np.take_along_axis(routing, np.argsort(routing[:, :1]), axis=2)


def _size(scores: np.ndarray) -> np.ndarray:
    return np.maximum(np.sqrt(np.mean(np.square(scores), axis=1, keepdims=True)), 1e-30)
