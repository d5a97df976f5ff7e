"""One request's chain of samplers, with its random numbers and its grammar. Counterpart: `common_sampler`."""

import math
import random
from collections.abc import Callable, Sequence
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np

from refllm.backends.gpu_program import DeviceRow, Row, whole
from refllm.engine import samplers
from refllm.engine.dry import Breakers, dry_bias, find_breakers
from refllm.engine.grammar import Grammar, matcher_for
from refllm.engine.samplers import Candidates
from refllm.engine.sampling import Sampling
from refllm.engine.shortlist import Shortlist
from refllm.engine.vocabulary import TokenBytes
from refllm.errors import InvalidInputError

LogitsProcessor = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (tokens so far, logits [V]) -> logits [V]

RANDOM_SEEDS = (None, -1, 2**32 - 1)
_TRUNCATIONS = {"top_n_sigma", "top_k", "tfs_z", "typ_p", "top_p", "min_p", "xtc"}
_last_breakers: WeakKeyDictionary[TokenBytes, tuple[tuple[str, ...], Breakers]] = WeakKeyDictionary()


def resolve_seed(seed: int | None) -> int:
    """The seed itself, or a random one if it asks for that."""
    return random.SystemRandom().randrange(2**32 - 1) if seed in RANDOM_SEEDS else int(seed or 0)


