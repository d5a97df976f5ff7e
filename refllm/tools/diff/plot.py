"""A report's errors along the forward pass: as a line of text, and as SVG for a notebook."""

import math
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from refllm.tools.diff.report import Check

DECADES = range(-8, 1)
_BARS = " .:-=+*#@"  # one for each decade


def bars(errors: Sequence[float]) -> str:
    return "".join(_BARS[round(_decade(error)) - DECADES[0]] for error in errors)


def _decade(value: float) -> float:
    if math.isnan(value):
        return DECADES[-1]
    return math.log10(min(max(value, 10.0 ** DECADES[0]), 10.0 ** DECADES[-1]))


def plot(checks: Sequence["Check"]) -> str:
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
