"""Judge a trace, op by op.

The reference runs all the tokens in one pass. After each op its result is compared with the trace's, and then
replaced by it, so the next op and the KV cache start from the other engine's own numbers. Its incremental
decoding is thus compared with a pass that has no decode steps.

Where a trace leaves an intermediate out, the reference goes on with its own, and the next tensor in the trace
is judged for all the ops since. If those include a matmul or attention, `rounding` measures what is allowed.
"""

import math
from dataclasses import replace

import numpy as np

from refllm.engine.diagnosis import explain_non_finite
from refllm.engine.hooks import ROUTERS, Intermediate
from refllm.engine.runner import Runner
from refllm.errors import NumericalError
from refllm.quant import FORMATS
from refllm.tools.diff import routing
from refllm.tools.diff.criteria import Criterion, Outcome, by_distance, by_kl, by_routing, by_values
from refllm.tools.diff.report import Report
from refllm.tools.diff.rounding import distance, simulate
from refllm.tools.diff.running import run_whole
from refllm.tools.diff.survey import ACROSS_TOKENS, Survey
from refllm.tools.diff.ties import NearTies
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
LARGE_KL = 1e-3  # a mean above this gets an explanation
COARSE = 0.01  # an op with a tolerance above this rounds as quantized products do


def judge(reference: Runner, trace: Trace, tolerances: Tolerances) -> tuple[Report, Criterion | None]:
    """The report, and the criterion of its first fault, which a cause has to meet."""
    survey = Survey(trace)
    logits = run_whole(reference, trace.tokens, survey.watch)
    if not np.isfinite(logits).all():  # any engine would fail, and be blamed for it
        raise NumericalError(explain_non_finite(reference, [int(token) for token in trace.tokens]))
    survey.refuse_unknown_names()
    after_gaps = survey.after_gaps()
    rounding = simulate(reference.model, trace, tolerances, after_gaps, restart=True) if after_gaps else {}
    state = _Judge(survey, tolerances, rounding)
    run_whole(reference, trace.tokens, state.watch)
    first_criterion = next((each.criterion for each in state.outcomes if not each.check.passed), None)
    if UNTRACED in trace.tensors:
        replay = state.by_kl(UNTRACED, "replay", trace.like("logits", logits))
        # The traced logits have a check of their own, which says what could be missed in them.
        state.outcomes.append(replace(replay, check=replace(replay.check, blind_spot=None)))

    checks = tuple(outcome.check for outcome in state.outcomes)
    notes = tuple(note for outcome in state.outcomes for note in outcome.notes)
    # If each layer's output passes, a near-tie between experts is the likelier reason for distant logits.
    has_gaps = "logits" in after_gaps or (bool(after_gaps) and not state.ties.ever.any())
    report = Report(trace, checks, notes, has_gaps=has_gaps, unchecked=survey.missed_by(checks))
    if "logits" in trace.tensors:
        report = _with_accumulated_error(report, logits, reference, tolerances, bool(after_gaps))
    return report, first_criterion


def usable_as_input(trace: Trace, tensor: Intermediate) -> np.ndarray | None:
    """The trace's values for this tensor, if it has them and the pass can go on from them."""
    if tensor.name not in trace.tensors or tensor.name == "logits":
        return None
    theirs = trace.like(tensor.name, tensor.values)
    return None if tensor.op in ROUTERS and not routing.is_valid(theirs, tensor).all() else theirs


def _with_accumulated_error(
    report: Report, logits: np.ndarray, reference: Runner, tolerances: Tolerances, is_sparse: bool
) -> Report:
    """Compare the trace's logits with those of the reference left to run by itself."""
    trace = report.trace
    rows = trace.rows_of("logits")
    ours = logits[rows]
    theirs = trace.like("logits", logits)
    kl = kl_divergence(ours, theirs)
    report = replace(report, kl=kl, top_token_agreement=float(np.mean(ours.argmax(-1) == theirs.argmax(-1))))
    if report.faults or not (is_sparse or kl.mean() > LARGE_KL):
        return report
    expected = simulate(reference.model, trace, tolerances, ["logits"], restart=False)["logits"]
    return replace(report, rounding_ratio=float(np.median(distance(ours, theirs) / expected[rows])))


