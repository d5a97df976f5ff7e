"""Run the calibration text through one layer at a time, and collect what each matrix multiplies.

Memory holds the text's hidden states, one layer's weights and that layer's Hessians, however deep the model.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from refllm.engine.hooks import Hook, Intermediate
from refllm.files import ModelFile
from refllm.models import architecture_of
from refllm.quant.feedback import ErrorFeedback
from refllm.tools.calibration.layers import layer_of, layers_run_alone, load_layers, run_alone
from refllm.tools.calibration.sinks import find_sinks
from refllm.tools.matmul_inputs import matmul_inputs_hook

_MIN_BATCH = 2048  # tokens that are added at once: BLAS's threads spin after each product, and hold up ours
_SINK_WEIGHT = 100  # tokens that a sink counts as; with 10, Q3_K still ruins SmolLM2-1.7B's first prediction
_MOST_SINK_SHARE = 10  # times the other tokens' sum of squares, so that float32 can hold both


class Hessian:
    """The running sum of x @ x.T over a matrix's inputs. A rarely chosen expert keeps only its few inputs."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.n_tokens = 0
        self._sum: np.ndarray | None = None
        self._waiting: list[np.ndarray] = []
        self._sinks: list[np.ndarray] = []

    def add(self, inputs: np.ndarray, is_sink: np.ndarray | None = None) -> None:
        if is_sink is not None and is_sink.any() and not is_sink.all():
            self._sinks.append(inputs[is_sink])
            inputs = inputs[~is_sink]
        self._waiting.append(inputs.reshape(-1, self.width))
        self.n_tokens += len(self._waiting[-1])
        if sum(map(len, self._waiting)) >= max(self.width, _MIN_BATCH):
            self._sum = self._total()
            self._waiting = []

    def feedback(self) -> ErrorFeedback:
        # Other texts have other correlations, and the fewer tokens there are, the more of them are chance.
        damping = 0.5 + 2 * self.width / self.n_tokens
        mean = self._total() / self.n_tokens
        if not self._sinks:
            return ErrorFeedback(mean, damping)
        sinks = np.concatenate(self._sinks)
        weight = _SINK_WEIGHT / self.n_tokens
        if squares := float(np.square(sinks).sum()):
            weight = min(weight, _MOST_SINK_SHARE * float(mean.trace()) / squares)
        return ErrorFeedback(mean, damping, fixed_inputs=sinks * math.sqrt(weight))

    @cached_property
    def shared_feedback(self) -> ErrorFeedback:
        """For matrices with the same input, such as Q, K and V."""
        return self.feedback()

    def _total(self) -> np.ndarray:
        if not self._waiting and self._sum is not None:
            return self._sum
        inputs = np.concatenate(self._waiting)
        total = inputs.T @ inputs
        if self._sum is not None:
            total += self._sum
        return total


LayerHessians = dict[str, dict[int, Hessian]]  # by tensor, then by expert; a dense matrix is expert 0


def hessians_by_layer(
    file: ModelFile, sequences: Sequence[Sequence[int]], threads: int | None
) -> Iterator[LayerHessians]:
    n_layers = architecture_of(file).read_config(file).n_layers
    n_ctx = max(map(len, sequences))
    one_by_one = layers_run_alone(file, n_layers)
    hidden: list[np.ndarray | None] = [None] * len(sequences)
    sinks = [np.zeros(len(tokens), bool) for tokens in sequences]  # in the layer's input
    for layer in range(n_layers):
        is_last = layer == n_layers - 1
        collector = _Collector(layer, n_layers)
        with load_layers(file, range(layer, layer + 1) if one_by_one else None, n_ctx, threads) as runner:
            runner.hooks += collector.hooks()
            for index, tokens in enumerate(sequences):
                output = run_alone(runner, tokens, hidden[index], n_outputs=len(tokens) if is_last else 1)
                hidden[index] = output if one_by_one and not is_last else None
                sinks[index] = collector.end_sequence(sinks[index])
        del runner  # and with it the layer's weights
        yield collector.hessians
        collector.hessians.clear()


class _Collector:
    """Holds a sequence's inputs until the layer's output has shown which tokens are sinks."""

    def __init__(self, layer: int, n_layers: int) -> None:
        self.hessians: LayerHessians = {}
        self._layer = layer
        self._n_layers = n_layers
        self._held: list[tuple[Hessian, np.ndarray]] = []
        self._sink_positions = np.empty(0, int)

    def hooks(self) -> list[Hook]:
        return [matmul_inputs_hook(self._hold), Hook(f"blk.{self._layer}.out", self._note_sinks)]

    def end_sequence(self, sinks_before: np.ndarray) -> np.ndarray:
        """Takes the sinks of the layer's input, bool [T], and returns those of its output."""
        sinks_after = np.zeros_like(sinks_before)
        sinks_after[self._sink_positions] = True
        is_sink = sinks_before | sinks_after
        for hessian, inputs in self._held:
            sees_every_token = len(inputs) == len(is_sink)  # as an expert seldom does
            hessian.add(inputs, is_sink if sees_every_token else None)
        self._held = []
        return sinks_after

    def _note_sinks(self, output: Intermediate) -> None:
        self._sink_positions = output.positions[find_sinks(output.values)]

    def _hold(self, name: str, inputs: np.ndarray, expert: int, n_experts: int) -> None:
        if layer_of(name, self._n_layers) != self._layer:
            return
        if inputs.ndim == 3:  # heads are stacked in a tensor as experts are
            for head in range(inputs.shape[1]):
                self._hold(name, inputs[:, head], head, inputs.shape[1])
            return
        by_expert = self.hessians.setdefault(name, {})
        if self._held and inputs is self._held[-1][1]:  # held already, for another matrix
            by_expert[expert] = self._held[-1][0]
            return
        self._held.append((by_expert.setdefault(expert, Hessian(inputs.shape[-1])), inputs))
