"""Continuous batching: each step is one forward pass over the next tokens of every running job.

A job that is generating adds one token to the batch, and perhaps a draft of the next few. Prompts fill the
rest a chunk at a time. The scheduler handles integers only. Counterpart: llama-server's `update_slots`.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from refllm.backends import PAGE_SIZE
from refllm.engine.diagnosis import explain_non_finite
from refllm.engine.job import Job, Listener, NonFiniteOutput, Request
from refllm.engine.prefix_cache import PrefixCache, common_prefix
from refllm.engine.runner import Chunk, Runner
from refllm.engine.speculation import Drafter, Speculation
from refllm.engine.stage import CacheLost
from refllm.errors import Cancelled

logger = logging.getLogger(__name__)

PROMPT_CHUNK = 128  # prompt tokens in a step that also has streams to keep flowing
MIN_RUN_AFTER_CUT = 16
MAX_LOSSES = 3  # of the cache, with no new token in between


@dataclass(slots=True)
class ScheduledChunk:
    """A job's part of a batch. The chunk takes it to `stop` tokens, and then goes on with the draft."""

    job: Job
    chunk: Chunk
    stop: int
    draft: Sequence[int]

    @property
    def is_current(self) -> bool:
        return len(self.job.sequence.tokens) + len(self.chunk.tokens) == self.stop + len(self.draft)


@dataclass(slots=True)
class Flight:
    """A batch that has been started."""

    shares: list[ScheduledChunk]
    result: Callable[[], np.ndarray]
    started: float


