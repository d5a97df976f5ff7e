"""Who owns which page of the cache. Integers only: the pages' contents belong to the backend."""

import heapq
from dataclasses import dataclass, field

from refllm.backends.batch import pages_for
from refllm.errors import ContextOverflowError


@dataclass(eq=False)
class History:
    """The tokens of one sequence that are in the cache, and the pages that hold them."""

    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    # From this token on, the cache only approximates what a fresh run would compute: keys were moved.
    moved_from: int | None = None

    @property
    def n_exact(self) -> int:
        return len(self.tokens) if self.moved_from is None else self.moved_from


class PagePool:
    """Hands out the lowest free page first, so the cache takes only as much memory as was ever in use.

    Sequences that start alike may share pages. A shared page is read-only: see `replace`.
    """

    def __init__(self, n_pages: int) -> None:
        self.n_pages = n_pages
        self._returned: list[int] = []
        self._n_owners: list[int] = []  # of each page that was ever used

    @property
    def n_free(self) -> int:
        return self.n_pages - len(self._n_owners) + len(self._returned)

    def is_shared(self, page: int) -> bool:
        return self._n_owners[page] > 1

    def grow(self, history: History, n_tokens: int) -> None:
        """Give the sequence room for `n_tokens` in all."""
        missing = pages_for(n_tokens) - len(history.pages)
        if missing > self.n_free:
            raise ContextOverflowError(f"the cache has {self.n_free} free pages, and {missing} are needed")
        for _ in range(missing):
            history.pages.append(self._take())

    def truncate(self, history: History, n_tokens: int) -> None:
        """Forget all but the first `n_tokens`."""
        del history.tokens[n_tokens:]
        if history.n_exact >= len(history.tokens):
            history.moved_from = None
        while len(history.pages) > pages_for(len(history.tokens)):
            self._release(history.pages.pop())

    def share(self, source: History, n_tokens: int) -> History:
        """A new sequence whose first `n_tokens` are in the same pages as the source's."""
        assert n_tokens <= source.n_exact
        pages = source.pages[: pages_for(n_tokens)]
        for page in pages:
            self._n_owners[page] += 1
        return History(source.tokens[:n_tokens], pages)

    def replace(self, history: History, index: int) -> None:
        """Swap one of the sequence's pages for a free one. The caller copies the contents."""
        old, history.pages[index] = history.pages[index], self._take()
        self._release(old)

    def _take(self) -> int:
        assert self.n_free
        if not self._returned:
            self._n_owners.append(1)
            return len(self._n_owners) - 1
        page = heapq.heappop(self._returned)
        self._n_owners[page] = 1
        return page

    def _release(self, page: int) -> None:
        self._n_owners[page] -= 1
        if not self._n_owners[page]:
            heapq.heappush(self._returned, page)
