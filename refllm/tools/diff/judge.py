"""Judge a trace, op by op.

The reference runs all the tokens in one pass. After each op its result is compared with the trace's, and then
replaced by it, so the next op and the KV cache start from the other engine's own numbers. Its incremental
decoding is thus compared with a pass that has no decode steps.

Where a trace leaves an intermediate out, the reference goes on with its own, and the next tensor in the trace
is judged for all the ops since. If those include a matmul or attention, `rounding` measures what is allowed.
"""

import difflib
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from refllm.engine.diagnosis import explain_non_finite
from refllm.engine.hooks import Intermediate
from refllm.engine.runner import Runner
from refllm.errors import InvalidInputError, NumericalError
from refllm.quant import FORMATS
from refllm.tools.diff import routing
from refllm.tools.diff.report import Check, Report
from refllm.tools.diff.rounding import distance, rms, simulate
from refllm.tools.diff.running import run_whole
from refllm.tools.diff.tolerances import (
    DEVIATIONS,
    Tolerances,
    allowed_error,
    kind_of,
    row_size,
    weight_deviation,
)
from refllm.tools.diff.trace import UNTRACED, Trace
from refllm.tools.divergence import kl_divergence

GROWTH = 8  # by how much a few ops may magnify noise
# How many times as far off as simulated rounding takes it the median token may be, and any one token.
# On SmolLM2, llama.cpp reaches 1.05 and 1.84.
TYPICAL_LIMIT = 1.6
TOKEN_LIMIT = 4
KL_SPIKE = 20  # no single token's KL may exceed this many times what the median may be
LARGE_KL = 1e-3  # a mean above this gets an explanation
MEDIAN_OF = 3  # tokens, at least
COARSE = 0.01  # an op with a tolerance above this rounds as quantized products do
ACROSS_TOKENS = ("attend", "causal_conv", "delta_rule")
SUMMING = ("matmul", "matmul_experts", *ACROSS_TOKENS)  # ops whose errors are worth simulating

# From the reference's values to the errors [rows, values] of the trace's, in units of what is allowed.
Criterion = Callable[[np.ndarray], np.ndarray]


def judge(reference: Runner, trace: Trace, tolerances: Tolerances) -> tuple[Report, Criterion | None]:
    """The report, and the criterion of its first fault, which a cause has to meet."""
    state = _Judge(trace, tolerances)
    logits = run_whole(reference, trace.tokens, state.survey)
    if not np.isfinite(logits).all():  # any engine would fail, and be blamed for it
        raise NumericalError(explain_non_finite(reference, [int(token) for token in trace.tokens]))
    state.refuse_unknown_names()
    if sparse := state.sparse_tensors():
        state.rounding = simulate(reference.model, trace, tolerances, sparse, restart=True)
    run_whole(reference, trace.tokens, state.check)

    kl = agreement = ratio = None
    if "logits" in trace.tensors:
        rows = trace.rows_of("logits")
        ours = logits[rows]
        theirs = trace.like("logits", logits)
        kl = kl_divergence(ours, theirs)
        agreement = float(np.mean(ours.argmax(-1) == theirs.argmax(-1)))
        if UNTRACED in trace.tensors:
            state.checks.append(state.check_kl(UNTRACED, "replay", theirs, trace.like(UNTRACED, logits)))
        if all(check.passed for check in state.checks) and (sparse or kl.mean() > LARGE_KL):
            expected = simulate(reference.model, trace, tolerances, ["logits"], restart=False)["logits"]
            ratio = float(np.median(distance(ours, theirs) / expected[rows]))
    # If each layer's output passes, a near-tie between experts is the likelier reason for distant logits.
    has_gaps = "logits" in sparse or (bool(sparse) and not state.ever_tied.any())
    report = Report(
        trace, tuple(state.checks), tuple(state.notes), kl, agreement,
        rounding_ratio=ratio, has_gaps=has_gaps, unchecked=state.never_checked(),
    )  # fmt: skip
    return report, state.first_criterion


