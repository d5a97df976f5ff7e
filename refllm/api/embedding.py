"""Many texts at once: check them all before any is computed, then keep the engine's batches full."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from refllm.api.task import Embedding
from refllm.api.text_model import TextModel
from refllm.errors import ContextOverflowError, InvalidInputError
from refllm.text.pairs import PairFormat


@contextmanager
def naming(item: str) -> Iterator[None]:
    """An error in the block says which of a request's inputs it is about."""
    try:
        yield
    except InvalidInputError as error:
        raise type(error)(f"{item}: {error}") from None


def check_text(model: TextModel, tokens: list[int], item: str, advice: str = "") -> list[int]:
    if not tokens:
        raise InvalidInputError(f"{item} is empty")
    if len(tokens) > model.n_ctx:
        raise ContextOverflowError(
            f"{item} has {len(tokens)} tokens, which is too many for a context of {model.n_ctx}{advice}"
        )
    return tokens


def truncated(model: TextModel, tokens: list[int], n_closing: int) -> list[int]:
    """Cut to the context, but keep the tokens that close the text, such as BERT's [SEP]."""
    if len(tokens) <= model.n_ctx:
        return tokens
    return tokens[: model.n_ctx - n_closing] + tokens[len(tokens) - n_closing :]


class RankPrompts:
    """The prompts that ask a reranker about one query."""

    def __init__(self, model: TextModel, query: str, truncate: bool, advice: str = "") -> None:
        model.pooler.rows_pooled("rank")
        self._model = model
        self._truncate = truncate
        self._advice = advice
        self._format = PairFormat(model.file, model.tokenizer, _checked_string(query, "the query"))
        alone = self._format.prompt("")
        if (n_tokens := alone.n_opening + alone.n_closing) >= model.n_ctx:
            raise ContextOverflowError(
                f"the query's prompt has {n_tokens} tokens, which leaves no room for a document in a "
                f"context of {model.n_ctx}"
            )

    def tokens(self, index: int, document: str) -> list[int]:
        prompt = self._format.prompt(_checked_string(document, f"document {index}"))
        tokens = truncated(self._model, prompt.tokens, prompt.n_closing) if self._truncate else prompt.tokens
        return check_text(self._model, tokens, f"document {index}, with the query,", self._advice)


def embed_all(
    model: TextModel, texts: Sequence[list[int]], pooling: str | None, normalize: bool = False
) -> list[np.ndarray]:
    """Only a few batches' worth is queued at a time, since each step looks through the whole queue."""
    window = 2 * model.engine.runner.max_running
    tasks: list[Embedding] = []
    vectors = []
    try:
        for index, tokens in enumerate(texts):
            tasks.append(model.embed(tokens, pooling, normalize, index=index))
            if len(tasks) > window:
                vectors.append(tasks.pop(0).result())
        while tasks:
            vectors.append(tasks.pop(0).result())
    finally:
        for task in tasks:
            task.cancel()
    return vectors


def _checked_string(text: object, item: str) -> str:
    if not isinstance(text, str):
        raise InvalidInputError(f"{item} must be a string, not {type(text).__name__}")
    return text
