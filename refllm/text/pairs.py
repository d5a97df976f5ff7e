"""A reranker's prompt: one query and one document. Counterpart: llama-server's `format_prompt_rerank`.

An encoder takes the two between special tokens, as in `[CLS] query [SEP] document [SEP]`. A decoder, such as
Qwen3-Reranker, has a template. Markers that the query or the document spell stay plain text.
"""

import re
from itertools import groupby
from typing import NamedTuple

from refllm.errors import ModelFileError
from refllm.files import ModelFile
from refllm.text.tokenizer import Tokenizer

RERANK_TEMPLATE = "tokenizer.chat_template.rerank"


class PairPrompt(NamedTuple):
    tokens: list[int]
    n_opening: int  # the tokens before the document
    n_closing: int  # and those after it


class PairFormat:
    """For one query."""

    def __init__(self, file: ModelFile, tokenizer: Tokenizer, query: str) -> None:
        self._tokenizer = tokenizer
        self._before: list[str | int]
        self._after: list[str | int]
        template = file.get(RERANK_TEMPLATE, str, None)
        if template is None:
            end = [tokenizer.eos] if tokenizer.add_eos and tokenizer.eos is not None else []
            start = [tokenizer.bos] if tokenizer.add_bos and tokenizer.bos is not None else []
            separator = [] if tokenizer.pair_separator is None else [tokenizer.pair_separator]
            query_tokens = tokenizer.encode(query, add_special=False)
            self._before = [*start, *query_tokens, *end, *separator]
            self._after = [*end]
            self._is_divided = True
        elif template.count("{document}") == 1:
            self._before, self._after = (self._filled(half, query) for half in template.split("{document}"))
            self._is_divided = False
        else:
            raise ModelFileError(f"{RERANK_TEMPLATE} must have {{document}} once")
        self._opening = self._encode(self._before)
        self._closing = self._encode(self._after)

    def prompt(self, document: str) -> PairPrompt:
        if self._is_divided:
            tokens = [*self._opening, *self._tokenizer.encode(document, add_special=False), *self._closing]
        else:  # the template's text may merge with the document's, as a space does with the first word
            tokens = self._encode([*self._before, document, *self._after])
        return PairPrompt(tokens, len(self._opening), len(self._closing))

    def _filled(self, template: str, query: str) -> list[str | int]:
        parts: list[str | int] = []
        for piece in re.split(r"(\{query\})", template):
            parts += [query] if piece == "{query}" else self._tokenizer.split_control(piece)
        return parts

    def _encode(self, parts: list[str | int]) -> list[int]:
        tokens: list[int] = []
        for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
            if is_text:
                tokens += self._tokenizer.encode("".join(map(str, run)), add_special=False)
            else:
                tokens += map(int, run)
        return tokens
