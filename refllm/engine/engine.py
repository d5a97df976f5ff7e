"""The scheduler, made safe for threads and for Ctrl+C.

There need be no engine thread: whoever waits for a job runs the steps, for all jobs, so a single caller pays
for no hand-over and Ctrl+C lands where the work is. A server calls `start` to have a thread do it.

An interrupt can land between any two statements, so no code tries to undo half of an update. Each use of the
scheduler is one `_exclusively` call, which marks the engine dirty until it is over. The next to find that
mark starts afresh: a KV cache can always be computed again.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from refllm.engine.hooks import Hook
from refllm.engine.job import Job, Listener, Request
from refllm.engine.overlap import OverlappedScheduler
from refllm.engine.runner import Runner
from refllm.engine.scheduler import Scheduler
from refllm.engine.speculation import Drafter
from refllm.engine.stage import LocalStage
from refllm.errors import BackendError, InvalidInputError, RefllmError
from refllm.machine import after_fork

T = TypeVar("T")

RECHECK_S = 0.2  # an interrupted thread may fail to wake those that wait for it


class Engine:
    def __init__(self, runner: Runner, drafters: Sequence[Drafter] = ()) -> None:
        self.runner = runner
        self.drafters = drafters
        self.scheduler = _scheduler_class(runner, drafters)(runner, drafters)
        self._owner: int | None = None  # the thread that may touch the scheduler
        self._thread: threading.Thread | None = None
        self._dirty = False
        self._closed = False
        self._forget_other_threads()
        after_fork(self, Engine._forget_other_threads)

    @property
    def jobs(self) -> list[Job]:
        """Those running, then those waiting."""
        return [*list(self.scheduler.running), *list(self.scheduler.waiting)]

    def submit(self, request: Request, listener: Listener) -> Job:
        """Check a request and queue it. Nothing is computed until someone calls `run_until` or `start`."""
        with self._lock:
            if self._closed:
                raise BackendError("the model has been closed")
            job = self.scheduler.submit(request, listener)
            self._changed.notify_all()
        return job

    def cancel(self, job: Job) -> None:
        """From any thread. The job ends at the next step; a pass that nobody else needs is cut short."""
        job.cancelled = True
        computing = self.scheduler.computing
        if job in computing and all(other.cancelled for other in computing):
            self.runner.cancel()

    def cancel_all(self) -> None:
        for job in self.jobs:
            self.cancel(job)

    def run_until(self, done: Callable[[], object], job: Job | None = None) -> None:
        """Run steps, or wait while another thread does, until `done()` is true or the engine is closed.

        `job` is the one that the caller is waiting for.
        """

        def over() -> bool:
            return bool(done() or self._closed or (job and self.has_reported(job)))

        def may_step() -> bool:
            return not self._asking and (self.scheduler.busy or self._dirty)

        self._refuse_reentry()
        if job and self._left_unread_before(job):
            self.between_steps(lambda: self._make_way_for(job))
        while not over():
            self._exclusively(self.scheduler.step, may_step, over)

    def has_reported(self, job: Job) -> bool:
        return job.finish_reason is not None and job not in self.scheduler.unfinished

    def between_steps(self, action: Callable[[], T]) -> T:
        """Call `action`, which has the scheduler, its cache and the runner to itself."""
        self._refuse_reentry()
        me = threading.get_ident()
        results: list[T] = []

        def act() -> None:
            self._asking.discard(me)
            results.append(action())

        try:
            self._asking.add(me)
            self._exclusively(act)
        finally:
            self._asking.discard(me)
        return results[0]

    def start(self) -> None:
        """Run steps in a thread of the engine's own from now on, whenever there is a job."""
        if self._thread is None:
            self._thread = threading.Thread(target=self.run_until, args=[lambda: False], daemon=True)
            self._thread.start()

    @contextmanager
    def hooked(self, hook: Hook) -> Iterator[None]:
        """Every pass runs the hook meanwhile. Prompts are computed in full, and nothing of them is kept."""
        hooks = self.runner.hooks
        try:
            self.between_steps(lambda: hooks.append(hook))
            yield
        finally:
            if hook in hooks:
                hooks.remove(hook)
        self.between_steps(hook.warn_if_unmatched)  # also waits for a pass that still has the hook

    def resize(self, n_sequences: int) -> None:
        """Start afresh with room for this many sequences, unless another thread's jobs are running."""

        def resize() -> None:
            if any(job.thread != threading.get_ident() for job in self.scheduler.running):
                return
            for job in self.scheduler.running[:]:
                if not job.finish_reason:
                    self.scheduler.preempt(job)
            before = self.runner.n_sequences
            try:
                self.runner.n_sequences = n_sequences
                self.scheduler.reset()
            except Exception:  # as when memory runs out
                self.runner.n_sequences = before
                self.scheduler.reset()
                raise

        self.between_steps(resize)

    def close(self) -> None:
        """End every job as cancelled, and stop the backends."""

        def finish_jobs() -> None:
            with self._lock:
                for job in self.jobs:
                    self.scheduler.finish(job, "cancelled")
                self._closed = True

        self.cancel_all()
        self.between_steps(finish_jobs)
        if self._thread is not None:
            self._thread.join()
        self.runner.close()

    def _exclusively(
        self,
        action: Callable[[], None],
        ready: Callable[[], bool] = lambda: True,
        give_up: Callable[[], bool] = lambda: False,
    ) -> None:
        """Python looks for signals only at calls and loops, so the plain assignments here always happen."""
        me = threading.get_ident()
        try:
            with self._lock:
                while not give_up() and not (self._owner is None and ready()):
                    self._changed.wait(RECHECK_S)
                if give_up():
                    return
                self._owner = me
            if self._dirty:
                self._recover()
            self._dirty = True
            try:
                action()
            except RefllmError:  # only our own errors come where the code expects one
                self._dirty = False
                raise
            self._dirty = False
        finally:
            if self._owner == me:
                self._owner = None
                with self._lock:
                    self._changed.notify_all()

    def _recover(self) -> None:
        """Nearly every interrupt lands in the forward pass. The page tables are whole then, and are kept."""
        cache_is_whole = self.runner.in_forward_pass
        self.runner.in_forward_pass = False
        if not cache_is_whole:
            self.scheduler.reset()
        for job in list(self.scheduler.unfinished):
            self.scheduler.finish(job, "cancelled")

    def _left_unread_before(self, job: Job) -> list[Job]:
        """If a job waits, the earlier ones of its thread, such as a stream that was left half read.

        A job that was preempted does not preempt in turn, or two streams read in turn would thrash.
        """
        if self._thread or job.preempted or job not in list(self.scheduler.waiting):
            return []
        return [other for other in self.jobs if other.thread == job.thread and other.number < job.number]

    def _make_way_for(self, job: Job) -> None:
        for other in reversed(self._left_unread_before(job)):
            if job in self.jobs[self.runner.max_running :]:
                self.scheduler.preempt(other)

    def _refuse_reentry(self) -> None:
        if self._owner == threading.get_ident():
            raise InvalidInputError("a callback cannot run the model that is calling it")

    def _forget_other_threads(self) -> None:
        """At first, and in a forked child, which has only the thread that forked."""
        me = threading.get_ident()
        self._lock = threading.RLock()  # written in C, so no interrupt can leave it held
        self._changed = threading.Condition(self._lock)
        self._asking: set[int] = set()  # threads that wait for the step to end
        self._thread = None
        if self._owner not in (me, None):
            self._owner = None
            self.runner.in_forward_pass = False  # the recorded pass is locked for ever, so all starts afresh
        for job in self.jobs:
            job.cancelled |= job.thread != me


def _scheduler_class(runner: Runner, drafters: Sequence[Drafter]) -> type[Scheduler]:
    if runner.depth == 1 and all(isinstance(stage, LocalStage) for stage in runner.stages):
        return OverlappedScheduler if not drafters and runner.gpu_programs else Scheduler
    from refllm.cluster.scheduler import PipelinedScheduler

    return PipelinedScheduler
