"""The outcome of a comparison: as text, as a table and a plot in a notebook, and as JSON."""

import math
from dataclasses import KW_ONLY, asdict, dataclass, field
from html import escape
from typing import Any

import numpy as np

from refllm.quant.display import Table, printable
from refllm.tools.diff.plot import bars, plot
from refllm.tools.diff.trace import Trace

JSON_VERSION = 1
FAULTS_SHOWN = 10
TEXT_OPS = ("tokenize", "template")  # checks of text, not of a tensor
UNEXPLAINED = 2.5  # times as far off as simulated rounding takes the logits


@dataclass(frozen=True)
class Check:
    """The verdict on one tensor."""

    name: str
    op: str
    layer: int | None
    kind: str  # the weight's format, the cache's type or the activation, if the tolerance depends on it
    error: float  # the worst, in the units of the tolerance
    tolerance: float
    position: int  # the first token that fails, or else the worst
    detail: str
    covers: tuple[str, ...] = ()  # intermediates before it that the trace lacks; a fault may lie in these too
    drift: float | None = None  # the relative distance from the reference left to run by itself
    blind_spot: float | None = None  # the relative change of a typical token's values that could still pass

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    @property
    def share(self) -> float:
        """The error as a fraction of the tolerance."""
        return self.error / self.tolerance if self.tolerance else math.inf if self.error else 0.0


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    trace: Trace
    checks: tuple[Check, ...]  # in the order of the forward pass
    notes: tuple[str, ...] = ()
    kl: np.ndarray | None = field(default=None)  # per token, of the engine's predictions from the reference's
    top_token_agreement: float | None = None
    _: KW_ONLY
    # How far the logits are from the reference's, over how far simulated rounding takes them.
    rounding_ratio: float | None = None
    has_gaps: bool = False  # the trace leaves out matmuls or attention, where a fault could hide
    unchecked: tuple[str, ...] = ()  # intermediates that nothing in the trace depends on
    causes: tuple[str, ...] = ()  # mistakes that make the first fault pass, best first
    blames_file: bool = False  # the engine is the original model, so a fault is the file's

    @property
    def faults(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]

    @property
    def first_fault(self) -> Check | None:
        return next(iter(self.faults), None)

    @property
    def agrees(self) -> bool:
        return not self.faults and not self.inconclusive

    @property
    def inconclusive(self) -> bool:
        """Every check passes, but the logits are too far off for rounding, and the trace has gaps."""
        return not self.faults and self.has_gaps and (self.rounding_ratio or 0) > UNEXPLAINED

    @property
    def blind_spot(self) -> float:
        """The largest relative change of one tensor that could have passed. Infinite if one is unchecked."""
        return math.inf if self.unchecked else self._loosest().blind_spot or 0.0

    def __bool__(self) -> bool:
        return self.agrees

    @property
    def verdict(self) -> str:
        passes = f"{printable(self.trace.engine)} passes all {len(self.checks)} checks"
        if self.blames_file:
            passes = f"the file passes all {len(self.checks)} checks against {printable(self.trace.engine)}"
        unexplained = f"the logits are {self.rounding_ratio or 0:.1f} times as far off as rounding explains"
        if fault := self.first_fault:
            text = f"DIFFER: {self._describe(fault)}"
        elif self.inconclusive:
            text = f"INCONCLUSIVE: {passes}, but {unexplained}. "
            text += f"The trace is too weak to tell why: add {self._what_to_add()}"
        elif (self.rounding_ratio or 0) > UNEXPLAINED:
            text = f"AGREE, with a doubt: {passes}, but {unexplained}. Either other experts were chosen at a "
            text += "near-tie, or there is a fault below the tolerances; try --tolerance-scale 0.5"
        else:
            text = f"AGREE: {passes}"
        return f"{text}. {self._could_have_missed()}"

    def table(self, everything: bool = False) -> Table:
        """The first faults; failing those, the worst tensor for each op and type."""
        if everything:
            caption = "Every tensor"
            shown = list(self.checks)
        elif faults := self.faults:
            caption = f"{len(faults)} of {len(self.checks)} checks fail"
            shown = faults[:FAULTS_SHOWN]
        else:
            worst = {(c.op, c.kind): c for c in sorted(self.checks, key=lambda c: c.share)}
            caption = "The worst tensor of each op"
            shown = [c for c in self.checks if worst[c.op, c.kind] is c]
        rows = [(c.name, c.op, c.kind, c.position, *_outcome(c)) for c in shown]
        return Table(caption, ("tensor", "op", "type", "position", "error", "tolerance", ""), rows)

    def text(self, everything: bool = False) -> str:
        lines = [repr(self.table(everything)), ""]
        if drift := [c.drift for c in self.checks if c.name.endswith(".out") and c.drift is not None]:
            lines.append(f"Accumulated error by layer: {drift[0]:.1e} |{bars(drift)}| {drift[-1]:.1e}")
        return "\n".join([*lines, *self._summary(), self.verdict])

    def to_json(self) -> dict[str, Any]:
        """Numbers that are not finite are null."""
        checks = [
            {key: _finite(x) for key, x in asdict(c).items()} | {"passed": c.passed} for c in self.checks
        ]
        return {
            "version": JSON_VERSION,
            "agrees": self.agrees,
            "inconclusive": self.inconclusive,
            "verdict": self.verdict,
            "causes": list(self.causes),
            "blind_spot": _finite(self.blind_spot),
            "unchecked": list(self.unchecked),
            "rounding_ratio": _finite(self.rounding_ratio),
            "engine": self.trace.engine,
            "tokens": [int(token) for token in self.trace.tokens],
            "n_prompt": len(self.trace.prompt),
            "first_fault": next((check for check in checks if not check["passed"]), None),
            "kl": None if self.kl is None else [_finite(value) for value in self.kl.tolist()],
            "top_token_agreement": self.top_token_agreement,
            "notes": list(self.notes),
            "checks": checks,
        }

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        summary = "".join(f"<p>{escape(line)}</p>" for line in self._summary())
        return f"<p><b>{escape(self.verdict)}</b></p>{summary}{plot(self.checks)}{self.table()._repr_html_()}"

    def _summary(self) -> list[str]:
        n_prompt = len(self.trace.prompt)
        line = f"{n_prompt} prompt tokens and {len(self.trace.tokens) - n_prompt} decode steps"
        if self.kl is not None:
            line += (
                f"; KL mean {self.kl.mean():.1e}, worst {self.kl.max():.1e}; "
                f"the top token agrees {self.top_token_agreement:.0%} of the time"
            )
        lines = [line]
        if self.rounding_ratio is not None:
            lines.append(
                f"The logits are {self.rounding_ratio:.1f} times as far off as simulated rounding takes them"
                + (", so rounding explains the KL" if self.rounding_ratio <= UNEXPLAINED else "")
            )
        return [*lines, *self.notes]

    def _describe(self, fault: Check) -> str:
        engine = printable(self.trace.engine)
        who = f"the file first departs from {engine}" if self.blames_file else f"{engine} first goes wrong"
        if fault.op in TEXT_OPS and self.blames_file:
            return f"{who} in its {fault.name}: {fault.detail}"
        layer = "" if fault.layer is None else f" in layer {fault.layer}"
        step = fault.position - len(self.trace.prompt) + 1
        phase = f"decode step {step}" if step > 0 and fault.op != "tokenize" else "in the prompt"
        text = f"{who} at {fault.op}{layer} ({fault.name}), "
        text += f"position {fault.position} ({phase}): {fault.detail}"
        if fault.covers:
            text += f". The trace lacks {_span(fault.covers)}, so the fault may lie there"
        if self.causes:
            subject = "The original" if self.blames_file else "It"
            text += f". {subject} matches with {'; or with '.join(self.causes)}"
        return text

    def _loosest(self) -> Check:
        return max(self.checks, key=lambda check: _finite(check.blind_spot) or 0)

    def _could_have_missed(self) -> str:
        sizes = [size for check in self.checks if (size := _finite(check.blind_spot))]
        misses = [f"any fault in {_span(self.unchecked)}, which the trace omits"] if self.unchecked else []
        if sizes:
            typical = _percent(float(np.median(sizes)))
            loosest = f"{_percent(max(sizes))} in {self._loosest().name}"
            misses.append(f"a change of {typical} in a typical tensor, or {loosest}")
        misses.append(f"faults that need more than {len(self.trace.tokens)} tokens")
        return f"It could have missed {'; '.join(misses)}"

    def _what_to_add(self) -> str:
        widest = max(self.checks, key=lambda check: len(check.covers))
        if any(name.endswith(".out") for name in widest.covers):
            return "each layer's blk.N.out"
        return f"the tensors inside the layers, such as {_span(widest.covers)}"


def _span(names: tuple[str, ...]) -> str:
    return ", ".join(names) if len(names) < 4 else f"{names[0]} to {names[-1]}"


def _percent(share: float) -> str:
    return f"{np.format_float_positional(100 * share, 2, fractional=False, trim='-')}%"


def _outcome(check: Check) -> tuple[str, str, str]:
    return f"{check.error:.1e}", f"{check.tolerance:.1e}", "ok" if check.passed else "FAIL"


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
