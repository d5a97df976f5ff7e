"""Choose each tensor's format for the least KL divergence that fits a size.

Small errors in different tensors add up, and each one's KL grows as its squared error. So a tensor's
sensitivity, times a format's error on a sample of its rows, predicts the KL in that format. Bytes then go
where they save most.
"""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from refllm.errors import InvalidInputError
from refllm.files import ModelFile
from refllm.quant import Format, PackedTensor, dequantize, get_format, quantize
from refllm.quant.feedback import takes_feedback
from refllm.tools.calibration.sensitivity import mean_square, sensitivities
from refllm.tools.recipes import Choice

_CANDIDATES = (
    "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "Q2_K", "IQ3_XXS", "IQ3_S", "Q3_K", "IQ4_XS", "IQ4_NL",
    "Q4_K", "Q4_1", "Q5_0", "Q5_K", "Q5_1", "Q6_K", "Q8_0", "F16",
)  # fmt: skip
_FEEDBACK_LEAVES = 0.7  # of a format's KL, roughly
_SAMPLE = 2**15  # weights of a tensor on which the formats are tried


class Option(NamedTuple):
    nbytes: int
    kl: float
    format: Format


def smallest_size(choices: Sequence[Choice]) -> int:
    """The bytes of tensors that are free to choose, in the smallest formats that fit their rows."""
    return sum(min(format.nbytes(choice.shape) for format in _candidates(choice)) for choice in choices)


def choose_within(
    budget: int,
    choices: Sequence[Choice],
    source: ModelFile,
    runnable: ModelFile,
    sequences: Sequence[Sequence[int]],
    threads: int | None,
    progress: Callable[[str, int, int], None],
) -> list[Choice]:
    """The same tensors in at most `budget` bytes. `runnable` is `source`, or a copy that runs faster."""
    options: dict[str, list[Option]] = {}
    by_name = {choice.name: choice for choice in choices}
    progress("trying tensors", 0, len(choices))
    for name, sensitivity, importance in sensitivities(by_name, runnable, sequences, threads):
        tensor = source.tensors[name]
        rows = _sample_rows(tensor)
        tensor.release(0, len(tensor.data))
        options[name] = []
        for format in _candidates(by_name[name]):
            error = 0 if format is tensor.format else _error(rows, format, importance)  # it would be copied
            options[name].append(Option(format.nbytes(tensor.shape), sensitivity * error, format))
        progress("trying tensors", len(options), len(choices))
    chosen = spend(budget, options)
    return [replace(choice, wanted=chosen[choice.name], format=chosen[choice.name]) for choice in choices]


def spend(budget: int, options: Mapping[str, Sequence[Option]]) -> dict[str, Format]:
    """Start every tensor in its smallest format. Then keep taking the upgrade that saves most KL per byte."""
    current = {name: min(each, key=lambda option: option[:2]) for name, each in options.items()}
    left = budget - sum(option.nbytes for option in current.values())
    if left < 0:
        raise InvalidInputError(f"the smallest formats need {-left} bytes more than the target")
    queue: list[tuple[float, str, int]] = []

    def queue_best_upgrade(name: str) -> None:
        now = current[name]
        upgrades = [
            ((option.kl - now.kl) / (option.nbytes - now.nbytes), name, index)
            for index, option in enumerate(options[name])
            if 0 < option.nbytes - now.nbytes <= left and option.kl < now.kl
        ]
        if upgrades:
            heapq.heappush(queue, min(upgrades))

    for name in options:
        queue_best_upgrade(name)
    while queue:
        _, name, index = heapq.heappop(queue)
        cost = options[name][index].nbytes - current[name].nbytes
        if cost <= left:  # others may have spent it since
            left -= cost
            current[name] = options[name][index]
        queue_best_upgrade(name)
    return {name: option.format for name, option in current.items()}


def _candidates(choice: Choice) -> list[Format]:
    formats = map(get_format, _CANDIDATES)
    return [format for format in formats if choice.shape[-1] % format.block_size == 0]


def _sample_rows(tensor: PackedTensor) -> np.ndarray:
    n_rows = math.prod(tensor.shape[:-1])
    n_wanted = min(n_rows, max(16, _SAMPLE // tensor.shape[-1]))
    return dequantize(tensor.take_rows(np.random.default_rng(0).choice(n_rows, n_wanted, replace=False)))


def _error(rows: np.ndarray, format: Format, importance: np.ndarray | None) -> float:
    error = mean_square(dequantize(quantize(rows, format, importance)) - rows, importance)
    return error * _FEEDBACK_LEAVES if takes_feedback(format) and importance is not None else error
