"""The small classes that scripts for llama-cpp-python import beside `Llama`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refllm.engine.grammar import Grammar
from refllm.engine.sampler import LogitsProcessor
from refllm.files import read_text

StoppingCriteria = Callable[[np.ndarray, np.ndarray], bool]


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


class LogitsProcessorList(list[LogitsProcessor]):
    def __call__(self, input_ids: np.ndarray, scores: np.ndarray) -> np.ndarray:
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


class StoppingCriteriaList(list[StoppingCriteria]):
    def __call__(self, input_ids: np.ndarray, logits: np.ndarray) -> bool:
        verdicts = [criterion(input_ids, logits) for criterion in self]  # each sees every token
        return any(verdicts)


@dataclass(frozen=True, eq=False)
class LlamaState:
    """What `Llama.save_state` returns. It can be pickled."""

    input_ids: np.ndarray
    scores: np.ndarray = field(repr=False)  # the last rows of logits: all with `logits_all`, else one
    n_tokens: int
    llama_state: bytes = field(repr=False)  # the cache, in the format of a prompt cache file
    llama_state_size: int
    seed: int | None
