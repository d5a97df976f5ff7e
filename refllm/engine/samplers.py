"""The samplers (temperature, top-k, top-p and others), each a function from candidates to candidates.

`sampler.py` chains them. Counterpart: llama.cpp's `llama-sampler.cpp`. A GPU waits for the default ones.
Their arrays are so short that NumPy's overhead is the cost: hence `np.add.reduce` for `sum`, and the like.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from itertools import permutations
from typing import NamedTuple

import numpy as np

from refllm.engine.vocabulary import TokenBytes

FEW_CANDIDATES = 512  # up to here, a Python loop is quicker than setting up `np.isin`


class Candidates(NamedTuple):
    """The tokens that can still be sampled. No function here changes the arrays that it is given."""

    ids: np.ndarray
    logits: np.ndarray

    def take(self, which: np.ndarray | slice) -> "Candidates":
        return Candidates(self.ids[which], self.logits[which])

    def best_first(self) -> "Candidates":
        return self.take((-self.logits).argsort(kind="stable"))

    def best_logit(self) -> np.floating:
        return self.logits[self.logits.argmax()]  # for a few candidates, `max` takes five times as long

    def probabilities(self) -> np.ndarray:
        weights = np.exp((self.logits - self.best_logit()).astype(np.float64))
        return weights / np.add.reduce(weights)

    def find(self, tokens: Set[int]) -> np.ndarray:
        """The indices of those of these tokens that are still candidates."""
        if len(self.ids) <= FEW_CANDIDATES:
            return np.array([at for at, token in enumerate(self.ids.tolist()) if token in tokens], np.intp)
        wanted = np.array(list(tokens), np.int64)
        if len(wanted) and wanted.max() < len(self.ids) and (self.ids[wanted] == wanted).all():
            return wanted  # nothing is truncated or sorted yet, so a token's id is its index
        return np.flatnonzero(np.isin(self.ids, wanted))


def add_bias(c: Candidates, bias: Mapping[int, float]) -> Candidates:
    logits = c.logits.copy()
    at = c.find(bias.keys())
    logits[at] += [bias[token] for token in c.ids[at].tolist()]
    return Candidates(c.ids, logits)


def penalties(
    c: Candidates, recent: Sequence[int], repeat: float, frequency: float, presence: float
) -> Candidates:
    """Repetition, frequency and presence penalties: make recently used tokens less likely."""
    logits = c.logits.copy()
    at = c.find(set(recent))
    seen = logits[at]
    seen = np.where(seen > 0, seen / repeat, seen * repeat)  # dividing a negative logit would raise it
    if frequency or presence:
        counts = Counter(recent)
        times = np.array([counts[token] for token in c.ids[at].tolist()])
        seen = seen - times * frequency - presence
    logits[at] = seen
    return Candidates(c.ids, logits)


def top_n_sigma(c: Candidates, n: float) -> Candidates:
    """Keep the logits that are within n standard deviations of the best."""
    return c.take(c.logits >= c.logits.max() - n * c.logits[c.logits > -np.inf].std(dtype=np.float64))


def top_k(c: Candidates, k: int) -> Candidates:
    """Top-k: keep the k likeliest tokens, best first."""
    if (n := len(c.ids)) > k + 128:
        # Avoid sorting the vocabulary. Split the logits into groups and take each group's maximum. At least
        # k logits reach the kth largest maximum, and seldom many more, so only those need sorting.
        group_size = min(64, n // (8 * k)) or 1
        maxima = c.logits[: n - n % group_size].reshape(group_size, -1).max(0)
        maxima.partition(-k)
        c = c.take((c.logits >= maxima[-k]).nonzero()[0])
    return c.take((-c.logits).argsort(kind="stable")[:k])


def tail_free(c: Candidates, z: float, min_keep: int = 1) -> Candidates:
    """Tail-free sampling: cut where the sorted probabilities' second differences reach z of their total."""
    c = c.best_first()
    curvature = np.abs(np.diff(c.probabilities(), 2))
    if not curvature.any():
        return c
    return c.take(slice(max(min_keep, np.searchsorted(np.cumsum(curvature / curvature.sum()), z, "right"))))


def typical(c: Candidates, p: float, min_keep: int = 1) -> Candidates:
    """Typical sampling: keep the tokens whose surprisal is nearest the entropy, up to probability p."""
    probabilities = c.probabilities()
    surprisal = _surprisal(probabilities)
    order = np.argsort(np.abs(surprisal - probabilities @ surprisal), kind="stable")
    return c.take(order[: max(min_keep, np.searchsorted(np.cumsum(probabilities[order]), p, "right") + 1)])


def top_p(c: Candidates, p: float, min_keep: int = 1) -> Candidates:
    """Top-p (nucleus) sampling: keep the fewest tokens whose probabilities add up to p."""
    probabilities = c.probabilities()
    # Those below this bound add up to less than 1 - p, so they need no sorting.
    likely = probabilities[probabilities >= (1 - p) / len(probabilities)]
    likely.sort()
    return top_k(c, max(min_keep, int(np.add.accumulate(likely[::-1]).searchsorted(p)) + 1))


