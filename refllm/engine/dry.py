"""DRY ("don't repeat yourself"): penalize a token that would make a repeated phrase one token longer.

The penalty grows exponentially with the phrase. A sequence breaker, such as a line end, ends a
phrase. Counterpart: `llama_sampler_dry`.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from refllm import cancellation
from refllm.engine.vocabulary import TokenBytes

MAX_BREAKER_BYTES = 40
MAX_BREAKER_TOKENS = 20

# For each token in which a breaker starts: the tokens that complete it; () if none are needed.
Breakers = Mapping[int, set[tuple[int, ...]]]


def find_breakers(texts: Iterable[str], vocabulary: TokenBytes) -> Breakers:
    breakers: dict[int, set[tuple[int, ...]]] = {}
    for text in filter(None, texts):
        cancellation.check()
        whole = text.encode("utf-8", "replace")[:MAX_BREAKER_BYTES]
        tails = {whole[:n]: vocabulary.encode(whole[n:])[:MAX_BREAKER_TOKENS] for n in range(1, len(whole))}
        for token, piece in enumerate(vocabulary.pieces):
            if whole in piece:
                breakers.setdefault(token, set()).add(())
            elif whole[0] in piece:
                for head in filter(piece.endswith, tails):
                    breakers.setdefault(token, set()).add(tuple(tails[head]))
    return breakers


def dry_bias(
    recent: Sequence[int], multiplier: float, base: float, allowed_length: int, breakers: Breakers
) -> dict[int, float]:
    """What to add to the logit of each token that would continue a repetition."""
    limit = _tokens_since_breaker(recent, breakers)
    longest: dict[int, int] = {}
    for distance, length in enumerate(_self_overlaps(recent[::-1])):
        follower = recent[-distance]  # the token that came next the last time
        length = min(length, limit)
        if distance and length >= allowed_length and () not in breakers.get(follower, ()):
            longest[follower] = max(length, longest.get(follower, 0))
    max_exponent = int(88.72 / math.log(base)) if base > 1 else 0  # e^88.72 is the largest float32
    return {
        token: -multiplier * base ** min(n - allowed_length, max_exponent) for token, n in longest.items()
    }


def _tokens_since_breaker(recent: Sequence[int], breakers: Breakers) -> int:
    for start in reversed(range(len(recent))):
        tails = breakers.get(recent[start], ())
        if found := [tail for tail in tails if tuple(recent[start + 1 : start + 1 + len(tail)]) == tail]:
            return len(recent) - 1 - start - max(map(len, found))
    return len(recent)


def _self_overlaps(tokens: Sequence[int]) -> list[int]:
    """For each i > 0, the length of the common prefix of tokens[i:] and tokens (the Z-algorithm)."""
    overlaps = [0] * len(tokens)
    left = right = 0  # tokens[left:right] is the known match that reaches furthest
    for i in range(1, len(tokens)):
        n = min(overlaps[i - left], right - i) if i < right else 0
        while i + n < len(tokens) and tokens[n] == tokens[i + n]:
            n += 1
        overlaps[i] = n
        if i + n > right:
            left, right = i, i + n
    return overlaps
