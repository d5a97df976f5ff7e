"""Keep finished sequences in the cache, so that a prompt computes only what no earlier one did.

A new sequence shares the pages of the one that starts most like it, and copies a page before writing to it.
A recurrent one also needs a copy of a state, so it starts at a snapshot. Finished sequences and snapshots
give way, least recently used first. Counterpart: llama-server's slots, prompt cache and context checkpoints.
"""

from collections.abc import Sequence

from refllm.backends.batch import PAGE_SIZE, cache_slots, pages_for
from refllm.engine.pages import History
from refllm.engine.runner import Chunk, Runner

MAX_IDLE = 256  # finished sequences that are kept; each new prompt is compared with all of them


def common_prefix(a: list[int], b: list[int]) -> int:
    """How many tokens two sequences start with in common."""
    limit, n = min(len(a), len(b)), 0
    while n + PAGE_SIZE <= limit and a[n : n + PAGE_SIZE] == b[n : n + PAGE_SIZE]:  # slices compare faster
        n += PAGE_SIZE
    while n < limit and a[n] == b[n]:
        n += 1
    return n


class PrefixCache:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.pool = runner, runner.pool
        self.active: list[History] = []
        self.idle: list[History] = []  # least recently used first

    def open(self, tokens: list[int], approximate: bool = False, min_run: int = 0) -> History:
        """A sequence that already holds as many of these tokens as the cache can supply.

        With `approximate` it may continue a finished sequence whose keys were moved. With `min_run`, runs of
        that many tokens that an edit has displaced are moved into place too.
        """
        source, n_common = self.best_match(tokens, approximate)
        runs: list[tuple[int, int]] = []
        if min_run and self.idle and self.runner.can_move_keys:
            edited = source if n_common and source in self.idle else self.idle[-1]
            n_start = common_prefix(edited.tokens, tokens)
            found = _displaced_runs(edited.tokens, tokens, n_start, min_run)
            if found and n_start + sum(stop - start for start, stop in found) > n_common:
                source, n_common, runs = edited, n_start, found

        if source in self.idle and (runs or n_common > source.n_exact or n_common == len(source.tokens)):
            self.idle.remove(source)  # nothing to gain from sharing it, or it may not be shared
            history = source
        else:
            history = self.pool.share(source, n_common)
            if n_common and source in self.idle:
                self.idle.sort(key=lambda idle: idle is source)
        self.active.append(history)
        try:
            if history is not source and n_common in source.states and n_common:
                self._copy_state(source, history, n_common)
            self._splice(history, n_common, runs)
        except BaseException:
            self.close(history, keep=False)
            raise
        return history

    def best_match(self, tokens: list[int], approximate: bool = False) -> tuple[History, int]:
        """The sequence that can supply the longest start of `tokens`, and that length."""
        best, n_best = History(), 0
        for history in (*reversed(self.idle), *self.active):
            n = common_prefix(history.tokens, tokens)
            if not approximate or history in self.active:
                n = min(n, history.n_exact)
            if n > n_best and (n := self.pool.resumable(history, n)) > n_best:
                best, n_best = history, n
        return best, n_best

    def n_seen(self, tokens: list[int]) -> int:
        """How many of these tokens some sequence starts with, whether or not it has a snapshot there."""
        return max((common_prefix(other.tokens, tokens) for other in (*self.idle, *self.active)), default=0)

    def make_room(self, chunks: Sequence[Chunk]) -> None:
        """For a batch. Only finished sequences and snapshots ever have to give way."""
        n_states = 0
        for chunk in chunks:
            start = len(chunk.history.tokens)
            self.grow(chunk.history, start + len(chunk.tokens))
            n_states += sum(start <= n < start + len(chunk.tokens) for n in chunk.snapshots)
        self.free_states(n_states)

    def grow(self, history: History, n_tokens: int) -> None:
        while self.idle and pages_for(n_tokens) - len(history.pages) > self.pool.n_free:
            self._evict()
        if self.pool.recurrent and not history.states:
            self.free_states(1)
        self.pool.grow(history, n_tokens)

    def free_states(self, count: int) -> None:
        """As far as that can be done without a running sequence's current state."""
        while self.pool.recurrent and self.pool.states.n_free < count:
            spare = [(history, n) for history in self.idle for n in history.states]
            spare += [
                (history, n) for history in self.active for n in history.states if n < len(history.tokens)
            ]
            if not spare:
                return
            history, n = min(spare, key=lambda found: self.pool.last_used[found[0].states[found[1]]])
            self.pool.drop_states(history, [n])
            if history in self.idle:
                self.pool.truncate(history, len(history.tokens))
                if not history.tokens:
                    self.idle.remove(history)

    def shift(self, history: History, keep: int, discard: int) -> None:
        """Forget `discard` tokens after the first `keep`, and close the gap.

        Where keys cannot be moved, all the later tokens are forgotten, and have to be computed again.
        """
        self._splice(history, keep, [(keep + discard, len(history.tokens))] * self.runner.can_move_keys)

    def rewind(self, history: History, n_tokens: int) -> None:
        """Go back to at most `n_tokens`, ready to be added to."""
        self._splice(history, self.pool.resumable(history, n_tokens), [])

    def close(self, history: History, keep: bool = True) -> None:
        """The sequence is finished. With `keep`, later ones may use what it computed."""
        self.active.remove(history)
        self.pool.truncate(history, len(history.tokens) if keep and not history.hooked else 0)
        for other in list(self.idle):
            n = len(other.tokens)
            if n <= history.n_exact and common_prefix(other.tokens, history.tokens) == n:
                for length in other.states.keys() - history.states.keys():
                    history.states[length] = other.states.pop(length)
                self._evict(self.idle.index(other))  # the new one holds all that it does
        if history.tokens:
            self.idle.append(history)
        if len(self.idle) > MAX_IDLE:
            self._evict()

    def clear(self) -> None:
        """Forget every finished sequence."""
        while self.idle:
            self._evict()

    def recover(self) -> None:
        """Ctrl+C can land while a page or state is changing hands. Free all that no finished sequence has."""
        self.active.clear()
        self.pool.pages.recount(page for history in self.idle for page in history.pages)
        self.pool.states.recount(state for history in self.idle for state in history.states.values())

    def _evict(self, index: int = 0) -> None:
        self.pool.truncate(self.idle.pop(index), 0)

    def _copy_state(self, source: History, history: History, n_tokens: int) -> None:
        state = self.pool.touch(source.states[n_tokens])  # the most recently used, so another gives way
        self.free_states(1)
        copy = history.states[n_tokens] = self.pool.touch(self.pool.states.take())
        if copy != state:
            self.runner.copy(state, copy)

    def _splice(self, history: History, n_kept: int, runs: Sequence[tuple[int, int]]) -> None:
        """Keep the first `n_kept` tokens and then these runs of later ones, ready to be added to."""
        tokens = history.tokens[:n_kept]
        n_total = n_kept + sum(stop - start for start, stop in runs)
        try:
            self.pool.truncate(history, runs[-1][1] if runs else n_kept)
            for index in range(n_kept // PAGE_SIZE, pages_for(n_total)):
                self._make_private(history, index)
            if runs:
                history.altered_from = min(n_kept, history.n_exact)
            for start, stop in runs:
                self.runner.move_back(history, start, stop, start - len(tokens))
                tokens += history.tokens[start:stop]
            history.tokens[:] = tokens
        except BaseException:
            n_total = n_kept - n_kept % PAGE_SIZE  # the pages after that may be half copied
            raise
        finally:
            self.pool.truncate(history, n_total)

    def _make_private(self, history: History, index: int) -> None:
        page, pages = history.pages[index], self.pool.pages
        while pages.is_shared(page) and not pages.n_free:
            self._evict()
        if pages.is_shared(page):
            copy = history.pages[index] = pages.take()
            pages.release(page)
            used = min(PAGE_SIZE, len(history.tokens) - index * PAGE_SIZE)
            self.runner.copy(cache_slots([page], 0, used), cache_slots([copy], 0, used))


def _displaced_runs(
    cached: list[int], wanted: list[int], n_common: int, min_run: int
) -> list[tuple[int, int]]:
    """Runs [start, stop) of `cached` that, joined, continue `wanted` after the start they have in common."""
    if min(cached) < 0:  # after an image, how far a token moves in the cache says nothing of its position
        return []
    runs, start, n_found = [], n_common + 1, n_common
    while start + min_run <= len(cached) and n_found + min_run <= len(wanted):
        if cached[start : start + min_run] == wanted[n_found : n_found + min_run]:
            length = common_prefix(cached[start:], wanted[n_found:])
            runs.append((start, start + length))
            start, n_found = start + length, n_found + length
        else:
            start += 1
    return runs