def min_p(c: Candidates, p: float, min_keep: int = 1) -> Candidates:
    """Min-p: keep the tokens that are at least p times as likely as the best."""
    kept = c.take(c.logits >= c.best_logit() + math.log(p))
    return kept if len(kept.ids) >= min_keep else top_k(c, min_keep)


def exclude_top_choices(c: Candidates, threshold: float, min_keep: int = 1) -> Candidates:
    """XTC: of the tokens whose probability reaches the threshold, keep only the least likely."""
    c = c.best_first()
    n_dropped = np.count_nonzero(c.probabilities() >= threshold) - 1
    return c.take(slice(n_dropped, None)) if 0 < n_dropped <= len(c.ids) - min_keep else c


def temperature(c: Candidates, t: float) -> Candidates:
    """Divide the logits by t. Below 1 favours the likely tokens, and 0 is greedy decoding."""
    if t <= 0:
        return c.take(np.array([c.logits.argmax()]))
    return Candidates(c.ids, (c.logits - c.best_logit()).astype(np.float64) / t)


def dynamic_temperature(c: Candidates, t: float, spread: float, exponent: float) -> Candidates:
    """Dynamic temperature: from t - spread at zero entropy to t + spread at the largest possible."""
    if len(c.ids) < 2:
        return c
    probabilities = c.probabilities()
    scaled_entropy = min(1.0, abs(probabilities @ _surprisal(probabilities)) / math.log(len(c.ids)))
    low = max(0.0, t - spread)
    return temperature(c, low + (t + spread - low) * scaled_entropy**exponent)


def adaptive_p(c: Candidates, target: float) -> Candidates:
    """Adaptive-p: score each token by how near its probability is to the target, not by how high it is."""
    distance = np.abs(c.probabilities() - target) / 0.3  # the constants are llama.cpp's
    scores = -10 * distance**2 / (1 + distance)  # quadratic near the target, and linear far from it
    return Candidates(c.ids, np.where(c.logits > -np.inf, scores, -np.inf))


def mirostat_1(c: Candidates, mu: float, n_vocab: int) -> Candidates:
    """Mirostat: fit Zipf's law to the 100 best, and choose top-k's k for a surprisal of mu bits."""
    logits = top_k(c, 100).logits.astype(np.float64)
    drops = -np.diff(logits[logits > -np.inf])
    steps = np.diff(np.log(np.arange(1, len(drops) + 2)))
    zipf = (steps @ drops) / (steps @ steps)
    k = ((zipf - 1) * np.exp2(mu) / (1 - n_vocab ** (1 - zipf))) ** (1 / zipf)
    return top_k(c, int(min(k, n_vocab)) if k >= 1 else 1)


def mirostat_2(c: Candidates, mu: float) -> Candidates:
    """Mirostat 2: keep the tokens whose surprisal is at most mu bits."""
    return top_k(c, max(1, int(np.count_nonzero(c.probabilities() >= np.exp2(-mu)))))


def infill(c: Candidates, vocabulary: TokenBytes, may_end: bool = True) -> Candidates:
    """For fill-in-the-middle: continue only with a confident token, or end. Thresholds are llama.cpp's."""
    c = c.best_first()
    p = c.probabilities()
    ends = np.isin(c.ids, list(vocabulary.ends))
    if 3 * len(p) * p[ends].sum() > p[~ends].sum():
        return c.take(ends)
    # Where one token's text is a prefix of another's, the likelier takes the probability of both. This is
    # quadratic, so only the 128 best are compared.
    best = c.ids[:128].tolist()
    texts = [b"" if token in vocabulary.control else vocabulary.piece(token) for token in best]
    for short, long in permutations(range(len(texts)), 2):
        if texts[short] and texts[long].startswith(texts[short]) and p[short] and p[long]:
            winner, loser = (long, short) if p[long] > p[short] else (short, long)
            p[winner] += p[loser]
            p[loser] = 0
    confident = (p >= 0.2) & ~ends
    if not confident.any():
        return Candidates(np.array([min(vocabulary.ends)]), np.zeros(1, np.float32)) if may_end else c
    return c.take(ends | (confident & (p / p[confident | ends].sum() >= 1 / (confident.sum() + 1))))


def draw(probabilities: np.ndarray, uniform: float) -> int:
    """Inverse transform sampling: the first index whose cumulative probability exceeds `uniform`."""
    cumulative = np.add.accumulate(probabilities)
    return int(cumulative.searchsorted(uniform * cumulative[-1], "right"))


def _surprisal(probabilities: np.ndarray) -> np.ndarray:
    """-log p. Its expectation is the entropy."""
    return -np.log(np.maximum(probabilities, 1e-300))
