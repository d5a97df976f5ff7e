"""The loaded model as requests share it: its queue, its totals, and one request's part in them."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

import numpy as np

from refllm.api import ChatPrompt, Generation, GenerationOptions, Piece, TextModel
from refllm.api.task import Task
from refllm.errors import Cancelled, ContextOverflowError
from refllm.server.failures import HttpError, http_error, printable
from refllm.server.mailbox import Mailbox
from refllm.server.settings import Settings

logger = logging.getLogger(__name__)

T = TypeVar("T")
AnyTask = TypeVar("AnyTask", bound=Task)


class Service:
    """Only the event loop changes it."""

    def __init__(self, model: TextModel, settings: Settings, loop: asyncio.AbstractEventLoop) -> None:
        self.model, self.settings = model, settings
        self.name = printable(settings.aliases[0] if settings.aliases else model.path.name)
        self.started = int(time.time())
        self.mailbox = Mailbox(loop)
        self.workers = ThreadPoolExecutor(4, "refllm-http")  # parse, render templates and tokenize
        self.capacity = model.engine.runner.n_sequences + settings.max_queue
        self.n_places_taken = 0
        self.totals: dict[str, float] = defaultdict(int)  # the fields of finished tasks' timings
        self.longest = 0  # tokens in one sequence


class Ticket:
    """A request's places in the queue and its tasks in the engine. Leaving the `with` block gives both up."""

    def __init__(self, service: Service) -> None:
        self.service, self.model, self.settings = service, service.model, service.settings
        self.generations: list[Generation] = []
        self._tasks: list[Task] = []
        self._inbox: asyncio.Queue[Any] = asyncio.Queue()
        self._n_places, self._closed = 0, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed = True
        self.service.n_places_taken -= self._n_places
        self._settle()
        for generation in self.generations:
            logger.info("%s (%s)", generation.timings, generation.finish_reason or "cancelled")

    def reserve(self, n_places: int) -> None:
        """Hold this many places in all. A request that is alone gets any number."""
        others = self.service.n_places_taken - self._n_places
        if others and others + n_places > self.service.capacity:
            raise HttpError(503, f"the queue is full: {others} sequences are running or waiting")
        self.service.n_places_taken, self._n_places = others + n_places, n_places

    async def off_loop(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self.service.workers, work, *args)

    def generate(
        self,
        prompt: list[int] | ChatPrompt,
        options: GenerationOptions,
        stream: bool,
        edit: Callable[[Piece], Piece] | None = None,
    ) -> None:
        """Queue a generation, from a worker. `edit` sees each piece in the engine's thread."""
        index, started = len(self.generations), False

        def on_piece(piece: Piece) -> None:
            nonlocal started
            piece = edit(piece) if edit else piece
            if stream or piece.finish_reason:
                self.service.mailbox.post(
                    self._inbox, (index, piece), not started or bool(piece.finish_reason)
                )
                started |= not piece.progress

        try:
            self.generations.append(self._keep(self.model.generate(prompt, options, on_piece)))
        except ContextOverflowError as error:
            tokens, refusal = prompt.tokens if isinstance(prompt, ChatPrompt) else prompt, http_error(error)
            refusal.details = {"n_prompt_tokens": len(tokens), "n_ctx": self.model.n_ctx}
            raise refusal from None

    async def pieces(self) -> AsyncIterator[list[tuple[int, Piece]]]:
        """Whatever has arrived, each piece with its generation's index."""
        n_left = len(self.generations)
        while n_left:
            arrived = [await self._inbox.get()]
            arrived += [self._inbox.get_nowait() for _ in range(self._inbox.qsize())]
            for position, (index, piece) in enumerate(arrived):
                if piece.finish_reason in ("error", "cancelled"):
                    yield arrived[:position]
                    raise self.generations[index].job.error or Cancelled()
                n_left -= piece.finish_reason is not None
            yield arrived

    async def finished(self) -> None:
        async for _ in self.pieces():
            pass

    async def embed(self, texts: list[list[int]]) -> list[np.ndarray]:
        """A few texts at a time, so that a large batch does not keep later requests waiting."""
        window, vectors = min(len(texts), self.model.engine.runner.n_sequences), []
        self.reserve(window)

        def on_done(task: Task) -> None:
            self.service.mailbox.post(self._inbox, task, urgent=True)

        for start in range(0, len(texts), window):
            tasks = [
                self._keep(self.model.embed(tokens, self.settings.pooling, normalize=False, on_done=on_done))
                for tokens in texts[start : start + window]
            ]
            for _ in tasks:
                await self._inbox.get()
            vectors += [task.result() for task in tasks]
            self._settle()
        return vectors

    def _settle(self) -> None:
        """Stop the tasks, count what they did, and let go of them."""
        while self._tasks:
            task = self._tasks.pop()
            task.cancel()
            for name, value in vars(task.timings).items():
                self.service.totals[name] += value
            self.service.longest = max(self.service.longest, len(task.job.tokens))

    def _keep(self, task: AnyTask) -> AnyTask:
        self._tasks.append(task)
        if self._closed:  # the client left while a worker was preparing this
            task.cancel()
            raise Cancelled
        return task
