"""Work that has been handed to the engine, as its caller sees it: wait for it, or cancel it."""

from collections.abc import Callable
from typing import Self

import numpy as np

from refllm.engine.engine import Engine
from refllm.engine.job import Job, Listener, Request, Timings
from refllm.errors import Cancelled
from refllm.models.pooling import Pooler


class Task(Listener):
    job: Job

    def __init__(self) -> None:
        self.done = False
        self._engine: Engine | None = None

    def submit(self, engine: Engine, request: Request) -> Self:
        self._engine = engine
        self.job = engine.submit(request, self)
        return self

    @property
    def timings(self) -> Timings:
        return self.job.timings

    def cancel(self) -> None:
        """From any thread, at any time."""
        if engine := self._engine:
            engine.cancel(self.job)

    def wait(self) -> Self:
        """Run the engine until this is finished, and raise its error if it has one."""
        self._run_until(lambda: self.done)
        if self.job.error is not None:
            raise self.job.error
        return self

    def on_finish(self, job: Job) -> None:
        self.job = job  # another thread may get here before `submit` returns
        self.done = True
        self._engine = None  # so that a kept result does not keep a closed model in memory

    def _run_until(self, ready: Callable[[], object]) -> None:
        try:
            if engine := self._engine:
                engine.run_until(ready, self.job)
                if engine.has_reported(self.job) and not self.done:  # `on_finish` raised
                    Task.on_finish(self, self.job)
        except BaseException:
            self.cancel()
            raise


class Evaluation(Task):
    """Passes on the model's output for a prompt's tokens."""

    def __init__(self, on_rows: Callable[[int, np.ndarray], None]) -> None:
        super().__init__()
        self._on_rows = on_rows

    def on_rows(self, index: int, rows: np.ndarray) -> None:
        self._on_rows(index, rows)

    def wait(self) -> Self:
        if super().wait().job.finish_reason == "cancelled":
            raise Cancelled("the evaluation was cancelled")
        return self


class Embedding(Evaluation):
    """A text's final hidden states, pooled. `on_done` is called in the thread that runs the engine."""

    def __init__(
        self, pooler: Pooler, pooling: str, normalize: bool, on_done: Callable[["Embedding"], object] | None
    ) -> None:
        parts = self._parts = list[np.ndarray]()
        super().__init__(lambda index, rows: parts.append(rows.copy()))
        self._pooler = pooler
        self._pooling = pooling
        self._normalize = normalize
        self._on_done = on_done

    def on_finish(self, job: Job) -> None:
        super().on_finish(job)
        if self._on_done:
            self._on_done(self)

    def result(self) -> np.ndarray:
        """[D]; [T, D] with no pooling; a reranker's scores [labels], never normalized. Waits if need be."""
        self.wait()
        pooled = self._pooler(np.concatenate(self._parts), self._pooling)
        if not self._normalize or self._pooling == "rank":
            return pooled
        return pooled / np.maximum(np.linalg.norm(pooled, axis=-1, keepdims=True), np.float32(1e-30))
