"""Judge a MoE router. Its result is a choice, so at a near-tie two sound engines may pick other experts.

A routing is [T, 2, k]: the experts' numbers, then their weights.
"""

import numpy as np

from refllm.backends.router import Router, best_first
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


def router_of(route: Intermediate) -> tuple[Router, np.ndarray | None]:
    """Its settings and its selection bias."""
    router, bias, *_ = (*route._arguments[2:], None, None)
    return router or Router(), bias


def margin(route: Intermediate) -> np.ndarray:
    """How far the last expert or group chosen leads the first one left out, relative to their size. -> [T]"""
    scores, k = route._arguments[:2]
    router, bias = router_of(route)
    priorities = router.priorities(scores, bias)
    of_groups = _lead(router.group_priorities(priorities), router.n_groups_used)
    return np.minimum(of_groups, _lead(router.in_best_groups(priorities), k)) / _size(priorities)[:, 0]


def routing_errors(theirs: np.ndarray, route: Intermediate) -> np.ndarray:
    """How far each chosen expert is from deserving it, and how wrong its weight is. -> [T, 2, k]"""
    scores, k = route._arguments[:2]
    router, bias = router_of(route)
    valid = is_valid(theirs, route)
    experts = np.where(valid[:, None], theirs[:, 0], 0).astype(int)
    priorities = router.priorities(scores, bias)
    groups = router.group_priorities(priorities)
    group_size = scores.shape[1] // router.n_groups
    their_groups = experts // group_size
    # After a near-tie between groups, the experts are judged within the groups that the engine used.
    preferred = groups.copy()
    np.put_along_axis(preferred, their_groups, np.inf, axis=1)
    used = np.repeat(best_first(preferred).argsort() < router.n_groups_used, group_size, axis=1)
    shortfall = np.maximum(
        _shortfall(groups, their_groups, router.n_groups_used),
        _shortfall(np.where(used, priorities, -np.inf), experts, k),
    )
    wrong_by = np.abs(theirs[:, 1] - router.weights(scores, experts)) / router.scale
    errors = np.stack([shortfall / _size(priorities), wrong_by], axis=1)
    return np.where(valid[:, None, None], errors, np.inf)


def by_expert(routing: np.ndarray) -> np.ndarray:
    """The same routing in the order of the experts' numbers, so that two can be subtracted."""
    return np.take_along_axis(routing, np.argsort(routing[:, :1]), axis=2)


def _size(scores: np.ndarray) -> np.ndarray:
    return np.maximum(np.sqrt(np.mean(np.square(scores), axis=1, keepdims=True)), 1e-30)


def _lead(priorities: np.ndarray, count: int) -> np.ndarray:
    """Of the last among the best `count` over the next. -> [T]"""
    if count == priorities.shape[1]:
        return np.full(len(priorities), np.inf)
    ranked = np.sort(priorities)
    return ranked[:, -count] - ranked[:, -count - 1]


def _shortfall(priorities: np.ndarray, chosen: np.ndarray, count: int) -> np.ndarray:
    """How far each of the chosen [T, k] is below the best `count`. -> [T, k]"""
    return np.maximum(
        0, np.sort(priorities)[:, -count, None] - np.take_along_axis(priorities, chosen, axis=1)
    )
