"""The steps from logits to a token, each a small function from candidates to candidates.

`sampler.py` chains them. Counterpart: llama.cpp's `llama-sampler.cpp`.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

from refllm.engine.vocabulary import TokenBytes


class Candidates(NamedTuple):
    """The tokens still in the running. No function here changes the arrays that it is given."""

    ids: np.ndarray
    logits: np.ndarray

    def take(self, which: np.ndarray | slice) -> "Candidates":
        return Candidates(self.ids[which], self.logits[which])

    def best_first(self) -> "Candidates":
        return self.take((-self.logits).argsort(kind="stable"))

    def probabilities(self) -> np.ndarray:
        weights = np.exp(self.logits - self.logits.max(), dtype=np.float64)
        return weights / weights.sum()

    def find(self, tokens: Sequence[int]) -> np.ndarray:
        """The indices at which these tokens are, if they are still here."""
        wanted = np.array(tokens, np.int64)
        if len(wanted) and wanted.max() < len(self.ids) and (self.ids[wanted] == wanted).all():
            return wanted  # nothing has been cut or sorted yet, so there is no need to search
        return np.flatnonzero(np.isin(self.ids, wanted))


def add_bias(c: Candidates, bias: Mapping[int, float]) -> Candidates:
    logits, at = c.logits.copy(), c.find(list(bias))
    logits[at] += [bias[token] for token in c.ids[at].tolist()]
    return Candidates(c.ids, logits)


def penalties(
    c: Candidates, recent: Sequence[int], repeat: float, frequency: float, presence: float
) -> Candidates:
    """Make tokens that were used lately less likely."""
    counts = Counter(recent)
    logits, at = c.logits.copy(), c.find(list(counts))
    seen, times = logits[at], np.array([counts[token] for token in c.ids[at].tolist()])
    # Dividing a negative logit would make the token more likely.
    logits[at] = np.where(seen > 0, seen / repeat, seen * repeat) - times * frequency - presence
    return Candidates(c.ids, logits)


def top_n_sigma(c: Candidates, n: float) -> Candidates:
    """Keep the logits that are within n standard deviations of the best."""
    return c.take(c.logits >= c.logits.max() - n * c.logits[c.logits > -np.inf].std(dtype=np.float64))


def top_k(c: Candidates, k: int) -> Candidates:
    """Keep the k best."""
    if (n := len(c.ids)) > k + 64:
        # Lay the logits out as a table. At least k reach the kth best of the columns' maxima, and few more.
        n_rows = min(64, n // (8 * k)) or 1
        maxima = c.logits[: n - n % n_rows].reshape(n_rows, -1).max(0)
        maxima.partition(-k)
        c = c.take((c.logits >= maxima[-k]).nonzero()[0])
    return c.take((-c.logits).argsort(kind="stable")[:k])


def tail_free(c: Candidates, z: float, min_keep: int = 1) -> Candidates:
    """Cut where the curve of sorted probabilities has done a share z of all its bending."""
    c = c.best_first()
    bends = np.abs(np.diff(c.probabilities(), 2))
    if not bends.any():
        return c
    return c.take(slice(max(min_keep, np.searchsorted(np.cumsum(bends / bends.sum()), z, "right"))))


def typical(c: Candidates, p: float, min_keep: int = 1) -> Candidates:
    """Keep the tokens whose surprise is nearest to the expected surprise, up to a total probability p."""
    probabilities = c.probabilities()
    surprise = _surprise(probabilities)
    order = np.argsort(np.abs(surprise - probabilities @ surprise), kind="stable")
    return c.take(order[: max(min_keep, np.searchsorted(np.cumsum(probabilities[order]), p, "right") + 1)])


def top_p(c: Candidates, p: float, min_keep: int = 1) -> Candidates:
    """Keep the fewest tokens whose probabilities add up to p."""
    probabilities = c.probabilities()
    # Those below this bound add up to less than 1 - p, so they need no sorting.
    ranked = np.sort(probabilities[probabilities >= (1 - p) / len(probabilities)])[::-1]
    return top_k(c, max(min_keep, int(ranked.cumsum().searchsorted(p)) + 1))


def min_p(c: Candidates, p: float, min_keep: int = 1) -> Candidates:
    """Keep the tokens that are at least p times as likely as the best."""
    kept = c.take(c.logits >= c.logits.max() + math.log(p))
    return kept if len(kept.ids) >= min_keep else top_k(c, min_keep)


def exclude_top_choices(c: Candidates, threshold: float, min_keep: int = 1) -> Candidates:
    """XTC: of the tokens whose probability reaches the threshold, keep only the least likely."""
    c = c.best_first()
    n_dropped = np.count_nonzero(c.probabilities() >= threshold) - 1
    return c.take(slice(n_dropped, None)) if 0 < n_dropped <= len(c.ids) - min_keep else c


def temperature(c: Candidates, t: float) -> Candidates:
    """Below 1 favours the likely tokens, and 0 leaves only the best."""
    if t <= 0:
        return c.take(np.array([c.logits.argmax()]))
    return Candidates(c.ids, (c.logits - c.logits.max()) / np.float64(t))


def dynamic_temperature(c: Candidates, t: float, spread: float, exponent: float) -> Candidates:
    """A temperature from t - spread when the model is sure, to t + spread when it has no idea."""
    if len(c.ids) < 2:
        return c
    probabilities = c.probabilities()
    doubt = min(1.0, abs(probabilities @ _surprise(probabilities)) / math.log(len(c.ids)))
    low = max(0.0, t - spread)
    return temperature(c, low + (t + spread - low) * doubt**exponent)


def mirostat_1(c: Candidates, mu: float, n_vocab: int) -> Candidates:
    """Fit Zipf's law to the 100 best, and keep as many tokens as should give a surprise of mu bits."""
    logits = top_k(c, 100).logits.astype(np.float64)
    drops = -np.diff(logits[logits > -np.inf])
    steps = np.diff(np.log(np.arange(1, len(drops) + 2)))
    zipf = (steps @ drops) / (steps @ steps)
    k = ((zipf - 1) * np.exp2(mu) / (1 - n_vocab ** (1 - zipf))) ** (1 / zipf)
    return top_k(c, int(min(k, n_vocab)) if k >= 1 else 1)


