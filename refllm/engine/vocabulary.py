"""All that the engine knows of text: each token's bytes, which grammars and DRY need."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

from refllm.errors import InvalidInputError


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

    @cached_property
    def byte_tokens(self) -> dict[int, int]:
        """By byte, a token that is nothing else."""
        return {
            piece[0]: t for t, piece in enumerate(self.pieces) if len(piece) == 1 and t not in self.control
        }

    def token_id(self, name: str) -> int:
        try:
            return self._ids[name.encode()]
        except (KeyError, UnicodeError):
            raise InvalidInputError(f"{name:.80} is not a token of this model") from None

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {piece: token for token, piece in reversed(list(enumerate(self.pieces)))}
