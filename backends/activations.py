"""Activation functions and gated linear units (GLU), by name. Counterpart: ggml's unary and GLU ops."""

import math
from collections.abc import Callable

import numpy as np

_erf = np.vectorize(math.erf, [np.float32])  # NumPy has none


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(np.float32(0), x)


ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),  # the "tanh" form
    "gelu_erf": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "relu2": lambda x: np.square(np.maximum(x, 0)),
    "tanh": np.tanh,
    "sigmoid": sigmoid,
}


def _clamped(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    gate = np.minimum(gate, 7)
    up = np.clip(up, -7, 7)
    return gate * sigmoid(1.702 * gate) * (up + 1)


GATES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "silu": lambda gate, up: ACTIVATIONS["silu"](gate) * up,  # SwiGLU
    "gelu": lambda gate, up: ACTIVATIONS["gelu"](gate) * up,  # GeGLU
    "sigmoid": lambda gate, up: sigmoid(gate) * up,
    "clamped": _clamped,  # gpt-oss's SwiGLU
}
