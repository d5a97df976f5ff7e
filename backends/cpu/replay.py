"""The compiled code in which threads run an `Executable`, one parallel loop after another.

Work stealing: each thread starts on its own range of a loop's items, and then takes items from the others'
ranges, so a slow core delays no one for long. There is no barrier. One counter holds the number of finished
items, and each loop says how high it must be before the loop starts. A thread may thus join late, or never.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from refllm.backends.cpu.calls import ceil_div
from refllm.backends.cpu.simd.atomics import atomic_add, atomic_load, atomic_store, call_address, pause
from refllm.jit import inline

# A row of the table of parallel loops.
FIRST_CALL, LAST_CALL, ITEMS, WAIT_FOR, LOOP_WORDS = range(5)

# The words that threads share. The three that change during a dispatch each have cache lines to themselves.
LOOPS, N_LOOPS, CALLS, CLAIMS, THREADS, YIELD, QUIT = range(7)
DISPATCH = 16
FINISHED = 32
WORKERS = 48
CONTROL_WORDS = 64
CLOSED = 0  # what DISPATCH holds when it is not the number of the running dispatch
ZERO: Any = np.int64(0)  # as an argument, a literal 0 would have `_work` compiled a second time

SPINS = 2000  # before a waiting thread starts to offer its core to others
IDLE_SPINS = SPINS + 10_000  # a few milliseconds; enough to stay awake from one token to the next
CLAIM_PADDING = 16  # words between the threads' counters of claimed items, against false sharing
MAX_CHUNK = 8  # items claimed at once; a cancelled dispatch waits for them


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
def _wait_for(control: np.ndarray, dispatch: int, finished: int) -> bool:
    """False if the dispatch was closed first."""
    spins = 0
    while atomic_load(control, DISPATCH) == dispatch:
        if atomic_load(control, FINISHED) >= finished:
            return True
        _relax(control, spins)
        spins += 1
    return False


@inline
def _work(control: np.ndarray, dispatch: int, thread: int, first: int, last: int) -> bool:
    n_loops, threads = control[N_LOOPS], control[THREADS]
    loops = numba.carray(_pointer(control[LOOPS]), (n_loops, LOOP_WORDS))
    claims = numba.carray(_pointer(control[CLAIMS]), (threads, n_loops + CLAIM_PADDING))
    calls = _pointer(control[CALLS])
    for number in range(first, last):
        loop = loops[number]
        done = 0
        if not _wait_for(control, dispatch, loop[WAIT_FOR]):
            return False
        for distance in range(threads):
            owner = (thread + distance) % threads
            # Rounding up gives a lone item to thread 0.
            start = ceil_div(loop[ITEMS] * owner, threads)
            stop = ceil_div(loop[ITEMS] * (owner + 1), threads)
            while atomic_load(control, DISPATCH) == dispatch:
                left = stop - start - atomic_load(claims[owner], number)
                if left <= 0:
                    break
                chunk = min(1 + left // 8, MAX_CHUNK)  # ever smaller, so that threads finish together
                mine = start + atomic_add(claims[owner], number, chunk)
                for item in range(mine, min(mine + chunk, stop)):
                    for call in range(loop[FIRST_CALL], loop[LAST_CALL]):
                        call_address(calls[2 * call], calls[2 * call + 1], item, thread)
                    done += 1
        if done:
            atomic_add(control, FINISHED, done)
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
