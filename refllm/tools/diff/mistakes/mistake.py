"""What a mistake is, and a few ways to make one from a sound op."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from refllm.backends import Batch, Span
from refllm.backends.batch import pages_for
from refllm.backends.ops import Ops
from refllm.engine.hooks import Intermediate
from refllm.quant import PackedTensor
from refllm.tools.diff.trace import Trace

F16_MAX = 65504
OPS = Ops()

Make = Callable[[Intermediate], np.ndarray]


@dataclass(frozen=True)
class Mistake:
    text: str  # completes "it matches with ..."
    make: Make  # the op's result with the mistake, from the op's arguments
    family: str = ""  # mistakes that differ only in a number; the best one is listed
    last_resort: bool = False  # it borrows from the engine's result, so any other cause goes first


@dataclass(frozen=True)
class WrongNumber:
    """A mistake in a constant, which `causes` fits to the engine's result."""

    text: str  # with a field for the number
    make: Callable[[float], Make]
    right: float
    guesses: Collection[float] = ()
    family: str = ""


@dataclass(frozen=True)
class Evidence:
    """What the fault itself suggests."""

    trace: Trace
    position: int  # of the first wrong token
    theirs: np.ndarray | None  # the engine's result of this very op, if the trace has it
    spans_layers: bool  # each trial then runs many layers, so the rarer mistakes are left out


def computed_by(function: Callable[..., np.ndarray]) -> Make:
    """Another function of the op's arguments."""
    return lambda tensor: function(*tensor._arguments)


def with_argument(index: int, change: Callable[[Any], Any]) -> Make:
    """The same op, with one argument changed."""

    def make(tensor: Intermediate) -> np.ndarray:
        arguments = list(tensor._arguments)
        arguments[index] = change(arguments[index])
        return getattr(OPS, tensor.op)(*arguments)

    return make


def constant(value: Any) -> Callable[[Any], Any]:
    return lambda _: value


def role_of(tensor: Intermediate) -> str:
    """Its name without the layer, so that a mistake in every layer is one mistake."""
    return re.sub(r"^blk\.\d+\.", "", tensor.name)


def similar_weights(tensor: Intermediate, evidence: Evidence) -> Iterator[tuple[str, PackedTensor]]:
    """Weights of the same shape that the op's own could be mixed up with, and how to say so."""
    tensors = tensor._model.weights.tensors
    own = tensors.get(tensor.weight or "")
    if own is None or own.shape != tensor._arguments[1].shape:  # it is a part of a fused tensor
        return
    role = role_of(tensor)
    prefix = "" if tensor.layer is None else f"blk.{tensor.layer}."
    for name, other in tensors.items():
        stem = name.removeprefix(prefix).removesuffix(".weight")
        is_sibling = name.startswith(prefix) and name.endswith(".weight") and "." not in stem
        if is_sibling and other is not own and other.shape == own.shape:
            if evidence.theirs is None:  # else only one of the two is seen to be wrong
                yield "the weights of {} and {} swapped".format(*sorted((stem, role))), other
            if not evidence.spans_layers:
                yield f"the weight of {stem} in {role}", other
    if tensor.layer is not None and not evidence.spans_layers:
        for step, word in ((-1, "previous"), (1, "next")):
            other = tensors.get(f"blk.{tensor.layer + step}.{role}.weight", own)
            if other is not own and other.shape == own.shape:
                yield f"the {word} layer's weight in {role}", other


def fresh_batch(size: int, positions: np.ndarray | None = None) -> Batch:
    """The start of a sequence, with no recurrent state to read or write."""
    return Batch([Span(0, size, range(pages_for(size)))], [0] * size, positions=positions)
