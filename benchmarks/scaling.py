"""Count what limits a step on many threads, on any machine: python benchmarks/scaling.py [SHAPE...] [-v]

The forward pass is planned for so many threads, and then run on one, with a clock around each work item.
A model gives the speed-up that this allows: each item goes to the thread that is free first, and all wait at
the end of a phase. It knows nothing of memory bandwidth, which usually limits decode sooner.
Only a few layers are run, with random Q4_0 weights, and they stand for the rest. Needs Linux or macOS.
"""

import argparse
import ctypes
import heapq
import time
from collections import defaultdict
from dataclasses import dataclass, replace

import numba
import numpy as np
from depth import invent

from refllm.backends import open_backend
from refllm.backends.cpu.replay import FIRST_CALL, ITEMS, LAST_CALL, WAIT_FOR
from refllm.backends.cpu.simd.atomics import call_address
from refllm.engine.placement import load_stages
from refllm.engine.runner import Runner
from refllm.files import open_model
from refllm.machine import cache_dir
from refllm.tools.bench.workload import Sequences, Workload
from refllm.tools.synthetic import named_shape, write_random_model

LAYERS_RUN = {"smollm2-135m": 30, "llama-2-7b": 2, "qwen3.5-35b-a3b": 4}  # any other shape gets 4
LINE_TRANSFER = 50e-9  # assumed: the seconds for a cache line to go from one core to another
CLOCK_GETTIME = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value


@dataclass
class Phase:
    """Loops that run together, after all earlier ones."""

    name: str
    seconds: np.ndarray  # of each item
    repeats: float  # how many of the whole model's phases it stands for

    def duration(self, threads: int) -> float:
        busy_until = [0.0] * threads
        for item in self.seconds.tolist():
            heapq.heapreplace(busy_until, busy_until[0] + item)
        return max(busy_until)

    def waiting(self, threads: int) -> float:
        """At worst: threads report their items in turn, and then hear of the end and claim more."""
        return LINE_TRANSFER * (min(len(self.seconds), threads) + 3)


@numba.njit
def time_items(loops, calls, clock_gettime, clock, times):
    """Run a dispatch, and write the time before its first item and after each."""
    call_address(clock_gettime, clock, times.ctypes.data)
    done = 0
    for loop in loops:
        for item in range(loop[ITEMS]):
            for call in range(loop[FIRST_CALL], loop[LAST_CALL]):
                call_address(calls[call, 0], calls[call, 1], item, 0)
            done += 1
            call_address(clock_gettime, clock, times[done].ctypes.data)


def timed_phases(dispatch, n_runs: int, layers_each: float) -> list[Phase]:
    loops = dispatch.loops
    times = np.zeros((n_runs, loops[:, ITEMS].sum() + 1, 2), np.int64)
    for run in times:
        time_items(loops, dispatch.calls, CLOCK_GETTIME, time.CLOCK_MONOTONIC, run)
    seconds = np.diff(times @ [10**9, 1]).min(axis=0) / 1e9  # a run may be interrupted, or repack an expert
    names = np.array([name for name, _ in dispatch.executable.labels])
    head = next(start for start, name in zip(loops[:, WAIT_FOR], names, strict=True) if "select" in name)
    starts = np.unique(loops[loops[:, ITEMS] > 0, WAIT_FOR])
    return [
        Phase(", ".join(names[loops[:, WAIT_FOR] == start]), own, layers_each if 0 < start < head else 1)
        for start, own in zip(starts, np.split(seconds, starts[1:]), strict=True)
    ]


def python_seconds(sequences: Sequences, pool) -> float:
    """The CPU time of a decode step outside the kernels, with no sampling."""
    run = pool.run
    outside = []

    def run_off_the_clock(*arguments, **options):
        outside[-1] += time.thread_time()
        run(*arguments, **options)
        outside[-1] -= time.thread_time()

    pool.run = run_off_the_clock
    for _ in range(9):
        outside.append(-time.thread_time())
        sequences.generate(1)
        outside[-1] += time.thread_time()
    return np.median(outside)


