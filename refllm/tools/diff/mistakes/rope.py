"""Mistakes in RoPE: its frequencies, its pairing and the positions."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from refllm.backends import Rope
from refllm.engine.hooks import Intermediate
from refllm.tools.diff.mistakes.mistake import (
    OPS,
    Evidence,
    Make,
    Mistake,
    WrongNumber,
    fresh_batch,
    with_argument,
)

ROPE_BASES = (1e3, 1e4, 5e4, 1e5, 5e5, 1e6, 5e6, 1e7)


def rope_mistakes(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake | WrongNumber]:
    x, _, rope = tensor._arguments
    pairs = len(rope.frequencies)
    exponents = -np.arange(pairs) / pairs
    own_base = _base_of(rope.frequencies)
    is_scaled = not np.allclose(rope.frequencies, own_base**exponents, rtol=1e-4, atol=0)

    def changed(**fields: Any) -> Make:
        return with_argument(2, lambda rope: replace(rope, **fields))

    def rebased(base: float) -> Make:
        return changed(frequencies=rope.frequencies * (base / own_base) ** exponents)

    def unscaled(base: float) -> Make:
        return changed(frequencies=base**exponents, magnitude=1.0)

    def at(positions: np.ndarray) -> Make:
        # A batch refuses position -1, so rotate one position too far, and then back by one.
        def make(tensor: Intermediate) -> np.ndarray:
            x, _, rope = tensor._arguments
            x = OPS.rope(x, fresh_batch(len(x), positions + 1), rope)
            back = replace(rope, frequencies=-rope.frequencies, magnitude=1.0)
            return OPS.rope(x, fresh_batch(len(x), np.ones_like(positions)), back)

        return make

    bases = set(ROPE_BASES) | {float(f"{own_base:.4g}")}
    if evidence.theirs is not None and len(x) > 1 and pairs > 1:
        bases |= {float(f"{_base_of(_angles(x[1], evidence.theirs[1], rope)):.{n}g}") for n in (3, 5)}
    bases = {base for base in bases if 1 < base < math.inf}
    yield WrongNumber("RoPE base {:.0f}", rebased, own_base, bases, "base")
    if is_scaled:
        yield WrongNumber("RoPE base {:.0f} and no RoPE scaling", unscaled, own_base, bases, "base")
    pairing = "(2i, 2i + 1)" if rope.neox else "(i, i + n/2), as in NeoX"
    yield Mistake(f"the other RoPE pairing, {pairing}", changed(neox=not rope.neox))
    yield Mistake("RoPE rotating the other way", changed(frequencies=-rope.frequencies))
    yield Mistake("no RoPE", lambda tensor: tensor._arguments[0])
    for factor in (2, 4, 8):
        yield Mistake(f"linear RoPE scaling by {factor}", changed(frequencies=rope.frequencies / factor), "/")
    if rope.magnitude != 1:
        yield Mistake("no YaRN magnitude (attention factor)", changed(magnitude=1.0))
    for n in {x.shape[-1] // 2, x.shape[-1] // 4} - {pairs, 0}:
        partly = changed(frequencies=own_base ** (-np.arange(n) / n), axes=None)
        yield Mistake(f"RoPE on {2 * n} dimensions of each head", partly)

    positions = np.arange(len(x))
    decoded = positions >= len(evidence.trace.prompt)
    for shift, word in ((1, "high"), (-1, "low")):
        if evidence.theirs is not None:  # attention depends on relative positions, and hides this one
            yield Mistake(f"every position one too {word}", at(positions + shift))
        if decoded.any():
            yield Mistake(f"the decode steps' positions one too {word}", at(positions + shift * decoded))
    if decoded.any():
        yield Mistake("position 0 in every decode step", at(np.where(decoded, 0, positions)))


def _angles(before: np.ndarray, after: np.ndarray, rope: Rope) -> np.ndarray:
    """The angle by which each pair of one token's heads [H, Dh] was rotated. -> [pairs]"""
    pairs = len(rope.frequencies)
    first = np.arange(pairs) if rope.neox else 2 * np.arange(pairs)
    second = first + (pairs if rope.neox else 1)
    old, new = (x[:, first].astype(np.float64) + 1j * x[:, second] for x in (before, after))
    return np.angle(np.sum(new * old.conj(), axis=0))


def _base_of(frequencies: np.ndarray) -> float:
    """From the first two pairs, which the scalings for long contexts leave in proportion."""
    return float(np.abs(frequencies[0] / frequencies[1]) ** len(frequencies)) if len(frequencies) > 1 else 1e4
