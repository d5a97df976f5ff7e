"""Continuous batching: each step is one forward pass over the next tokens of every running job.

A job that is generating adds one token to the batch, and prompts fill the rest a chunk at a time. The
scheduler handles integers only. Counterpart: llama-server's `update_slots`.
"""

import logging
import operator
from collections import deque
from collections.abc import Iterable

import numpy as np

from refllm.backends import PAGE_SIZE
from refllm.engine.job import Job, Listener, Request
from refllm.engine.prefix_cache import PrefixCache, common_prefix
from refllm.engine.runner import Chunk, Runner
from refllm.errors import Cancelled, ContextOverflowError, InvalidInputError, NumericalError

logger = logging.getLogger(__name__)

PROMPT_CHUNK = 128  # prompt tokens in a step that also has streams to keep flowing
MIN_SHIFTED = 4  # a shift needs this much of the context beyond the tokens that are kept
MIN_RUN_AFTER_CUT = 16


class Scheduler:
    """`submit` is safe from any thread; everything else belongs to one thread at a time."""

    def __init__(self, runner: Runner, n_vocab: int) -> None:
        self.runner, self.n_vocab = runner, n_vocab
        self.cache = PrefixCache(runner)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.in_flight: list[Job] = []  # those in the forward pass that is running now
        self.n_steps = 0

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def submit(self, request: Request, listener: Listener) -> Job:
        tokens, n_ctx, keep = check_tokens(request.prompt, self.n_vocab), self.runner.n_ctx, request.keep
        if not tokens:
            raise InvalidInputError("the prompt has no tokens")
        limit = n_ctx if request.sampler is None or request.max_tokens == 0 else n_ctx - 1
        if keep is not None:
            if n_ctx < MIN_SHIFTED:
                raise InvalidInputError(f"a context of {n_ctx} tokens is too small to shift")
            keep = min(len(tokens) if keep < 0 else keep, n_ctx - MIN_SHIFTED)
            if len(tokens) > limit and request.rows_from is None:
                # Cut where shifts would have, so that a long chat finds its last turn in the cache.
                discard = (n_ctx - keep) // 2
                del tokens[keep : keep + -(-(len(tokens) - limit) // discard) * discard]
        if len(tokens) > limit:
            raise ContextOverflowError(
                f"the prompt has {len(tokens)} tokens, which is too many for a context of {n_ctx}"
            )
        job = Job(request, listener, tokens, keep)
        self.waiting.append(job)
        return job

    def step(self) -> None:
        """Advance the jobs by one batch. An exception here is Ctrl+C or the like; others go to their job."""
        try:
            for job in (*self.running, *list(self.waiting)):
                if job.cancelled:
                    self.finish(job, "cancelled")
            self._admit()
            plan = self._plan()
            for hidden in (False, True):  # these are different programs
                if part := {job: chunk for job, chunk in plan.items() if job.request.hidden == hidden}:
                    self._run(part, hidden)
        except BaseException:
            for job in list(self.running):
                self.finish(job, "cancelled")
            raise

    def finish(self, job: Job, reason: str, error: Exception | None = None) -> None:
        if job in self.running:
            self.running.remove(job)
            if job.history in self.cache.active:
                self.cache.close(job.history, keep=error is None)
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
            n_reusable = job.n_prompt - 1 if request.cache_prompt else 0  # the last token gives the logits
            reusable = job.tokens[
                : n_reusable if request.rows_from is None else min(n_reusable, request.rows_from)
            ]
            if self._soon_cached(reusable):
                continue
            self.waiting.remove(job)
            self.running.append(job)
            job.timings.queue_s = job.lap()
            min_run = request.cache_reuse or MIN_RUN_AFTER_CUT * job.truncated
            try:
                job.history = self.cache.open(reusable, job.keep is not None or min_run > 0, min_run)
                job.timings.n_cached = len(job.history.tokens)
                job.listener.on_progress(job.timings.n_cached, job.n_prompt)
            except Exception as error:
                self.finish(job, "error", error)

    def _soon_cached(self, tokens: list[int]) -> bool:
        """Whether a running job is about to compute a page or more of these tokens."""
        return any(
            common_prefix(job.tokens, tokens) >= len(job.history.tokens) + PAGE_SIZE
            for job in self.running
            if job.in_prompt and job.history.moved_from is None
        )

    def _plan(self) -> dict[Job, Chunk]:
        """Streams come first, then the shortest prompt, but one that has had to wait moves forward."""
        plan, room = {}, self.runner.n_batch
        prompt_room = room if all(job.in_prompt for job in self.running) else PROMPT_CHUNK
        for job in sorted(self.running, key=_urgency):
            length = min(job.n_pending, room, prompt_room if job.in_prompt else 1)
            job.steps_waited = 0 if length else job.steps_waited + 1
            if not length:
                continue
            room -= length
            prompt_room -= length * job.in_prompt
            start, rows_from = len(job.history.tokens), job.request.rows_from
            n_outputs = int(length == job.n_pending)
            if rows_from is not None:
                n_outputs = max(n_outputs, min(length, start + length - rows_from))
            plan[job] = Chunk(job.history, job.tokens[start : start + length], n_outputs)
        return plan

    def _run(self, plan: dict[Job, Chunk], hidden: bool) -> None:
        try:
            self.in_flight = list(plan)
            for chunk in plan.values():
                self.cache.make_room(chunk.history, len(chunk.history.tokens) + len(chunk.tokens))
            rows = self.runner.step(list(plan.values()), hidden)
        except Cancelled:
            return  # nothing was added: the next step drops the cancelled jobs and repeats any others
        except Exception as error:
            for job in plan:
                self.finish(job, "error", error)
            return
        finally:
            self.in_flight = []
        self.n_steps += 1
        start = 0
        for job, chunk in plan.items():
            try:
                reason = self._advance(job, rows[start : start + chunk.n_outputs])
            except Exception as error:
                self.finish(job, "error", error)
            else:
                if reason:
                    self.finish(job, reason)
            start += chunk.n_outputs

    def _advance(self, job: Job, rows: np.ndarray) -> str | None:
        """Use a job's share of a step's output. Returns the reason if the job is finished."""
        request, timings, n_done = job.request, job.timings, len(job.history.tokens)
        if not np.isfinite(rows).all():
            raise NumericalError(
                f"the model gave non-finite logits (NaN or infinity) within {n_done} tokens; "
                "its weights may be damaged"
            )
        if request.rows_from is not None and len(rows):
            job.listener.on_rows(n_done - len(rows), rows)
        if job.in_prompt:
            timings.n_prompt = n_done - timings.n_cached
            timings.prompt_s += job.lap()
            job.listener.on_progress(n_done, job.n_prompt)
        else:
            timings.generation_s += job.lap()
        if job.n_pending:
            return None
        if request.sampler is None or request.max_tokens == 0:
            return "length"

        token = request.sampler.sample(rows[-1], job.tokens)
        job.tokens.append(token)
        seconds = job.lap()
        timings.n_generated += 1
        timings.sampling_s += seconds
        timings.generation_s += seconds
        if job.listener.on_token(token, rows[-1]) or token in request.stop_tokens:
            return "stop"
        if timings.n_generated == request.max_tokens:
            return "length"
        if job.keep is None:
            return "length" if len(job.tokens) >= self.runner.n_ctx else None
        if n_done == self.runner.n_ctx:
            discard = (n_done - job.keep) // 2
            self.cache.shift(job.history, job.keep, discard)
            del job.tokens[job.keep : job.keep + discard]
            job.truncated = True
        return None


def _urgency(job: Job) -> tuple[bool, int]:
    return job.in_prompt, job.n_pending - job.steps_waited * PROMPT_CHUNK


def check_tokens(tokens: Iterable[int], n_vocab: int) -> list[int]:
    """A new list of plain integers. One bad id would fail a whole batch, so it is refused here."""
    try:
        ids = list(map(operator.index, tokens))
    except TypeError as error:
        raise InvalidInputError(f"token ids must be a list of integers: {error}") from None
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < n_vocab:
            raise InvalidInputError(f"token id {token} is outside the vocabulary, 0 to {n_vocab - 1}")
    return ids
