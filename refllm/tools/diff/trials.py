"""Run the ops that could be at fault again, on the engine's own inputs, with mistakes made in them."""

import math
from collections.abc import Callable, Collection, Mapping

import numpy as np

from refllm.backends.ops import Matrix, Tensor, Vector
from refllm.backends.reference import ReferenceBackend
from refllm.engine.hooks import Intermediate
from refllm.files import ModelFile
from refllm.quant import PackedTensor, dequantize
from refllm.tools.diff.judge import usable_as_input
from refllm.tools.diff.mistakes import Make
from refllm.tools.diff.report import Check
from refllm.tools.diff.running import DryRunBackend, new_runner, run_whole
from refllm.tools.diff.trace import Trace

MAX_TRIAL_WEIGHTS = 2**28  # in the unseen ops, which each trial runs again; they are kept in float32


class Trials:
    """The suspects are the faulty tensor, and those before it that the trace leaves out."""

    def __init__(self, file: ModelFile, trace: Trace, fault: Check, threads: int | None) -> None:
        self._trace = trace
        self._fault = fault
        self._suspects = {*fault.covers, fault.name}
        self._backend = _TrialBackend(threads)
        self._runner = new_runner(file, self._backend, len(trace.tokens), "f32")
        self._sizes: dict[int, int] = {}  # of the suspects' weights, by id
        self._only_suspect: Intermediate | None = None
        self._run(self._note_weight)
        self._backend.needed = self._sizes

    @property
    def affordable(self) -> bool:
        return not self._fault.covers or sum(self._sizes.values()) <= MAX_TRIAL_WEIGHTS

    def visit(self, look: Callable[[Intermediate], None]) -> np.ndarray:
        """Show each suspect, with no mistake made, and return the faulty tensor's right values."""

        def show(tensor: Intermediate) -> np.ndarray:
            look(tensor)
            if not self._fault.covers:
                self._only_suspect = tensor
            return tensor.values

        return self._run(show)

    def result(self, makes: Mapping[str, Make]) -> np.ndarray:
        """The faulty tensor, when the named suspects are computed in another way."""
        if self._only_suspect:  # no earlier op changes, so there is no need to run again
            return makes[self._fault.name](self._only_suspect)
        return self._run(lambda tensor: makes[tensor.name](tensor) if tensor.name in makes else tensor.values)

    def _run(self, edit: Make) -> np.ndarray:
        def watch(tensor: Intermediate) -> np.ndarray | None:
            if tensor.name == self._fault.name:
                raise _Reached(edit(tensor))
            return edit(tensor) if tensor.name in self._suspects else usable_as_input(self._trace, tensor)

        try:
            run_whole(self._runner, self._trace.tokens, watch)
        except _Reached as reached:
            return reached.values
        raise AssertionError(f"the pass has no {self._fault.name}")

    def _note_weight(self, tensor: Intermediate) -> np.ndarray:
        if tensor.op.startswith("matmul"):
            weight = tensor._arguments[1]
            self._sizes[id(weight)] = math.prod(weight.shape)
        return tensor.values


class _Reached(Exception):
    """Ends a pass at the faulty tensor."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values


class _TrialBackend(DryRunBackend):
    """Multiplies only by the `needed` weights, and decodes each once. The trace has the other results."""

    needed: Collection[int] = ()  # by id

    def __init__(self, threads: int | None) -> None:
        super().__init__(threads)
        self._decoded: dict[int, np.ndarray] = {}

    def matmul(self, x: Tensor, weight: Matrix, bias: Vector | None = None) -> Tensor:
        if id(weight) not in self.needed:
            return super().matmul(x, weight, bias)
        if math.prod(weight.shape) > MAX_TRIAL_WEIGHTS:
            return ReferenceBackend.matmul(self, x, weight, bias)
        return x @ self._float(weight).T + (0 if bias is None else bias)

    def matmul_experts(
        self, x: Tensor, weights: Matrix, routing: Tensor, bias: Vector | None = None
    ) -> Tensor:
        if id(weights) in self.needed:
            return ReferenceBackend.matmul_experts(self, x, weights, routing, bias)
        return super().matmul_experts(x, weights, routing, bias)

    def _float(self, weight: PackedTensor) -> np.ndarray:
        if id(weight) not in self._decoded:
            self._decoded[id(weight)] = dequantize(weight)
        return self._decoded[id(weight)]
