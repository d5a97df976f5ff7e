"""The tokens that a comparison runs on."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from refllm.errors import ContextOverflowError, InvalidInputError
from refllm.files import ModelFile
from refllm.models import architecture_of
from refllm.text import Tokenizer
from refllm.tools.diff.report import Check

DEFAULT_PROMPT = "The capital of France is Paris, and 12 + 30 makes"


def prompt_ids(file: ModelFile, prompt: str | None, tokens: Sequence[int] | None) -> list[int]:
    if tokens is not None:
        if prompt is not None:
            raise InvalidInputError("give a prompt or tokens, not both")
        return list(tokens)
    if prompt is None and file.get("tokenizer.ggml.model", str, "none") in ("none", "no_vocab"):
        n_vocab = architecture_of(file).read_config(file).n_vocab
        return np.random.default_rng(0).integers(n_vocab, size=16).tolist()
    return Tokenizer(file).encode(DEFAULT_PROMPT if prompt is None else prompt, True, True)


def check_tokens(file: ModelFile, tokens: Sequence[int] | np.ndarray, steps: int) -> None:
    config = architecture_of(file).read_config(file)
    size = len(tokens) + steps
    if not len(tokens):
        raise InvalidInputError("the prompt has no tokens")
    for token in tokens:
        if not isinstance(token, int | np.integer) or not 0 <= token < config.n_vocab:
            raise InvalidInputError(f"token id {token} is outside the vocabulary of {config.n_vocab}")
    if size > (limit := config.max_positions or config.n_ctx_train):
        raise ContextOverflowError(f"{size} tokens do not fit this model's context of {limit}")


def compare_ids(ours: list[int], theirs: list[int]) -> Check:
    wrong = [index for index, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b]
    at = wrong[0] if wrong else 0
    detail = f"the ids from there are {theirs[at : at + 6]}, not {ours[at : at + 6]}"
    return Check("tokens", "tokenize", None, "", len(wrong), 0, at, detail)
