"""A hook that sees what each weight matrix multiplies, for the imatrix and for calibration."""

from collections.abc import Callable

import numpy as np

from refllm.backends.ops import Tensor
from refllm.engine.hooks import Hook, Intermediate
from refllm.errors import NumericalError

# Takes a tensor's name, its inputs [T, in], an expert's index and the number of experts (0 and 1 if dense).
# The inputs of a matrix for each head are [T, H, in].
OnInputs = Callable[[str, np.ndarray, int, int], None]


def matmul_inputs_hook(on_inputs: OnInputs, prefix: str = "") -> Hook:
    """For the tensors whose names start with `prefix`. Products of the same input get the same array."""
    return Hook("*", _Watcher(on_inputs, prefix))


class _Watcher:
    def __init__(self, on_inputs: OnInputs, prefix: str) -> None:
        self._on_inputs = on_inputs
        self._prefix = prefix
        self._x: Tensor = None  # the last product's input
        self._inputs = np.empty(0)  # its values
        self._told: set[str] = set()  # the tensors that it has been reported for

    def __call__(self, result: Intermediate) -> None:
        weights = result._model.weights
        if not (result.op.startswith("matmul") and result.weight and result.weight.startswith(self._prefix)):
            return
        if weights.loaded[result.weight] is not result._arguments[1]:  # only its bias is from the file
            return
        name = weights.source(result.weight).name
        if result._arguments[0] is not self._x:
            self._x = result._arguments[0]
            self._inputs = np.array(weights.backend.to_numpy(self._x))
            self._told = set()
            if not np.isfinite(self._inputs).all():
                raise NumericalError(f"the input of {name} holds NaN or infinity")
        if name in self._told:  # the parts of a fused tensor count once
            return
        self._told.add(name)
        if result.op != "matmul_experts":
            self._on_inputs(name, self._inputs, 0, 1)
            return
        chosen = weights.backend.to_numpy(result._arguments[2])[:, 0].astype(int)  # [T, k]
        n_experts, _, n_in = weights.tensors[name].shape
        inputs = np.broadcast_to(self._inputs.reshape(len(chosen), -1, n_in), (*chosen.shape, n_in))
        for expert in np.unique(chosen):  # each sees only the tokens that chose it
            self._on_inputs(name, inputs[chosen == expert], int(expert), n_experts)