class Sampler:
    def __init__(
        self,
        settings: Sampling,
        vocabulary: TokenBytes,
        grammar: Grammar | None = None,
        processors: Sequence[LogitsProcessor] = (),
    ) -> None:
        self.settings = settings
        self.n_vocab = vocabulary.n_vocab
        self.processors = processors
        self._vocabulary = vocabulary
        self.seed = resolve_seed(settings.seed)
        self._random = random.Random(self.seed % 2**64)
        self.matcher = None if grammar is None else matcher_for(grammar, vocabulary)
        self._n_sampled = 0
        self._mu = 2.0 * settings.mirostat_tau  # the surprisal that mirostat allows, in bits
        self._adapts = (
            "adaptive_p" in settings.samplers and settings.adaptive_target >= 0 and not settings.mirostat
        )
        self._mean_probability = settings.adaptive_target  # adaptive-p's moving average over chosen tokens
        self._bias = dict(settings.logit_bias)
        if self._bias and max(self._bias) >= self.n_vocab:
            raise InvalidInputError(
                f"logit_bias names token {max(self._bias)}; the last is {self.n_vocab - 1}"
            )
        self._bias.update(dict.fromkeys(vocabulary.suppressed, -math.inf))
        if settings.ignore_eos:
            self._bias.update(dict.fromkeys(vocabulary.ends, -math.inf))
        self._breakers = _breakers(settings, vocabulary) if settings.dry_multiplier else {}
        # Mirostat truncates by itself, and greedy decoding is unchanged by truncation that keeps the best.
        greedy = settings.temperature <= 0 and settings.dynatemp_range <= 0
        keeps_best = (
            settings.typical_p >= 1 and settings.xtc_probability <= 0 and "infill" not in settings.samplers
        )
        skip_truncation = settings.mirostat or (
            greedy and keeps_best and "temperature" in settings.samplers[-1:]
        )
        self._stages = [
            name
            for name in settings.samplers
            if self._is_on(name) and not (skip_truncation and name in _TRUNCATIONS)
        ]
        self._shortlist = Shortlist.plan(settings, self._stages, self._bias, greedy)

    @property
    def n_candidates(self) -> int:
        """How many of the largest logits nearly always decide a token. 0 if it takes all of them."""
        return 0 if self.processors else self._shortlist.size

    def sample(self, logits: Row, tokens: list[int]) -> int:
        """Choose the token that follows `tokens`, given the model's logits [V], and remember the choice."""
        everything = None
        c = self._narrow_candidates(logits, tokens) if isinstance(logits, DeviceRow) else None
        if c is None:
            everything = self._processed(logits, tokens)
            c = self.narrow(everything, tokens)
        token, probability = self._draw(c)
        if self.matcher is not None:
            # As in llama.cpp, the costly mask of all tokens is made only if the first choice is rejected.
            if not self.matcher.allows(token):
                allowed = (everything or self._processed(logits, tokens)).take(self.matcher.allowed())
                token, probability = self._draw_among(allowed, tokens)
            self.matcher.accept(token)
        if self._adapts:
            self._mean_probability += (1 - self.settings.adaptive_decay) * (
                probability - self._mean_probability
            )
        elif self.settings.mirostat:
            self._mu -= self.settings.mirostat_eta * (-math.log2(probability) - self.settings.mirostat_tau)
        self._n_sampled += 1
        return token

    def narrow(self, c: Candidates, tokens: list[int], without: str = "") -> Candidates:
        """Apply the sampler chain. The token is drawn from the candidates that it returns."""
        with np.errstate(all="ignore"):  # a banned token's logit is -inf, and extreme settings make more
            if self._bias:
                c = samplers.add_bias(c, self._bias)
            # Testing one logit first avoids a pass over all of them in the usual case.
            if not len(c.ids) or c.logits[-1] == -np.inf == c.logits.max():
                raise InvalidInputError("no token is left: the grammar, biases and processors rule out all")
            return self._chain([name for name in self._stages if name != without], c, tokens)

    def adapted(self, c: Candidates) -> Candidates:
        """Adaptive-p, which always comes last. It aims as far past its target as recent tokens fell short."""
        target = 2 * self.settings.adaptive_target - self._mean_probability
        return samplers.adaptive_p(c, min(max(target, 0.0), 1.0))

    def _processed(self, row: Row, tokens: list[int]) -> Candidates:
        """Every token, with its logit after the logits processors."""
        logits = whole(row)
        for processor in self.processors:
            logits = np.asarray(processor(np.array(tokens, np.intc), logits.copy()), np.float32)
            if logits.shape != (self.n_vocab,) or not logits.max() < np.inf:
                raise InvalidInputError(
                    f"a logits processor must return {self.n_vocab} numbers below infinity"
                )
        return Candidates(all_ids(self.n_vocab), logits)

    def _narrow_candidates(self, row: DeviceRow, tokens: list[int]) -> Candidates | None:
        """Just what `narrow` would make of the whole row, or None if its largest logits do not settle that.

        The tokens that stayed on the GPU are at or below the smallest candidate, and can only be lowered.
        So if all that top-k keeps are above it, none of those could have been kept.
        """
        n_lowering, n_kept, _ = self._shortlist
        if not self.n_candidates or len(row.ids) < n_kept:
            return None
        with np.errstate(all="ignore"):
            c = Candidates(row.ids, row.logits)
            if self._bias:
                c = samplers.add_bias(c, self._bias)
            for name in self._stages[:n_lowering]:
                c = self._apply(name, c, tokens)
            c = samplers.top_k(c, n_kept)
            if c.logits[-1] <= row.logits[row.logits.argmin()]:
                return None
            return self._chain(self._stages[n_lowering + 1 :], c, tokens)

    def _chain(self, stages: Sequence[str], c: Candidates, tokens: list[int]) -> Candidates:
        for name in stages:
            c = self._apply(name, c, tokens)
        if self.settings.mirostat == 1:
            return samplers.mirostat_1(c, self._mu, self.n_vocab)
        return samplers.mirostat_2(c, self._mu) if self.settings.mirostat == 2 else c

    def _draw(self, c: Candidates) -> tuple[int, float]:
        uniform = self._random.random()
        if len(c.ids) == 1:
            return int(c.ids[0]), 1.0
        probabilities = c.probabilities()
        weights = self.adapted(c).probabilities() if self._adapts else probabilities
        index = samplers.draw(weights, uniform)
        return int(c.ids[index]), float(probabilities[index])

    def _draw_among(self, allowed: Candidates, tokens: list[int]) -> tuple[int, float]:
        """Infill is the one stage that adds a candidate: an end, which the grammar may not allow yet."""
        token, probability = self._draw(self.narrow(allowed, tokens))
        if token in allowed.ids:
            return token, probability
        return self._draw(self.narrow(allowed, tokens, without="infill"))

    def _apply(self, name: str, c: Candidates, tokens: list[int]) -> Candidates:
        s = self.settings
        min_keep = max(1, s.min_keep)
        match name:
            case "penalties":
                recent = self._recent(tokens, s.repeat_last_n)
                strengths = (s.repeat_penalty, s.frequency_penalty, s.presence_penalty)
                return samplers.penalties(c, recent, *strengths)
            case "dry":
                recent = self._recent(tokens, s.dry_penalty_last_n)
                bias = dry_bias(recent, s.dry_multiplier, s.dry_base, s.dry_allowed_length, self._breakers)
                return samplers.add_bias(c, {token: max(value, -1e30) for token, value in bias.items()})
            case "top_n_sigma":
                return samplers.top_n_sigma(c, s.top_n_sigma)
            case "top_k":
                return samplers.top_k(c, s.top_k)
            case "tfs_z":
                return samplers.tail_free(c, s.tfs_z, min_keep)
            case "typ_p":
                return samplers.typical(c, s.typical_p, min_keep)
            case "top_p":
                return samplers.top_p(c, s.top_p, min_keep)
            case "min_p":
                return samplers.min_p(c, s.min_p, min_keep)
            case "xtc" if self._random.random() < s.xtc_probability:
                return samplers.exclude_top_choices(c, s.xtc_threshold, min_keep)
            case "infill":
                may_end = self._bias.get(min(self._vocabulary.ends)) != -math.inf
                return samplers.infill(c, self._vocabulary, may_end)
            case "temperature" if s.dynatemp_range > 0:
                return samplers.dynamic_temperature(c, s.temperature, s.dynatemp_range, s.dynatemp_exponent)
            case "temperature":
                return samplers.temperature(c, s.temperature)
        return c

    def _is_on(self, name: str) -> bool:
        s = self.settings
        return {
            "penalties": s.repeat_penalty != 1 or s.frequency_penalty != 0 or s.presence_penalty != 0,
            "dry": s.dry_multiplier > 0 and s.dry_base >= 1,
            "top_n_sigma": s.top_n_sigma > 0,
            "top_k": s.top_k > 0,
            "tfs_z": s.tfs_z < 1,
            "typ_p": s.typical_p < 1,
            "top_p": s.top_p < 1,
            "min_p": s.min_p > 0,
            "xtc": s.xtc_probability > 0,
            "infill": bool(self._vocabulary.ends),
            "temperature": True,
            "adaptive_p": False,  # see `adapted`
        }[name]

    def _recent(self, tokens: list[int], last_n: int) -> list[int]:
        n = len(tokens) if last_n < 0 else last_n
        n = n if self.settings.penalize_prompt else min(n, self._n_sampled)
        return tokens[-n:] if n else []


@lru_cache(maxsize=4)
def all_ids(n_vocab: int) -> np.ndarray:
    return np.arange(n_vocab)


def _breakers(settings: Sampling, vocabulary: TokenBytes) -> Breakers:
    """DRY's sequence breakers. Cached, because finding them scans the vocabulary and they rarely change."""
    texts = tuple(settings.dry_sequence_breakers)
    last = _last_breakers.get(vocabulary)
    if last is None or last[0] != texts:
        last = _last_breakers[vocabulary] = (texts, find_breakers(texts, vocabulary))
    return last[1]
