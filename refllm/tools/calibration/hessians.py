"""Run the calibration text through one layer at a time, and collect what each matrix multiplies.

Memory holds the text's hidden states, one layer's weights and that layer's Hessians, however deep the model.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from refllm.files import ModelFile
from refllm.models import architecture_of
from refllm.quant.feedback import ErrorFeedback
from refllm.tools.calibration.layers import layer_of, layers_run_alone, load_layers, run_alone
from refllm.tools.matmul_inputs import matmul_inputs_hook

_MIN_BATCH = 2048  # tokens that are added at once: BLAS's threads spin after each product, and hold up ours


class Hessian:
    """The running sum of x @ x.T over a matrix's inputs. A rarely chosen expert keeps only its few inputs."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.n_tokens = 0
        self._sum: np.ndarray | None = None
        self._waiting: list[np.ndarray] = []

    def add(self, inputs: np.ndarray) -> None:
        self._waiting.append(inputs.reshape(-1, self.width))
        self.n_tokens += len(self._waiting[-1])
        if sum(map(len, self._waiting)) >= max(self.width, _MIN_BATCH):
            self._sum = self._total()
            self._waiting = []

    def feedback(self) -> ErrorFeedback:
        # The fewer tokens there are for each input, the more of the correlations are chance.
        damping = 0.3 + 2 * self.width / self.n_tokens
        return ErrorFeedback(self._total() / self.n_tokens, damping)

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
    for layer in range(n_layers):
        is_last = layer == n_layers - 1
        hessians: LayerHessians = {}
        with load_layers(file, range(layer, layer + 1) if one_by_one else None, n_ctx, threads) as runner:
            runner.hooks.append(matmul_inputs_hook(_Collector(hessians, layer, n_layers).add))
            for index, tokens in enumerate(sequences):
                output = run_alone(runner, tokens, hidden[index], n_outputs=len(tokens) if is_last else 1)
                hidden[index] = output if one_by_one and not is_last else None
        del runner  # and with it the layer's weights
        yield hessians
        hessians.clear()


class _Collector:
    def __init__(self, hessians: LayerHessians, layer: int, n_layers: int) -> None:
        self._hessians = hessians
        self._layer = layer
        self._n_layers = n_layers
        self._last: tuple[np.ndarray | None, Hessian | None] = None, None

    def add(self, name: str, inputs: np.ndarray, expert: int, n_experts: int) -> None:
        if layer_of(name, self._n_layers) != self._layer:
            return
        if inputs.ndim == 3:  # heads are stacked in a tensor as experts are
            for head in range(inputs.shape[1]):
                self.add(name, inputs[:, head], head, inputs.shape[1])
            return
        by_expert = self._hessians.setdefault(name, {})
        last_inputs, last_hessian = self._last
        if inputs is last_inputs and last_hessian:  # counted already, for another matrix
            by_expert[expert] = last_hessian
            return
        hessian = by_expert.setdefault(expert, Hessian(inputs.shape[-1]))
        hessian.add(inputs)
        self._last = inputs, hessian
