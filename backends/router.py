"""How a MoE router turns scores into a choice of experts. Counterpart: the start of `build_moe_ffn`."""

from dataclasses import dataclass

import numpy as np

from refllm.backends.activations import sigmoid
from refllm.errors import InvalidInputError

MIN_WEIGHT_SUM = 2.0**-14  # llama.cpp's guard against dividing by zero


@dataclass(frozen=True)
class Router:
    """The settings of `route_by`. The defaults give what `route` does."""

    sigmoid: bool = False  # each expert's probability is its score's sigmoid, and not a softmax over all
    normalize: bool = True  # the chosen experts' weights are brought to a sum of one
    scale: float = 1.0  # and then multiplied by this
    n_groups: int = 1  # group-limited routing: the experts form this many groups,
    n_groups_used: int = 1  # and a token's come from only this many

    def check(self, n_experts: int, k: int) -> None:
        size, left_over = divmod(n_experts, max(self.n_groups, 1))
        if left_over or not 1 <= self.n_groups_used <= self.n_groups or (self.n_groups > 1 and size < 2):
            raise InvalidInputError(
                f"cannot use {self.n_groups_used} of {self.n_groups} equal groups of {n_experts} experts"
            )
        if not 1 <= k <= size * self.n_groups_used:
            raise InvalidInputError(f"{k} experts cannot be chosen from {size * self.n_groups_used}")

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """[T, E] -> [T, E]"""
        if self.sigmoid:
            return sigmoid(scores)
        exponentials = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return exponentials / exponentials.sum(axis=-1, keepdims=True)

    def priorities(self, scores: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        """What experts are ranked by. The bias [E] balances their load, and has no part in the weights."""
        if bias is None and self.n_groups == 1:
            return scores  # in the probabilities' order, but without the ties of a saturated sigmoid
        return self.probabilities(scores) + (np.float32(0) if bias is None else bias)

    def group_priorities(self, priorities: np.ndarray) -> np.ndarray:
        """A group counts for as much as its two best experts together. [T, E] -> [T, groups]"""
        groups = priorities.reshape(len(priorities), self.n_groups, priorities.shape[1] // self.n_groups)
        return np.sort(groups)[..., -2:].sum(axis=-1)

    def in_best_groups(self, priorities: np.ndarray) -> np.ndarray:
        """The priorities, with minus infinity for the experts of all other groups. [T, E] -> [T, E]"""
        ranks = best_first(self.group_priorities(priorities)).argsort()
        used = np.repeat(ranks < self.n_groups_used, priorities.shape[1] // self.n_groups, axis=1)
        return np.where(used, priorities, np.float32(-np.inf))

    def weights(self, scores: np.ndarray, experts: np.ndarray) -> np.ndarray:
        """The weights of the chosen experts [T, k]. -> [T, k]"""
        weights = np.take_along_axis(self.probabilities(scores), experts, axis=-1)
        if self.normalize:
            weights = weights / np.maximum(weights.sum(axis=-1, keepdims=True), np.float32(MIN_WEIGHT_SUM))
        weights[np.isnan(scores).any(axis=-1)] = np.nan  # chosen or not, it must reach the logits
        return weights * np.float32(self.scale)


def best_first(priorities: np.ndarray) -> np.ndarray:
    """The indices that sort each row downwards. The lower one wins a tie, and NaN goes last."""
    return np.argsort(-priorities, axis=-1, kind="stable")
