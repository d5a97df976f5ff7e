"""The four ways to judge one tensor: by each value, by its distance after a gap, as a routing, and by KL.

An error here is in units of what is allowed, so one above 1 fails.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from refllm.engine.hooks import Intermediate
from refllm.errors import InvalidInputError
from refllm.tools.diff import routing
from refllm.tools.diff.report import Check
from refllm.tools.diff.rounding import distance, rms
from refllm.tools.diff.ties import NearTies, tie_notes
from refllm.tools.diff.trace import Trace
from refllm.tools.divergence import kl_divergence

# How many times as far off as simulated rounding takes it the median token may be, and any one token.
# On SmolLM2, llama.cpp reaches 1.05 and 1.84.
TYPICAL_LIMIT = 1.6
TOKEN_LIMIT = 4
KL_SPIKE = 20  # no single token's KL may exceed this many times what the median may be
MEDIAN_OF = 3  # tokens, at least
COARSEST = 0.05  # of what a cause changes, at most this much is put down to rounding

# From other values for the reference's tensor to the errors [rows, values] that the trace's would then have.
Criterion = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Outcome:
    check: Check
    criterion: Criterion  # which a cause has to meet
    notes: list[str]


def by_values(
    tensor: Intermediate, trace: Trace, ties: NearTies, allowed: np.ndarray, tolerance: float, kind: str
) -> Outcome:
    """Each value against the error that is `allowed` for it."""
    rows = trace.rows_of(tensor.name)
    theirs = trace.like(tensor.name, tensor.values)
    allowed = np.maximum(np.broadcast_to(allowed, tensor.values.shape)[rows], 1e-37)
    size = rms(tensor.values[rows])

    def criterion(values: np.ndarray) -> np.ndarray:
        # A cause may change the result's size, and rounding errors follow that.
        resized = np.nan_to_num(rms(values[rows]) / size, nan=1, posinf=1)
        errors = _gap(theirs, values[rows]).reshape(len(rows), -1)
        allowed_now = allowed.reshape(len(rows), -1) * np.maximum(resized, 1e-6)[:, None]
        added = _rounding_of_change(values[rows], tensor.values[rows], tolerance)
        return errors / np.hypot(allowed_now, added[:, None])

    errors = _nan_fails(np.abs(theirs - tensor.values[rows]) / allowed).reshape(len(rows), -1)
    excused = ties.excused(errors, rows)
    errors[excused] = 0
    blind_spot = float(np.median(rms(allowed) / np.maximum(size, 1e-30)))
    check = replace(_describe(tensor, theirs, errors, rows, tolerance), kind=kind, blind_spot=blind_spot)
    return Outcome(check, criterion, tie_notes(tensor.name, rows[excused]))


def by_distance(
    tensor: Intermediate, trace: Trace, ties: NearTies, simulated: np.ndarray, precision: float
) -> Outcome:
    """Each token's distance from the reference, against the distance [T] that simulated rounding causes.

    `precision` is about the relative error that the gap's ops leave in what passes through them.
    """
    rows = trace.rows_of(tensor.name)
    ours = tensor.values[rows]
    theirs = trace.like(tensor.name, ours)
    expected = np.maximum(np.maximum(simulated, np.median(simulated))[rows], 1e-37)
    decoded = rows >= len(trace.prompt)  # a cache's fault shows only here

    def errors_and_excused(gaps: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ratios = _nan_fails(rms(gaps) / expected)
        excused = ties.excused(ratios[:, None] / TOKEN_LIMIT, rows)
        errors = np.where(excused, 0, ratios / TOKEN_LIMIT)
        for part in (~excused, ~excused & decoded):
            if part.sum() >= MEDIAN_OF:
                typical = np.minimum(ratios[part], np.median(ratios[part])) / TYPICAL_LIMIT
                errors[part] = np.maximum(errors[part], typical)
        return errors, excused

    def criterion(values: np.ndarray) -> np.ndarray:
        expected_now = np.hypot(expected, _rounding_of_change(values[rows], ours, precision))
        return errors_and_excused(_gap(theirs, values[rows]), expected_now)[0][:, None]

    errors, excused = errors_and_excused(theirs - ours, expected)
    row = _first_failing(errors)
    size = np.maximum(rms(ours), 1e-30)
    gap = distance(theirs, ours)[row] / size[row]
    detail = f"it is off by {gap:.2%}, where rounding explains {expected[row] / size[row]:.2%}"
    limit = float(np.median(expected / size)) * (TYPICAL_LIMIT if len(rows) >= MEDIAN_OF else TOKEN_LIMIT)
    op = "logits" if tensor.name == "logits" else tensor.op
    error = float(errors.max()) * limit
    check = Check(tensor.name, op, tensor.layer, "", error, limit, int(rows[row]), detail, blind_spot=limit)
    return Outcome(check, criterion, tie_notes(tensor.name, rows[excused]))


def by_routing(tensor: Intermediate, trace: Trace, ties: NearTies, tie: float) -> Outcome:
    """An expert may be chosen if its score is within `tie` of the best k."""
    rows = trace.rows_of(tensor.name)
    theirs = trace.like(tensor.name, tensor.values)

    def criterion(values: np.ndarray) -> np.ndarray:
        return _gap(routing.by_expert(theirs), routing.by_expert(values)).reshape(len(rows), -1) / tie

    errors = _nan_fails(routing.routing_errors(theirs, tensor) / tie)
    close = routing.other_experts(theirs, tensor.values) & (errors[:, 0].max(axis=1) <= 1)
    errors = errors.reshape(len(rows), -1)
    excused = ties.excused(errors, rows)
    errors[excused] = 0
    notes = tie_notes(tensor.name, rows[close], "went the other way") + tie_notes(tensor.name, rows[excused])
    return Outcome(replace(_describe(tensor, theirs, errors, rows, tie), blind_spot=tie), criterion, notes)


def by_kl(
    name: str, op: str, ours: np.ndarray, trace: Trace, ties: NearTies, limit: float, kind: str
) -> Outcome:
    """The trace's logits of this name against `ours`, for the same rows. `limit` is for the median KL."""
    rows = trace.rows_of("logits")
    theirs = trace.like(name, ours)
    decoded = rows >= len(trace.prompt)  # a cache's fault shows only here

    def errors_of(kl: np.ndarray) -> np.ndarray:
        tied = ties.ever[rows] & np.isfinite(kl)
        errors = np.where(tied, 0, kl / KL_SPIKE)
        # Among many experts every token is near some tie, but few go the other way.
        for part, typical in ((np.ones_like(tied), np.median), (decoded & ~tied, np.median), (decoded, min)):
            if part.sum() >= MEDIAN_OF:
                errors[part] = np.maximum(errors[part], np.minimum(kl[part], typical(kl[part])))
        return errors / limit

    def criterion(values: np.ndarray) -> np.ndarray:
        return errors_of(_nan_fails(kl_divergence(values[rows], theirs)))[:, None]

    kl = _nan_fails(kl_divergence(ours, theirs))
    errors = errors_of(kl)
    excused = ties.ever[rows] & np.isfinite(kl) & (kl > KL_SPIKE * limit) & (errors <= 1)
    if excused.any() and len(kl) < MEDIAN_OF:
        raise InvalidInputError(
            f"{name} differs where a near-tie between experts could explain it; "
            f"to tell, a trace needs the logits of at least {MEDIAN_OF} tokens"
        )
    row = _first_failing(errors)
    detail = f"KL {kl[row]:.3g} there, and a median of {np.median(kl):.3g}"
    # For small changes, the KL is half the variance of the change in the logits.
    blind_spot = math.sqrt(2 * limit) / max(float(np.median(rms(ours))), 1e-30)
    error = float(errors.max()) * limit
    check = Check(name, op, None, kind, error, limit, int(rows[row]), detail, blind_spot=blind_spot)
    return Outcome(check, criterion, tie_notes(name, rows[excused]))


