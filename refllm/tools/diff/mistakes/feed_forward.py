"""Mistakes in activation functions and in the MoE router."""

from collections.abc import Callable, Iterator

import numpy as np

from refllm.backends.activations import ACTIVATIONS, GATES, sigmoid
from refllm.engine.hooks import Intermediate
from refllm.tools.diff.mistakes.mistake import (
    Evidence,
    Make,
    Mistake,
    computed_by,
)

_ALL_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    **ACTIVATIONS,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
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
