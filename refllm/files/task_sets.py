"""Read multiple-choice tasks in the three forms that llama-perplexity takes, and pick the ones it picks.

A `limit` of 0 gives all.
"""

import csv
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from refllm.errors import InvalidInputError
from refllm.files.mapped import Cursor, MappedFile
from refllm.files.user_text import read_text

__all__ = ["Task", "read_hellaswag", "read_multiple_choice", "read_winogrande"]

_MAX_ANSWERS = 100


class Task(NamedTuple):
    """Each candidate text is `before + choice + after`."""

    before: str
    choices: list[str]
    correct: list[int]
    after: str | None = None  # only in Winogrande, which scores this and not the choice


def read_hellaswag(path: str | os.PathLike[str], limit: int = 0) -> list[Task]:
    """Six lines for a task: the context, the index of the right ending, and four endings."""
    lines = _lines(path)
    if not lines or len(lines) % 6:
        raise InvalidInputError(f"{path} has {len(lines)} lines; HellaSwag needs six for each task")
    tasks = []
    for start in range(0, len(lines), 6):
        context, answer, *endings = lines[start : start + 6]
        if answer.strip() not in ("0", "1", "2", "3"):
            raise InvalidInputError(f"line {start + 2} of {path} must be 0, 1, 2 or 3, not {answer!r:.40}")
        tasks.append(Task(context + " ", endings, [int(answer)]))
    draws = _draws()
    return [tasks.pop(int(next(draws) * len(tasks))) for _ in range(min(limit or len(tasks), len(tasks)))]


def read_winogrande(path: str | os.PathLike[str], limit: int = 0) -> list[Task]:
    """CSV: a number, a sentence with a _ in it, two choices, and 1 or 2. The first row may be a header."""
    tasks = []
    for number, line in enumerate(_lines(path), 1):
        match next(csv.reader([line[: csv.field_size_limit()]])):
            case [_, sentence, first, second, answer] if "_" in sentence and answer.strip() in ("1", "2"):
                before, _, after = sentence.partition("_")
                tasks.append(Task(before, [first, second], [int(answer) - 1], after))
            case [_, *_] if number > 1:
                raise InvalidInputError(
                    f"line {number} of {path} must be: number, sentence with a _, two choices, 1 or 2"
                )
    return _some(tasks, limit, path)


def read_multiple_choice(path: str | os.PathLike[str], limit: int = 0) -> list[Task]:
    """llama.cpp's binary form of ARC, MMLU and TruthfulQA: a count, each task's offset, and the tasks."""
    file = MappedFile(path)
    cursor = Cursor(file, offset=0, length_format="I")
    n_tasks = cursor.u32()
    if 4 * n_tasks > file.size:
        raise file.error("is not a file of multiple-choice tasks")
    tasks: list[Task] = []
    for offset in [cursor.u32() for _ in range(n_tasks)]:
        task = Cursor(file, offset=offset, length_format="I")
        question = task.string()
        n_answers = task.u32()
        if not 1 <= n_answers <= _MAX_ANSWERS:
            raise file.damaged(f"task {len(tasks) + 1} has {n_answers} answers")
        answers = [task.string() for _ in range(n_answers)]
        correct = [index for index in range(n_answers) if task.u32() == 1]
        tasks.append(Task(question + " ", answers, correct))
    return _some(tasks, limit, path)


def _lines(path: str | os.PathLike[str]) -> list[str]:
    text = read_text(path).replace("\r\n", "\n").rstrip("\n")
    return text.split("\n") if text else []


def _some(tasks: list[Task], limit: int, path: str | os.PathLike[str]) -> list[Task]:
    if not tasks:
        raise InvalidInputError(f"{path} has no tasks")
    if not 0 < limit < len(tasks):
        return tasks
    chosen = []
    for _, draw in zip(range(limit), _draws(), strict=False):
        index = int(draw * len(tasks))
        chosen.append(tasks[index])
        tasks[index] = tasks[-1]
        tasks.pop()
    return chosen


def _draws() -> Iterator[float]:
    """The numbers of C++'s `std::mt19937(1)`, scaled to [0, 1), so that a subset is llama.cpp's subset."""
    generator = np.random.RandomState(1)
    while True:
        yield int(generator.randint(2**32, dtype=np.uint32)) / 2**32
