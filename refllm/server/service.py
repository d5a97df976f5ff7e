"""Admission control: a `Service` is a loaded model with a bounded queue; each request holds a `Ticket`."""

import asyncio
import itertools
import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from refllm.api import ChatPrompt, Generation, GenerationOptions, Piece, TextModel
from refllm.api.task import Embedding, Task
from refllm.cancellation import CancelScope
from refllm.errors import Cancelled, ContextOverflowError, InvalidInputError
from refllm.server.failures import HttpError, http_error, printable
from refllm.server.mailbox import Mailbox
from refllm.server.settings import MAX_LOGPROBS, MAX_PREPARATION_S, ServerSettings
from refllm.server.workers import InThread

logger = logging.getLogger(__name__)

T = TypeVar("T")
AnyTask = TypeVar("AnyTask", bound=Task)


class Service:
    """State that all requests share. Only the event loop changes it."""

    def __init__(self, model: TextModel, settings: ServerSettings, loop: asyncio.AbstractEventLoop) -> None:
        self.model = model
        self.settings = settings
        self.name = printable(settings.aliases[0] if settings.aliases else model.path.name)
        self.started = int(time.time())
        self.mailbox = Mailbox(loop)
        self.capacity = model.engine.runner.n_sequences + settings.max_queue
        self.n_admitted = 0  # sequences running or waiting
        self.totals: dict[str, float] = defaultdict(int)  # the fields of finished tasks' timings
        self.longest = 0  # tokens in one sequence


class Ticket:
    """A request's share of the queue and its tasks in the engine. Leaving the `with` block frees both."""

    def __init__(self, service: Service, in_thread: InThread) -> None:
        self.service = service
        self.model = service.model
        self.settings = service.settings
        self.generations: list[Generation] = []
        self._tasks: list[Task] = []
        self._inbox: asyncio.Queue[Any] = asyncio.Queue()
        self._n_reserved = 0
        self._scope = CancelScope()
        self._in_thread = in_thread

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._scope.cancelled = True
        self.service.n_admitted -= self._n_reserved
        while self._tasks:
            self._release(self._tasks.pop())
        for generation in self.generations:
            logger.info("%s (%s)", generation.timings, generation.finish_reason or "cancelled")

    def reserve(self, n_sequences: int) -> None:
        """Reserve room for this many sequences in all. A request that is alone has no limit."""
        others = self.service.n_admitted - self._n_reserved
        if others and others + n_sequences > self.service.capacity:
            raise HttpError(503, f"the queue is full: {others} sequences are running or waiting")
        self.service.n_admitted = others + n_sequences
        self._n_reserved = n_sequences

    async def in_thread(self, work: Callable[..., T], *args: Any) -> T:
        """Work that prepares the request. It has a time limit, and stops once the ticket is closed."""
        return await self._in_thread(partial(self._scope.run, MAX_PREPARATION_S, work, *args))

    async def reply_in_thread(self, work: Callable[..., T], *args: Any) -> T:
        """Work that builds the reply. The request's limits bound it, and a slow machine must not lose it."""
        return await self._in_thread(partial(self._scope.run, math.inf, work, *args))

    def checkpoint(self) -> None:
        """Work in a thread calls this between its steps. Raises if the client has left, or time is up."""
        self._scope.check()

    def generate(
        self,
        prompt: list[int] | ChatPrompt,
        options: GenerationOptions,
        stream: bool,
        edit: Callable[[Piece], Piece] | None = None,
    ) -> None:
        """Queue a generation, from a worker. `edit` sees each piece in the engine's thread."""
        self.checkpoint()
        tokens = prompt.tokens if isinstance(prompt, ChatPrompt) else prompt
        options = self._within_logprob_limit(options, len(tokens))
        index = len(self.generations)
        started = False

        def on_piece(piece: Piece) -> None:
            nonlocal started
            piece = edit(piece) if edit else piece
            if stream or piece.finish_reason:
                first_or_last = not started or bool(piece.finish_reason)
                self.service.mailbox.post(self._inbox, (index, piece), urgent=first_or_last)
                started |= not piece.progress

        try:
            self.generations.append(self._track(self.model.generate(prompt, options, on_piece)))
        except ContextOverflowError as error:
            refusal = http_error(error)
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

    async def embed(self, texts: list[list[int]], pooling: str | None) -> list[np.ndarray]:
        """A few batches' worth at a time, so that later requests get their turn, and the engine has work."""
        runner = self.model.engine.runner
        self.reserve(min(len(texts), runner.n_sequences))
        queued: deque[list[Embedding]] = deque()
        vectors = []

        async def collect(n_left: int) -> None:
            while len(queued) > n_left:
                while not all(task.done for task in queued[0]):
                    await self._inbox.get()
                for task in queued.popleft():
                    vectors.append(task.result())
                    self._release(self._tasks.pop(0))

        for start in range(0, len(texts), runner.max_running):
            await collect(n_left=2)
            queued.append(self._queue_embeddings(texts[start : start + runner.max_running], pooling))
        await collect(n_left=0)
        return vectors

    def _queue_embeddings(self, texts: list[list[int]], pooling: str | None) -> list[Embedding]:
        """Only the last to finish wakes the event loop, which would take a core from the kernels."""
        n_done = itertools.count(1)

        def on_done(task: Task) -> None:
            if next(n_done) == len(texts):
                self.service.mailbox.post(self._inbox, None, urgent=True)

        embed = self.model.embed
        return [self._track(embed(tokens, pooling, normalize=False, on_done=on_done)) for tokens in texts]

    def _within_logprob_limit(self, options: GenerationOptions, n_prompt: int) -> GenerationOptions:
        """Each sequence gets an equal share of the limit. One with no `max_tokens` ends when that is used."""
        if options.logprobs is None:
            return options
        share = MAX_LOGPROBS // self._n_reserved // (1 + options.logprobs)
        room = share - n_prompt if options.prompt_logprobs else share
        context_ends_it = options.keep is None and max(0, self.model.n_ctx - n_prompt) <= room
        if context_ends_it or (options.max_tokens is not None and options.max_tokens <= room):
            return options
        if options.max_tokens is None and room > 0:
            return replace(options, max_tokens=room)
        raise InvalidInputError(
            f"a reply may have {MAX_LOGPROBS} log-probabilities, which for {self._n_reserved} choices with "
            f"{options.logprobs} alternatives is {share} tokens each, an echoed prompt included"
        )

    def _release(self, task: Task) -> None:
        """Cancel a task and add its timings to the metrics."""
        task.cancel()
        for name, value in vars(task.timings).items():
            self.service.totals[name] += value
        self.service.longest = max(self.service.longest, len(task.job.tokens))

    def _track(self, task: AnyTask) -> AnyTask:
        task.job.group = id(self)
        self._tasks.append(task)
        if self._scope.cancelled:  # the client left while a worker was preparing this
            task.cancel()
            raise Cancelled
        return task
