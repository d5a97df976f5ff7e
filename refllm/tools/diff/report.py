"""The outcome of a comparison: as text, as a table and a plot in a notebook, and as JSON."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from html import escape
from typing import Any

import numpy as np

from refllm.quant.display import Table, printable
from refllm.tools.diff.trace import Trace

JSON_VERSION = 1
FAULTS_SHOWN = 10
DECADES = range(-8, 1)  # of the plots
_BARS = " .:-=+*#@"  # one for each decade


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

    @property
    def faults(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]

    @property
    def first_fault(self) -> Check | None:
        return next(iter(self.faults), None)

    @property
    def agrees(self) -> bool:
        return not self.faults

    def __bool__(self) -> bool:
        return self.agrees

    @property
    def verdict(self) -> str:
        engine = printable(self.trace.engine)
        fault = self.first_fault
        if fault is None:
            return f"AGREE: {engine} passes all {len(self.checks)} checks"
        layer = "" if fault.layer is None else f" in layer {fault.layer}"
        step = fault.position - len(self.trace.prompt) + 1
        phase = f"decode step {step}" if step > 0 and fault.op != "tokenize" else "in the prompt"
        text = f"DIFFER: {engine} first goes wrong at {fault.op}{layer} ({fault.name}), "
        text += f"position {fault.position} ({phase}): {fault.detail}"
        if fault.covers:
            unseen = fault.covers
            span = ", ".join(unseen) if len(unseen) < 4 else f"{unseen[0]} to {unseen[-1]}"
            text += f". The trace lacks {span}, so the fault may lie there"
        return text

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
            bars = "".join(_BARS[round(_decade(value)) - DECADES[0]] for value in drift)
            lines.append(f"Accumulated error by layer: {drift[0]:.1e} |{bars}| {drift[-1]:.1e}")
        return "\n".join([*lines, *self._summary(), self.verdict])

    def to_json(self) -> dict[str, Any]:
        """Numbers that are not finite are null."""
        checks = [
            {key: _finite(x) for key, x in asdict(c).items()} | {"passed": c.passed} for c in self.checks
        ]
        return {
            "version": JSON_VERSION,
            "agrees": self.agrees,
            "verdict": self.verdict,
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
        return (
            f"<p><b>{escape(self.verdict)}</b></p>{summary}{_plot(self.checks)}{self.table()._repr_html_()}"
        )

    def _summary(self) -> list[str]:
        n_prompt = len(self.trace.prompt)
        line = f"{n_prompt} prompt tokens and {len(self.trace.tokens) - n_prompt} decode steps"
        if self.kl is not None:
            line += (
                f"; KL mean {self.kl.mean():.1e}, worst {self.kl.max():.1e}; "
                f"the top token agrees {self.top_token_agreement:.0%} of the time"
            )
        return [line, *self.notes]


def _outcome(check: Check) -> tuple[str, str, str]:
    return f"{check.error:.1e}", f"{check.tolerance:.1e}", "ok" if check.passed else "FAIL"


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _decade(value: float) -> float:
    if math.isnan(value):
        return DECADES[-1]
    return math.log10(min(max(value, 10.0 ** DECADES[0]), 10.0 ** DECADES[-1]))


def _plot(checks: Sequence[Check]) -> str:
    """Each op's own error as a dot, and the accumulated error as a line, along the forward pass."""
    shown = [(check, check.drift) for check in checks if check.drift is not None]

    def x(index: int) -> float:
        return 50 + 640 * index / max(1, len(shown) - 1)

    def y(decade: float) -> float:
        return 30 - 22 * decade

    parts = ['<text x="50" y="14">dots: each op alone (red if it fails); line: accumulated error</text>']
    for decade in DECADES[::2]:
        parts.append(
            f'<path d="M50 {y(decade)}h640" stroke="#8884"/><text x="8" y="{y(decade) + 4}">1e{decade}</text>'
        )
    starts = {
        check.layer: index
        for index, (check, _) in reversed(list(enumerate(shown)))
        if check.layer is not None
    }
    for layer in sorted(starts)[:: 1 + len(starts) // 10]:
        parts.append(f'<text x="{x(starts[layer]):.0f}" y="226">blk.{layer}</text>')
    points = " ".join(f"{x(index):.1f},{y(_decade(drift)):.1f}" for index, (_, drift) in enumerate(shown))
    parts.append(f'<polyline points="{points}" fill="none" stroke="#e69f00"/>')
    for index, (check, _) in enumerate(shown):
        style = 'r="2" fill="#0072b2"' if check.passed else 'r="5" fill="#d00"'
        place = f'cx="{x(index):.1f}" cy="{y(_decade(check.error)):.1f}"'
        parts.append(
            f"<circle {place} {style}><title>{escape(check.name)}: {check.error:.1e}</title></circle>"
        )
    return f'<svg viewBox="0 0 720 235" width="720" font-size="12" fill="currentColor">{"".join(parts)}</svg>'