def _describe(
    tensor: Intermediate, theirs: np.ndarray, errors: np.ndarray, rows: np.ndarray, tolerance: float
) -> Check:
    """From the `errors` [rows, values] of single values."""
    by_row = errors.max(axis=1)
    row = _first_failing(by_row)
    at = np.unravel_index(errors[row].argmax(), theirs.shape[1:])
    detail = (
        f"value {list(map(int, at))} is {theirs[row][at]:.7g}, not {tensor.values[rows[row]][at]:.7g}; "
        f"{(errors[row] > 1).sum()} of {errors.shape[1]} values are off there, "
        f"and some are in {(by_row > 1).sum()} of {len(rows)} tokens"
    )
    error = float(by_row.max()) * tolerance
    return Check(tensor.name, tensor.op, tensor.layer, "", error, tolerance, int(rows[row]), detail)


def _first_failing(errors: np.ndarray) -> int:
    """The first row whose error is above 1, or else the worst."""
    return int(np.argmax(errors > 1) if errors.max() > 1 else errors.argmax())


def _rounding_of_change(changed: np.ndarray, right: np.ndarray, precision: float) -> np.ndarray:
    """For trying causes: an engine with a mistake also rounds what that mistake adds. -> [T]"""
    change = np.nan_to_num(changed - right, posinf=0, neginf=0)
    return min(precision, COARSEST) * rms(change)


def _gap(theirs: np.ndarray, ours: np.ndarray) -> np.ndarray:
    """For trying causes: an overflow that both have is no difference."""
    return np.where(np.isfinite(theirs) | np.isfinite(ours), _nan_fails(np.abs(theirs - ours)), 0)


def _nan_fails(errors: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(errors), np.inf, errors)
