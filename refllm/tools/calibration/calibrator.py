"""One calibrated run: get the text, choose formats if there is a budget, then encode layer by layer."""

import math
from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits

from refllm.api.loading import LoadOptions
from refllm.errors import InvalidInputError
from refllm.files import ModelFile
from refllm.models import architecture_of, tensors_of
from refllm.quant import PackedTensor, quantize
from refllm.quant.feedback import takes_feedback
from refllm.tools.calibration import Calibration
from refllm.tools.calibration.budget import choose_within, smallest_size
from refllm.tools.calibration.hessians import LayerHessians, hessians_by_layer
from refllm.tools.calibration.layers import layer_of
from refllm.tools.calibration.text import calibration_text
from refllm.tools.converting import Encoder
from refllm.tools.corpus import open_causal_model
from refllm.tools.recipes import Choice

_ROWS = 512  # at a time; with fewer, the time goes into the Python around each strip


class Calibrator:
    def __init__(self, file: ModelFile, calibration: Calibration, threads: int) -> None:
        self._file = open_causal_model(file, LoadOptions())
        tensors_of(file)  # refuses what cannot run, before any work
        self._n_layers = architecture_of(file).read_config(file).n_layers
        self._calibration = calibration
        self._threads = threads
        self._layer = -1
        self._hessians: LayerHessians = {}

    def prepare(
        self, choices: list[Choice], budget: int | None, runnable: Callable[[], ModelFile]
    ) -> list[Choice]:
        """The choices, within `budget` bytes if there is one, in the order in which to encode them.

        `runnable` makes a copy of the model for running it whole.
        """
        free = [c for c in choices if _is_free(c)]
        if budget is not None:
            fixed = sum(c.format.nbytes(c.shape) for c in choices if not _is_free(c))
            _check_budget(budget, fixed + smallest_size(free), choices)
        elif not any(_uses_text(choice) for choice in choices):
            raise InvalidInputError("calibration would change nothing: none of these formats can use it")

        writer = runnable() if self._calibration.text is None else self._file
        sequences = calibration_text(writer, self._calibration, self._threads)
        if budget is not None:
            chosen = choose_within(
                budget - fixed,
                free,
                self._file,
                runnable(),
                sequences,
                self._threads,
                self._calibration.progress,
            )
            by_name = {choice.name: choice for choice in chosen}
            choices = [by_name.get(choice.name, choice) for choice in choices]
        self._layers = hessians_by_layer(self._file, sequences, self._threads)
        return sorted(choices, key=lambda choice: layer_of(choice.name, self._n_layers))

    def encoder(self, choice: Choice) -> Encoder:
        """Runs the text on to this tensor's layer, so tensors must come in the order that `prepare` gave."""
        last = min(layer_of(choice.name, self._n_layers), self._n_layers - 1)
        with threadpool_limits(self._threads):
            while self._layer < last:
                self._hessians = next(self._layers)
                self._layer += 1
            hessians = self._hessians.pop(choice.name, {})
            if not hessians or not takes_feedback(choice.format):  # an embedding table has no Hessian
                return Encoder(lambda rows, _: quantize(rows, choice.format, name=choice.name))
            if len(choice.shape) == 2:
                feedback = hessians[0].shared_feedback
                feedback.strips(choice.format)  # now, with all threads
                return Encoder(lambda rows, _: feedback.quantize(rows, choice.format, choice.name), _ROWS)

        def encode_expert(rows: np.ndarray, expert: int) -> PackedTensor:
            if expert not in hessians:  # no token chose it
                return quantize(rows, choice.format, name=choice.name)
            return hessians[expert].feedback().quantize(rows, choice.format, choice.name)

        return Encoder(encode_expert, min_rows=choice.shape[-2])


def _is_free(choice: Choice) -> bool:
    """Whether a budget chooses its format: no override did, and some block format fits its rows."""
    return choice.by_recipe and choice.format.block_size > 1


def _uses_text(choice: Choice) -> bool:
    return takes_feedback(choice.format) and choice.format is not choice.source


def _check_budget(budget: int, smallest: int, choices: list[Choice]) -> None:
    if budget < smallest:
        bits = 8 * smallest / sum(math.prod(choice.shape) for choice in choices)
        raise InvalidInputError(
            f"the target is too small: in the smallest formats that fit their rows, the tensors take "
            f"{smallest / 1e6:.2f} MB, or {math.ceil(100 * bits) / 100} bits per weight"
        )
