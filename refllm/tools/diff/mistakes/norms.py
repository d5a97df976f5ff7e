"""Mistakes in RMSNorm and LayerNorm."""

import math
from collections.abc import Iterator

import numpy as np

from refllm.engine.hooks import Intermediate
from refllm.quant import dequantize
from refllm.tools.diff.mistakes.mistake import (
    F16_MAX,
    OPS,
    Evidence,
    Mistake,
    WrongNumber,
    computed_by,
    constant,
    role_of,
    similar_weights,
    with_argument,
)

EPSILONS = (0.0, 1e-12, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3)


def norm_mistakes(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake | WrongNumber]:
    x, weight, *_, own_eps = tensor._arguments
    last = len(tensor._arguments) - 1
    role = role_of(tensor)
    epsilons = set(EPSILONS)
    if evidence.theirs is not None and tensor.op == "rms_norm" and evidence.theirs.shape == x.shape:
        squares = np.mean(np.square(x, dtype=np.float64), axis=-1)
        gain = np.sum(evidence.theirs * (x * weight), axis=-1) / np.sum(np.square(x * weight), axis=-1)
        smallest = squares.argmin()  # where eps matters most
        epsilons.add(float(f"{gain.flat[smallest] ** -2.0 - squares.flat[smallest]:.2g}"))
    epsilons = {eps for eps in epsilons if eps >= 0 and not math.isclose(eps, own_eps, rel_tol=1e-3)}
    yield WrongNumber("norm eps {:g}", lambda eps: with_argument(last, constant(eps)), own_eps, epsilons)
    yield Mistake("1 added to the norm's weight, as in Gemma", with_argument(1, lambda weight: weight + 1))
    yield Mistake("the norm's weight lacking Gemma's + 1", with_argument(1, lambda weight: weight - 1))
    yield Mistake(f"no weight in {role}", with_argument(1, np.ones_like))
    yield Mistake(f"no {role}", lambda tensor: tensor._arguments[0])
    for text, other in similar_weights(tensor, evidence):
        yield Mistake(text, with_argument(1, constant(dequantize(other))))
    if tensor.op == "layer_norm":
        yield Mistake(f"no bias in {role}", with_argument(2, np.zeros_like))
        yield Mistake("RMSNorm for LayerNorm", computed_by(lambda x, w, b, eps: OPS.rms_norm(x, w, eps) + b))
        return
    yield Mistake("LayerNorm for RMSNorm", computed_by(lambda x, w, eps: OPS.layer_norm(x, w, 0, eps)))
    yield Mistake("eps outside the square root", computed_by(lambda x, w, eps: x / (_rms(x * x) + eps) * w))
    if np.square(x).max() > F16_MAX:
        overflowing = computed_by(
            lambda x, w, eps: x / _rms(np.where(x * x > F16_MAX, np.inf, x * x + eps)) * w
        )
        yield Mistake("the norm's squares overflowing half precision", overflowing)


def _rms(squares: np.ndarray) -> np.ndarray:
    return np.sqrt(squares.mean(axis=-1, keepdims=True))