class _Judge:
    def __init__(self, trace: Trace, tolerances: Tolerances) -> None:
        self.trace = trace
        self.tolerances = tolerances
        self.checks: list[Check] = []
        self.notes: list[str] = []
        self.rounding: dict[str, np.ndarray] = {}  # what `simulate` found, for the sparse tensors
        self.first_criterion: Criterion | None = None
        self._drift: dict[str, float] = {}
        self._ops: dict[str, str] = {}  # of every intermediate, by name
        self._covers: dict[str, tuple[str, ...]] = {}  # the unseen intermediates behind each one
        self._noise: dict[str, float] = {}  # the relative error that unseen ops may have left in each tensor
        self._tied = np.zeros(len(trace.tokens), bool)  # tokens that may have gone to other experts
        self.ever_tied = self._tied.copy()
        self._ties_spread = False  # whether later tokens have since read from those
        self._coarse = False

    def survey(self, tensor: Intermediate) -> None:
        """In a first pass, which the trace does not affect: the accumulated error, and what is unseen."""
        name = tensor.name
        self._ops[name] = tensor.op
        unseen = [each for each in tensor.inputs if each not in self.trace.tensors and each in self._covers]
        covered = (earlier for each in unseen for earlier in (*self._covers[each], each))
        self._covers[name] = tuple(dict.fromkeys(covered))
        if name in self.trace.tensors:
            ours = tensor.values[self.trace.rows_of(name)].astype(np.float64)
            gap = np.linalg.norm(self.trace.like(name, ours) - ours)
            self._drift[name] = float(gap / (np.linalg.norm(ours) + 1e-30))

    def refuse_unknown_names(self) -> None:
        """A misspelt name would otherwise pass unchecked."""
        known = {*self._ops, UNTRACED} if "logits" in self.trace.tensors else set(self._ops)
        if unknown := [name for name in self.trace.tensors if name not in known]:
            close = difflib.get_close_matches(unknown[0], self._ops, 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise InvalidInputError(f"the trace has {unknown[0]!r}, which this model does not compute{hint}")

    def sparse_tensors(self) -> set[str]:
        """Those of the trace that follow an unseen matmul or attention, or a row of other weights."""
        ops = (*SUMMING, "embed", "look_up") if self.trace.weights == "original" else SUMMING
        return {
            name
            for name, covered in self._covers.items()
            if name in self.trace.tensors and any(self._ops[each] in ops for each in covered)
        }

    def never_checked(self) -> tuple[str, ...]:
        judged = {name for check in self.checks for name in (check.name, *check.covers)}
        return tuple(name for name in self._ops if name not in judged)

    def check(self, tensor: Intermediate) -> np.ndarray | None:
        name = tensor.name
        kind = kind_of(tensor, self.trace.cache_type)
        tolerance = self.tolerances.of(tensor.op, kind)
        self._coarse |= Tolerances().of(tensor.op, kind) > COARSE
        noise = max((self._noise.get(each, 0.0) for each in tensor.inputs), default=0.0)
        self._ties_spread |= tensor.op in ACROSS_TOKENS and bool(self._tied.any())
        if name not in self.trace.tensors:
            if self.trace.weights == "original" and kind in FORMATS:
                tolerance = math.hypot(tolerance, DEVIATIONS * weight_deviation(FORMATS[kind]))
            self._noise[name] = math.hypot(noise, tolerance)
            if tensor.op == "route":
                self._tied |= routing.margin(tensor) <= tolerance + 2 * noise
                self.ever_tied |= self._tied
            return None

        theirs = self.trace.like(name, tensor.values)
        allowance = GROWTH * noise + self.trace.rounding_of(name)
        covered = self._covers[name]
        outcomes = []
        if tensor.op == "route":
            outcomes.append(self._check_routing(tensor, theirs, tolerance + allowance))
        elif name in self.rounding and not self._ties_spread:
            outcomes.append(self._check_distance(tensor, theirs))
        if name == "logits" and any(each.startswith("blk.") for each in covered):
            # With whole layers unseen, a limit on the KL that the user chose is the only one.
            outcomes = [] if self.tolerances.is_given("kl") else outcomes
            outcomes.append(self._check_predictions(tensor, theirs))
        if not outcomes:
            outcomes.append(self._check_values(tensor, theirs, kind, tolerance, allowance))
        check, criterion = next((outcome for outcome in outcomes if not outcome[0].passed), outcomes[0])
        self.checks.append(replace(check, covers=covered, drift=self._drift[name]))
        if not check.passed and self.first_criterion is None:
            self.first_criterion = criterion

        self._noise[name] = self.trace.rounding_of(name)
        if name.endswith(".out"):
            self._tied = np.zeros_like(self._tied)
            self._ties_spread = False
        return usable_as_input(theirs, tensor)

    def _check_values(
        self, tensor: Intermediate, theirs: np.ndarray, kind: str, tolerance: float, allowance: float
    ) -> tuple[Check, Criterion]:
        """Each value against the error that is allowed for it."""
        rows = self.trace.rows_of(tensor.name)
        allowed = allowed_error(tensor, self.trace, self.tolerances) + allowance * row_size(tensor.values)
        allowed = np.maximum(np.broadcast_to(allowed, tensor.values.shape)[rows], 1e-37)
        size = rms(tensor.values[rows])

        def criterion(values: np.ndarray) -> np.ndarray:
            # A cause may change the result's size, and rounding errors follow that.
            resized = np.nan_to_num(rms(values[rows]) / size, nan=1, posinf=1)
            errors = _gap(theirs, values[rows]) / allowed
            return errors.reshape(len(rows), -1) / np.maximum(resized, 1e-6)[:, None]

        errors = _nan_fails(np.abs(theirs - tensor.values[rows]) / allowed).reshape(len(rows), -1)
        errors = self._excuse_near_ties(errors, rows, self._tied, tensor.name)
        check = _describe_values(tensor, theirs, errors, rows, tolerance + allowance)
        blind_spot = np.median(rms(allowed) / np.maximum(size, 1e-30))
        return replace(check, kind=kind, blind_spot=float(blind_spot)), criterion

    def _check_distance(self, tensor: Intermediate, theirs: np.ndarray) -> tuple[Check, Criterion]:
        """Each token's distance from the reference, against the distance that simulated rounding causes."""
        rows = self.trace.rows_of(tensor.name)
        ours = tensor.values[rows]
        simulated = self.rounding[tensor.name]
        expected = np.maximum(np.maximum(simulated, np.median(simulated))[rows], 1e-37)
        excuse = partial(self._excuse_near_ties, rows=rows, tied=self._tied.copy())

        def errors_of(gaps: np.ndarray, name: str = "") -> np.ndarray:
            ratios = _nan_fails(rms(gaps) / expected)
            errors = excuse(ratios[:, None] / TOKEN_LIMIT, name=name)[:, 0]
            judged = (errors > 0) | (ratios == 0)
            for part in (judged, judged & (rows >= len(self.trace.prompt))):  # a cache's fault needs steps
                if part.sum() >= MEDIAN_OF:
                    typical = np.minimum(ratios[part], np.median(ratios[part])) / TYPICAL_LIMIT
                    errors[part] = np.maximum(errors[part], typical)
            return errors

        errors = errors_of(theirs - ours, tensor.name)
        row = _first_failing(errors)
        size = np.maximum(rms(ours), 1e-30)
        gap = distance(theirs, ours)[row] / size[row]
        detail = f"it is off by {gap:.2%}, where rounding explains {expected[row] / size[row]:.2%}"
        limit = float(np.median(expected / size)) * (TYPICAL_LIMIT if len(rows) >= MEDIAN_OF else TOKEN_LIMIT)
        op = "logits" if tensor.name == "logits" else tensor.op
        error = float(errors.max()) * limit
        check = Check(
            tensor.name, op, tensor.layer, "", error, limit, int(rows[row]), detail, blind_spot=limit
        )
        return check, lambda values: errors_of(_gap(theirs, values[rows]))[:, None]

    def _check_routing(self, tensor: Intermediate, theirs: np.ndarray, tie: float) -> tuple[Check, Criterion]:
        errors = _nan_fails(routing.routing_errors(theirs, tensor) / tie)
        close = routing.other_experts(theirs, tensor.values) & (errors[:, 0].max(axis=1) <= 1)
        self._note_ties(tensor.name, np.flatnonzero(close), "went the other way")
        self.ever_tied |= routing.margin(tensor) <= GROWTH * COARSE  # an untraced run may choose otherwise
        rows = self.trace.rows_of(tensor.name)
        errors = self._excuse_near_ties(errors.reshape(len(rows), -1), rows, self._tied, tensor.name)

        def criterion(values: np.ndarray) -> np.ndarray:
            return _gap(routing.by_expert(theirs), routing.by_expert(values)).reshape(len(rows), -1) / tie

        return replace(_describe_values(tensor, theirs, errors, rows, tie), blind_spot=tie), criterion

    def _check_predictions(self, tensor: Intermediate, theirs: np.ndarray) -> tuple[Check, Criterion]:
        rows = self.trace.rows_of("logits")
        check = self.check_kl("logits", "logits", tensor.values[rows], theirs)
        # For small changes, the KL is half the variance of the change in the logits.
        size = float(np.median(rms(tensor.values[rows])))
        check = replace(check, blind_spot=math.sqrt(2 * check.tolerance) / max(size, 1e-30))
        return check, lambda values: self._kl_errors(values[rows], theirs)[1][:, None] / check.tolerance

    def check_kl(self, name: str, op: str, ours: np.ndarray, theirs: np.ndarray) -> Check:
        rows = self.trace.rows_of("logits")
        kind = "quantized" if self._coarse else ""
        limit = self.tolerances.of("kl", kind)
        kl, errors = self._kl_errors(ours, theirs)
        excused = self.ever_tied[rows] & np.isfinite(kl) & (kl > KL_SPIKE * limit) & (errors <= limit)
        if excused.any() and len(kl) < MEDIAN_OF:
            raise InvalidInputError(
                f"{name} differs where a near-tie between experts could explain it; "
                f"to tell, a trace needs the logits of at least {MEDIAN_OF} tokens"
            )
        self._note_ties(name, rows[excused], "may explain why it differs there")
        row = _first_failing(errors / limit)
        detail = f"KL {kl[row]:.3g} there, and a median of {np.median(kl):.3g}"
        return Check(name, op, None, kind, float(errors.max()), limit, int(rows[row]), detail)

    def _kl_errors(self, ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each token's KL, and its error in the units of the limit on the median KL."""
        rows = self.trace.rows_of("logits")
        kl = _nan_fails(kl_divergence(ours, theirs))
        tied = self.ever_tied[rows] & np.isfinite(kl)
        errors = np.where(tied, 0, kl / KL_SPIKE)
        decoded = rows >= len(self.trace.prompt)  # a cache's fault shows only here
        # Among many experts every token is near some tie, but few go the other way.
        for part, typical in ((np.ones_like(tied), np.median), (decoded & ~tied, np.median), (decoded, min)):
            if part.sum() >= MEDIAN_OF:
                errors[part] = np.maximum(errors[part], np.minimum(kl[part], typical(kl[part])))
        return kl, errors

    def _excuse_near_ties(
        self, errors: np.ndarray, rows: np.ndarray, tied: np.ndarray, name: str
    ) -> np.ndarray:
        """With the routing unseen, a token near a tie may have gone elsewhere. Most of them cannot have."""
        failing = errors.max(axis=1) > 1
        excused = failing & tied[rows] & np.isfinite(errors).all(axis=1)
        if failing.sum() > max(1, len(rows) / 2):
            return errors
        if name:
            self._note_ties(name, rows[excused], "may explain why it differs there")
        return np.where(excused[:, None], 0, errors)

    def _note_ties(self, name: str, positions: np.ndarray, outcome: str) -> None:
        if len(positions):
            listed = ", ".join(map(str, positions[:8])) + (", ..." if len(positions) > 8 else "")
            self.notes.append(f"{name}: a near-tie between experts at position {listed} {outcome}")


def usable_as_input(theirs: np.ndarray, tensor: Intermediate) -> np.ndarray | None:
    """The trace's values, if the pass can go on from them."""
    if tensor.name == "logits" or (tensor.op == "route" and not routing.is_valid(theirs, tensor).all()):
        return None
    return theirs


def _describe_values(
    tensor: Intermediate, theirs: np.ndarray, errors: np.ndarray, rows: np.ndarray, tolerance: float
) -> Check:
    """`errors` [rows, values] are in units of what is allowed."""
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


def _gap(theirs: np.ndarray, ours: np.ndarray) -> np.ndarray:
    """For trying causes: an overflow that both have is no difference."""
    return np.where(np.isfinite(theirs) | np.isfinite(ours), _nan_fails(np.abs(theirs - ours)), 0)


def _nan_fails(errors: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(errors), np.inf, errors)