class _Judge:
    """Follows the pass, and chooses a criterion for each tensor that the trace holds."""

    def __init__(self, survey: Survey, tolerances: Tolerances, rounding: dict[str, np.ndarray]) -> None:
        self.trace = survey.trace
        self.outcomes: list[Outcome] = []
        self.ties = NearTies.none(len(self.trace.tokens))
        self._survey = survey
        self._tolerances = tolerances
        self._rounding = rounding  # what `simulate` found, for the tensors after gaps
        self._noise: dict[str, float] = {}  # the relative error that unseen ops may have left in each tensor
        self._coarse = False

    def watch(self, tensor: Intermediate) -> np.ndarray | None:
        name = tensor.name
        kind = kind_of(tensor, self.trace.cache_type)
        self._coarse |= Tolerances().of(tensor.op, kind) > COARSE
        noise = max((self._noise.get(each, 0.0) for each in tensor.inputs), default=0.0)
        if tensor.op in ACROSS_TOKENS and self.ties.recent.any():
            self.ties = replace(self.ties, spread=True)
        if name not in self.trace.tensors:
            self._pass_over(tensor, kind, noise)
            return None

        outcomes = self._outcomes(tensor, kind, noise)
        outcome = next((each for each in outcomes if not each.check.passed), outcomes[0])
        check = replace(outcome.check, covers=self._survey.covers[name], drift=self._survey.drift[name])
        self.outcomes.append(Outcome(check, outcome.criterion, [n for each in outcomes for n in each.notes]))
        self._noise[name] = self.trace.rounding_of(name)
        if tensor.op in ROUTERS:  # an untraced run may choose otherwise
            self.ties = replace(self.ties, ever=self.ties.ever | (routing.margin(tensor) <= GROWTH * COARSE))
        if name.endswith(".out"):
            self.ties = self.ties.settled()
        return usable_as_input(self.trace, tensor)

    def by_kl(self, name: str, op: str, ours: np.ndarray) -> Outcome:
        kind = "quantized" if self._coarse else ""
        return by_kl(name, op, ours, self.trace, self.ties, self._tolerances.of("kl", kind), kind)

    def _pass_over(self, tensor: Intermediate, kind: str, noise: float) -> None:
        """An unseen op adds its error to what came before."""
        tolerance = self._tolerances.of(tensor.op, kind)
        if self.trace.weights == "original" and kind in FORMATS:
            tolerance = math.hypot(tolerance, DEVIATIONS * weight_deviation(FORMATS[kind]))
        self._noise[tensor.name] = math.hypot(noise, tolerance)
        if tensor.op in ROUTERS:
            self.ties = self.ties.joined_by(routing.margin(tensor) <= tolerance + 2 * noise)

    def _outcomes(self, tensor: Intermediate, kind: str, noise: float) -> list[Outcome]:
        """`noise` is the relative error that unseen ops may have left in the op's inputs."""
        name = tensor.name
        allowance = GROWTH * noise + self.trace.rounding_of(name)
        tolerance = self._tolerances.of(tensor.op, kind) + allowance
        if tensor.op in ROUTERS:
            return [by_routing(tensor, self.trace, self.ties, tolerance)]
        needs_kl = name == "logits" and any(each.startswith("blk.") for each in self._survey.covers[name])
        only_kl = needs_kl and self._tolerances.is_given("kl")  # the user chose that limit
        outcomes = []
        if name in self._rounding and not self.ties.spread and not only_kl:
            usual_error = noise / 2  # that is a bound
            outcomes.append(by_distance(tensor, self.trace, self.ties, self._rounding[name], usual_error))
        if needs_kl:
            outcomes.append(self.by_kl(name, "logits", tensor.values[self.trace.rows_of(name)]))
        if outcomes:
            return outcomes
        allowed = allowed_error(tensor, self.trace, self._tolerances) + allowance * row_size(tensor.values)
        return [by_values(tensor, self.trace, self.ties, allowed, tolerance, kind)]
