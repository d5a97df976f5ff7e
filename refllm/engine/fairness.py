"""Fair queueing: one request must not starve the others of the engine's thread, or of room in the batch.

Sampling runs between forward passes while every job waits, and a request decides what it costs: a grammar or
a long sampler chain can take many times as long as the pass. So sampling time is a debt, which the passes'
time repays, and a job deep in debt sits out steps. This is deficit round robin. Beside such jobs, sampling
takes about a fifth of the engine's time. A job's tokens do not depend on which steps it takes part in.
"""

from collections import Counter
from collections.abc import Iterable

from refllm.engine.job import Job

SAMPLING_SHARE = 0.25  # seconds of sampling that a second of forward passes pays for
MAX_DEBT_S = 0.1  # so that one slow token, or a difference between ordinary samplers, costs no step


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
