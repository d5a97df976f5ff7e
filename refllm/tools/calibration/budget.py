"""Choose each tensor's format for the least KL divergence that fits a size.

Small errors in different tensors add up, and each one's KL grows as its squared error. So one trial for each
tensor is enough: damage it, and measure the KL for each unit of error. That is its sensitivity. Times a
format's error on a sample of its rows, it predicts the KL in that format. Bytes then go where they save most.
"""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from refllm.api.loading import LoadOptions, load_runner
from refllm.engine.runner import Runner
from refllm.errors import InvalidInputError
from refllm.files import ModelFile
from refllm.files.imatrix import ImportanceMatrix
from refllm.quant import Format, PackedTensor, dequantize, get_format, quantize
from refllm.quant.feedback import takes_feedback
from refllm.tools.divergence import kl_divergence
from refllm.tools.imatrix import importance_hook
from refllm.tools.recipes import Choice

_CANDIDATES = (
    "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "Q2_K", "IQ3_XXS", "IQ3_S", "Q3_K", "IQ4_XS", "IQ4_NL",
    "Q4_K", "Q4_1", "Q5_0", "Q5_K", "Q5_1", "Q6_K", "Q8_0", "F16",
)  # fmt: skip
_FEEDBACK_LEAVES = 0.7  # of a format's KL, roughly
_SAMPLE = 2**15  # weights of a tensor on which the formats are tried
_CHUNK = 2**20  # weights that are damaged at a time
_IMATRIX_SEQUENCES = 16
_TRIAL_SEQUENCES = 6
_TRIAL_LENGTH = 96
_DAMAGE = 4  # times Q4_0's error, so that the KL stands clear of what rounding the activations causes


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
    options = {}
    loading = LoadOptions(threads=threads, n_ctx=max(map(len, sequences)))
    with load_runner(runnable, loading) as runner:
        imatrix = _measure_importance(runner, sequences[:_IMATRIX_SEQUENCES])
        trial = _Trial(runner, sequences)
        for done, choice in enumerate(choices, 1):
            tensor = source.tensors[choice.name]
            importance = None
            if choice.name in imatrix.sums:  # the mean of its experts' or heads'
                importance = imatrix.importance(choice.name).reshape(-1, choice.shape[-1]).mean(axis=0)
            rows = _sample_rows(tensor)
            sensitivity = trial.sensitivity(choice.name, importance) if choice.name in runner.tensors else 0
            options[choice.name] = [
                Option(format.nbytes(choice.shape), sensitivity * _error(rows, format, importance), format)
                for format in _candidates(choice)
            ]
            tensor.release(0, len(tensor.data))
            progress("trying tensors", done, len(choices))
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


class _Trial:
    """Measures the KL that damage to one tensor causes."""

    def __init__(self, runner: Runner, sequences: Sequence[Sequence[int]]) -> None:
        self._runner = runner
        self._texts = [tokens[:_TRIAL_LENGTH] for tokens in sequences[:_TRIAL_SEQUENCES]]
        self._truth = [self._logits(tokens) for tokens in self._texts]

    def sensitivity(self, name: str, importance: np.ndarray | None) -> float:
        original = self._runner.tensors[name]
        damaged, error = _damaged(original, importance)
        self._runner.replace_tensor(name, damaged)
        kl = [
            kl_divergence(truth, self._logits(text))
            for truth, text in zip(self._truth, self._texts, strict=True)
        ]
        self._runner.replace_tensor(name, original)
        return float(np.concatenate(kl).mean()) / error if error else 0.0

    def _logits(self, tokens: Sequence[int]) -> np.ndarray:
        return self._runner.logits(tokens, n_outputs=(len(tokens) + 1) // 2)


def _candidates(choice: Choice) -> list[Format]:
    formats = map(get_format, _CANDIDATES)
    return [format for format in formats if choice.shape[-1] % format.block_size == 0]


def _measure_importance(runner: Runner, sequences: Sequence[Sequence[int]]) -> ImportanceMatrix:
    imatrix = ImportanceMatrix()
    runner.hooks.append(importance_hook(imatrix))
    for tokens in sequences:
        runner.logits(tokens, n_outputs=min(len(tokens), _TRIAL_LENGTH))
    runner.hooks.clear()
    return imatrix


def _sample_rows(tensor: PackedTensor) -> np.ndarray:
    n_rows = math.prod(tensor.shape[:-1])
    n_wanted = min(n_rows, max(16, _SAMPLE // tensor.shape[-1]))
    return dequantize(tensor.take_rows(np.random.default_rng(0).choice(n_rows, n_wanted, replace=False)))


def _error(rows: np.ndarray, format: Format, importance: np.ndarray | None) -> float:
    error = _mean_square(dequantize(quantize(rows, format, importance)) - rows, importance)
    return error * _FEEDBACK_LEAVES if takes_feedback(format) and importance is not None else error


def _mean_square(errors: np.ndarray, importance: np.ndarray | None) -> float:
    squares = np.square(errors, dtype=np.float64).mean(axis=0)
    return float(squares.mean() if importance is None else squares @ importance)


def _damaged(tensor: PackedTensor, importance: np.ndarray | None) -> tuple[PackedTensor, float]:
    """The tensor in Q8_0, with Q4_0's errors made larger; and their mean square."""
    n_rows = math.prod(tensor.shape[:-1])
    step = max(1, _CHUNK // tensor.shape[-1])
    parts = []
    error = 0.0
    for start in range(0, n_rows, step):
        rows = dequantize(tensor.take_rows(slice(start, start + step)))
        errors = _DAMAGE * (dequantize(quantize(rows, "Q4_0", importance)) - rows)
        parts.append(quantize(rows + errors, "Q8_0").data)
        error += _mean_square(errors, importance) * len(rows) / n_rows
    return PackedTensor(get_format("Q8_0"), tensor.shape, np.concatenate(parts), tensor.name), error
