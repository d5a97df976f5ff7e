"""Keep finished sequences in the cache, so that a prompt computes only what no earlier one did.

This is all that the scheduler knows of the cache: `open`, `make_room`, `shift` and `close`. A new sequence
shares the pages of the one that starts most like it, and copies a page before writing to it. Finished
sequences give up their pages, least recently used first. Counterpart: llama-server's slots and prompt cache.
"""

from collections.abc import Sequence

from refllm.backends.batch import PAGE_SIZE, cache_slots, pages_for
from refllm.engine.pages import History
from refllm.engine.runner import Runner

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
        if min_run and self.idle:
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
        self._splice(history, n_common, runs)
        return history

    def best_match(self, tokens: list[int], approximate: bool = False) -> tuple[History, int]:
        """The sequence that holds the longest start of `tokens`, and that length."""
        best, n_best = History(), 0
        for history in (*reversed(self.idle), *self.active):
            n = common_prefix(history.tokens, tokens)
            if not approximate or history in self.active:
                n = min(n, history.n_exact)
            if n > n_best:
                best, n_best = history, n
        return best, n_best

    def make_room(self, history: History, n_tokens: int) -> None:
        """Let the sequence grow to `n_tokens`. Only finished sequences ever have to give way."""
        while self.idle and pages_for(n_tokens) - len(history.pages) > self.pool.n_free:
            self._evict()
        self.pool.grow(history, n_tokens)

    def shift(self, history: History, keep: int, discard: int) -> None:
        """Forget `discard` tokens after the first `keep`, and close the gap."""
        self._splice(history, keep, [(keep + discard, len(history.tokens))])

    def close(self, history: History, keep: bool = True) -> None:
        """The sequence is finished. With `keep`, later ones may use what it computed."""
        self.active.remove(history)
        self.pool.truncate(history, len(history.tokens) if keep else 0)
        for other in list(self.idle):
            if common_prefix(other.tokens, history.tokens) == len(other.tokens) <= history.n_exact:
                self._evict(self.idle.index(other))  # the new one holds all that it does
        if history.tokens:
            self.idle.append(history)
        if len(self.idle) > MAX_IDLE:
            self._evict()

    def clear(self) -> None:
        """Forget every finished sequence."""
        while self.idle:
            self._evict()

    def _evict(self, index: int = 0) -> None:
        self.pool.truncate(self.idle.pop(index), 0)

    def _splice(self, history: History, n_kept: int, runs: Sequence[tuple[int, int]]) -> None:
        """Keep the first `n_kept` tokens and then these runs of later ones, ready to be added to."""
        tokens = history.tokens[:n_kept]
        n_total = n_kept + sum(stop - start for start, stop in runs)
        self.pool.truncate(history, runs[-1][1] if runs else n_kept)
        for index in range(n_kept // PAGE_SIZE, pages_for(n_total)):
            self._make_private(history, index)
        if runs:
            history.moved_from = min(n_kept, history.n_exact)
        for start, stop in runs:
            self.runner.move_back(history, start, stop, start - len(tokens))
            tokens += history.tokens[start:stop]
        history.tokens[:] = tokens
        self.pool.truncate(history, n_total)

    def _make_private(self, history: History, index: int) -> None:
        page = history.pages[index]
        while self.pool.is_shared(page) and not self.pool.n_free:
            self._evict()
        if self.pool.is_shared(page):
            self.pool.replace(history, index)
            used = min(PAGE_SIZE, len(history.tokens) - index * PAGE_SIZE)
            self.runner.copy_slots(cache_slots([page], 0, used), cache_slots([history.pages[index]], 0, used))


def _displaced_runs(
    cached: list[int], wanted: list[int], n_common: int, min_run: int
) -> list[tuple[int, int]]:
    """Runs [start, stop) of `cached` that, joined, continue `wanted` after the start they have in common."""
    runs, start, n_found = [], n_common + 1, n_common
    while start + min_run <= len(cached) and n_found + min_run <= len(wanted):
        if cached[start : start + min_run] == wanted[n_found : n_found + min_run]:
            length = common_prefix(cached[start:], wanted[n_found:])
            runs.append((start, start + length))
            start, n_found = start + length, n_found + length
        else:
            start += 1
    return runs
