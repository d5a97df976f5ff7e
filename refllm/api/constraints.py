"""What steers a chat reply as the parser follows it: the grammar in force, and the budget for thinking."""

import numpy as np

from refllm.api.chat import ChatOptions, ChatPrompt
from refllm.engine.grammar import EitherMatcher, Grammar, Matcher, matcher_for
from refllm.engine.vocabulary import TokenBytes
from refllm.errors import InvalidInputError
from refllm.text import ReplyParser, Tokenizer
from refllm.text.reply_syntax import ThinkingSyntax


class ReplyConstraint:
    """`matcher` holds the next token, or is None while the model is free. All grammars compile at the start.

    Under `tool_choice: auto` the grammar is lazy: it takes hold when the parser sees a call begin.
    """

    def __init__(self, chat: ChatPrompt, grammar: Grammar | None, vocabulary: TokenBytes) -> None:
        if chat.grammar and grammar:
            raise InvalidInputError("a grammar cannot be combined with response_format or a forced tool call")
        self._tokenizer = chat.tokenizer
        self.matcher: Matcher | EitherMatcher | None = None
        self._after_thinking: Matcher | EitherMatcher | None = None
        self._lazy: Matcher | None = None
        if grammar and not grammar.is_json:  # the caller's own grammar describes the raw text
            matcher = matcher_for(grammar, vocabulary)
            if chat.format.reasoning_open:
                self._after_thinking = matcher
            else:
                self.matcher = matcher
            return
        if whole := chat.grammar_with(grammar) if grammar else chat.grammar:
            self.matcher = matcher_for(whole, vocabulary)
            if chat.prefill and not chat.format.forced:  # if it does not start the JSON, that follows it
                self.matcher.catch_up([chat.prefill.encode(errors="replace")])
        if chat.lazy_grammar:
            self._lazy = Matcher(chat.lazy_grammar, vocabulary)

    def update(self, parser: ReplyParser, unparsed: bytes) -> None:
        """After each token. `unparsed` is what has been written but not yet given to the parser."""
        if self._after_thinking and not parser.is_thinking:
            self.matcher = self._after_thinking
            self._after_thinking = None
        start = parser.call_start
        # To the grammar of a whole reply, a call that cuts the thinking short is only more thinking.
        if self._lazy and start and (self.matcher is None or start.in_thinking):
            parts = self._tokenizer.split_control(start.text)
            if self._lazy.catch_up([*(p if isinstance(p, int) else p.encode() for p in parts), unparsed]):
                self.matcher = self._lazy
                self._lazy = None


class ReasoningBudget:
    """A logits processor that forces the end of the thinking after some tokens of it."""

    def __init__(
        self, thinking: ThinkingSyntax, is_open: bool, tokenizer: Tokenizer, options: ChatOptions
    ) -> None:
        self._closing = tokenizer.encode(options.reasoning_budget_message, add_special=False)
        self._closing += tokenizer.encode(thinking.closing.strip(), add_special=False, parse_special=True)
        # Some templates have no switch, and think whatever they are told.
        self.budget = 0 if options.reasoning is False else options.reasoning_budget
        self._n_thought = 0
        self._is_thinking = is_open

    def update(self, parser: ReplyParser) -> None:
        """After each token."""
        if self._is_thinking and parser.is_thinking:
            self._n_thought += 1
        else:  # should the model think again, it gets no new budget
            self._n_thought = min(self._n_thought, self.budget)
        self._is_thinking = parser.is_thinking

    @property
    def is_forcing(self) -> bool:
        """Whether it decides the next token. Otherwise it changes nothing."""
        n_over = self._n_thought - self.budget
        return self._is_thinking and self.budget >= 0 and 0 <= n_over < len(self._closing)

    def __call__(self, tokens: np.ndarray, logits: np.ndarray) -> np.ndarray:
        if self.is_forcing:
            logits[:] = -np.inf
            logits[self._closing[self._n_thought - self.budget]] = 0
        return logits
