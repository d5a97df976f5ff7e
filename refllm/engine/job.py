"""A request, and the job that tracks its progress. Counterpart: llama-server's task and slot."""

import itertools
import math
import operator
import threading
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from refllm.backends import PAGE_SIZE
from refllm.backends.gpu_program import DeviceRow, Row, Rows
from refllm.engine.images import Image, ImageRuns
from refllm.engine.pages import CachedSequence
from refllm.engine.runner import Chunk, Runner
from refllm.engine.sampler import Sampler
from refllm.errors import ContextOverflowError, InvalidInputError, NumericalError, UnsupportedError

MIN_SHIFTED = 4  # a shift needs this much of the context beyond the tokens that are kept
MIN_RUN_AFTER_CUT = 16  # `cache_reuse` for a prompt that had to be truncated
# Checkpoints are taken this many tokens before a prompt's end. The next prompt of a chat often diverges a
# little before the end, because templates drop the opening of an earlier reply's thinking.
CHECKPOINTS_BEFORE_END = (8, 64)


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
    max_draft: int | None = None  # a lower limit than the drafters' own on a draft's length; 0 drafts nothing
    images: Mapping[int, Image] = field(default_factory=dict)  # by the index of their first token
    index: int = 0  # among the prompts of one call; hooks are told it
    needs_logits: bool = True  # unless `on_token` reads them, they may stay on a GPU


class Listener:
    """Told of a job's progress, in whichever thread runs the step. An exception fails that job alone."""

    def on_progress(self, n_done: int, n_prompt: int) -> None:
        """Part of the prompt is in the cache."""

    def on_rows(self, index: int, rows: np.ndarray) -> None:
        """The output [n, V] for the tokens from `index` on. Copy what you keep."""

    def on_token(self, token: int, logits: Row) -> bool:
        """A token was sampled from these logits [V], which are an array if `needs_logits`. True stops."""
        return False

    def on_finish(self, job: "Job") -> None:
        """Called once, however the job ended."""


@dataclass
class Timings:
    n_cached: int = 0  # prompt tokens that came from the cache
    n_prompt: int = 0  # prompt tokens that were computed
    n_generated: int = 0  # a stop token counts
    n_drafts: int = 0
    n_drafted: int = 0  # the guesses in them, which the model checked
    n_accepted: int = 0  # those that were right
    prompt_s: float = 0.0
    generation_s: float = 0.0  # from the end of the prompt to the last token, sampling included
    sampling_s: float = 0.0

    def __str__(self) -> str:
        drafts = f"; drafts: {self.n_accepted} of {self.n_drafted} tokens accepted" if self.n_drafted else ""
        return (
            f"prompt: {self.n_prompt} tokens in {self.prompt_s:.3f} s, and {self.n_cached} cached; "
            f"generation: {self.n_generated} tokens in {self.generation_s:.3f} s{drafts}"
        )


class NonFiniteOutput(NumericalError):
    """As opposed to a listener's or a hook's own error."""


