"""How few of the largest logits a chain of samplers needs, so that a GPU can keep the rest."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple, Self

from refllm.engine.sampling import Sampling

SPARE = 8  # beyond top-k's own, so that a tie for its last place seldom needs the whole row
MAX_LOWERED = 64  # and so many more at most, for tokens that a bias or a penalty may push out


class Shortlist(NamedTuple):
    """For a chain that may lower some logits, and then keeps the k best. For any other, the size is 0."""

    n_lowering: int = 0  # the stages before that cut
    n_kept: int = 0  # k
    size: int = 0

    @classmethod
    def plan(cls, settings: Sampling, stages: Sequence[str], bias: Mapping[int, float], greedy: bool) -> Self:
        s = settings
        penalizes = s.repeat_penalty >= 1 and s.frequency_penalty >= 0 and s.presence_penalty >= 0
        lowering = list(takewhile(lambda name: name == "dry" or (name == "penalties" and penalizes), stages))
        match stages[len(lowering) :]:
            case ["top_k", *_]:
                n_kept = s.top_k
            case ["temperature", *_] if greedy:
                n_kept = 1
            case _:
                return cls()
        if any(value > 0 for value in bias.values()):
            return cls()
        n_lowered = MAX_LOWERED if lowering else min(len(bias), MAX_LOWERED)
        return cls(len(lowering), n_kept, n_kept + SPARE + n_lowered)
