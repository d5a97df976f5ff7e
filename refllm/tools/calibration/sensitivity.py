"""How much a model's predictions depend on each tensor: damage it, and measure the KL for each unit of error.

A trial runs only from the damaged layer on, and on little text. That is enough, since a bit quarters a
tensor's error: a sensitivity that is off by 20% moves its best size by an eighth of a bit.
"""

import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from refllm.engine.logprobs import log_softmax
from refllm.engine.runner import Runner
from refllm.files import ModelFile
from refllm.files.imatrix import ImportanceMatrix
from refllm.models import architecture_of
from refllm.quant import PackedTensor, dequantize, get_format, quantize
from refllm.quant.bits import signed_absmax
from refllm.tools.calibration.layers import layers_run_alone, load_layers, run_alone
from refllm.tools.calibration.sinks import find_sinks
from refllm.tools.matmul_inputs import matmul_inputs_hook
from refllm.tools.recipes import layer_index

_IMATRIX_SEQUENCES = 6
_TRIAL_SEQUENCES = 3
_TRIAL_LENGTH = 64
_UNSCORED = 8  # first tokens, which have too little context to be typical
_DAMAGE = 6  # times Q4_0's error, so that the KL stands clear of what rounding the activations causes
_CHUNK = 2**20  # weights that are damaged at a time


def sensitivities(
    names: Collection[str],
    file: ModelFile,
    sequences: Sequence[Sequence[int]],
    threads: int | None,
) -> Iterator[tuple[str, float, np.ndarray | None]]:
    """Each tensor's name, its KL for a unit of `mean_square` error, and its importance [in] if it has one."""
    n_layers = architecture_of(file).read_config(file).n_layers
    one_by_one = layers_run_alone(file, n_layers)
    n_ctx = max(map(len, sequences))
    trial = _Trial([tokens[:_TRIAL_LENGTH] for tokens in _spread(sequences, _TRIAL_SEQUENCES)])
    imatrix = ImportanceMatrix()
    for layer in range(n_layers if one_by_one else 1):
        with load_layers(file, range(layer, n_layers), n_ctx, threads) as runner:
            if layer == 0:
                imatrix = _measure_importance(runner, _spread(sequences, _IMATRIX_SEQUENCES))
                trial.record_truth(runner)
            for name in names:
                index = layer_index(name)
                if layer != (index if one_by_one and 0 <= index < n_layers else 0):
                    continue
                importance = None
                if name in imatrix.sums:  # the mean of its experts' or heads'
                    width = file.tensors[name].shape[-1]
                    importance = imatrix.importance(name).reshape(-1, width).mean(axis=0)
                if name in runner.tensors:
                    damaged, error = _damaged(runner.tensors[name], importance)
                    yield name, trial.kl_with(runner, name, damaged) / error if error else 0.0, importance
                else:  # the forward pass never reads it
                    yield name, 0.0, importance
        del runner  # and with it the weights
        if one_by_one and layer < n_layers - 1:
            with load_layers(file, range(layer, layer + 1), n_ctx, threads) as runner:
                trial.advance(runner)


def mean_square(errors: np.ndarray, importance: np.ndarray | None) -> float:
    squares = np.square(errors).mean(axis=0, dtype=np.float64)
    return float(squares.mean() if importance is None else squares @ importance)


class _Trial:
    """Some texts, their hidden states before the layers that are loaded, and the undamaged predictions."""

    def __init__(self, texts: Sequence[Sequence[int]]) -> None:
        self._texts = texts
        self._hidden: Sequence[np.ndarray | None] = [None] * len(texts)

    def record_truth(self, runner: Runner) -> None:
        self._log_p = list(self._predictions(runner))
        self._p = [np.exp(log_p) for log_p in self._log_p]

    def advance(self, layer: Runner) -> None:
        self._hidden = [run_alone(layer, *each, 1) for each in zip(self._texts, self._hidden, strict=True)]

    def kl_with(self, runner: Runner, name: str, damaged: PackedTensor) -> float:
        original = runner.tensors[name]
        runner.replace_tensor(name, damaged)
        rows = zip(self._p, self._log_p, self._predictions(runner), strict=True)
        kl = np.mean([p @ (log_p - log_q) for p, log_p, log_q in rows], dtype=np.float64)
        runner.replace_tensor(name, original)
        return max(float(kl), 0.0)

    def _predictions(self, runner: Runner) -> Iterator[np.ndarray]:
        """Log-probabilities [V]. Float32 is exact enough for so much damage."""
        for tokens, hidden in zip(self._texts, self._hidden, strict=True):
            yield from map(log_softmax, run_alone(runner, tokens, hidden, max(1, len(tokens) - _UNSCORED)))


def _spread(sequences: Sequence[Sequence[int]], count: int) -> Sequence[Sequence[int]]:
    return sequences[:: max(1, len(sequences) // count)][:count]


def _measure_importance(runner: Runner, sequences: Sequence[Sequence[int]]) -> ImportanceMatrix:
    imatrix = ImportanceMatrix()

    def add(name: str, inputs: np.ndarray, expert: int, n_experts: int) -> None:
        # With the sinks, one column could be all that counts, and any format can get one column right.
        imatrix.add(name, inputs.reshape(len(inputs), -1)[~find_sinks(inputs)], expert, n_experts)

    runner.hooks.append(matmul_inputs_hook(add))
    for tokens in sequences:
        runner.logits(tokens, n_outputs=min(len(tokens), _TRIAL_LENGTH))
    runner.hooks.clear()
    return imatrix


def _damaged(tensor: PackedTensor, importance: np.ndarray | None) -> tuple[PackedTensor, float]:
    """The tensor in Q8_0, with errors like Q4_0's but larger; and their mean square."""
    n_rows = math.prod(tensor.shape[:-1])
    step = max(1, _CHUNK // tensor.shape[-1])
    rng = np.random.default_rng(0)
    parts = []
    error = 0.0
    for start in range(0, n_rows, step):
        rows = slice(start, start + step)
        weights = dequantize(tensor.take_rows(rows))
        # Rounding errors are uniform over a step, which in Q4_0 is an eighth of a block's largest weight.
        errors = rng.random(weights.shape, np.float32) - np.float32(0.5)
        blocks = errors.reshape(-1, 32)
        blocks *= signed_absmax(weights.reshape(-1, 32)) * np.float32(_DAMAGE / 8)
        parts.append(quantize(weights + errors, "Q8_0").data)
        error += mean_square(errors, importance) * len(weights) / n_rows
    return PackedTensor(get_format("Q8_0"), tensor.shape, np.concatenate(parts), tensor.name), error
