"""Judge a trace, op by op.

The reference runs all the tokens in one pass. After each op its result is compared with the trace's, and then
replaced by it, so the next op and the KV cache start from the other engine's own numbers. Its incremental
decoding is thus compared with a pass that has no decode steps.

Where a trace leaves an intermediate out, the reference goes on with its own. That carries `noise`, the
relative error that the other engine may have, and the next tensor in the trace is allowed that much more.
"""

import difflib
import math
from dataclasses import dataclass, replace

import numpy as np

from refllm.engine.diagnosis import explain_non_finite
from refllm.engine.hooks import Intermediate
from refllm.engine.runner import Runner
from refllm.errors import InvalidInputError, NumericalError
from refllm.quant import get_format
from refllm.tools.diff.report import Check, Report
from refllm.tools.diff.running import run_whole
from refllm.tools.diff.tolerances import Tolerances, error_scale, kind_of, row_size
from refllm.tools.diff.trace import UNTRACED, Trace
from refllm.tools.divergence import kl_divergence

GROWTH = 8  # by how much a few ops may magnify noise
KL_SPIKE = 20  # no single token's KL may exceed this many times what the median may be
MEDIAN_OF = 3  # tokens, at least
COARSE = 0.01  # an op with a tolerance above this rounds as quantized products do


@dataclass(frozen=True)
class _Unchecked:
    """The ops behind a tensor that the trace did not let us judge."""

    noise: float = 0.0
    names: tuple[str, ...] = ()


def judge(reference: Runner, trace: Trace, tolerances: Tolerances) -> Report:
    state = _Judge(trace, tolerances)
    logits = run_whole(reference, trace.tokens, state.measure_drift)
    if not np.isfinite(logits).all():  # any engine would fail, and be blamed for it
        raise NumericalError(explain_non_finite(reference, [int(token) for token in trace.tokens]))
    state.refuse_unknown_names()
    run_whole(reference, trace.tokens, state.check)
    kl = agreement = None
    if "logits" in trace.tensors:
        ours = logits[state.logit_rows]
        theirs = state.theirs("logits", logits)
        kl = kl_divergence(ours, theirs)
        agreement = float(np.mean(ours.argmax(-1) == theirs.argmax(-1)))
        if UNTRACED in trace.tensors:
            state.check_logits(UNTRACED, "replay", theirs, state.theirs(UNTRACED, logits), ())
    return Report(trace, tuple(state.checks), tuple(state.notes), kl, agreement)