class Job:
    """A request under way. Only the scheduler changes it."""

    _numbers = itertools.count()

    def __init__(self, request: Request, listener: Listener, runner: Runner) -> None:
        self.request = request
        self.listener = listener
        self.number = next(self._numbers)
        self.thread = threading.get_ident()  # that submitted it
        self._n_ctx = runner.n_ctx
        self._width = runner.model.config.width
        # The prompt and what was generated, less what a context shift has dropped.
        self.tokens, self.keep = _fit(request, runner)
        self.n_prompt = len(self.tokens)
        self.truncated = self.n_prompt < len(request.prompt)  # whether any token was dropped
        self.images = ImageRuns(request.images, self.n_prompt, runner.n_batch)
        # The tokens as the prefix cache knows them: an image's are made from its digest.
        self.cache_keys = self.images.cache_keys(self.tokens)
        self.sequence = CachedSequence()  # those of them that are computed, and perhaps a draft
        # Lengths at which recurrent state or a sliding window is kept, for a later prompt to resume from.
        self.checkpoints = {self.n_prompt - n for n in CHECKPOINTS_BEFORE_END if n < self.n_prompt}
        self.checkpoints.update(self.images.ends)  # for another question about one
        # The first token whose output is still needed. Those before it may come from the cache.
        self.next_row = self.n_prompt - 1
        if request.rows_from is not None:
            self.next_row = max(0, min(self.next_row, request.rows_from))
        self.timings = Timings()
        self.steps_waited = 0
        self.debt_s = 0.0  # time spent on its sampling; see fairness.py
        self.group = self.thread  # whose it is, for fairness: one thread's, or in the server one request's
        self.preempted = False
        self.cancelled = False
        self.finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
        self.error: Exception | None = None
        self._early_token: int | None = None
        self._clock = time.perf_counter()

    @property
    def n_pending(self) -> int:
        """The tokens that have yet to be sent through the model."""
        return max(0, len(self.tokens) - len(self.sequence.tokens))

    @property
    def in_prefill(self) -> bool:
        return not self.timings.n_generated

    @property
    def is_decoding(self) -> bool:
        """Whether all that is pending is the token that was just sampled."""
        return self.n_pending == 1 and not self.in_prefill

    @property
    def waits_for_image(self) -> bool:
        """Whether the next token is an image's, which has yet to be encoded."""
        return bool(self.request.images) and self.images.needs_encoding(len(self.sequence.tokens))

    @property
    def min_shifted_run(self) -> int:
        """The shortest run of cached tokens that is worth a K-shift to reuse; 0 moves none."""
        if self.request.images:
            return 0
        return self.request.cache_reuse or (MIN_RUN_AFTER_CUT if self.truncated else 0)

    @property
    def accepts_shifted_keys(self) -> bool:
        """Whether it may reuse keys that a K-shift moved, which are only approximately right."""
        return self.keep is not None or self.min_shifted_run > 0

    @property
    def room_for_draft(self) -> int:
        request = self.request
        room = self._n_ctx - len(self.tokens)
        if request.max_tokens is not None:
            room = min(room, request.max_tokens - self.timings.n_generated - 1)
        return room if request.max_draft is None else min(room, request.max_draft)

    @property
    def has_room_to_go_on(self) -> bool:
        """Whether the next token leaves it short of its limits."""
        is_last = self.timings.n_generated + 1 == self.request.max_tokens
        return not is_last and len(self.tokens) + 1 < self._n_ctx

    def reusable_prefix(self) -> list[int]:
        return self.cache_keys[: self.next_row] if self.request.cache_prompt else []

    def begin(self, sequence: CachedSequence) -> None:
        """Leave the queue, with the tokens that the prefix cache had."""
        self.sequence = sequence
        sequence.checkpoints = self.checkpoints
        self.lap()  # time in the queue counts towards nothing
        if self.in_prefill:
            self.timings.n_cached = len(sequence.tokens)
            self.listener.on_progress(self.timings.n_cached, self.n_prompt)

    def note_divergence(self, n_tokens: int) -> None:
        """The prompt leaves an earlier one here, as after a system prompt. Later ones probably will too."""
        sequence = self.sequence
        if n_tokens >= len(sequence.tokens) + PAGE_SIZE:
            self.checkpoints.add(n_tokens)
        if n_tokens >= PAGE_SIZE and not 0 < sequence.branch_point <= n_tokens:
            sequence.branch_point = n_tokens

    def next_chunk(self, limit: int, draft: Sequence[int] = ()) -> Chunk:
        """Up to `limit` pending tokens, and then a draft of those that may follow."""
        start = len(self.sequence.tokens)
        stop = self.images.boundary(start, min(len(self.tokens), start + limit))
        n_outputs = max(0, stop - max(start, self.next_row)) + len(draft)
        checkpoints = range(stop, stop + len(draft)) if draft else self.checkpoints
        tokens = [*self.cache_keys[start:stop], *draft]
        return self._completed(Chunk(self.sequence, tokens, n_outputs, checkpoints))

    def chunk_ahead(self) -> Chunk:
        """For the token that is yet to be sampled, with 0 in its place."""
        return self._completed(Chunk(self.sequence, [0]))

    def sample_early(self, logits: Row) -> int:
        """Choose the next token now, so that a pass can start on it. `advance` must follow, and adds it."""
        _check_finite(logits, len(self.tokens))
        before_s = self.timings.sampling_s
        self._early_token = self._choose(logits)
        self.debt_s += self.timings.sampling_s - before_s
        return self._early_token

    def advance(self, n_done: int, rows: Rows, draft: Sequence[int] = ()) -> str | None:
        """Use the output of a chunk that ended at `n_done`, and of its draft. Returns the reason if finished.

        Every token is sampled exactly as it would be without a draft. Where the draft guessed it, the logits
        that follow it are already here.
        """
        timings = self.timings
        n_own = len(rows) - len(draft)
        self._report(n_done, rows[:n_own])
        if self.in_prefill:
            timings.n_prompt = max(timings.n_prompt, n_done - timings.n_cached)
            timings.prompt_s += self.lap()
            self.listener.on_progress(timings.n_cached + timings.n_prompt, self.n_prompt)
        else:
            timings.generation_s += self.lap()
        if n_done < len(self.tokens):
            return None
        if draft:
            timings.n_drafts += 1
            timings.n_drafted += len(draft)
        reason = self._sample(rows[n_own - 1])
        for row, guess in enumerate(draft, n_own):
            if self.tokens[-1] != guess:
                break
            timings.n_accepted += 1
            if reason or self.cancelled:
                break
            self._report(len(self.tokens), rows[row : row + 1])
            reason = self._sample(rows[row])
        return reason

    def forget(self, start: int, count: int) -> None:
        del self.tokens[start : start + count]
        del self.cache_keys[start : start + count]
        self.next_row -= count
        self.truncated = True

    def lap(self) -> float:
        """Seconds since the last call."""
        before = self._clock
        self._clock = time.perf_counter()
        return self._clock - before

    def _completed(self, chunk: Chunk) -> Chunk:
        request = self.request
        chunk.index = request.index
        if request.sampler and not request.needs_logits and request.rows_from is None:
            chunk.n_candidates = request.sampler.n_candidates
        return self.images.complete(chunk, self._width) if request.images else chunk

    def _report(self, n_done: int, rows: Rows) -> None:
        for logits in rows if isinstance(rows, list) else [rows]:
            _check_finite(logits, n_done)
        if len(rows):
            self.next_row = n_done
            if self.request.rows_from is not None:
                assert isinstance(rows, np.ndarray)
                self.listener.on_rows(n_done - len(rows), rows)

    def _sample(self, logits: Row) -> str | None:
        request = self.request
        timings = self.timings
        if request.sampler is None or request.max_tokens == 0:
            return "length"
        token = self._choose(logits) if self._early_token is None else self._early_token
        self._early_token = None
        self.tokens.append(token)
        self.cache_keys.append(token)
        timings.n_generated += 1
        timings.generation_s += self.lap()
        if self.listener.on_token(token, logits) or token in request.stop_tokens:
            return "stop"
        full = self.keep is None and len(self.tokens) >= self._n_ctx
        return "length" if full or timings.n_generated == request.max_tokens else None

    def _choose(self, logits: Row) -> int:
        assert self.request.sampler
        started = time.perf_counter()
        token = self.request.sampler.sample(logits, self.tokens)
        self.timings.sampling_s += time.perf_counter() - started
        return token


