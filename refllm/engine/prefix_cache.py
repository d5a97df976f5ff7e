"""Prefix caching: finished sequences stay in the KV cache, so a prompt computes only what none of them did.

A new sequence shares the pages of the one with the longest common prefix, copy-on-write. Recurrent state and
sliding windows are not kept for every token, so such a model may have to start at an earlier checkpoint.
Eviction is least recently used first. Counterpart: llama-server's prompt cache and context checkpoints.
"""

from collections.abc import Sequence

import numpy as np

from refllm.backends.batch import PAGE_SIZE, cache_slots, pages_for
from refllm.backends.cache_interface import CacheGroup
from refllm.engine.pages import FREED, CachedSequence, RefCountedAllocator
from refllm.engine.runner import Chunk, Runner

MAX_IDLE = 256  # finished sequences that are kept; each new prompt is compared with all of them


def common_prefix(a: list[int], b: list[int]) -> int:
    """How many tokens two sequences start with in common."""
    limit = min(len(a), len(b))
    n = 0
    while n + PAGE_SIZE <= limit and a[n : n + PAGE_SIZE] == b[n : n + PAGE_SIZE]:  # slices compare faster
        n += PAGE_SIZE
    while n < limit and a[n] == b[n]:
        n += 1
    return n


class PrefixCache:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.page_manager = runner.page_manager
        self.active: list[CachedSequence] = []
        self.idle: list[CachedSequence] = []  # least recently used first

    def open(self, tokens: list[int], approximate: bool = False, min_run: int = 0) -> CachedSequence:
        """A sequence that already holds as many of these tokens as the cache can supply.

        With `approximate` it may continue a finished sequence whose keys were moved. With `min_run`, runs of
        that many tokens that an edit has displaced are moved into place too.
        """
        source, n_common = self.best_match(tokens, approximate)
        runs: list[tuple[int, int]] = []
        if min_run and self.idle:
            edited = source if n_common and source in self.idle else self.idle[-1]
            n_start = common_prefix(edited.tokens, tokens)
            found = self._can_move(edited) and _displaced_runs(edited.tokens, tokens, n_start, min_run)
            if found and n_start + sum(stop - start for start, stop in found) > n_common:
                source = edited
                n_common = n_start
                runs = found

        if source in self.idle and (runs or n_common > source.n_exact or n_common == len(source.tokens)):
            self.idle.remove(source)  # nothing to gain from sharing it, or it may not be shared
            sequence = source
        else:
            sequence = self.page_manager.share(source, n_common)
            if n_common and source in self.idle:
                self.idle.sort(key=lambda idle: idle is source)
        self.active.append(sequence)
        try:
            if sequence is not source and n_common in source.states and n_common:
                self._copy_state(source, sequence, n_common)
            self._splice(sequence, n_common, runs)
        except Exception:
            self.close(sequence, keep=False)
            raise
        return sequence

    def best_match(self, tokens: list[int], approximate: bool = False) -> tuple[CachedSequence, int]:
        """The sequence that can supply the longest prefix of `tokens`, and that length."""
        best = CachedSequence()
        n_best = 0
        for sequence in (*reversed(self.idle), *self.active):
            n = common_prefix(sequence.tokens, tokens)
            if not approximate or sequence in self.active:
                n = min(n, sequence.n_exact)
            if n > n_best and (n := self.page_manager.resumable(sequence, n)) > n_best:
                best = sequence
                n_best = n
        return best, n_best

    def n_seen(self, tokens: list[int]) -> int:
        """How many of these tokens some sequence starts with, whether or not it has a checkpoint there."""
        return max((common_prefix(other.tokens, tokens) for other in (*self.idle, *self.active)), default=0)

    def make_room(self, chunks: Sequence[Chunk]) -> None:
        """For a batch. Only finished sequences and checkpoints are ever evicted."""
        n_states = 0
        for chunk in chunks:
            start = len(chunk.sequence.tokens)
            self.grow(chunk.sequence, start + len(chunk.tokens))
            n_states += sum(start <= n < start + len(chunk.tokens) for n in chunk.checkpoints)
        self.free_states(n_states)

    def grow(self, sequence: CachedSequence, n_tokens: int) -> None:
        while self.idle and pages_for(n_tokens) - len(sequence.pages) > self.page_manager.n_free:
            self._evict()
        self.free_window_pages(pages_for(n_tokens) - len(sequence.window_pages))
        if self.page_manager.recurrent and not sequence.states:
            self.free_states(1)
        self.page_manager.grow(sequence, n_tokens)

    def free_window_pages(self, count: int) -> None:
        """Pages that are just behind a window go first, then finished sequences, then checkpoints."""
        if windows := self.page_manager.windows:
            while not windows.reclaim(count) and self.idle:
                self._evict()
            windows.reclaim(count, keep_checkpoints=False)

    def free_states(self, count: int) -> None:
        """As far as that can be done without a running sequence's current state."""
        while self.page_manager.recurrent and self.page_manager.states.n_free < count:
            spare = [(sequence, n) for sequence in self.idle for n in sequence.states]
            spare += [
                (sequence, n) for sequence in self.active for n in sequence.states if n < len(sequence.tokens)
            ]
            if not spare:
                return
            sequence, n = min(spare, key=lambda found: self.page_manager.last_used[found[0].states[found[1]]])
            self.page_manager.drop_states(sequence, [n])
            if sequence in self.idle:
                self.page_manager.truncate(sequence, len(sequence.tokens))
                if not sequence.tokens:
                    self.idle.remove(sequence)

    def shift(self, sequence: CachedSequence, keep: int, discard: int) -> None:
        """Context shift: forget `discard` tokens after the first `keep`, and close the gap.

        Where keys cannot be moved, all the later tokens are forgotten, and have to be computed again.
        """
        if self._can_move(sequence):
            self._splice(sequence, keep, [(keep + discard, len(sequence.tokens))])
        else:
            self.rewind(sequence, keep)

    def rewind(self, sequence: CachedSequence, n_tokens: int) -> None:
        """Go back to at most `n_tokens`, ready to be added to."""
        self._splice(sequence, self.page_manager.resumable(sequence, n_tokens), [])

    def close(self, sequence: CachedSequence, keep: bool = True) -> None:
        """The sequence is finished. With `keep`, later ones may use what it computed."""
        self.active.remove(sequence)
        self.page_manager.truncate(sequence, len(sequence.tokens) if keep and not sequence.hooked else 0)
        for other in list(self.idle):
            n = len(other.tokens)
            if n <= sequence.n_exact and common_prefix(other.tokens, sequence.tokens) == n:
                for length in other.states.keys() - sequence.states.keys():
                    sequence.states[length] = other.states.pop(length)
                self._evict(self.idle.index(other))  # the new one holds all that it does
        if sequence.tokens:
            self.idle.append(sequence)
        if len(self.idle) > MAX_IDLE:
            self._evict()

    def clear(self) -> None:
        """Forget every finished sequence."""
        while self.idle:
            self._evict()

    def _can_move(self, sequence: CachedSequence) -> bool:
        return self.runner.can_move_keys and FREED not in sequence.window_pages

    def _evict(self, index: int = 0) -> None:
        self.page_manager.truncate(self.idle.pop(index), 0)

    def _copy_state(self, source: CachedSequence, sequence: CachedSequence, n_tokens: int) -> None:
        state = self.page_manager.touch(source.states[n_tokens])  # so that another is evicted before it
        self.free_states(1)
        copy = sequence.states[n_tokens] = self.page_manager.touch(self.page_manager.states.take())
        if copy != state:
            self.runner.copy(CacheGroup.STATE, np.array([state]), np.array([copy]))

    def _splice(self, sequence: CachedSequence, n_kept: int, runs: Sequence[tuple[int, int]]) -> None:
        """Keep the first `n_kept` tokens and then these runs of later ones, ready to be added to."""
        tokens = sequence.tokens[:n_kept]
        n_total = n_kept + sum(stop - start for start, stop in runs)
        try:
            self.page_manager.truncate(sequence, runs[-1][1] if runs else n_kept)
            for index in range(n_kept // PAGE_SIZE, pages_for(n_total)):
                self._copy_on_write(sequence, index)
            if runs:
                sequence.altered_from = min(n_kept, sequence.n_exact)
            for start, stop in runs:
                self.runner.move_back(sequence, start, stop, start - len(tokens))
                tokens += sequence.tokens[start:stop]
            sequence.tokens[:] = tokens
        except Exception:
            n_total = n_kept - n_kept % PAGE_SIZE  # the pages after that may be half copied
            raise
        finally:
            self.page_manager.truncate(sequence, n_total)

    def _copy_on_write(self, sequence: CachedSequence, index: int) -> None:
        """Give the sequence its own copy of this page, if it shares it."""
        n_used = min(PAGE_SIZE, len(sequence.tokens) - index * PAGE_SIZE)

        def unshare(group: CacheGroup, allocator: RefCountedAllocator, table: list[int]) -> None:
            if allocator.is_shared(page := table[index]):
                table[index] = allocator.take()
                allocator.release(page)
                self.runner.copy(
                    group, cache_slots([page], 0, n_used), cache_slots([table[index]], 0, n_used)
                )

        pages = self.page_manager.pages
        while pages.is_shared(sequence.pages[index]) and not pages.n_free:
            self._evict()
        unshare(CacheGroup.FULL, pages, sequence.pages)
        if (windows := self.page_manager.windows) and windows.allocator.is_shared(
            sequence.window_pages[index]
        ):
            self.free_window_pages(1)
            unshare(CacheGroup.WINDOW, windows.allocator, sequence.window_pages)


def _displaced_runs(
    cached: list[int], wanted: list[int], n_common: int, min_run: int
) -> list[tuple[int, int]]:
    """Runs [start, stop) of `cached` that, joined, continue `wanted` after their common prefix."""
    if min(cached) < 0:  # after an image, how far a token moves in the cache says nothing of its position
        return []
    runs = []
    start = n_common + 1
    n_found = n_common
    while start + min_run <= len(cached) and n_found + min_run <= len(wanted):
        if cached[start : start + min_run] == wanted[n_found : n_found + min_run]:
            length = common_prefix(cached[start:], wanted[n_found:])
            runs.append((start, start + length))
            start += length
            n_found += length
        else:
            start += 1
    return runs
