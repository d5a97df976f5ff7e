"""The scheduler for a model that is wholly on GPUs. It keeps them busy while all its jobs are decoding.

While a pass runs, the next is prepared: all of its batch is known but the tokens. When the pass ends, those
are sampled and the next is launched at once. Only then are listeners told, so text is decoded and sent while
the GPU works. A listener that stops its job, as at a stop string, has cost one pass.
Counterparts: vLLM's async scheduling, SGLang's overlap scheduler.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from refllm.backends.gpu_program import Rows
from refllm.engine import fairness
from refllm.engine.diagnosis import with_cause
from refllm.engine.job import Job
from refllm.engine.runner import Chunk, Runner, n_candidates_for
from refllm.engine.scheduler import ScheduledChunk, Scheduler
from refllm.engine.speculation import Drafter
from refllm.engine.stage import with_embeddings
from refllm.files.file_guard import FileGuard


class InFlight(NamedTuple):
    batch: list[ScheduledChunk]
    wait: Callable[[], Rows]
    started: float


class PreparedStep:
    """A pass over one more token of sequences that have some already. Only `launch` adds to them."""

    def __init__(self, runner: Runner, chunks: Sequence[Chunk]) -> None:
        """Each chunk has a placeholder for its token."""
        self._sequences = [chunk.sequence for chunk in chunks]
        self._page_manager = runner.page_manager
        self._programs = runner.gpu_programs
        self._n_candidates = n_candidates_for(chunks)
        for sequence in self._sequences:
            runner.page_manager.grow(sequence, len(sequence.tokens) + 1)
        states = [sequence.states[len(sequence.tokens)] for sequence in self._sequences if sequence.states]
        self._batch = runner.batch_of(chunks, [(slot, [slot]) for slot in states])
        for program in self._programs:
            program.prepare(self._batch)

    def launch(self, tokens: list[int]) -> Callable[[], Rows]:
        """The function returned waits for the logits."""
        batch = self._batch
        batch.tokens = np.array(tokens, np.int32)
        for program in self._programs[:-1]:
            batch = with_embeddings(batch, program(batch))
        wait = self._programs[-1].start(batch, self._n_candidates)
        for sequence, token in zip(self._sequences, tokens, strict=True):
            if self._page_manager.recurrent:
                self._page_manager.advance_state(sequence, 1, ())
            sequence.tokens.append(token)
        return wait


class OverlappedScheduler(Scheduler):
    """A pass may be in flight between two steps. Whatever else uses the GPU queues up behind it."""

    def __init__(self, runner: Runner, drafters: Sequence[Drafter] = ()) -> None:
        super().__init__(runner, drafters)
        self._files = FileGuard(runner.tensors.values())
        self._in_flight: InFlight | None = None

    def preempt(self, job: Job) -> None:
        self._complete(go_on=False)
        if not job.finish_reason:
            super().preempt(job)

    def reset(self) -> None:
        self._in_flight = None
        super().reset()

    def _schedule(self) -> list[ScheduledChunk]:
        return [] if self._in_flight else super()._schedule()

    def _run_batches(self, batches: list[list[ScheduledChunk]]) -> None:
        if len(batches) == 1 and self._only_decodes(batch := batches[0]):
            try:
                with self._files.unchanged():
                    wait = self._prepare(batch).launch([each.job.tokens[-1] for each in batch])
                    self._in_flight = InFlight(batch, wait, time.perf_counter())
            except Exception as error:
                self._give_up([each.job for each in batch], error)
        else:
            super()._run_batches(batches)
        self._complete(go_on=True)

    def _complete(self, go_on: bool) -> None:
        """Wait for the pass in flight, launch the next if nothing stands in its way, and report."""
        flight = self._in_flight
        self._in_flight = None
        if flight is None:
            return
        jobs = [each.job for each in flight.batch]
        try:
            with self._files.unchanged():
                batch = self._batch_after(jobs) if go_on else []
                step = self._prepare(batch) if batch else None
                self.runner.in_forward_pass = True
                logits = flight.wait()
                self.runner.in_forward_pass = False
                if step and (tokens := self._sample_early(jobs, logits)):
                    self._in_flight = InFlight(batch, step.launch(tokens), time.perf_counter())
        except Exception as error:
            self._give_up(jobs, error)
        else:
            self._process_outputs(flight.batch, logits, time.perf_counter() - flight.started)

    def _batch_after(self, jobs: list[Job]) -> list[ScheduledChunk]:
        """What follows the pass in flight, unless a job is to join, leave or sit out."""
        unchanged = set(jobs) == set(self.running) and len(fairness.within_share(jobs)) == len(jobs)
        if not (unchanged and all(job.has_room_to_go_on for job in jobs)):
            return []
        batch = [ScheduledChunk(job, job.chunk_ahead(), len(job.tokens) + 1, ()) for job in jobs]
        return batch if self._only_decodes(batch) else []

    def _prepare(self, batch: list[ScheduledChunk]) -> PreparedStep:
        chunks = [each.chunk for each in batch]
        self.cache.make_room(chunks)
        return PreparedStep(self.runner, chunks)

    def _sample_early(self, jobs: list[Job], logits: Rows) -> list[int] | None:
        """The next token of each job, unless one of them ends here."""
        tokens = []
        for job, row in zip(jobs, logits, strict=True):
            try:
                token = job.sample_early(row)
            except Exception as error:
                self.finish(job, "error", with_cause(error, job, self.cache))
                return None
            if token in job.request.stop_tokens or job.cancelled:
                return None
            tokens.append(token)
        return tokens

    def _only_decodes(self, batch: list[ScheduledChunk]) -> bool:
        """With no hook, and no recurrent state to be kept as a checkpoint."""
        return not self.runner.hooks and not any(
            each.is_prefill or each.job.request.hidden or each.stop - 1 in each.job.checkpoints
            for each in batch
        )

    def _give_up(self, jobs: list[Job], error: Exception) -> None:
        """Other sequences may already count on the pass that failed, so they start again."""
        self.runner.in_forward_pass = False
        self._in_flight = None
        self._fail(jobs, error)
        self.cache.clear()
        for sequence in self.cache.active:
            self.cache.rewind(sequence, 0)