def mirostat_2(c: Candidates, mu: float) -> Candidates:
    """Keep the tokens whose surprise is at most mu bits."""
    return top_k(c, max(1, int(np.count_nonzero(c.probabilities() >= np.exp2(-mu)))))


def infill(c: Candidates, vocabulary: TokenBytes) -> Candidates:
    """For code completion: go on only with a token that the model is sure of, and otherwise end."""
    c = c.best_first()
    p, ends = c.probabilities(), np.isin(c.ids, list(vocabulary.ends))
    if 3 * len(p) * p[ends].sum() > p[~ends].sum():
        return c.take(ends)
    # Tokens that start alike are one choice, and the likelier gets the other's share. The tail is too light
    # to matter, and pairs are many.
    texts = [
        b"" if token in vocabulary.control else vocabulary.piece(token) for token in c.ids[:128].tolist()
    ]
    for short, long in permutations(range(len(texts)), 2):
        if texts[short] and texts[long].startswith(texts[short]) and p[short] and p[long]:
            winner, loser = (long, short) if p[long] > p[short] else (short, long)
            p[winner], p[loser] = p[winner] + p[loser], 0
    sure = (p >= 0.2) & ~ends
    if not sure.any():
        return Candidates(np.array([min(vocabulary.ends)]), np.zeros(1, np.float32))
    return c.take(ends | (sure & (p / p[sure | ends].sum() >= 1 / (sure.sum() + 1))))


def draw(probabilities: np.ndarray, uniform: float) -> int:
    """The index on whose stretch of [0, 1) the random number falls."""
    ends = probabilities.cumsum()
    return int(ends.searchsorted(uniform * ends[-1], "right"))


def _surprise(probabilities: np.ndarray) -> np.ndarray:
    return -np.log(np.maximum(probabilities, 1e-300))
