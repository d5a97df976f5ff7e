"""The compiled code in which threads run an `Executable`, one parallel loop after another.

Work stealing: each thread starts on its own range of the items of each loop in a phase, and then takes items
from the others' ranges, so a slow core delays no one for long. One counter holds the number of finished
items, and whoever finishes a phase's last item releases the next phase. So threads wait for work to be done,
and never for each other: a thread may join late, or never.
"""

from typing import Any

import numpy as np

from refllm.backends.cpu.calls import words_at
from refllm.backends.cpu.simd.atomics import atomic_add, atomic_load, atomic_store, call_address, pause
from refllm.jit import inline

# A row of the table of parallel loops. The last three count all items before the loop, before its phase, and
# before the next phase.
FIRST_CALL, LAST_CALL, ITEMS, ITEMS_BEFORE, WAIT_FOR, PHASE_END, LOOP_WORDS = range(7)

# The words that threads share. The four that change during a dispatch each have cache lines to themselves.
LOOPS, N_LOOPS, CALLS, CLAIMS, THREADS, YIELD, QUIT = range(7)
DISPATCH = 16
FINISHED = 32
RELEASED = 48  # FINISHED as of the last phase's end. Waiting threads read this, and leave that to the workers
WORKERS = 64
CONTROL_WORDS = 80
CLOSED = 0  # what DISPATCH holds when it is not the number of the running dispatch
ZERO: Any = np.int64(0)  # as an argument, a literal 0 would have `_work` compiled a second time

SPINS = 2000  # before a waiting thread starts to offer its core to others
IDLE_SPINS = SPINS + 10_000  # a few milliseconds; enough to stay awake from one token to the next
CLAIM_PADDING = 16  # words between the threads' counters of claimed items, against false sharing
MAX_CHUNK = 8  # items claimed at once; a cancelled dispatch waits for them
THREADS_PER_ITEM = 4  # more would only queue at the counter of claims


@inline
def _relax(control: np.ndarray, spins: int) -> None:
    if spins < SPINS:
        pause()
    else:
        call_address(control[YIELD])


@inline
def _wait_for(control: np.ndarray, dispatch: int, finished: int) -> bool:
    """False if the dispatch was closed first."""
    spins = 0
    while atomic_load(control, DISPATCH) == dispatch:
        if atomic_load(control, RELEASED) >= finished:
            return True
        _relax(control, spins)
        spins += 1
    return False


@inline
def _run_range(
    control: np.ndarray, dispatch: int, thread: int, loop: np.ndarray, number: int, place: int
) -> int:
    """Claim and run what is left of the `place`th range of a loop's items. Returns how many that was."""
    threads = control[THREADS]
    calls = words_at(control[CALLS], loop[LAST_CALL], 2)
    all_claims = words_at(control[CLAIMS], threads, control[N_LOOPS] + CLAIM_PADDING)
    claims = all_claims[(place + _first_owner(loop)) % threads]
    length, longer = divmod(loop[ITEMS], threads)
    start = place * length + min(place, longer)
    stop = start + length + (place < longer)
    done = 0
    while start < stop and atomic_load(control, DISPATCH) == dispatch:
        left = stop - start - atomic_load(claims, number)
        if left <= 0:
            break
        chunk = min(1 + left // 8, MAX_CHUNK)  # ever smaller, so that threads finish together
        mine = start + atomic_add(claims, number, chunk)
        for item in range(mine, min(mine + chunk, stop)):
            for call in range(loop[FIRST_CALL], loop[LAST_CALL]):
                call_address(calls[call, 0], calls[call, 1], item, thread)
            done += 1
    return done


@inline
def _first_owner(loop: np.ndarray) -> int:
    """Modulo the threads. A phase's loops take turns, so that small ones go to different threads."""
    return loop[ITEMS_BEFORE] - loop[WAIT_FOR]


@inline
def _report(control: np.ndarray, done: int, phase_end: int) -> None:
    if done and atomic_add(control, FINISHED, done) + done == phase_end:
        atomic_store(control, RELEASED, phase_end)


@inline
def _work(control: np.ndarray, dispatch: int, thread: int, first: int, last: int) -> bool:
    threads = control[THREADS]
    loops = words_at(control[LOOPS], control[N_LOOPS], LOOP_WORDS)
    while first < last:
        phase_end = loops[first, PHASE_END]
        stop = first + 1
        while stop < last and loops[stop, PHASE_END] == phase_end:
            stop += 1
        if not _wait_for(control, dispatch, loops[first, WAIT_FOR]):
            return False

        # Report before stealing, or every phase would last until all threads had read all others' claims.
        done = 0
        for number in range(first, stop):
            place = (thread - _first_owner(loops[number])) % threads
            done += _run_range(control, dispatch, thread, loops[number], number, place)
        _report(control, done, phase_end)

        for number in range(first, stop):
            loop = loops[number]
            place = (thread - _first_owner(loop)) % threads
            if thread and place >= THREADS_PER_ITEM * loop[ITEMS]:  # the caller may be the only one awake
                continue
            n_ranges = min(loop[ITEMS], threads)
            for victim in range(place + 1, place + 1 + n_ranges):
                if atomic_load(control, RELEASED) >= phase_end:
                    break
                _report(
                    control, _run_range(control, dispatch, thread, loop, number, victim % n_ranges), phase_end
                )
        first = stop
    return True


def run_as_caller(control: np.ndarray, dispatch: int, first: int, last: int, total: int) -> bool:
    """Thread 0's part in some loops. The first call opens the dispatch. False if it was closed early."""
    if first == 0:
        atomic_store(control, DISPATCH, dispatch)
    return _work(control, dispatch, ZERO, first, last) and (
        last < control[N_LOOPS] or _wait_for(control, dispatch, total)
    )


def close(control: np.ndarray) -> None:
    """End the dispatch, and wait until no worker reads its tables."""
    atomic_store(control, DISPATCH, CLOSED)
    spins = 0
    while atomic_load(control, WORKERS):
        _relax(control, spins)
        spins += 1


def run_as_worker(control: np.ndarray, thread: int) -> None:
    """Join each dispatch that opens, until none has for a while."""
    last_dispatch = CLOSED
    spins = 0
    while spins < IDLE_SPINS and not atomic_load(control, QUIT):
        dispatch = atomic_load(control, DISPATCH)
        if dispatch != CLOSED and dispatch != last_dispatch:
            atomic_add(control, WORKERS, 1)
            if atomic_load(control, DISPATCH) == dispatch:  # again, as `close` may have missed us
                _work(control, dispatch, thread, ZERO, control[N_LOOPS])
            atomic_add(control, WORKERS, -1)
            last_dispatch = dispatch
            spins = 0
        _relax(control, spins)
        spins += 1
