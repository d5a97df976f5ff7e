"""Which sequence owns which page of the KV cache, and which slot of recurrent state. Integers only.

Counterpart: vLLM's `KVCacheManager`, where a page is called a block.
"""

import heapq
import itertools
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from refllm.backends.batch import PAGE_SIZE, Span, cache_slots, pages_for
from refllm.backends.cache_interface import CacheGroup
from refllm.engine.capacity import CacheCapacity
from refllm.errors import ContextOverflowError

FREED = -1  # in a page table: the page left the sliding window, and was given back


@dataclass(eq=False)
class CachedSequence:
    """The tokens of one sequence that are in the cache, and where they are."""

    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)  # the page table
    window_pages: list[int] = field(default_factory=list)  # the page table of sliding-window layers
    checkpoints: Collection[int] = ()  # lengths whose window is worth keeping, for a later prompt to start at
    branch_point: int = 0  # one more, which outlasts the request: where it first left another sequence
    # For a recurrent model: the state slot that holds it after so many tokens. The last is the current
    # state, and the others are checkpoints, the only places to which the sequence can go back.
    states: dict[int, int] = field(default_factory=dict)
    # From this token on, the cache is not what a fresh run would compute: keys were moved, or a hook ran.
    altered_from: int | None = None
    hooked: bool = False

    def slots(self, group: CacheGroup, start: int, stop: int) -> np.ndarray:
        """The KV slots of these tokens: a page's number times PAGE_SIZE, plus the offset in it."""
        return cache_slots(self.window_pages if group is CacheGroup.WINDOW else self.pages, start, stop)

    def span(self, start: int, length: int) -> Span:
        """It copies the page tables, as a remote stage may still have the batch when they change."""
        window_pages = [0 if page == FREED else page for page in self.window_pages]
        return Span(start, length, tuple(self.pages), window_pages=window_pages)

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


