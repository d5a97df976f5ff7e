"""Who owns which page of the cache, and which slot of recurrent state. Integers only."""

import heapq
import itertools
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from refllm.backends.batch import pages_for
from refllm.errors import ContextOverflowError


@dataclass(eq=False)
class CachedSequence:
    """The tokens of one sequence that are in the cache, and where they are."""

    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    # For a recurrent model: the slot that holds the state after so many tokens. The last is the current
    # state, and the others are snapshots, the only places to which the sequence can go back.
    states: dict[int, int] = field(default_factory=dict)
    # From this token on, the cache is not what a fresh run would compute: keys were moved, or a hook ran.
    altered_from: int | None = None
    hooked: bool = False

    @property
    def n_exact(self) -> int:
        return len(self.tokens) if self.altered_from is None else self.altered_from


class RefCountedAllocator:
    """Hands out the lowest free number first, so a cache takes only as much memory as was ever in use."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._returned: list[int] = []
        self._n_owners: list[int] = []  # of each number that was ever used

    @property
    def n_free(self) -> int:
        return self.size - len(self._n_owners) + len(self._returned)

    def take(self) -> int:
        assert self.n_free
        if not self._returned:
            self._n_owners.append(1)
            return len(self._n_owners) - 1
        number = heapq.heappop(self._returned)
        self._n_owners[number] = 1
        return number

    def share(self, number: int) -> int:
        self._n_owners[number] += 1
        return number

    def is_shared(self, number: int) -> bool:
        return self._n_owners[number] > 1

    def release(self, number: int) -> None:
        self._n_owners[number] -= 1
        if not self._n_owners[number]:
            heapq.heappush(self._returned, number)

    def recount(self, owned: Iterable[int]) -> None:
        """`owned` lists each number once for every owner that it has."""
        counts = Counter(owned)
        self._n_owners = [counts[number] for number in range(len(self._n_owners))]
        self._returned = [number for number, count in enumerate(self._n_owners) if not count]


class PageManager:
    """Sequences that start alike may share pages, which are then read-only. A state has one owner."""

    def __init__(self, n_pages: int, n_states: int = 0) -> None:
        self.pages, self.states = RefCountedAllocator(n_pages), RefCountedAllocator(n_states)
        self.recurrent = n_states > 0
        self.last_used: dict[int, int] = {}  # of each state
        self._clock = itertools.count()

    @property
    def n_pages(self) -> int:
        return self.pages.size

    @property
    def n_free(self) -> int:
        return self.pages.n_free

    def grow(self, sequence: CachedSequence, n_tokens: int) -> None:
        """Give the sequence room for `n_tokens` in all."""
        missing = pages_for(n_tokens) - len(sequence.pages)
        if missing > self.n_free:
            raise ContextOverflowError(f"the cache has {self.n_free} free pages, and {missing} are needed")
        if self.recurrent and not sequence.states:
            if not self.states.n_free:
                raise ContextOverflowError("the cache has no room for another sequence's recurrent state")
            sequence.states[0] = self.touch(self.states.take())
        for _ in range(missing):
            sequence.pages.append(self.pages.take())

    def resumable(self, sequence: CachedSequence, n_tokens: int) -> int:
        """The most tokens, up to `n_tokens`, from which the sequence can go on."""
        if self.recurrent:
            return max((n for n in sequence.states if n <= n_tokens), default=0)
        return min(n_tokens, len(sequence.tokens))

    def truncate(self, sequence: CachedSequence, n_tokens: int) -> None:
        """Forget all but the first `n_tokens`. A recurrent sequence may lose more, back to a snapshot."""
        n_tokens = self.resumable(sequence, n_tokens)
        del sequence.tokens[n_tokens:]
        if sequence.n_exact >= n_tokens:
            sequence.altered_from = None
        while len(sequence.pages) > pages_for(n_tokens):
            self.pages.release(sequence.pages.pop())
        self.drop_states(sequence, [n for n in sequence.states if n > n_tokens or not n])

    def drop_states(self, sequence: CachedSequence, lengths: Collection[int]) -> None:
        for n in lengths:
            if n in sequence.states:
                self.states.release(sequence.states.pop(n))

    def share(self, source: CachedSequence, n_tokens: int) -> CachedSequence:
        """A new sequence whose first `n_tokens` are in the same pages as the source's. It has no state."""
        assert n_tokens <= source.n_exact
        pages = [self.pages.share(page) for page in source.pages[: pages_for(n_tokens)]]
        return CachedSequence(source.tokens[:n_tokens], pages)

    def advance_state(
        self, sequence: CachedSequence, length: int, snapshots: Collection[int]
    ) -> tuple[int, list[int]]:
        """The slot that the next `length` tokens start from, and the one for each one's state, or -1.

        The current state is overwritten, unless it is to be a snapshot. Snapshots are taken while slots last.
        """
        start, states = len(sequence.tokens), sequence.states
        source, targets = states[start], [-1] * length
        for n in sorted(snapshots):
            if start < n < start + length and self.states.n_free:
                targets[n - start - 1] = states[n] = self.touch(self.states.take())
        keeps_source = start > 0 and start in snapshots and self.states.n_free
        last = self.states.take() if keeps_source else states.pop(start)
        targets[-1] = states[start + length] = self.touch(last)
        return source if start else -1, targets

    def touch(self, state: int) -> int:
        self.last_used[state] = next(self._clock)
        return state
