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


class PagePool:
    """Hands out the lowest free page first, so the cache takes only as much memory as was ever in use."""

    def __init__(self, n_pages: int) -> None:
        self.n_pages = n_pages
        self._returned: list[int] = []
        self._first_unused = 0

    @property
    def n_free(self) -> int:
        return self.n_pages - self._first_unused + len(self._returned)

    def grow(self, history: History, n_tokens: int) -> None:
        """Give the sequence room for `n_tokens` in all."""
        missing = pages_for(n_tokens) - len(history.pages)
        if missing > self.n_free:
            raise ContextOverflowError(f"the cache has {self.n_free} free pages, and {missing} are needed")
        for _ in range(missing):
            if self._returned:
                history.pages.append(heapq.heappop(self._returned))
            else:
                history.pages.append(self._first_unused)
                self._first_unused += 1

    def truncate(self, history: History, n_tokens: int) -> None:
        """Forget all but the first `n_tokens`."""
        del history.tokens[n_tokens:]
        while len(history.pages) > pages_for(len(history.tokens)):
            heapq.heappush(self._returned, history.pages.pop())
