"""Constrained decoding (structured output): at each step, the mask of tokens that a grammar allows.

llguidance does the parsing, and is imported only when a grammar is used. Counterpart: `llama_grammar`.
"""

import json
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np

from refllm.engine.gbnf import gbnf_to_lark
from refllm.engine.vocabulary import TokenBytes
from refllm.errors import InvalidInputError
from refllm.grammars.limits import PARSER_LIMITS, compile_on_trial, grammar_error, with_large_stack
from refllm.grammars.writer import json_grammar

# No token forcing: text that the grammar dictates may be written in any tokenization.
_ANY_TOKENIZATION = '%llguidance {"no_forcing": true}\n'

# An ambiguous grammar gets slower with every token, and all requests wait for it. Others take milliseconds.
MAX_STEP_SECONDS = 1.0

_tokenizers: WeakKeyDictionary[TokenBytes, Any] = WeakKeyDictionary()
# A request's choices, and an agent's turns, use the same few grammars again and again.
_N_KEPT = 3
_compiled: WeakKeyDictionary[TokenBytes, list[tuple[tuple[str, str], Any]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Grammar:
    text: str
    notation: Literal["gbnf", "lark"] = "gbnf"
    alternative: "Grammar | None" = None  # the text may follow this one instead
    is_json: bool = False  # in a chat, it then applies to the content and leaves the thinking free

    @classmethod
    def from_text(cls, text: str) -> "Grammar":
        """GBNF, or Lark if it starts with %llguidance, as in llama.cpp."""
        if not isinstance(text, str):
            raise InvalidInputError(f"a grammar must be a string, not {type(text).__name__}")
        return cls(text, "lark" if text.startswith("%llguidance") else "gbnf")

    @classmethod
    def from_json_schema(cls, schema: str | Mapping[str, Any] | bool, strict: bool = False) -> "Grammar":
        """A keyword that no grammar can enforce is logged, or if `strict`, refused."""
        try:
            parsed = json.loads(schema if isinstance(schema, str) else json.dumps(schema, default=dict))
            if parsed is not True and not isinstance(parsed, dict):
                raise ValueError("it must be an object")
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidInputError(f"the JSON schema is not valid: {error}") from None
        return cls(json_grammar(parsed, strict), "lark", is_json=True)


class Matcher:
    """One generation's parser state in a grammar."""

    def __init__(self, grammar: Grammar, vocabulary: TokenBytes) -> None:
        self._vocabulary = vocabulary
        self._parser = _compile(grammar, vocabulary).deep_copy()
        self._ended = False

    def allows(self, token: int) -> bool:
        if token in self._vocabulary.ends:
            return self._ended or self._parser.is_accepting()
        return not self._ended and self._parser.validate_tokens([token]) == 1

    def allowed(self) -> np.ndarray:
        """The ids of all tokens that may come next."""
        if self._ended or self._parser.is_stopped():
            return np.array(sorted(self._vocabulary.ends), np.int64)
        bits = np.frombuffer(self._step(self._parser.compute_bitmask), np.uint8)
        return np.flatnonzero(np.unpackbits(bits, count=self._vocabulary.n_vocab, bitorder="little"))

    def accept(self, token: int) -> None:
        if token in self._vocabulary.ends and (self._ended or self._parser.is_accepting()):
            self._ended = True
        else:
            self._step(self._parser.consume_token, token)

    def catch_up(self, parts: Iterable[bytes | int]) -> bool:
        """Accept text and control tokens that are already written. If they do not fit, accept none."""
        tokens: list[int] = []
        for part in parts:
            if isinstance(part, int):
                tokens.append(part)
            else:  # a token for each byte, since the tokenizer might add a space
                tokens += (self._vocabulary.byte_tokens.get(byte, -1) for byte in part)
        if -1 in tokens or (tokens and self._step(self._parser.validate_tokens, tokens) < len(tokens)):
            return False
        self._step(self._parser.consume_tokens, tokens)
        return True

    def _step(self, function: Callable[..., Any], *args: Any) -> Any:
        started = time.thread_time()
        result = function(*args)
        if self._parser.is_error():
            raise grammar_error(self._parser.get_error())
        if time.thread_time() - started > MAX_STEP_SECONDS:
            raise InvalidInputError(
                f"the grammar is too ambiguous: one token took over {MAX_STEP_SECONDS:g} s to check"
            )
        return result


class EitherMatcher:
    """Follows two grammars until the text rules one out.

    Two branches of one grammar would not do: llguidance's lexer commits to the longest lexeme under way.
    """

    def __init__(self, *matchers: "Matcher | EitherMatcher") -> None:
        self._matchers = list(matchers)

    def allows(self, token: int) -> bool:
        return any(matcher.allows(token) for matcher in self._matchers)

    def allowed(self) -> np.ndarray:
        return reduce(np.union1d, (matcher.allowed() for matcher in self._matchers))

    def accept(self, token: int) -> None:
        self._matchers = [matcher for matcher in self._matchers if matcher.allows(token)]
        for matcher in self._matchers:
            matcher.accept(token)

    def catch_up(self, parts: Iterable[bytes | int]) -> bool:
        parts = list(parts)
        fitting = [matcher for matcher in self._matchers if matcher.catch_up(parts)]
        self._matchers = fitting or self._matchers
        return bool(fitting)


def matcher_for(grammar: Grammar, vocabulary: TokenBytes) -> Matcher | EitherMatcher:
    matcher = Matcher(grammar, vocabulary)
    other = grammar.alternative
    return EitherMatcher(matcher, matcher_for(other, vocabulary)) if other else matcher


def _compile(grammar: Grammar, vocabulary: TokenBytes) -> Any:
    """llguidance's parser at the start of the grammar. It is shared, so only its copies may advance."""
    from llguidance import LLMatcher, LLParserLimits

    key = (grammar.notation, grammar.text)
    recent = _compiled.get(vocabulary, [])
    parser = dict(recent).get(key)
    if parser is None:
        lark = grammar.text if grammar.notation == "lark" else gbnf_to_lark(grammar.text, vocabulary.token_id)
        source = json.dumps({"grammars": [{"lark_grammar": _ANY_TOKENIZATION + lark}]})
        compile_on_trial(source)
        tokenizer = _tokenizer(vocabulary)
        limits = LLParserLimits(**PARSER_LIMITS)
        parser = with_large_stack(lambda: LLMatcher(tokenizer, source, log_level=0, limits=limits))
        if parser.is_error():
            raise grammar_error(parser.get_error())
        _compiled[vocabulary] = [(key, parser), *recent][:_N_KEPT]
    return parser


def _tokenizer(vocabulary: TokenBytes) -> Any:
    """llguidance's token trie, built once."""
    from llguidance import LLTokenizer, TokenizerWrapper

    if vocabulary not in _tokenizers:
        if not vocabulary.ends:
            raise InvalidInputError("a grammar needs a model that has an end-of-text token")
        _tokenizers[vocabulary] = LLTokenizer(
            TokenizerWrapper(_TokenizerAdapter(vocabulary)), eos_token=sorted(vocabulary.ends)
        )
    return _tokenizers[vocabulary]


class _TokenizerAdapter:
    """The shape in which llguidance takes a tokenizer."""

    def __init__(self, vocabulary: TokenBytes) -> None:
        self.eos_token_id = min(vocabulary.ends)
        self.bos_token_id = None
        self.tokens = vocabulary.pieces
        self._encode = vocabulary.encode
        self.special_token_ids = sorted({*vocabulary.control, *vocabulary.ends})

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text)