def measure(name: str, threads: int, depth: int, n_prompt: int) -> tuple[list[Phase], float]:
    """The phases of one step, and the seconds of Python around it."""
    shape = named_shape(name)
    n_layers = min(LAYERS_RUN.get(name, 4), shape.n_layers)
    path = cache_dir("bench") / f"{name}-{n_layers}-layers-Q4_0.gguf"
    if not path.exists():
        write_random_model(path, replace(shape, n_layers=n_layers), "Q4_0")
    with open_backend("cpu", 1) as backend:
        backend.threads = threads  # ops plan for this many, and the pool keeps its one
        backend.batch_invariant = False  # so that the last layer, which stands for many, skips no rows
        stages = load_stages(open_model(path), [(backend, range(n_layers))])
        with Runner(stages[0].model, n_ctx=depth + n_prompt + 64, stages=stages) as runner:
            sequences = Sequences(runner, Workload())
            invent(sequences, depth)
            sequences.generate(1)
            python = python_seconds(sequences, backend.pool)
            phases = []
            backend.pool.run = lambda dispatch, **_: phases.extend(
                timed_phases(dispatch, 3 if n_prompt else 7, shape.n_layers / n_layers)
            )
            sequences.read_prompts(n_prompt or 1)
    return phases, python


def summary(phases: list[Phase], python: float, threads: int) -> list[str]:
    work = sum(phase.repeats * phase.seconds.sum() for phase in phases)
    lone = [phase for phase in phases if len(phase.seconds) == 1]
    serial = sum(phase.repeats * phase.seconds.sum() for phase in lone)
    running = sum(phase.repeats * phase.duration(threads) for phase in phases)
    waiting = sum(phase.repeats * phase.waiting(threads) for phase in phases)
    parts = work / threads, running - work / threads, waiting, python
    return [
        *(f"{sum(phase.repeats for phase in counted):.0f}" for counted in (phases, lone)),
        f"{serial / work:.2%}",
        *(f"{1e3 * seconds:.2f}" for seconds in parts),
        f"{(work + python) / sum(parts):.1f}",
    ]


def print_phases(phases: list[Phase], threads: int) -> None:
    """Each kind, by the time for which it leaves threads idle."""
    kinds = defaultdict(list)
    for phase in phases:
        kinds[phase.name, len(phase.seconds)].append(phase)
    rows = [
        (sum(p.repeats * (p.duration(threads) - p.seconds.sum() / threads) for p in alike), *kind)
        for kind, alike in kinds.items()
    ]
    for idle, name, n_items in sorted(rows, reverse=True):
        print(f"    {1e3 * idle:7.3f} ms idle, {n_items:5} items: {name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=LAYERS_RUN)
    parser.add_argument("-t", "--threads", default="16,64")
    parser.add_argument("-d", "--depth", type=int, default=4096)
    parser.add_argument("-p", "--prompt", type=int, default=0, help="count a batch of up to 512, not decode")
    parser.add_argument("-v", "--verbose", action="store_true", help="list the work items of each phase")
    args = parser.parse_args()
    columns = [
        "Shape",
        "Threads",
        "Phases",
        "Serial phases",
        "Serial work",
        "Work, ms",
        "Idle",
        "Waiting",
        "Python",
        "Speed-up",
    ]
    print(f"| {' | '.join(columns)} |\n| --- |{' ---: |' * (len(columns) - 1)}")
    for shape_name in args.shapes:
        for n_threads in map(int, args.threads.split(",")):
            step, around = measure(shape_name, n_threads, args.depth, args.prompt)
            cells = summary(step, around, n_threads)
            print(f"| `{shape_name}` | {n_threads} | {' | '.join(cells)} |", flush=True)
            if args.verbose:
                print_phases(step, n_threads)
