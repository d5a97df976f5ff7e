"""Find out why a tensor is wrong: make each of the usual mistakes on purpose, and see if it then passes.

`mistakes` lists them. Each is tried on the engine's own inputs, in the op that failed and in the ops before
it that the trace leaves out.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection

import numpy as np

from refllm.backends.ops import Matrix, Tensor, Vector
from refllm.backends.reference import ReferenceBackend
from refllm.engine.hooks import Intermediate
from refllm.files import ModelFile
from refllm.quant import PackedTensor, dequantize
from refllm.tools.diff.criteria import Criterion
from refllm.tools.diff.judge import usable_as_input
from refllm.tools.diff.mistakes import Evidence, Mistake, mistakes_for
from refllm.tools.diff.report import Check
from refllm.tools.diff.running import DryRunBackend, new_runner, run_whole
from refllm.tools.diff.trace import Trace

MAX_CAUSES = 3
AS_GOOD = 1.25  # a cause is listed if it leaves at most this many times the error that the best one leaves
IMPROVEMENT = 0.7  # and at most this much of the fault's error, since any change may tip a close call
MAX_TRIAL_WEIGHTS = 2**28  # in the unseen ops, which each trial runs again; they are kept in float32


def find_causes(
    file: ModelFile, trace: Trace, fault: Check, criterion: Criterion, threads: int | None
) -> tuple[str, ...] | None:
    """The mistakes that make `fault` pass, best first. None if too much of the model is unseen to try."""
    suspects = {*fault.covers, fault.name}
    spans_layers = any(name.endswith(".out") for name in fault.covers)
    with _TrialBackend(threads) as backend:
        runner = new_runner(file, backend, len(trace.tokens), "f32")

        def run(edit: Callable[[Intermediate], np.ndarray]) -> np.ndarray:
            """The faulty tensor, when `edit` gives the result of each suspect."""

            def watch(tensor: Intermediate) -> np.ndarray | None:
                if tensor.name == fault.name:
                    raise _Reached(edit(tensor))
                if tensor.name in suspects:
                    return edit(tensor)
                return usable_as_input(trace, tensor)

            try:
                run_whole(runner, trace.tokens, watch)
            except _Reached as reached:
                return reached.values
            raise AssertionError(f"the pass has no {fault.name}")

        def note_weights(tensor: Intermediate) -> np.ndarray:
            if tensor.op in ("matmul", "matmul_experts"):
                weights[id(tensor._arguments[1])] = math.prod(tensor._arguments[1].shape)
            return tensor.values

        weights: dict[int, int] = {}
        run(note_weights)
        if fault.covers and sum(weights.values()) > MAX_TRIAL_WEIGHTS:
            return None
        backend.needed = weights

        # A mistake with the same description is made in all the suspects that allow it, such as Q and K.
        mistakes: dict[str, dict[str, Mistake]] = defaultdict(dict)
        errors: dict[str, tuple[float, float]] = {}

        def collect(tensor: Intermediate) -> np.ndarray:
            theirs = trace.like(tensor.name, tensor.values) if tensor.name == fault.name else None
            for mistake in mistakes_for(tensor, Evidence(trace, fault.position, theirs, spans_layers)):
                mistakes[mistake.text][tensor.name] = mistake
                if not fault.covers:  # no earlier op changes, so there is no need to run again
                    errors[mistake.text] = _summary(criterion(mistake.make(tensor)))
            return tensor.values

        _, baseline = _summary(criterion(run(collect)))
        for text, by_name in mistakes.items():
            if text not in errors:
                errors[text] = _summary(criterion(run(_making(by_name))))

    fits = {
        text: rms for text, (worst, rms) in errors.items() if worst <= 1 and rms <= IMPROVEMENT * baseline
    }
    best: dict[str, str] = {}  # of each family, such as the RoPE bases
    for text in sorted(fits, key=fits.__getitem__):
        if fits[text] <= AS_GOOD * min(fits.values()) + 1e-3:
            best.setdefault(next(iter(mistakes[text].values())).family or text, text)
    return tuple(best.values())[:MAX_CAUSES]


def _making(mistakes: dict[str, Mistake]) -> Callable[[Intermediate], np.ndarray]:
    return lambda tensor: mistakes[tensor.name].make(tensor) if tensor.name in mistakes else tensor.values


def _summary(errors: np.ndarray) -> tuple[float, float]:
    """The worst error, and the RMS error."""
    return float(errors.max()), float(np.sqrt(np.mean(np.square(errors, dtype=np.float64))))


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