class WindowPages:
    """The pages of sliding-window layers: a smaller pool, with a few windows for each sequence.

    A page that has left its window is given back only when another is needed. Until then the prefix cache
    can still use it.
    """

    def __init__(self, n_pages: int, window: int) -> None:
        self.allocator = RefCountedAllocator(n_pages)
        self.window = window
        self._owners: dict[CachedSequence, None] = {}  # an ordered set

    def in_window(self, n_tokens: int) -> range:
        """The indices in a page table that the token after the first `n_tokens` reads."""
        return range(max(0, n_tokens + 1 - self.window) // PAGE_SIZE, pages_for(n_tokens))

    def resumable(self, sequence: CachedSequence, n_tokens: int) -> int:
        """The longest prefix, up to `n_tokens`, whose window is still cached."""
        while freed := [i for i in self.in_window(n_tokens) if sequence.window_pages[i] == FREED]:
            n_tokens = freed[0] * PAGE_SIZE
        return n_tokens

    def grow(self, sequence: CachedSequence, n_tokens: int) -> None:
        missing = pages_for(n_tokens) - len(sequence.window_pages)
        if not (self.reclaim(missing) or self.reclaim(missing, keep_checkpoints=False)):
            raise ContextOverflowError(f"the KV cache has no room for {missing} more sliding-window pages")
        self._owners[sequence] = None
        sequence.window_pages += [self.allocator.take() for _ in range(missing)]

    def share(self, source: CachedSequence, sequence: CachedSequence) -> None:
        self._owners[sequence] = None
        for page in source.window_pages[: len(sequence.pages)]:
            sequence.window_pages.append(FREED if page == FREED else self.allocator.share(page))

    def truncate(self, sequence: CachedSequence, n_tokens: int) -> None:
        while len(sequence.window_pages) > pages_for(n_tokens):
            if (page := sequence.window_pages.pop()) != FREED:
                self.allocator.release(page)
        if not n_tokens:
            self._owners.pop(sequence, None)

    def reclaim(self, count: int, keep_checkpoints: bool = True) -> bool:
        """Take back pages from behind the windows, oldest first. Returns whether `count` are now free."""
        for sequence in self._owners:
            if self.allocator.n_free >= count:
                break
            checkpoints = [sequence.branch_point, *sequence.checkpoints] if keep_checkpoints else []
            kept = {index for n in checkpoints for index in self.in_window(n)}
            n_committed = max(0, len(sequence.tokens) - PAGE_SIZE)  # later tokens may be a rejected draft
            for index, page in enumerate(sequence.window_pages[: self.in_window(n_committed).start]):
                if page != FREED and index not in kept and self.allocator.n_free < count:
                    sequence.window_pages[index] = FREED
                    self.allocator.release(page)
        return self.allocator.n_free >= count


class PageManager:
    """Sequences with a common prefix may share pages, which are then read-only. A state has one owner."""

    def __init__(self, capacity: CacheCapacity) -> None:
        self.pages = RefCountedAllocator(capacity.n_pages)
        self.windows = WindowPages(capacity.n_window_pages, capacity.window) if capacity.window else None
        self.states = RefCountedAllocator(capacity.n_states)
        self.recurrent = capacity.n_states > 0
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
            raise ContextOverflowError(f"the KV cache has {self.n_free} free pages, and {missing} are needed")
        if self.recurrent and not sequence.states:
            if not self.states.n_free:
                raise ContextOverflowError("the cache has no room for another sequence's recurrent state")
            sequence.states[0] = self.touch(self.states.take())
        sequence.pages += [self.pages.take() for _ in range(missing)]
        if self.windows:
            self.windows.grow(sequence, n_tokens)

    def resumable(self, sequence: CachedSequence, n_tokens: int) -> int:
        """The most tokens, up to `n_tokens`, from which the sequence can go on."""
        while True:
            n = min(n_tokens, len(sequence.tokens))
            if self.recurrent:
                n = max((length for length in sequence.states if length <= n), default=0)
            n_tokens = self.windows.resumable(sequence, n) if self.windows else n
            if n_tokens == n:
                return n

    def truncate(self, sequence: CachedSequence, n_tokens: int) -> None:
        """Forget all but the first `n_tokens`, or more if the sequence could not go on from there."""
        n_tokens = self.resumable(sequence, n_tokens)
        del sequence.tokens[n_tokens:]
        if sequence.n_exact >= n_tokens:
            sequence.altered_from = None
        while len(sequence.pages) > pages_for(n_tokens):
            self.pages.release(sequence.pages.pop())
        if self.windows:
            self.windows.truncate(sequence, n_tokens)
        self.drop_states(sequence, [n for n in sequence.states if n > n_tokens or not n])

    def drop_states(self, sequence: CachedSequence, lengths: Collection[int]) -> None:
        for n in lengths:
            if n in sequence.states:
                self.states.release(sequence.states.pop(n))

    def share(self, source: CachedSequence, n_tokens: int) -> CachedSequence:
        """A new sequence whose first `n_tokens` are in the same pages as the source's. It has no state."""
        assert n_tokens <= source.n_exact
        pages = [self.pages.share(page) for page in source.pages[: pages_for(n_tokens)]]
        sequence = CachedSequence(source.tokens[:n_tokens], pages, branch_point=source.branch_point)
        if self.windows:
            self.windows.share(source, sequence)
        return sequence

    def advance_state(
        self, sequence: CachedSequence, length: int, checkpoints: Collection[int]
    ) -> tuple[int, list[int]]:
        """The state slot that the next `length` tokens start from, and the one that each leaves, or -1.

        The current state is overwritten, unless it is to be a checkpoint. Those are taken while slots last.
        """
        start = len(sequence.tokens)
        states = sequence.states
        source = states[start]
        targets = [-1] * length
        for n in sorted(checkpoints):
            if start < n < start + length and self.states.n_free:
                targets[n - start - 1] = states[n] = self.touch(self.states.take())
        keeps_source = start > 0 and start in checkpoints and self.states.n_free
        last = self.states.take() if keeps_source else states.pop(start)
        targets[-1] = states[start + length] = self.touch(last)
        return source if start else -1, targets

    def touch(self, state: int) -> int:
        """Mark a state slot as the most recently used."""
        self.last_used[state] = next(self._clock)
        return state
