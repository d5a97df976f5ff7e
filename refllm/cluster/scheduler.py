"""What pipeline parallelism adds to the scheduler: several batches in flight, and surviving a lost worker."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from refllm.backends.gpu_program import Rows
from refllm.engine.job import Job
from refllm.engine.runner import Runner
from refllm.engine.scheduler import ScheduledChunk, Scheduler
from refllm.engine.speculation import Drafter
from refllm.engine.stage import CacheLost

logger = logging.getLogger(__name__)

MAX_LOSSES = 3  # of the KV cache, with no new token in between


class InFlightBatch(NamedTuple):
    chunks: list[ScheduledChunk]
    wait: Callable[[], Rows]
    started: float


class PipelinedScheduler(Scheduler):
    def __init__(self, runner: Runner, drafters: Sequence[Drafter] = ()) -> None:
        super().__init__(runner, drafters)
        self._in_flight: deque[InFlightBatch] = deque()
        self._losses: WeakKeyDictionary[Job, list[int]] = WeakKeyDictionary()  # tokens generated before each

    def preempt(self, job: Job) -> None:
        while self._in_flight:
            self._wait_for_oldest()
        if not job.finish_reason:
            super().preempt(job)

    def reset(self) -> None:
        self._in_flight.clear()
        super().reset()

    def _max_decodes(self) -> int:
        """Decoding jobs are spread over as many micro-batches as there are workers."""
        n_decoding = sum(not job.in_prefill for job in self.running)
        return min(self.runner.n_batch, math.ceil(n_decoding / self.runner.depth))

    def _run_batches(self, batches: list[list[ScheduledChunk]]) -> None:
        for batch in batches:
            started = time.perf_counter()
            if all(map(_still_valid, batch)) and (wait := self._start(batch)):
                self._in_flight.append(InFlightBatch(batch, wait, started))
        if self._in_flight and not batches:
            self._wait_for_oldest()
        while len(self._in_flight) >= self.runner.depth:
            self._wait_for_oldest()

    def _wait_for_oldest(self) -> None:
        batch = self._in_flight.popleft()
        try:
            self.runner.in_forward_pass = True
            logits = batch.wait()
        except Exception as error:
            self.runner.in_forward_pass = False
            self._lose_cache()  # the sequences already count on this batch, and on those that followed it
            self._fail([each.job for each in batch.chunks], error)
        else:
            self.runner.in_forward_pass = False
            self._process_outputs(batch.chunks, logits, time.perf_counter() - batch.started)

    def _fail(self, jobs: list[Job], error: Exception) -> None:
        if not isinstance(error, CacheLost):
            super()._fail(jobs, error)
            return
        # As text: a handler that kept the error would keep its frames, and so the model, alive.
        logger.warning("%s; computing the running sequences again", str(error))
        self._lose_cache()
        for job in list(self.running):
            losses = self._losses.setdefault(job, [])
            losses.append(job.timings.n_generated)
            if losses.count(losses[-1]) == MAX_LOSSES:  # it may be the cause, as by using up memory
                self.finish(job, "error", CacheLost(f"gave up after {MAX_LOSSES} attempts: {error}"))

    def _lose_cache(self) -> None:
        """Every token of every running job is pending again."""
        self._in_flight.clear()
        self.cache.clear()
        for sequence in self.cache.active:
            self.cache.rewind(sequence, 0)


def _still_valid(scheduled: ScheduledChunk) -> bool:
    """False if the KV cache was lost since the chunk was scheduled."""
    start = scheduled.stop + len(scheduled.draft) - len(scheduled.chunk.tokens)
    return not scheduled.job.finish_reason and len(scheduled.job.sequence.tokens) == start
