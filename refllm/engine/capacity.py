"""How many slots each group of caches gets. Memory is taken only as slots are first used."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from refllm.backends.batch import PAGE_SIZE, pages_for
from refllm.backends.cache_interface import CacheGroup, Spec

CHECKPOINT_BYTES = 512 << 20  # for checkpoints of recurrent state, unless one for each sequence is more
MAX_CHECKPOINTS = 64
WINDOWS_PER_SEQUENCE = 3  # the current sliding window, and two checkpoints for the prefix cache


class ContextParams(NamedTuple):
    """Counterpart: `llama_context_params`."""

    n_ctx: int
    n_batch: int = 512
    n_sequences: int = 1
    type_k: str = "f16"
    type_v: str = "f16"
    swa_full: bool = False  # sliding-window layers keep every token, as the others do


@dataclass(frozen=True)
class CacheCapacity:
    """What every stage sets memory aside for."""

    params: ContextParams
    n_pages: int
    window: int  # the longest sliding window; 0 if such layers use the same pages as the others
    n_window_pages: int
    n_states: int
    taps: Mapping[int, np.ndarray] = field(default_factory=dict)  # each pass leaves these layers' inputs here

    @classmethod
    def plan(
        cls, specs: Sequence[Spec], params: ContextParams, n_rollback: int = 0, window_pages: bool = True
    ) -> Self:
        """`n_rollback` is the number of drafted tokens that a sequence may have to take back."""
        n_pages = params.n_sequences * pages_for(params.n_ctx)
        window = max((spec.window for spec in specs), default=0) if window_pages else 0
        n_window_pages = n_pages if window else 0
        if not params.swa_full:
            per_window = pages_for(window) + 2  # it straddles pages, and a page more is kept for drafts
            enough = params.n_sequences * WINDOWS_PER_SEQUENCE * per_window + pages_for(params.n_batch)
            n_window_pages = min(n_window_pages, enough)
        n_states = 0
        if size := state_bytes(specs):
            n_checkpoints = max(params.n_sequences, min(CHECKPOINT_BYTES // size, MAX_CHECKPOINTS))
            n_states = params.n_sequences * (1 + n_rollback) + n_checkpoints
        return cls(params, n_pages, window, n_window_pages, n_states)

    def group_of(self, spec: Spec) -> CacheGroup:
        return CacheGroup.FULL if spec.group is CacheGroup.WINDOW and not self.window else spec.group

    def n_slots(self, spec: Spec) -> int:
        return {
            CacheGroup.FULL: self.n_pages * PAGE_SIZE,
            CacheGroup.WINDOW: self.n_window_pages * PAGE_SIZE,
            CacheGroup.STATE: self.n_states,
        }[self.group_of(spec)]

    def nbytes(self, specs: Iterable[Spec]) -> int:
        return sum(self.n_slots(spec) * spec.bytes_per_slot for spec in specs)


def state_bytes(specs: Iterable[Spec]) -> int:
    """The size of one sequence's recurrent state."""
    return sum(spec.bytes_per_slot for spec in specs if spec.group is CacheGroup.STATE)
