"""The scheduler, made safe for threads.

There need be no engine thread: whoever waits for a job runs the steps, for all jobs, so a single caller pays
for no hand-over and Ctrl+C lands where the work is. A server calls `start` to have a thread do it.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from refllm.engine.hooks import Hook
from refllm.engine.job import Job, Listener, Request
from refllm.engine.runner import Runner
from refllm.engine.scheduler import Scheduler
from refllm.engine.speculation import Drafter
from refllm.errors import BackendError, InvalidInputError


class Engine:
    def __init__(self, runner: Runner, drafters: Sequence[Drafter] = ()) -> None:
        self.runner, self.drafters = runner, drafters
        self.scheduler = Scheduler(runner, drafters)
        self._changed = threading.Condition()
        self._owner: int | None = None  # the thread that may touch the scheduler
        self._n_pausing = 0
        self._closed = False
        self._thread: threading.Thread | None = None

    @property
    def jobs(self) -> list[Job]:
        """Those running, then those waiting."""
        return [*list(self.scheduler.running), *list(self.scheduler.waiting)]

    def submit(self, request: Request, listener: Listener) -> Job:
        """Check a request and queue it. Nothing is computed until someone calls `run_until` or `start`."""
        with self._changed:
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

    def run_until(self, done: Callable[[], object]) -> None:
        """Run steps, or wait while another thread does, until `done()` is true or the engine is closed."""
        me = self._outside_a_step()
        try:
            while True:
                with self._changed:
                    while not (done() or self._closed) and (
                        self._owner is not None or self._n_pausing or not self.scheduler.busy
                    ):
                        self._changed.wait()
                    if done() or self._closed:
                        return
                    self._owner = me
                self.scheduler.step()
                self._give_up(me)
        finally:  # also after a Ctrl+C in the line above
            self._give_up(me)

    def start(self) -> None:
        """Run steps in a thread of the engine's own from now on, whenever there is a job."""
        if self._thread is None:
            self._thread = threading.Thread(target=self.run_until, args=[lambda: False], daemon=True)
            self._thread.start()

    @contextmanager
    def paused(self) -> Iterator[Scheduler]:
        """The scheduler, its cache and the runner, for this thread alone, between two steps."""
        me = self._outside_a_step()
        try:
            with self._changed:
                self._n_pausing += 1
                try:
                    self._changed.wait_for(lambda: self._owner is None)
                    self._owner = me
                finally:
                    self._n_pausing -= 1
                    self._changed.notify_all()
            yield self.scheduler
        finally:
            self._give_up(me)

    @contextmanager
    def hooked(self, hook: Hook) -> Iterator[None]:
        """Every pass runs the hook meanwhile. Prompts are computed in full, and nothing of them is kept."""
        with self.paused():
            self.runner.hooks.append(hook)
        try:
            yield
        finally:
            with self.paused():
                self.runner.hooks.remove(hook)
        hook.warn_if_unmatched()

    def resize(self, n_sequences: int) -> None:
        """Start afresh with room for this many sequences, unless jobs are under way."""
        with self.paused() as scheduler, self._changed:
            if not scheduler.busy:
                self.runner.n_sequences = n_sequences
                self.runner.allocate()
                self.scheduler = Scheduler(self.runner, self.drafters)

    def close(self) -> None:
        """End every job as cancelled, and stop the backends."""
        self.cancel_all()
        with self.paused() as scheduler, self._changed:
            for job in self.jobs:
                scheduler.finish(job, "cancelled")
            self._closed = True
        if self._thread is not None:
            self._thread.join()
        self.runner.close()

    def _outside_a_step(self) -> int:
        if self._owner == threading.get_ident():
            raise InvalidInputError("a callback cannot run the model that is calling it")
        return threading.get_ident()

    def _give_up(self, me: int) -> None:
        if self._owner == me:
            with self._changed:
                self._owner = None
                self._changed.notify_all()
