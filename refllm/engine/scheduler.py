"""Continuous batching: each step is one forward pass over the next tokens of every running job.

A job is a request under way. One that is decoding adds a token to the batch, and perhaps a speculative draft
of the next few. Prompts fill the rest of the token budget, a piece at a time (chunked prefill). The logits go
back to each job, which samples from them. Counterparts: llama-server's `update_slots`, vLLM's `Scheduler`.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from refllm.backends import PAGE_SIZE
from refllm.backends.batch import pages_for
from refllm.backends.gpu_program import Rows
from refllm.engine import fairness
from refllm.engine.diagnosis import with_cause
from refllm.engine.job import Job, Listener, Request
from refllm.engine.prefix_cache import PrefixCache, common_prefix
from refllm.engine.runner import Chunk, Runner
from refllm.engine.speculation import Drafter, Speculation
from refllm.errors import Cancelled, RefllmError
from refllm.models.vision import Mask

logger = logging.getLogger(__name__)

PREFILL_BUDGET = 128  # prompt tokens in a step that also decodes, so that replies keep streaming
ENCODING_S = 0.02  # of a step goes to encoding an image; as long as the last step's passes, if that is more


@dataclass(slots=True)
class ScheduledChunk:
    """A job's part of a batch."""

    job: Job
    chunk: Chunk
    stop: int  # the sequence's length after this chunk, without the draft
    draft: Sequence[int]  # speculative tokens at the end of the chunk

    @property
    def is_prefill(self) -> bool:
        """A prompt, or the tokens that a preempted job computes again."""
        is_behind = self.stop < len(self.job.tokens)  # such a chunk may be a single token too
        return self.job.in_prefill or is_behind or len(self.chunk.tokens) > 1 + len(self.draft)


