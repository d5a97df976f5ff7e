"""The small classes that scripts for llama-cpp-python import beside `Llama`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from refllm.engine.grammar import Grammar
from refllm.engine.sampler import LogitsProcessor
from refllm.files import read_text

StoppingCriteria = Callable[[np.ndarray, np.ndarray], bool]

# llama.cpp's numbers, under the names by which scripts pass them to `Llama`.
GGML_TYPE_F32 = 0
GGML_TYPE_F16 = 1
GGML_TYPE_Q4_0 = 2
GGML_TYPE_Q8_0 = 8
LLAMA_POOLING_TYPE_NONE, LLAMA_POOLING_TYPE_MEAN, LLAMA_POOLING_TYPE_CLS, LLAMA_POOLING_TYPE_LAST = range(4)
LLAMA_POOLING_TYPE_RANK = 4
LLAMA_ROPE_SCALING_TYPE_NONE, LLAMA_ROPE_SCALING_TYPE_LINEAR, LLAMA_ROPE_SCALING_TYPE_YARN = range(3)


@dataclass(frozen=True)
class LlamaGrammar:
    """A grammar is checked when it is first used, since it can name a model's tokens."""

    grammar: Grammar

    @classmethod
    def from_string(cls, grammar: str, verbose: bool = True) -> "LlamaGrammar":
        return cls(Grammar.from_text(grammar))

    @classmethod
    def from_file(cls, file: str | os.PathLike[str], verbose: bool = True) -> "LlamaGrammar":
        return cls.from_string(read_text(file))

    @classmethod
    def from_json_schema(cls, json_schema: str | Mapping[str, Any], verbose: bool = True) -> "LlamaGrammar":
        return cls(Grammar.from_json_schema(json_schema))


class ContextSizes(NamedTuple):
    """The fields of llama.cpp's `llama_context_params` that libraries read."""

    n_ctx: int
    n_batch: int
    n_threads: int | None


class LogitsProcessorList(list[LogitsProcessor]):
    def __call__(self, input_ids: np.ndarray, scores: np.ndarray) -> np.ndarray:
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


class StoppingCriteriaList(list[StoppingCriteria]):
    def __call__(self, input_ids: np.ndarray, logits: np.ndarray) -> bool:
        verdicts = [criterion(input_ids, logits) for criterion in self]  # each sees every token
        return any(verdicts)


@dataclass(frozen=True)
class LlamaRAMCache:
    """For `Llama.set_cache`: how much memory earlier prompts may take."""

    capacity_bytes: int = 2 << 30


LlamaCache = LlamaRAMCache  # its older name


@dataclass(frozen=True)
class LlamaTokenizer:
    """What `Llama.tokenizer` returns."""

    tokenize: Callable[..., list[int]]
    detokenize: Callable[..., bytes]

    def encode(self, text: str, add_bos: bool = True, special: bool = True) -> list[int]:
        return self.tokenize(text, add_bos, special)

    def decode(self, tokens: list[int]) -> str:
        return self.detokenize(tokens).decode(errors="ignore")


@dataclass(frozen=True, eq=False)
class LlamaState:
    """What `Llama.save_state` returns. It can be pickled."""

    input_ids: np.ndarray
    scores: np.ndarray = field(repr=False)  # the last rows of logits: all with `logits_all`, else one
    n_tokens: int
    llama_state: bytes = field(repr=False)  # the cache, in the format of a prompt cache file
    llama_state_size: int
    seed: int | None
