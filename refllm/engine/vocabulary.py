"""All that the engine knows of text: each token's bytes, which grammars and DRY need."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True, eq=False)
class TokenBytes:
    n_vocab: int
    piece: Callable[[int], bytes]  # a control token's piece is its name
    encode: Callable[[bytes], list[int]]
    control: Collection[int] = ()  # control tokens: a grammar never matches them as text
    ends: Collection[int] = ()  # end-of-generation (EOG) tokens
    suppressed: Collection[int] = ()  # these are never sampled

    @cached_property
    def pieces(self) -> list[bytes]:
        """Built on first use, since plain sampling never needs it."""
        return [self.piece(token) for token in range(self.n_vocab)]
