"""Score a model on multiple-choice tasks: it answers with the text whose tokens it finds likeliest.

The mean log-probability decides, not the sum, which would favour short answers. A task's texts begin alike,
and the prefix cache computes that part once. Counterpart: llama-perplexity's `--hellaswag` and its siblings.
"""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from refllm.api.loading import LoadOptions
from refllm.api.text_model import TextModel
from refllm.errors import InvalidInputError
from refllm.files.task_sets import Task
from refllm.tools.corpus import open_causal_model
from refllm.tools.divergence import log_softmax

__all__ = ["Accuracy", "measure_accuracy"]

_ENOUGH_TOKENS = 4  # from the blank on, for Winogrande to score only what follows the choice


@dataclass(frozen=True)
class Accuracy:
    """One entry per task."""

    scores: list[list[float]] = field(default_factory=list, repr=False)  # each choice's mean log-probability
    right: list[bool] = field(default_factory=list, repr=False)

    @property
    def value(self) -> float:
        return float(np.mean(self.right))

    @property
    def error(self) -> float:
        """The standard error of `value`."""
        return math.sqrt(self.value * (1 - self.value) / max(len(self.right) - 1, 1))

    def __repr__(self) -> str:
        chance = np.mean([1 / len(scores) for scores in self.scores])
        return (
            f"Final result: {100 * self.value:.4f} +/- {100 * self.error:.4f} "
            f"({len(self.right)} tasks; chance is {100 * chance:.1f})"
        )


def measure_accuracy(
    model: str | os.PathLike[str],
    tasks: Sequence[Task],
    *,
    options: LoadOptions | None = None,
    progress: Callable[[Accuracy], None] | None = None,
) -> Accuracy:
    """`progress` gets the result so far, after each task."""
    if not tasks:
        raise InvalidInputError("there are no tasks")
    options = replace(options or LoadOptions(), n_sequences=1)
    open_causal_model(model, options)
    result = Accuracy()
    with TextModel(model, options) as loaded:
        texts = [_texts(loaded, task, number) for number, task in enumerate(tasks, 1)]
        for task, candidates in zip(tasks, texts, strict=True):
            result.scores.append([_mean_log_probability(loaded, *candidate) for candidate in candidates])
            result.right.append(int(np.argmax(result.scores[-1])) in task.correct)
            if progress:
                progress(result)
    return result


def _texts(model: TextModel, task: Task, number: int) -> list[tuple[list[int], int]]:
    """For each choice: its text's tokens, and the index of the first that is scored."""

    def encode(text: str) -> list[int]:
        return model.tokenizer.encode(text, add_special=True, parse_special=False)

    texts = [encode(task.before + choice + (task.after or "")) for choice in task.choices]
    lengths = [len(tokens) for tokens in texts]
    if min(lengths) < 2 or max(lengths) > model.n_ctx:
        raise InvalidInputError(
            f"task {number} has texts of {min(lengths)} to {max(lengths)} tokens; each needs from 2 to "
            f"{model.n_ctx}, which is the context (-c)"
        )
    shared = 0
    while shared < min(lengths) - 1 and len({tokens[shared] for tokens in texts}) == 1:
        shared += 1
    starts = [shared] * len(texts)
    if task.after is not None:
        if min(lengths) - shared >= _ENOUGH_TOKENS:
            starts = [len(encode(task.before + choice)) for choice in task.choices]
        # The final full stop says nothing about the choice.
        texts = [
            tokens[: max(len(tokens) - 1, start + 1)] for tokens, start in zip(texts, starts, strict=True)
        ]
    return [
        (tokens, int(np.clip(start, 1, len(tokens) - 1))) for tokens, start in zip(texts, starts, strict=True)
    ]


def _mean_log_probability(model: TextModel, tokens: list[int], start: int) -> float:
    scores: list[float] = []

    def add(index: int, logits: np.ndarray) -> None:
        following = tokens[index + 1 : index + 1 + len(logits)]
        scores.extend(log_softmax(row)[token] for row, token in zip(logits, following, strict=True))

    model.evaluate(tokens[:-1], start - 1, add)
    return float(np.mean(scores))