class _Judge:
    def __init__(self, trace: Trace, tolerances: Tolerances) -> None:
        self.trace = trace
        self.tolerances = tolerances
        self.logit_rows = (
            np.arange(len(trace.tokens)) if trace.logit_rows is None else np.array(trace.logit_rows)
        )
        self.checks: list[Check] = []
        self.notes: list[str] = []
        self._drift: dict[str, float] = {}
        self._names: list[str] = []
        self._unchecked: dict[str, _Unchecked] = {}
        self._tied = np.zeros(len(trace.tokens), bool)  # tokens that may have gone to other experts
        self._ever_tied = self._tied.copy()
        self._coarse = False

    def theirs(self, name: str, ours: np.ndarray) -> np.ndarray:
        values = np.asarray(self.trace.tensors[name], np.float32)
        if values[0].size != ours[0].size:
            raise InvalidInputError(
                f"the trace's {name} has shape {values.shape}; this model's has {ours.shape}"
            )
        return values.reshape(-1, *ours.shape[1:])

    def measure_drift(self, tensor: Intermediate) -> None:
        self._names.append(tensor.name)
        if tensor.name in self.trace.tensors:
            ours = tensor.values[self.logit_rows] if tensor.name == "logits" else tensor.values
            gap = np.linalg.norm(self.theirs(tensor.name, ours) - ours.astype(np.float64))
            self._drift[tensor.name] = float(gap / (np.linalg.norm(ours.astype(np.float64)) + 1e-30))

    def refuse_unknown_names(self) -> None:
        """A misspelt name would otherwise pass unchecked."""
        known = {*self._names, UNTRACED} if "logits" in self.trace.tensors else set(self._names)
        if unknown := [name for name in self.trace.tensors if name not in known]:
            close = difflib.get_close_matches(unknown[0], self._names, 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise InvalidInputError(f"the trace has {unknown[0]!r}, which this model does not compute{hint}")

    def check(self, tensor: Intermediate) -> np.ndarray | None:
        name = tensor.name
        kind = kind_of(tensor, self.trace.cache_type)
        tolerance = self.tolerances.of(tensor.op, kind)
        self._coarse |= Tolerances().of(tensor.op, kind) > COARSE
        sources = [self._unchecked.get(source, _Unchecked()) for source in tensor.inputs]
        noise = max((source.noise for source in sources), default=0.0)
        covered = tuple(dict.fromkeys(name for source in sources for name in source.names))
        if name not in self.trace.tensors:
            self._unchecked[name] = _Unchecked(math.hypot(noise, tolerance), (*covered, name))
            if tensor.op == "route":
                self._tied |= _margin(*tensor._arguments[:2]) <= tolerance + 2 * noise
                self._ever_tied |= self._tied
            return None

        theirs = self.theirs(name, tensor.values)
        rounding = get_format(self.trace.stored_as.get(name, "F32")).error_bound
        if name == "logits" and any(name.startswith("blk.") for name in covered):
            self.check_logits(name, "logits", tensor.values[self.logit_rows], theirs, covered)
            return None
        rows = self.logit_rows if name == "logits" else tensor.positions
        allowance = GROWTH * noise + rounding
        if tensor.op == "route":
            errors = self._routing_errors(tensor, theirs, tolerance + allowance) / (tolerance + allowance)
        else:
            allowed = tolerance * error_scale(tensor) + allowance * row_size(tensor.values)
            errors = np.abs(theirs - tensor.values[rows]) / np.maximum(allowed[rows], 1e-37)
        errors = np.where(np.isnan(errors), np.inf, errors).reshape(len(rows), -1)
        self._excuse_near_ties(name, errors, rows)
        self._add(tensor, kind, errors, rows, tolerance + allowance, theirs, covered)

        self._unchecked[name] = _Unchecked(rounding)
        if name.endswith(".out"):
            self._tied[:] = False
        usable = len(theirs) == len(tensor.values) and (tensor.op != "route" or np.isfinite(errors).all())
        return theirs if usable and name != "logits" else None

    def check_logits(
        self, name: str, op: str, ours: np.ndarray, theirs: np.ndarray, covered: tuple[str, ...]
    ) -> None:
        """With whole layers unseen, all that is left to go by is how much the predictions differ."""
        kind = "quantized" if self._coarse else ""
        limit = self.tolerances.of("kl", kind)
        kl = np.nan_to_num(kl_divergence(ours, theirs), nan=np.inf)
        tied = self._ever_tied[self.logit_rows] & np.isfinite(kl)
        errors = np.where(tied, 0, kl / KL_SPIKE)
        decoded = self.logit_rows >= len(self.trace.prompt)  # a cache's fault shows only here
        # Among many experts every token is near some tie, but few go the other way.
        for part, typical in ((np.ones_like(tied), np.median), (decoded & ~tied, np.median), (decoded, min)):
            if part.sum() >= MEDIAN_OF:
                errors[part] = np.maximum(errors[part], np.minimum(kl[part], typical(kl[part])))
        excused = tied & (kl > KL_SPIKE * limit) & (errors <= limit)
        error = errors.max()
        if excused.any() and len(kl) < MEDIAN_OF:
            raise InvalidInputError(
                f"{name} differs where a near-tie between experts could explain it; "
                f"to tell, a trace needs the logits of at least {MEDIAN_OF} tokens"
            )
        self._note_ties(name, self.logit_rows[excused], "may explain why it differs there")
        first = np.argmax(errors > limit if error > limit else errors)
        detail = f"KL {kl[first]:.3g} there, and a median of {np.median(kl):.3g}"
        position = int(self.logit_rows[first])
        drift = self._drift.get(name)
        self.checks.append(Check(name, op, None, kind, float(error), limit, position, detail, covered, drift))

    def _add(
        self,
        tensor: Intermediate,
        kind: str,
        errors: np.ndarray,
        rows: np.ndarray,
        tolerance: float,
        theirs: np.ndarray,
        covered: tuple[str, ...],
    ) -> None:
        """`errors` [rows, values] are in units of what is allowed."""
        by_row = errors.max(axis=1)
        row = int(np.argmax(by_row > 1) if by_row.max() > 1 else by_row.argmax())
        at = np.unravel_index(errors[row].argmax(), theirs.shape[1:])
        found = theirs[row][at]
        expected = tensor.values[rows[row]][at]
        detail = (
            f"value {list(map(int, at))} is {found:.7g}, not {expected:.7g}; "
            f"{(errors[row] > 1).sum()} of {errors.shape[1]} values are off there, "
            f"and some are in {(by_row > 1).sum()} of {len(rows)} tokens"
        )
        name = tensor.name
        error = float(by_row.max()) * tolerance
        position = int(rows[row])
        check = Check(name, tensor.op, tensor.layer, kind, error, tolerance, position, detail, covered)
        self.checks.append(replace(check, drift=self._drift[name]))

    def _routing_errors(self, tensor: Intermediate, theirs: np.ndarray, tie: float) -> np.ndarray:
        """How far each chosen expert's score falls short of the best k, and how far off its weight is."""
        scores, k = tensor._arguments[:2]
        experts = np.sort(theirs[:, 0])
        valid = np.asarray(
            np.isin(experts, range(scores.shape[1])).all(axis=1) & np.diff(experts).all(axis=1)
        )
        chosen = np.take_along_axis(scores, np.where(valid[:, None], theirs[:, 0], 0).astype(int), axis=1)
        shortfall = np.maximum(0, np.sort(scores)[:, -k, None] - chosen) / _spread(scores)
        weights = np.exp(chosen - chosen.max(axis=1, keepdims=True))
        errors = np.stack(
            [shortfall, np.abs(theirs[:, 1] - weights / weights.sum(axis=1, keepdims=True))], axis=1
        )
        other = (experts != np.sort(tensor.values[:, 0])).any(axis=1)
        close = valid & other & (shortfall.max(axis=1) <= tie)
        self._note_ties(tensor.name, np.flatnonzero(close), "went the other way")
        self._ever_tied |= _margin(scores, k) <= GROWTH * COARSE  # an untraced run may choose otherwise
        return np.where(valid[:, None, None], errors, np.inf)

    def _excuse_near_ties(self, name: str, errors: np.ndarray, rows: np.ndarray) -> None:
        """With the routing unseen, a token near a tie may have gone elsewhere. Most of them cannot have."""
        failing = errors.max(axis=1) > 1
        excused = failing & self._tied[rows] & np.isfinite(errors).all(axis=1)
        if failing.sum() <= max(1, len(rows) / 2):
            errors[excused] = 0
            self._note_ties(name, rows[excused], "may explain why it differs there")

    def _note_ties(self, name: str, positions: np.ndarray, outcome: str) -> None:
        if len(positions):
            listed = ", ".join(map(str, positions[:8])) + (", ..." if len(positions) > 8 else "")
            self.notes.append(f"{name}: a near-tie between experts at position {listed} {outcome}")


def _spread(scores: np.ndarray) -> np.ndarray:
    return np.maximum(np.sqrt(np.mean(np.square(scores), axis=1, keepdims=True)), 1e-30)


def _margin(scores: np.ndarray, k: int) -> np.ndarray:
    """How far the last expert chosen leads the first one left out. -> [T]"""
    ranked = np.sort(scores) / _spread(scores)
    return ranked[:, -k] - ranked[:, -k - 1] if k < scores.shape[1] else np.full(len(scores), np.inf)
