"""The compiled loop in which threads work through a tape.

Each thread starts on its own share of a stage's items, and then helps with the others' shares, so a slow
core delays no one for long. Threads do not wait for each other but for work: one counter holds the number of
finished items, and a stage says how high it has to be. A thread may thus join late, or never.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from refllm.backends.cpu.simd.atomics import atomic_add, atomic_load, atomic_store, call_address, pause
from refllm.jit import inline

# A row of the stage table.
FIRST_CALL, LAST_CALL, ITEMS, WAIT_FOR, STAGE_WORDS = range(5)

# The words that threads share. The three that change during a job each have cache lines to themselves.
STAGES, N_STAGES, CALLS, CLAIMS, THREADS, YIELD, QUIT = range(7)
JOB, FINISHED, WORKERS, CONTROL_WORDS = 16, 32, 48, 64
CLOSED = 0  # what JOB holds when it is not the number of the running job

SPINS = 2000  # before a waiting thread starts to offer its core to others
IDLE_SPINS = SPINS + 10_000  # a few milliseconds; enough to stay awake from one token to the next
CLAIM_PADDING = 16
LARGEST_BITE = 8  # items claimed at once; a cancelled job waits for them


@intrinsic
def _pointer(typing: Any, address: Any) -> Any:
    kind = numba.types.CPointer(numba.types.int64)
    return kind(address), lambda context, builder, _, values: builder.inttoptr(
        values[0], context.get_value_type(kind)
    )


@inline
def _relax(control: np.ndarray, spins: int) -> None:
    if spins < SPINS:
        pause()
    else:
        call_address(control[YIELD])


@inline
def _wait_for(control: np.ndarray, job: int, finished: int) -> bool:
    """False if the job was closed first."""
    spins = 0
    while atomic_load(control, JOB) == job:
        if atomic_load(control, FINISHED) >= finished:
            return True
        _relax(control, spins)
        spins += 1
    return False


@inline
def _work(control: np.ndarray, job: int, me: int, first: int, last: int) -> bool:
    n_stages, threads = control[N_STAGES], control[THREADS]
    stages = numba.carray(_pointer(control[STAGES]), (n_stages, STAGE_WORDS))
    claims = numba.carray(_pointer(control[CLAIMS]), (threads, n_stages + CLAIM_PADDING))
    calls = _pointer(control[CALLS])
    for number in range(first, last):
        stage, done = stages[number], 0
        if not _wait_for(control, job, stage[WAIT_FOR]):
            return False
        for turn in range(threads):
            owner = (me + turn) % threads
            # Rounding up gives a lone item to thread 0.
            start, stop = -(-stage[ITEMS] * owner // threads), -(-stage[ITEMS] * (owner + 1) // threads)
            while atomic_load(control, JOB) == job:
                left = stop - start - atomic_load(claims[owner], number)
                if left <= 0:
                    break
                bite = min(1 + left // 8, LARGEST_BITE)  # ever smaller, so that threads finish together
                mine = start + atomic_add(claims[owner], number, bite)
                for item in range(mine, min(mine + bite, stop)):
                    for call in range(stage[FIRST_CALL], stage[LAST_CALL]):
                        call_address(calls[2 * call], calls[2 * call + 1], item, me)
                    done += 1
        if done:
            atomic_add(control, FINISHED, done)
    return True


def lead(control: np.ndarray, job: int, first: int, last: int, total: int) -> bool:
    """Thread 0's part in some stages. The first call opens the job. False if it was closed early."""
    if first == 0:
        atomic_store(control, JOB, job)
    return _work(control, job, 0, first, last) and (
        last < control[N_STAGES] or _wait_for(control, job, total)
    )


def close(control: np.ndarray) -> None:
    """End the job, and wait until no worker looks at its tape."""
    atomic_store(control, JOB, CLOSED)
    spins = 0
    while atomic_load(control, WORKERS):
        _relax(control, spins)
        spins += 1


def follow(control: np.ndarray, me: int) -> None:
    """Join each job that opens, until none has for a while."""
    last_job, spins = CLOSED, 0
    while spins < IDLE_SPINS and not atomic_load(control, QUIT):
        job = atomic_load(control, JOB)
        if job != CLOSED and job != last_job:
            atomic_add(control, WORKERS, 1)
            if atomic_load(control, JOB) == job:  # or else `close` may have missed us
                _work(control, job, me, 0, control[N_STAGES])
            atomic_add(control, WORKERS, -1)
            last_job, spins = job, 0
        _relax(control, spins)
        spins += 1
