"""Speculative decoding: guess the next few tokens cheaply, and let the model check them all in one pass.

A pass is limited by reading the weights, so a few more tokens cost little. `Job.advance` samples as it always
does and uses a guess only if it is the very token that was sampled, so guesses change the speed and
nothing else. This file decides how many to ask for. Counterpart: `common_speculative`.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import takewhile

from refllm.backends import PAGE_SIZE
from refllm.engine.capacity import CHECKPOINT_BYTES
from refllm.engine.job import Job
from refllm.engine.prefix_cache import PrefixCache
from refllm.engine.runner import Runner

FIRST_CHANCE = 0.6  # the acceptance rate that is assumed before any guess has been checked
CHANCE_RATE = 0.12  # how far each checked guess moves that estimate
# A step without a draft measures nothing about drafts. Each raises the chance and lowers the costs by this
# much, so that drafting is tried again some time, however bad it once looked.
OPTIMISM = 0.001
COST_RATE = 0.2
MIN_ROLLBACK = 4


class Drafter(ABC):
    """Proposes draft tokens. It runs in the engine's thread, between two passes."""

    max_tokens: int  # in one draft
    min_tokens = 0  # drafts are asked for this long at least, whatever they cost
    cost_per_token = True  # False if a draft takes the same time whatever its length

    def prepare(self, runner: Runner) -> None:  # noqa: B027
        """Called before the first draft, and again whenever the runner's cache starts afresh."""

    @abstractmethod
    def propose(self, wanted: Mapping[Job, int]) -> Mapping[Job, Sequence[int]]:
        """For any of these jobs, up to so many tokens that may follow `job.tokens`."""

    def release(self, job: Job) -> None:  # noqa: B027
        """The job has finished. It may be one that the drafter never saw."""


class Speculation:
    """Asks the drafters in turn, until one has a draft. Costs are in units of a pass over one token."""

    def __init__(self, runner: Runner, drafters: Sequence[Drafter]) -> None:
        self.runner = runner
        self.drafters = drafters
        self.limit = max((drafter.max_tokens for drafter in drafters), default=0)
        for drafter in drafters:
            drafter.prepare(runner)
        if runner.state_bytes and drafters:  # each drafted token leaves a state to go back to
            self.limit = min(self.limit, max(MIN_ROLLBACK, CHECKPOINT_BYTES // runner.state_bytes))
            if runner.n_rollback != self.limit:
                runner.n_rollback = self.limit
                runner.allocate()
        self.unit_s = 0.0
        self.token_cost = 0.1  # of each further token in a pass
        self._draft_cost = dict.fromkeys(drafters, 0.03)
        self._chances: dict[Job, dict[Drafter, float]] = {}
        self._drafted_by: dict[Job, Drafter] = {}

    def draft(self, jobs: Sequence[Job], limit: int, cache: PrefixCache) -> dict[Job, list[int]]:
        """Drafts of up to `limit` tokens for jobs that are about to share a pass."""
        drafts: dict[Job, list[int]] = {}
        for drafter in () if self.runner.hooks else self.drafters:
            wanted = {}
            for job in jobs:
                most = 0 if job in drafts else min(limit, self.limit, drafter.max_tokens, job.room_for_draft)
                if most > 0 and (length := self._length(drafter, job, most, len(jobs))):
                    wanted[job] = length
                    scratch = min(drafter.max_tokens, PAGE_SIZE)  # DSpark works in the job's own pages
                    cache.grow(job.sequence, min(len(job.tokens) + scratch, self.runner.n_ctx))
            if wanted:
                drafts |= self._ask(drafter, wanted)
        return drafts

    def score(self, job: Job, n_drafted: int, n_accepted: int) -> None:
        """Update the acceptance rate. Guesses after the first wrong one do not count."""
        chances = self._chances[job]
        drafter = self._drafted_by[job]
        chance = 1 - (1 - chances[drafter]) * (1 - CHANCE_RATE) ** n_accepted
        chances[drafter] = chance * (1 - CHANCE_RATE) if n_accepted < n_drafted else chance

    def time_step(self, n_tokens: int, seconds: float) -> None:
        """Correct a pass's fixed cost and its cost per token, each by its part in the forecast."""
        cost = 1 + self.token_cost * (n_tokens - 1)
        self.unit_s = self.unit_s or seconds / cost
        correction = _correction(seconds, self.unit_s * cost)
        self.unit_s *= correction ** (1 / cost)
        self.token_cost = min(1.0, max(0.005, self.token_cost * correction ** (1 - 1 / cost)))

    def release(self, job: Job) -> None:
        self._chances.pop(job, None)
        self._drafted_by.pop(job, None)
        for drafter in self.drafters:
            drafter.release(job)

    def _length(self, drafter: Drafter, job: Job, most: int, n_jobs: int) -> int:
        chances = self._chances.setdefault(job, {})
        cost = self._draft_cost[drafter]
        length = best_length(
            chances.setdefault(drafter, FIRST_CHANCE),
            most,
            step_cost=(1 + self.token_cost * (n_jobs - 1)) / n_jobs,
            token_cost=self.token_cost + (cost if drafter.cost_per_token else 0),
            draft_cost=0 if drafter.cost_per_token else cost,
        )
        if not length:
            chances[drafter] = min(1.0, chances[drafter] + OPTIMISM)
            self._draft_cost[drafter] *= 1 - OPTIMISM
            self.token_cost *= 1 - OPTIMISM
        return min(most, max(length, drafter.min_tokens))

    def _ask(self, drafter: Drafter, wanted: dict[Job, int]) -> dict[Job, list[int]]:
        n_vocab = self.runner.model.config.n_vocab
        started = time.perf_counter()
        proposed = drafter.propose(wanted)
        drafts = {}
        if self.unit_s:
            work = sum(wanted.values()) if drafter.cost_per_token else len(wanted)
            forecast = self._draft_cost[drafter] * work * self.unit_s
            self._draft_cost[drafter] *= _correction(time.perf_counter() - started, forecast)
        for job, tokens in proposed.items():
            if draft := list(takewhile(lambda token: 0 <= token < n_vocab, tokens[: wanted[job]])):
                drafts[job] = draft
                self._drafted_by[job] = drafter
        return drafts


def best_length(chance: float, most: int, step_cost: float, token_cost: float, draft_cost: float) -> int:
    """The draft length that yields most tokens for its cost, if each guess is right with this chance."""
    best = 0
    best_rate = 1 / step_cost
    n_tokens = 1.0  # expected from one pass
    for length in range(1, most + 1):
        n_tokens += chance**length
        rate = n_tokens / (step_cost + draft_cost + length * token_cost)
        if rate > best_rate:
            best = length
            best_rate = rate
        elif best or not draft_cost:
            break
    return best


def _correction(seconds: float, forecast: float) -> float:
    """A factor that moves a forecast toward a measurement. One stalled step must not move it far."""
    return min(2.0, max(0.5, seconds / forecast)) ** COST_RATE
