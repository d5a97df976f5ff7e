"""Near-ties between experts. Where a trace lacks the routing, a token near one may have gone elsewhere."""

from dataclasses import dataclass, replace

import numpy as np

POSITIONS_SHOWN = 8


@dataclass(frozen=True)
class NearTies:
    """The tokens [T] that may have gone to other experts, at one point of the pass."""

    recent: np.ndarray  # since the last layer output that the trace holds
    ever: np.ndarray
    spread: bool = False  # whether later tokens have since read from the recent ones

    @classmethod
    def none(cls, n_tokens: int) -> "NearTies":
        return cls(np.zeros(n_tokens, bool), np.zeros(n_tokens, bool))

    def joined_by(self, tokens: np.ndarray) -> "NearTies":
        return replace(self, recent=self.recent | tokens, ever=self.ever | tokens)

    def settled(self) -> "NearTies":
        """When the pass goes on from the engine's own layer output."""
        return NearTies(np.zeros_like(self.recent), self.ever)

    def excused(self, errors: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Which rows of `errors` fail, perhaps through a tie. Most tokens cannot have gone elsewhere."""
        failing = errors.max(axis=1) > 1
        if failing.sum() > max(1, len(rows) / 2):
            return np.zeros_like(failing)
        return np.asarray(failing & self.recent[rows] & np.isfinite(errors).all(axis=1))


def tie_notes(
    name: str, positions: np.ndarray, outcome: str = "may explain why it differs there"
) -> list[str]:
    if not len(positions):
        return []
    listed = ", ".join(map(str, positions[:POSITIONS_SHOWN]))
    more = ", ..." if len(positions) > POSITIONS_SHOWN else ""
    return [f"{name}: a near-tie between experts at position {listed}{more} {outcome}"]
