"""Two drafters for speculative decoding: prompt lookup by n-grams, and a small draft model."""

import sys
from collections.abc import Mapping, Sequence
from itertools import cycle, islice

import numpy as np

from refllm.engine.job import Job
from refllm.engine.pages import CachedSequence
from refllm.engine.prefix_cache import PrefixCache, common_prefix
from refllm.engine.runner import Chunk, Runner
from refllm.engine.speculation import Drafter


class NgramDrafter(Drafter):
    """What followed the last time that the text ended as it does now. Counterpart: `ngram-simple`.

    The last `shortest` tokens at least must match, and a longer match, up to `longest`, is preferred.
    """

    cost_per_token = False

    def __init__(self, max_tokens: int = 48, shortest: int = 3, longest: int = 48) -> None:
        self.max_tokens = max_tokens
        self.shortest = shortest
        self.longest = max(shortest, longest)
        self._texts: dict[Job, tuple[str, int]] = {}

    def propose(self, wanted: Mapping[Job, int]) -> dict[Job, list[int]]:
        drafts = {}
        for job, length in wanted.items():
            text, n_generated = self._texts.get(job, ("", 0))
            if len(job.tokens) - len(text) != job.timings.n_generated - n_generated:
                text = ""  # the context was shifted
            text += as_text(job.tokens[len(text) :])
            self._texts[job] = text, job.timings.n_generated
            drafts[job] = self.look_up(text, job.tokens, length)
        return drafts

    def look_up(self, text: str, tokens: Sequence[int], length: int) -> list[int]:
        follows = len(tokens)
        size = self.shortest
        while (found := text.rfind(text[-size:], 0, len(text) - 1)) >= 0:
            follows = found + size
            if size == self.longest:
                break
            size = min(2 * size, self.longest)
        repeated = cycle(tokens[follows : follows + length])  # a short loop goes round again
        return list(islice(repeated, length))

    def release(self, job: Job) -> None:
        self._texts.pop(job, None)


def as_text(tokens: Sequence[int]) -> str:
    """A character for each token. `str.rfind` searches thousands in microseconds, with no index."""
    return "".join([chr(token % sys.maxunicode) for token in tokens])


def likely_token(logits: np.ndarray, min_probability: float) -> int | None:
    """The most likely token, if it is likely enough."""
    token = int(logits.argmax())
    likely = not min_probability or 1 / np.exp(logits - logits[token]).sum() >= min_probability
    return token if likely else None


class ModelDrafter(Drafter):
    """The greedy choices of a small model with the same vocabulary. Counterpart: `draft-simple`.

    It has a cache of its own, and catches up with a job only when it is asked for a draft.
    """

    def __init__(self, runner: Runner, max_tokens: int = 8, min_probability: float = 0.0) -> None:
        self.runner = runner
        self.max_tokens = max_tokens
        self.min_probability = min_probability

    def prepare(self, runner: Runner) -> None:
        own = self.runner
        own.n_sequences = runner.n_sequences
        own.n_rollback = self.max_tokens
        own.allocate()
        self.cache = PrefixCache(own)
        self._sequences: dict[Job, CachedSequence] = {}

    def propose(self, wanted: Mapping[Job, int]) -> dict[Job, list[int]]:
        last = self.runner.model.config.n_vocab - 1  # two models may pad a vocabulary differently
        texts = {
            job: self._resume(job) for job in wanted if len(job.tokens) + wanted[job] <= self.runner.n_ctx + 1
        }
        unfinished = list(texts)
        while unfinished:
            chunks = {}
            budget = self.runner.n_batch
            for job in unfinished:
                start = len(self._sequences[job].tokens)
                if tokens := [min(each, last) for each in texts[job][start : start + budget]]:
                    checkpoints = [start] if start >= len(job.tokens) else job.checkpoints
                    n_outputs = int(start + len(tokens) == len(texts[job]))
                    chunks[job] = Chunk(self._sequences[job], tokens, n_outputs, checkpoints)
                    budget -= len(tokens)
            self.cache.make_room(list(chunks.values()))
            rows = self.runner.step(list(chunks.values()))
            for job, logits in zip([job for job in chunks if chunks[job].n_outputs], rows, strict=True):
                if (token := likely_token(logits, self.min_probability)) is not None:
                    texts[job].append(token)
                if token is None or len(texts[job]) == len(job.tokens) + wanted[job]:
                    unfinished.remove(job)
        return {job: text[len(job.tokens) :] for job, text in texts.items()}

    def release(self, job: Job) -> None:
        if sequence := self._sequences.pop(job, None):
            self.cache.close(sequence)

    def _resume(self, job: Job) -> list[int]:
        """Take back the wrong part of the last draft."""
        if job not in self._sequences:
            self._sequences[job] = self.cache.open(job.tokens[:-1])
            self._sequences[job].checkpoints = job.checkpoints
        sequence = self._sequences[job]
        self.cache.rewind(sequence, min(common_prefix(sequence.tokens, job.tokens), len(job.tokens) - 1))
        self.runner.page_manager.drop_states(
            sequence, [n for n in sequence.states if job.n_prompt <= n < len(sequence.tokens)]
        )
        return list(job.tokens)
