"""Constrained decoding (structured output): at each step, the mask of tokens that a grammar allows.

llguidance does the parsing, and is imported only when a grammar is used. Counterpart: `llama_grammar`.
"""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np

from refllm.engine.gbnf import gbnf_to_lark
from refllm.engine.vocabulary import TokenBytes
from refllm.errors import InvalidInputError

# Left free, a small model can go on with white space for ever.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n{1,2}[ \t]{0,20}", "coerce_one_of": True}
# No token forcing: text that the grammar dictates may be written in any tokenization.
_ANY_TOKENIZATION = '%llguidance {"no_forcing": true}\n'

# An ambiguous grammar gets slower with every token, and all requests wait for it. Others take milliseconds.
MAX_STEP_SECONDS = 1.0

_tokenizers: WeakKeyDictionary[TokenBytes, Any] = WeakKeyDictionary()


@dataclass(frozen=True)
class Grammar:
    text: str
    notation: Literal["gbnf", "lark"] = "gbnf"
    alternative: "Grammar | None" = None  # the text may follow this one instead

    @classmethod
    def from_text(cls, text: str) -> "Grammar":
        """GBNF, or Lark if it starts with %llguidance, as in llama.cpp."""
        if not isinstance(text, str):
            raise InvalidInputError(f"a grammar must be a string, not {type(text).__name__}")
        return cls(text, "lark" if text.startswith("%llguidance") else "gbnf")

    @classmethod
    def from_json_schema(cls, schema: str | Mapping[str, Any] | bool) -> "Grammar":
        try:
            parsed = json.loads(schema) if isinstance(schema, str) else schema
            if parsed is not True and not isinstance(parsed, Mapping):
                raise ValueError("it must be an object")
            text = json.dumps(
                {"x-guidance": _JSON_OPTIONS} | ({} if parsed is True else _close_objects(parsed))
            )
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidInputError(f"the JSON schema is not valid: {error}") from None
        return cls(f"start: %json {text}\n", "lark")


def _close_objects(schema: Mapping[str, Any]) -> dict[str, Any]:
    """As in llama.cpp, a schema that lists properties is an object with no others, unless it says so.

    Otherwise a model goes on inventing keys. Parts that add up to one object have to stay open.
    """

    def close(node: Any) -> Any:
        if isinstance(node, list):
            return [close(item) for item in node]
        if not isinstance(node, Mapping):
            return node
        node = dict(node)
        if isinstance(listed := node.get("properties"), Mapping):
            if node.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
                return node
            node.setdefault("type", "object")
            if set(node.get("required", ())) <= listed.keys():
                node.setdefault("additionalProperties", False)
        for key in node.keys() & {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf"}:
            node[key] = close(node[key])
        for key in node.keys() & ({"properties"} if extended else {"properties", "$defs", "definitions"}):
            if isinstance(node[key], Mapping):
                node[key] = {name: close(value) for name, value in node[key].items()}
        return node

    extended = any(map(_extends, _objects_in(schema)))
    return close(schema)


def _extends(node: Mapping[str, Any]) -> bool:
    """Whether this part of a schema may add properties to a definition."""
    parts = node.get("allOf")
    if not isinstance(parts, list):
        return "properties" in node and any(key in node for key in ("$ref", "anyOf", "oneOf"))
    return len(parts) > (0 if "properties" in node else 1)


def _objects_in(value: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping):
        yield value
    for child in value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ():
        yield from _objects_in(child)


class Matcher:
    """One generation's parser state in a grammar."""

    def __init__(self, grammar: Grammar, vocabulary: TokenBytes) -> None:
        from llguidance import LLMatcher, LLParserLimits

        self._vocabulary = vocabulary
        lark = grammar.text if grammar.notation == "lark" else gbnf_to_lark(grammar.text, self._token_id)
        limits = LLParserLimits(step_max_items=50_000_000, verbose_errors=False)  # GBNF parses byte by byte
        compiled = json.dumps({"grammars": [{"lark_grammar": _ANY_TOKENIZATION + lark}]})
        self._parser = LLMatcher(_tokenizer(vocabulary), compiled, log_level=0, limits=limits)
        self._ended = False
        self._check()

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

    def _step(self, function: Callable[..., Any], *args: int) -> Any:
        started = time.thread_time()
        result = function(*args)
        self._check()
        if time.thread_time() - started > MAX_STEP_SECONDS:
            raise InvalidInputError(
                f"the grammar is too ambiguous: one token took over {MAX_STEP_SECONDS:g} s to check"
            )
        return result

    def _check(self) -> None:
        if self._parser.is_error():
            cause = re.sub(r"^at \d+\(\d+\): ", "", self._parser.get_error().strip().splitlines()[0])
            cause = "no token can continue it" if cause.startswith("NoExtension") else cause
            raise InvalidInputError(f"the grammar or schema cannot be used: {cause[:300]}")

    def _token_id(self, name: str) -> int:
        try:
            return self._vocabulary.pieces.index(name.encode())
        except ValueError:
            raise InvalidInputError(f"{name} is not a token of this model") from None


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


def matcher_for(grammar: Grammar, vocabulary: TokenBytes) -> Matcher | EitherMatcher:
    matcher = Matcher(grammar, vocabulary)
    other = grammar.alternative
    return EitherMatcher(matcher, matcher_for(other, vocabulary)) if other else matcher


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
