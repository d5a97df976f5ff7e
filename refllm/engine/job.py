"""What the engine is asked to do, and how far it has got. Counterpart: llama-server's task and slot."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from refllm.engine.pages import History
from refllm.engine.sampler import Sampler


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    sampler: Sampler | None = None  # None only evaluates the prompt
    max_tokens: int | None = None  # None goes on until a stop token or a full context
    stop_tokens: Collection[int] = ()
    # Turns context shift on: when the context is full, the older half of what follows the first `keep`
    # tokens is forgotten. -1 keeps the whole prompt.
    keep: int | None = None
    cache_prompt: bool = True  # whether to start from what is in the cache
    cache_reuse: int = 0  # if set, also reuse runs of this many tokens that an edit has displaced
    rows_from: int | None = None  # `on_rows` gets the model's output for this token and all later ones
    hidden: bool = False  # that output is the final hidden state, not logits


class Listener:
    """Told of a job's progress, in whichever thread runs the step. An exception fails that job alone."""

    def on_progress(self, n_done: int, n_prompt: int) -> None:
        """Part of the prompt is in the cache."""

    def on_rows(self, index: int, rows: np.ndarray) -> None:
        """The output [n, V] for the tokens from `index` on. Copy what you keep."""

    def on_token(self, token: int, logits: np.ndarray) -> bool:
        """A token was sampled from these logits [V]. Return True to stop."""
        return False

    def on_finish(self, job: "Job") -> None:
        """Called once, however the job ended."""


@dataclass
class Timings:
    n_cached: int = 0  # prompt tokens that came from the cache
    n_prompt: int = 0  # prompt tokens that were computed
    n_generated: int = 0  # a stop token counts
    queue_s: float = 0.0
    prompt_s: float = 0.0
    generation_s: float = 0.0  # from the end of the prompt to the last token, sampling included
    sampling_s: float = 0.0

    def __str__(self) -> str:
        return (
            f"prompt: {self.n_prompt} tokens in {self.prompt_s:.3f} s, and {self.n_cached} cached; "
            f"generation: {self.n_generated} tokens in {self.generation_s:.3f} s"
        )


class Job:
    """A request under way. Only the scheduler changes it."""

    def __init__(self, request: Request, listener: Listener, tokens: list[int], keep: int | None) -> None:
        self.request, self.listener, self.keep = request, listener, keep
        self.tokens = tokens  # the prompt and what was generated, less what a shift has dropped
        self.n_prompt = len(tokens)
        self.truncated = len(tokens) < len(request.prompt)  # whether any token was dropped
        self.history = History()  # the start of `tokens` that is in the cache
        self.timings = Timings()
        self.steps_waited = 0
        self.cancelled = False
        self.finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
        self.error: Exception | None = None
        self._clock = time.perf_counter()

    @property
    def n_pending(self) -> int:
        return len(self.tokens) - len(self.history.tokens)

    @property
    def in_prompt(self) -> bool:
        return not self.timings.n_generated

    def lap(self) -> float:
        """Seconds since the last call."""
        before, self._clock = self._clock, time.perf_counter()
        return self._clock - before