class Scheduler:
    """`submit` is safe from any thread; everything else belongs to one thread at a time."""

    def __init__(self, runner: Runner, drafters: Sequence[Drafter] = ()) -> None:
        self.runner = runner
        self.speculation = Speculation(runner, drafters)
        self.cache = PrefixCache(runner)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.computing: list[Job] = []  # those in the forward pass right now
        self.unfinished: set[Job] = set()  # out of `waiting`, and their `on_finish` has yet to be called
        self._prefill_ration = fairness.PrefillRation()
        self._cache_in_doubt = False
        self._last_step_s = 0.0
        self.n_steps = 0
        self.n_chunks = 0  # in all those steps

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
            self._encode_image()
            started = time.perf_counter()
            self._run_batches(_by_kind(self._schedule()))
            self._last_step_s = time.perf_counter() - started
        except Exception as error:
            logger.exception("the scheduler failed")
            self.reset()
            for job in list(self.unfinished or self.waiting):
                self.finish(job, "error", error)
        if self._cache_in_doubt:  # the jobs that are left compute their tokens again
            self.waiting.extendleft(reversed(self.running))
            self.unfinished.difference_update(self.running)
            self.reset()

    def preempt(self, job: Job) -> None:
        """Send a job to the back of the queue. It will resume from the prefix cache, or recompute."""
        self._release(job, keep_cache=True)
        job.preempted = True
        self.waiting.append(job)
        self.unfinished.discard(job)

    def finish(self, job: Job, reason: str, error: Exception | None = None) -> None:
        self._release(job, keep_cache=error is None)
        job.error = error
        job.finish_reason = reason
        try:
            job.listener.on_finish(job)
        except Exception as failure:
            logger.exception("a listener failed on a finished job")
            job.error = error or failure
        self.unfinished.discard(job)

    def reset(self) -> None:
        """Start again with an empty cache, trusting nothing of the old one. Waiting jobs stay."""
        self._cache_in_doubt = False
        self.running.clear()
        self.runner.allocate()
        self.speculation = Speculation(self.runner, self.speculation.drafters)
        self.cache = PrefixCache(self.runner)

    def _release(self, job: Job, keep_cache: bool) -> None:
        self.unfinished.add(job)
        self.speculation.release(job)
        job.images.release()
        if job in list(self.waiting):
            self.waiting.remove(job)
        if job in self.running:
            self.running.remove(job)
            if job.sequence in self.cache.active:
                self.cache.close(job.sequence, keep_cache and self.runner.model.config.causal)

    def _admit(self) -> None:
        """Move waiting jobs to the running ones, each with the longest prefix that the cache can give it."""
        for job in fairness.admission_order(list(self.waiting), self.running):
            if not self._has_room_for(job):
                return
            prefix = (
                job.reusable_prefix() if self.runner.model.config.causal and not self.runner.hooks else []
            )
            if prefix and self._soon_cached(prefix):
                continue
            self.unfinished.add(job)
            self.waiting.remove(job)
            self.running.append(job)
            try:
                n_seen = self.cache.n_seen(prefix)
                job.begin(self.cache.open(prefix, job.accepts_shifted_keys, job.min_shifted_run))
                job.note_divergence(n_seen)
            except Exception as error:
                self._fail([job], error)

    def _has_room_for(self, job: Job) -> bool:
        """A decoder's sequence may grow to a whole context, but an encoder's needs only its text's pages."""
        if self.runner.model.config.causal:
            return len(self.running) < self.runner.n_sequences
        return sum(pages_for(each.n_prompt) for each in (*self.running, job)) <= self.runner.capacity.n_pages

    def _soon_cached(self, prefix: list[int]) -> bool:
        """Whether a running job is about to compute a page or more of this prefix. Then it pays to wait."""
        for job in self.running:
            if job.in_prefill and job.sequence.altered_from is None:
                n_common = common_prefix(job.cache_keys, prefix)
                if n_common > len(job.sequence.tokens) and n_common >= job.timings.n_cached + PAGE_SIZE:
                    job.checkpoints.add(n_common)
                    return True
        return False

    def _encode_image(self) -> None:
        """One tile at a time is under way, which bounds the memory. Jobs take turns between tiles."""
        waiting = [job for job in self.running if job.waits_for_image]
        if not waiting:
            return
        job = max(waiting, key=lambda job: (job.images.is_encoding, job.steps_waited))
        for other in waiting:
            other.steps_waited += 1
        seconds = max(ENCODING_S, self._last_step_s)
        try:
            self.computing = [job]  # so that `Engine.cancel` can cut a piece short
            job.images.encode(len(job.sequence.tokens), seconds, tuple(self.runner.hooks), job.request.index)
        except Exception as error:
            self._fail([job], error)
        finally:
            self.computing = []

    def _schedule(self) -> list[ScheduledChunk]:
        """Spend the token budget: on decoding first, then on the shortest prompts."""
        budget = self.runner.n_batch
        ready = [job for job in self.running if job.n_pending and not job.waits_for_image]
        ready = sorted(fairness.within_share(ready), key=_priority)
        decodes = [job for job in ready if job.is_decoding][: self._max_decodes()]
        prefills = [job for job in ready if not job.is_decoding]
        drafts = self._draft(decodes, (budget - len(decodes)) // max(1, len(ready)))
        for job in ready:
            job.steps_waited += 1

        scheduled = [self._next_chunk(job, 1, drafts.get(job, ())) for job in decodes]
        budget -= sum(len(each.chunk.tokens) for each in scheduled if each)
        if decodes and self._prefill_ration.is_spent:
            budget = 0
        elif any(not job.in_prefill for job in self.running):
            budget = min(budget, PREFILL_BUDGET)
        for job in prefills:
            limit = min(budget, self.runner.chunk_size(len(job.tokens) - job.timings.n_cached))
            if limit > 0:  # an image whose tokens see each other is read whole, in a batch of its own
                limit = job.images.at_once(len(job.sequence.tokens)) or limit
            fewest = 1 if self.runner.model.config.causal else job.n_pending  # an encoder reads a text whole
            if limit >= fewest and (each := self._next_chunk(job, limit)):
                scheduled.append(each)
                budget -= len(each.chunk.tokens)
        return [each for each in scheduled if each]

    def _max_decodes(self) -> int:
        """`cluster/scheduler.py` overrides this and `_run_batches`, to keep several workers busy."""
        return self.runner.n_batch

    def _draft(self, decodes: list[Job], limit: int) -> dict[Job, list[int]]:
        try:
            return self.speculation.draft(decodes, limit, self.cache)
        except Exception as error:
            self._fail(decodes, error)
            return {}

    def _next_chunk(self, job: Job, limit: int, draft: Sequence[int] = ()) -> ScheduledChunk | None:
        if job.finish_reason:
            return None
        job.steps_waited = 0
        try:
            chunk = job.next_chunk(limit, draft)
        except Exception as error:
            self._fail([job], error)
            return None
        return ScheduledChunk(job, chunk, len(job.sequence.tokens) + len(chunk.tokens) - len(draft), draft)

    def _run_batches(self, batches: list[list[ScheduledChunk]]) -> None:
        for batch in batches:
            started = time.perf_counter()
            if wait := self._start(batch):
                self._process_outputs(batch, wait(), time.perf_counter() - started)

    def _start(self, batch: list[ScheduledChunk]) -> Callable[[], Rows] | None:
        """Find pages for a batch and run the model on it. The function returned gives the logits."""
        chunks = [each.chunk for each in batch]
        jobs = self.computing = [each.job for each in batch]
        try:
            self.cache.make_room(chunks)
            return self.runner.start(chunks, jobs[0].request.hidden)
        except Exception as error:
            for chunk in chunks:  # a failed pass may rewind into a shared page, which must be copied
                self.cache.rewind(chunk.sequence, len(chunk.sequence.tokens))
            self._fail(jobs, error)
            return None
        finally:
            self.computing = []

    def _process_outputs(self, batch: list[ScheduledChunk], logits: Rows, seconds: float) -> None:
        self.n_steps += 1
        self.n_chunks += len(batch)
        fairness.repay(self.running, seconds)
        prefilled = any(each.is_prefill for each in batch)
        self._prefill_ration.record(self.running, seconds, prefilled)
        if self.speculation.drafters and not prefilled:
            self.speculation.time_step(len(logits), seconds)
        for each in batch:
            rows = logits[: each.chunk.n_outputs]
            logits = logits[each.chunk.n_outputs :]
            try:
                if not each.job.finish_reason:
                    self._advance(each, rows)
            except Exception as error:
                self._fail([each.job], error)

    def _advance(self, scheduled: ScheduledChunk, logits: Rows) -> None:
        """Let a job sample its next token. Then it may be finished, or its context may be full."""
        job = scheduled.job
        n_accepted = job.timings.n_accepted
        started = time.perf_counter()
        try:
            reason = job.advance(scheduled.stop, logits, scheduled.draft)
        except Exception as error:  # from its sampler or listener, which touch nothing that jobs share
            self.finish(job, "error", with_cause(error, job, self.cache))
            return
        job.debt_s += time.perf_counter() - started
        if scheduled.draft:  # forget the rejected part
            self.speculation.score(job, len(scheduled.draft), job.timings.n_accepted - n_accepted)
            self.cache.rewind(job.sequence, len(job.tokens) - 1)
            self.runner.page_manager.drop_states(
                job.sequence, range(scheduled.stop, len(job.sequence.tokens))
            )
        if reason:
            self.finish(job, reason)
        elif job.keep is not None and len(job.tokens) > self.runner.n_ctx:  # context shift
            discard = (self.runner.n_ctx - job.keep) // 2
            self.cache.shift(job.sequence, job.keep, discard)
            job.forget(job.keep, discard)

    def _fail(self, jobs: list[Job], error: Exception) -> None:
        """End these jobs with an error, unless it only says that a pass was cancelled."""
        # Any error but our own, such as a timeout's, may have come while a page was changing hands.
        self._cache_in_doubt |= not isinstance(error, RefllmError)
        for job in jobs:
            if not job.finish_reason and not isinstance(error, Cancelled):
                self.finish(job, "error", error)


def _priority(job: Job) -> int:
    """Shortest first, but a job moves forward with each step that it waits, so none starves."""
    return job.n_pending - job.steps_waited * PREFILL_BUDGET


def _by_kind(scheduled: list[ScheduledChunk]) -> list[list[ScheduledChunk]]:
    """A forward pass takes either token ids or image embeddings, and gives logits or hidden states."""
    batches: dict[object, list[ScheduledChunk]] = {}
    for each in scheduled:
        chunk = each.chunk
        width = 0 if chunk.embeddings is None else chunk.embeddings.shape[1]
        kind = (width, each.job.request.hidden) if chunk.mask is Mask.CAUSAL else each.job
        batches.setdefault(kind, []).append(each)
    return list(batches.values())
