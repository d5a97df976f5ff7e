"""Fair queueing: one request must not starve the others of the engine's thread, or of room in the batch.

A step that prefills takes many times as long as one that only decodes. So while other requests' streams wait,
its time is a debt, and prompts sit out until steps that only decode have repaid it.

Sampling runs between forward passes while every job waits, and a request decides what it costs: a grammar or
a long sampler chain can take many times as long as the pass. That is the job's own debt, which the passes'
time repays, so that sampling takes about a fifth of the engine's time. Both are deficit round robin.
A job's tokens do not depend on which steps it takes part in.
"""

from collections import Counter
from collections.abc import Iterable

from refllm.engine.job import Job

SAMPLING_SHARE = 0.25  # seconds of sampling that a second of forward passes pays for
MAX_DEBT_S = 0.1  # so that a short prompt, one slow token or an ordinary sampler costs no step


class PrefillRation:
    """The streams, which share their steps, get as much time as each request that has a prompt to compute.

    So a stream keeps half its speed beside one request, and a burst of requests is hardly delayed.
    """

    def __init__(self) -> None:
        self._debt_s = 0.0

    @property
    def is_spent(self) -> bool:
        return self._debt_s > MAX_DEBT_S

    def record(self, running: list[Job], seconds: float, prefilled: bool) -> None:
        prompts = {job.group for job in running if job.in_prefill}
        streams = {job.group for job in running if not job.in_prefill}
        if not streams:
            self._debt_s = 0.0
        elif not prefilled:
            self._debt_s = max(0.0, self._debt_s - seconds)
        elif len(prompts | streams) > 1:  # one caller's batch is quickest with no ration
            self._debt_s += seconds / max(1, len(prompts))


def repay(jobs: list[Job], seconds: float) -> None:
    """Share a forward pass's time equally among the jobs. What one does not need goes to the rest."""
    seconds *= SAMPLING_SHARE
    for index, job in enumerate(sorted(jobs, key=lambda job: job.debt_s)):
        paid = min(job.debt_s, seconds / (len(jobs) - index))
        job.debt_s -= paid
        seconds -= paid


def within_share(jobs: list[Job]) -> list[Job]:
    """Those that may take part in the next step. Debt is relative, so a job that is alone always may."""
    least = min((job.debt_s for job in jobs), default=0.0)
    for job in jobs:
        job.debt_s -= least
    return [job for job in jobs if job.debt_s <= MAX_DEBT_S]


def admission_order(waiting: Iterable[Job], running: Iterable[Job]) -> list[Job]:
    """First come, first served, except that requests with many jobs take turns with the others."""
    n_ahead = Counter(job.group for job in running)
    turns = {}
    for job in waiting:
        turns[job] = n_ahead[job.group]
        n_ahead[job.group] += 1
    return sorted(turns, key=turns.__getitem__)
