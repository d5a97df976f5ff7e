"""One request's output: incremental detokenization, stop strings, logprobs and chat reply parsing."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from refllm.api.chat import ChatPrompt
from refllm.api.constraints import ReasoningBudget, ReplyConstraint
from refllm.api.task import Task
from refllm.backends.gpu_program import LogitsGone, Row, whole
from refllm.engine.engine import Engine
from refllm.engine.grammar import Grammar
from refllm.engine.job import Job, Request
from refllm.engine.logprobs import Logprobs, logprobs_of
from refllm.engine.sampler import LogitsProcessor, Sampler
from refllm.engine.sampling import Sampling, check_number
from refllm.engine.vocabulary import TokenBytes
from refllm.text import TextStream, Tokenizer


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None  # None goes on until the model stops or the context is full
    stop: str | Sequence[str] = ()  # the text ends just before the first of these
    stop_tokens: Collection[int] = ()  # these end it as the model's own end of text does
    grammar: Grammar | None = None
    logprobs: int | None = None  # if set, each token's log-probability, with this many alternatives
    prompt_logprobs: bool = False  # the same for the prompt's tokens
    special: bool = False  # whether control tokens are spelled out in the text
    keep: int | None = None  # see `Request` for these four
    cache_prompt: bool = True
    cache_reuse: int = 0
    max_draft: int | None = None
    logits_processors: Sequence[LogitsProcessor] = ()
    # Given the context and the logits that follow it, before the token that they led to is added.
    stop_when: Callable[[np.ndarray, np.ndarray], bool] | None = None
    on_logits: Callable[[int, np.ndarray], None] | None = None  # (index of a token, logits [n, V] from it on)
    logits_from: int | None = None  # the first token that `on_logits` needs; by default the prompt's last
    # As `on_logits`, but once, for those that the last token came from, so that the others can stay on a GPU.
    # It is not called if the GPU has gone on meanwhile, as it may after a stop string or a cancellation.
    on_last_logits: Callable[[int, np.ndarray], None] | None = None
    index: int = 0  # among the prompts of one call; hooks are told it

    def __post_init__(self) -> None:
        minimums = {"max_tokens": 0, "logprobs": 0, "keep": -1, "cache_reuse": 0, "max_draft": 0}
        for name, low in minimums.items():
            if (value := getattr(self, name)) is not None:
                check_number(name, value, whole=True, low=low)


@dataclass(frozen=True)
class Piece:
    """What is new since the last piece. Text that may start a stop string comes later, if at all."""

    text: str = ""
    tokens: Sequence[int] = ()
    logprobs: Sequence[Logprobs] = ()
    deltas: Sequence[dict[str, Any]] = ()  # in a chat: the text sorted into content, thinking and tool calls
    progress: tuple[int, int] | None = None  # during prefill: tokens done, and tokens in all
    finish_reason: str | None = None  # on the last piece: stop, length, tool_calls, cancelled or error


class Generation(Task):
    """Iterate over it for the pieces, or `wait` for the result. Either raises its error, if it fails.

    With `on_piece`, the pieces go there instead, in the thread that runs the engine; after the last one,
    `wait` returns or raises at once.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocabulary: TokenBytes,
        prompt: list[int] | ChatPrompt,
        options: GenerationOptions,
        on_piece: Callable[[Piece], object] | None = None,
    ) -> None:
        super().__init__()
        chat = self._chat = prompt if isinstance(prompt, ChatPrompt) else None
        self.prompt = prompt.tokens if isinstance(prompt, ChatPrompt) else prompt
        self.options = options
        self._vocabulary = vocabulary
        self._ends = {*vocabulary.ends, *options.stop_tokens}
        self.tokens: list[int] = []  # those generated, without the one that ended the generation
        self.end_token: int | None = None
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []  # from the second token on
        self.finish_reason: str | None = None
        self._texts: list[str] = []
        self._n_sent = 0
        self._pieces: deque[Piece] = deque()
        self._on_piece = on_piece
        self._send = on_piece or self._pieces.append
        stop: list[Any] = (
            list(options.stop) if isinstance(options.stop, list | tuple | set) else [options.stop]
        )
        # In a chat, the caller's stop strings apply to the content only, so they go to the parser.
        self._stream = TextStream(chat.stop if chat else stop)
        self._parser = chat.parser(stop) if chat else None
        self._unsettled = ""  # text that the parser may yet find to be part of a stop string
        self._n_settled = 0

        self._last_logits: Row | None = None
        self._budget = None
        if chat and chat.format.reasoning and (thinking := chat.format.turn.thinking):
            self._budget = ReasoningBudget(thinking, chat.format.reasoning_open, tokenizer, chat.options)
        self._constraint = ReplyConstraint(chat, options.grammar, vocabulary) if chat else None
        self._sampler = Sampler(
            options.sampling, vocabulary, None if chat else options.grammar, self._processors()
        )
        if self._constraint:
            self._sampler.matcher = self._constraint.matcher
        self.seed = self._sampler.seed

    def start(self, engine: Engine) -> Self:
        options = self.options
        rows_from = None
        if options.on_logits:
            rows_from = len(self.prompt) - 1 if options.logits_from is None else options.logits_from
        request = Request(
            self.prompt,
            self._sampler,
            options.max_tokens,
            self._ends,
            options.keep,
            options.cache_prompt,
            options.cache_reuse,
            0 if options.prompt_logprobs else rows_from,
            max_draft=options.max_draft,
            images=self._chat.images if self._chat else {},
            index=options.index,
            needs_logits=self._reads_logits(),
        )
        return self.submit(engine, request)

    def _reads_logits(self) -> bool:
        """Whether `on_token` must get whole rows, as a subclass's may expect."""
        overridden = type(self).on_token is not Generation.on_token
        return overridden or self.options.stop_when is not None or self.options.logprobs is not None

    def __iter__(self) -> Iterator[Piece]:
        """Leaving the loop early cancels the generation."""
        try:
            while self._pieces or not self.done:
                self._run_until(lambda: self._pieces or self.done)
                while self._pieces:
                    piece = self._pieces.popleft()
                    if piece.finish_reason != "error":
                        yield piece
            self.wait()
        finally:
            self.cancel()

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a chat message, with its `reasoning_content` and `tool_calls` if it has them."""
        return self._parser.message if self._parser else {"role": "assistant", "content": self.text}

    @property
    def stopped_by(self) -> str | None:
        """The stop string that ended the text."""
        return (self._parser.stopped_by if self._parser else None) or self._stream.stopped_by

    @property
    def context(self) -> list[int]:
        """The prompt and sampled tokens, less any that a context shift dropped: what the KV cache holds."""
        return list(self.job.tokens)

    def on_progress(self, n_done: int, n_prompt: int) -> None:
        self._send(Piece(progress=(n_done, n_prompt)))

    def on_rows(self, index: int, rows: np.ndarray) -> None:
        if self.options.on_logits:
            self.options.on_logits(index, rows)
        if self.options.prompt_logprobs and not self.tokens:
            for token, logits in zip(self.prompt[index + 1 :], rows, strict=False):
                self.prompt_logprobs.append(logprobs_of(token, logits, self.options.logprobs or 0))

    def on_token(self, token: int, logits: Row) -> bool:
        options = self.options
        if options.on_last_logits:
            self._last_logits = logits
        if options.stop_when and options.stop_when(
            np.array(self.prompt + self.tokens, np.intc), whole(logits)
        ):
            return True
        if token in self._ends:
            self.end_token = token
            if options.special:
                self._publish(self._stream.feed(self._vocabulary.piece(token)))
            return True
        self.tokens.append(token)
        if options.logprobs is not None:
            self.logprobs.append(logprobs_of(token, whole(logits), options.logprobs))
        self._publish(self._stream.feed(self._bytes_of(token)))
        if self._parser and self._budget:
            self._budget.update(self._parser)
            self._sampler.processors = self._processors()
        if self._parser and self._constraint:
            self._constraint.update(self._parser, self._stream.held)
            self._sampler.matcher = self._constraint.matcher
        return self.stopped_by is not None

    def on_finish(self, job: Job) -> None:
        self.job = job
        self.finish_reason = job.finish_reason
        text = self._stream.finish()
        deltas = []
        try:
            self._report_last_logits()
            deltas = self._parser.feed(text) + self._parser.finish() if self._parser else []
        except Exception as error:  # whoever is waiting must still hear of the end
            job.error = error
            self.finish_reason = "error"
        text = self._settle(text)
        if self.finish_reason == "length" and self.stopped_by is not None:  # it was in the last white space
            self.finish_reason = "stop"
        has_calls = self._parser and self._parser.calls_complete and "tool_calls" in self.message
        if self.finish_reason == "stop" and has_calls:
            self.finish_reason = "tool_calls"
        if self.stopped_by is not None:
            self._n_sent = len(self.tokens)  # the unsent tokens are the stop string's
        last = self._piece(text, deltas)
        if self._on_piece is None:
            self._pieces.append(last)  # before `done`, which is where an iterating thread stops looking
        super().on_finish(job)
        if self._on_piece is not None:
            self._on_piece(last)

    def _processors(self) -> list[LogitsProcessor]:
        """Any processor takes the whole row of logits, so the budget is one only while it has work to do."""
        forcing = [self._budget] if self._budget and self._budget.is_forcing else []
        return [*self.options.logits_processors, *forcing]

    def _report_last_logits(self) -> None:
        logits = self._last_logits
        self._last_logits = None
        if logits is not None and self.options.on_last_logits and not self.job.error:
            with suppress(LogitsGone):
                self.options.on_last_logits(len(self.job.tokens) - 2, whole(logits)[None])

    def _bytes_of(self, token: int) -> bytes:
        if self.options.special or token not in self._vocabulary.control:
            return self._vocabulary.piece(token)
        return self._chat.format.piece(token) if self._chat and self._vocabulary.piece(token) else b""

    def _publish(self, text: str) -> None:
        deltas = self._parser.feed(text) if self._parser else []
        text = self._settle(text)
        if text or deltas:
            self._send(self._piece(text, deltas))

    def _settle(self, text: str) -> str:
        """Of the raw text, the new part that is known to come before any stop string."""
        if self._parser:
            n_new = self._parser.n_settled - self._n_settled
            self._n_settled += n_new
            pending = self._unsettled + text
            text, self._unsettled = pending[:n_new], pending[n_new:]
        self._texts.append(text)
        return text

    def _piece(self, text: str, deltas: list[dict[str, Any]]) -> Piece:
        start = self._n_sent
        self._n_sent = len(self.tokens)
        return Piece(text, self.tokens[start:], self.logprobs[start:], deltas, None, self.finish_reason)
