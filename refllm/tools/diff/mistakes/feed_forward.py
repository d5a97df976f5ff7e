"""Mistakes in activation functions and in the MoE router."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from refllm.backends.activations import ACTIVATIONS, GATES, sigmoid
from refllm.engine.hooks import Intermediate
from refllm.tools.diff.mistakes.mistake import (
    Evidence,
    Make,
    Mistake,
    computed_by,
    with_argument,
)
from refllm.tools.diff.routing import router_of

_ALL_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    **ACTIVATIONS,
    "relu": lambda x: np.maximum(x, 0),
    "quick gelu": lambda x: x * sigmoid(1.702 * x),
    "left out": lambda x: x,
}


def glu_mistakes(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake]:
    def gated_by(activation: Callable[[np.ndarray], np.ndarray]) -> Make:
        return computed_by(lambda gate, up, *_: activation(gate) * up)

    for kind, activation in _ALL_ACTIVATIONS.items():
        yield Mistake(f"the activation {kind}", gated_by(activation), "activation")
    swapped = computed_by(lambda gate, up, kind="silu": GATES[kind](up, gate))
    yield Mistake("gate and up swapped", swapped, "gate and up")


def activation_mistakes(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake]:
    def applying(activation: Callable[[np.ndarray], np.ndarray]) -> Make:
        return lambda tensor: activation(tensor._arguments[0])

    for kind, activation in _ALL_ACTIVATIONS.items():
        yield Mistake(f"the activation {kind}", applying(activation), "activation")


def router_mistakes(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake]:
    def weighted(weights_of: Callable[[np.ndarray], np.ndarray], normalize: bool = False) -> Make:
        def make(tensor: Intermediate) -> np.ndarray:
            experts = tensor.values[:, 0]
            weights = np.take_along_axis(weights_of(tensor._arguments[0]), experts.astype(int), axis=1)
            return np.stack([experts, weights / weights.sum(1, keepdims=True) if normalize else weights], 1)

        return make

    def softmax(scores: np.ndarray) -> np.ndarray:
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        return weights / weights.sum(axis=1, keepdims=True)

    yield Mistake("expert weights that are not renormalized after the top k", weighted(softmax))
    yield Mistake("sigmoid expert weights", weighted(sigmoid))
    yield Mistake("normalized sigmoid expert weights", weighted(sigmoid, normalize=True))
    yield Mistake("equal expert weights", weighted(np.ones_like, normalize=True))


def route_by_mistakes(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake]:
    router, bias = router_of(tensor)

    def with_router(**changes: Any) -> Make:
        return with_argument(2, lambda _: replace(router, **changes))

    def biased_weights(tensor: Intermediate) -> np.ndarray:
        experts = tensor.values[:, 0]
        weights = np.take_along_axis(router.priorities(tensor._arguments[0], bias), experts.astype(int), 1)
        total = weights.sum(axis=1, keepdims=True) if router.normalize else 1
        return np.stack([experts, router.scale * weights / total], axis=1)

    other_scoring = "softmax" if router.sigmoid else "sigmoid"
    yield Mistake(f"{other_scoring} expert weights", with_router(sigmoid=not router.sigmoid))
    yield Mistake(
        f"expert weights that are {'not ' if router.normalize else ''}renormalized after the top k",
        with_router(normalize=not router.normalize),
    )
    if router.scale != 1:
        yield Mistake("expert weights without their scale", with_router(scale=1.0))
    if router.n_groups > 1:
        yield Mistake("experts chosen from all groups", with_router(n_groups=1, n_groups_used=1))
    if bias is not None:
        yield Mistake("experts chosen without the selection bias", with_argument(3, np.zeros_like))
        yield Mistake("the selection bias left in the expert weights", biased_weights)