def _check_finite(logits: Row, n_done: int) -> None:
    if isinstance(logits, DeviceRow):
        few = logits.logits  # for so few, these two are the quickest, and both find a NaN
        finite = math.isfinite(few[few.argmax()]) and math.isfinite(few[few.argmin()])
    else:
        finite = bool(np.isfinite(logits).all())
    if not finite:
        raise NonFiniteOutput(
            f"the model gave non-finite logits (NaN or infinity) within {n_done} tokens; "
            "its weights may be damaged"
        )


def _fit(request: Request, runner: Runner) -> tuple[list[int], int | None]:
    """Check a request. Returns the tokens to run, and how many a context shift keeps."""
    config = runner.model.config
    n_ctx = runner.n_ctx
    keep = request.keep
    tokens = check_tokens(request.prompt, config.n_vocab)
    if not tokens:
        raise InvalidInputError("the prompt has no tokens")
    if not config.causal and (request.sampler or request.images or not request.hidden):
        raise UnsupportedError("this model is an encoder: it gives embeddings of text, and cannot generate")
    limit = n_ctx if request.sampler is None or request.max_tokens == 0 else n_ctx - 1
    if keep is not None:
        if runner.state_bytes:
            raise UnsupportedError("a recurrent model cannot shift its context; use a larger context instead")
        if request.images:
            raise UnsupportedError("a prompt with images cannot shift its context; use a larger one instead")
        if n_ctx < MIN_SHIFTED:
            raise InvalidInputError(f"a context of {n_ctx} tokens is too small to shift")
        keep = min(len(tokens) if keep < 0 else keep, n_ctx - MIN_SHIFTED)
        if len(tokens) > limit and request.rows_from is None:
            # Cut where shifts would have, so that a long chat finds its last turn in the cache.
            discard = (n_ctx - keep) // 2
            n_shifts = math.ceil((len(tokens) - limit) / discard)
            del tokens[keep : keep + n_shifts * discard]
    if len(tokens) > limit:
        raise ContextOverflowError(
            f"the prompt has {len(tokens)} tokens, which is too many for a context of {n_ctx}"
        )
    return tokens, keep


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