class Scheduler:
    """`submit` is safe from any thread; everything else belongs to one thread at a time."""

    def __init__(self, runner: Runner, drafters: Sequence[Drafter] = ()) -> None:
        self.runner, self.n_vocab = runner, runner.model.config.n_vocab
        self.speculation = Speculation(runner, drafters)
        self.cache = PrefixCache(runner)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.computing: list[Job] = []  # those in the pass that this thread is running right now
        self.n_steps = 0
        self.n_shares = 0  # the jobs in each of those passes, added up
        self._flights: deque[Flight] = deque()  # outlasts a step only if the stages are asynchronous

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def submit(self, request: Request, listener: Listener) -> Job:
        job = Job(request, listener, self.runner)
        self.waiting.append(job)
        return job

    def step(self) -> None:
        """Advance the jobs by one batch. An error goes to the jobs that it concerns, and is not raised."""
        try:
            for job in (*self.running, *list(self.waiting)):
                if job.cancelled:
                    self.finish(job, "cancelled")
            self._admit()
            passes: dict[
                tuple[bool, bool], list[ScheduledChunk]
            ] = {}  # a pass has one kind of input and of output
            for share in self._plan():
                passes.setdefault((share.job.request.hidden, share.chunk.embeddings is None), []).append(
                    share
                )
            for shares in passes.values():
                self._start(shares)
            if self._flights and not passes:
                self._land(self._flights.popleft())
            while len(self._flights) >= self.runner.depth:
                self._land(self._flights.popleft())
        except Exception as error:
            logger.exception("the scheduler failed")
            for job in self.running[:] or list(self.waiting):
                self.finish(job, "error", error)
        except BaseException:  # Ctrl+C or the like
            for job in list(self.running):
                self.finish(job, "cancelled")
            self.cache.recover()
            raise

    def finish(self, job: Job, reason: str, error: Exception | None = None) -> None:
        if job in self.running:
            self.running.remove(job)
            self.speculation.release(job)
            if job.sequence in self.cache.active:
                self.cache.close(job.sequence, keep=error is None and self.runner.model.config.causal)
        else:
            self.waiting.remove(job)
        job.error, job.finish_reason = error, reason
        try:
            job.listener.on_finish(job)
        except Exception:
            logger.exception("a listener failed on a finished job")

    def _admit(self) -> None:
        for job in list(self.waiting):
            if len(self.running) == self.runner.n_sequences:
                return
            request = job.request
            may_reuse = request.cache_prompt and self.runner.model.config.causal and not self.runner.hooks
            reusable = job.names[: job.next_row if may_reuse else 0]
            if self._soon_cached(reusable):
                continue
            self.waiting.remove(job)
            self.running.append(job)
            job.lap()  # time in the queue counts towards nothing
            min_run = 0 if request.images else request.cache_reuse or MIN_RUN_AFTER_CUT * job.truncated
            try:
                n_seen = self.cache.n_seen(reusable) if self.runner.state_bytes else 0
                job.sequence = self.cache.open(reusable, job.keep is not None or min_run > 0, min_run)
                job.timings.n_cached = len(job.sequence.tokens)
                if n_seen >= job.timings.n_cached + PAGE_SIZE:
                    job.snapshots.add(n_seen)  # prompts part here, as after a system prompt; more will
                job.listener.on_progress(job.timings.n_cached, job.n_prompt)
            except Exception as error:
                self.finish(job, "error", error)

    def _soon_cached(self, names: list[int]) -> bool:
        """Whether a running job is about to compute a page or more of these tokens."""
        for job in self.running:
            if job.in_prompt and job.sequence.altered_from is None:
                n_common = common_prefix(job.names, names)
                if n_common > len(job.sequence.tokens) and n_common >= job.timings.n_cached + PAGE_SIZE:
                    job.snapshots.add(n_common)
                    return True
        return False

    def _plan(self) -> list[ScheduledChunk]:
        """Streams come first, then the shortest prompt, but one that has had to wait moves forward."""
        runner, room, shares = self.runner, self.runner.n_batch, []
        ready = sorted((job for job in self.running if job.n_pending), key=_urgency)
        n_streams = sum(not job.in_prompt for job in self.running)
        streams = [job for job in ready if _is_stream(job)][: min(room, -(-n_streams // runner.depth))]
        drafts = self._draft(streams, (room - len(streams)) // (len(ready) or 1))
        prompt_room = PROMPT_CHUNK if n_streams else room
        for job in ready:
            size = runner.chunk_size(len(job.tokens) - job.timings.n_cached)
            limit = int(job in streams) if _is_stream(job) else min(room, prompt_room, size)
            if not limit or (limit < job.n_pending and not runner.model.config.causal) or job.finish_reason:
                job.steps_waited += 1
                continue
            job.steps_waited, draft = 0, drafts.get(job, ())
            try:
                self.computing = [job]  # an image may have to be encoded, which can take minutes
                chunk = job.next_chunk(limit, draft)
            except Exception as error:
                self._fail([job], error)
                continue
            finally:
                self.computing = []
            room -= len(chunk.tokens)
            prompt_room -= 0 if job in streams else len(chunk.tokens)
            shares.append(
                ScheduledChunk(job, chunk, len(job.sequence.tokens) + len(chunk.tokens) - len(draft), draft)
            )
        return shares

    def _draft(self, streams: list[Job], limit: int) -> dict[Job, list[int]]:
        try:
            return self.speculation.draft(streams, limit, self.cache)
        except Exception as error:
            self._fail(streams, error)
            return {}

    def _start(self, shares: list[ScheduledChunk]) -> None:
        if any(share.job.finish_reason or not share.is_current for share in shares):
            return  # the cache was lost since they were planned
        started, chunks = time.perf_counter(), [share.chunk for share in shares]
        jobs = self.computing = [share.job for share in shares]
        try:
            self.cache.make_room(chunks)
            self._flights.append(Flight(shares, self.runner.start(chunks, jobs[0].request.hidden), started))
        except Exception as error:
            for chunk in chunks:  # it may have gone back to a page that it shares
                self.cache.rewind(chunk.sequence, len(chunk.sequence.tokens))
            self._fail(jobs, error)
        finally:
            self.computing = []

    def _land(self, flight: Flight) -> None:
        try:
            rows = flight.result()
        except Exception as error:
            self._lose_cache()  # the sequences already count on this batch, and on those that followed it
            self._fail([share.job for share in flight.shares], error)
            return
        self.n_steps += 1
        self.n_shares += len(flight.shares)
        if self.speculation.drafters and not any(share.job.in_prompt for share in flight.shares):
            self.speculation.time_step(len(rows), time.perf_counter() - flight.started)
        stop = 0
        for share in flight.shares:
            start, stop = stop, stop + share.chunk.n_outputs
            try:
                if not share.job.finish_reason:
                    self._advance(share, rows[start:stop])
            except NonFiniteOutput as error:
                self._non_finite(share.job, error)
            except Exception as error:
                self.finish(share.job, "error", error)

    def _advance(self, share: ScheduledChunk, rows: np.ndarray) -> None:
        job = share.job
        n_accepted = job.timings.n_accepted
        reason = job.advance(share.stop, rows, share.draft)
        if share.draft:
            self.speculation.score(job, len(share.draft), job.timings.n_accepted - n_accepted)
            self.cache.rewind(job.sequence, len(job.tokens) - 1)
            self.runner.page_manager.drop_states(job.sequence, range(share.stop, len(job.sequence.tokens)))
        if reason:
            self.finish(job, reason)
        elif job.keep is not None and len(job.tokens) > self.runner.n_ctx:
            discard = (self.runner.n_ctx - job.keep) // 2
            self.cache.shift(job.sequence, job.keep, discard)
            job.forget(job.keep, discard)

    def _non_finite(self, job: Job, error: NonFiniteOutput) -> None:
        if not job.request.images:  # ids alone would not give the same input
            self.cache.clear()  # makes room, and what is kept may hold NaN too
            self.cache.rewind(job.sequence, 0)
            error = NonFiniteOutput(explain_non_finite(self.runner, job.tokens))
        self.finish(job, "error", error)

    def _fail(self, jobs: list[Job], error: Exception) -> None:
        """After a lost cache or a cancelled pass, the next step carries on with the jobs that are left."""
        if isinstance(error, CacheLost):
            # As text: a handler that kept the error would keep its frames, and so the model, alive.
            logger.warning("%s; computing the running sequences again", str(error))
            self._lose_cache()
            for job in list(self.running):
                job.n_losses += 1
                if job.n_losses == MAX_LOSSES:  # it may be the cause, as by using up a worker's memory
                    self.finish(job, "error", CacheLost(f"gave up after {MAX_LOSSES} attempts: {error}"))
        elif not isinstance(error, Cancelled):
            for job in jobs:
                if not job.finish_reason:
                    self.finish(job, "error", error)

    def _lose_cache(self) -> None:
        """Every token of every running job is pending again."""
        self._flights.clear()
        self.cache.clear()
        for sequence in self.cache.active:
            self.cache.rewind(sequence, 0)


def _is_stream(job: Job) -> bool:
    return job.n_pending == 1 and not job.in_prompt


def _urgency(job: Job) -> tuple[bool, int]:
    return not _is_stream(job), job.n_pending - job.steps_waited * PROMPT_CHUNK
