"""Control vectors (activation steering): a fixed direction, added to the residual stream after a layer.

A file has a tensor `direction.N` [D] for each layer N that it steers. Counterpart: `llama_adapter_cvec`.
"""

import math
import os
import re

import numpy as np

from refllm.errors import InvalidInputError, ModelFileError
from refllm.files import ModelFile, open_model
from refllm.models.model import Model
from refllm.quant import dequantize, quantize

# The range of layers is kept in the opened file's metadata, with which it also reaches Ray's workers.
_FIRST = "controlvector.first_layer"
_LAST = "controlvector.last_layer"


def open_control_vector(path: str | os.PathLike[str], layers: tuple[int, int] | None) -> ModelFile:
    """A file to list among a model's adapters. `layers` are the first and last to steer; 0 sets no limit."""
    file = open_model(path)
    if not file.tensors or not all(re.fullmatch(r"direction\.[1-9]\d{0,8}", name) for name in file.tensors):
        raise ModelFileError(
            f"{file.path} is not a control vector: its tensors must be direction.1, direction.2..."
        )
    first, last = layers or (0, 0)
    file.set(_FIRST, max(first, 0))
    file.set(_LAST, max(last, 0))
    return file


def is_control_vector(file: ModelFile) -> bool:
    return _FIRST in file.metadata


def add_control_vector(model: Model, file: ModelFile, scale: float) -> None:
    """Add its directions to the model's, for the layers that this model holds. `Model.load` must follow."""
    if not math.isfinite(scale):
        raise InvalidInputError(f"the scale of {file.path} must be finite, not {scale}")
    config = model.config
    steered = range(file.get(_FIRST, int), (file.get(_LAST, int) or config.n_layers) + 1)
    directions = model.weights.directions
    for name, tensor in file.tensors.items():
        layer = int(name.removeprefix("direction."))
        if layer > config.n_layers or tensor.shape != (config.width,):
            raise ModelFileError(
                f"{file.path}: {name} of shape {tensor.shape} does not fit {config.n_layers} layers "
                f"of width {config.width}; is it for another model?"
            )
        if layer in steered and layer in model.layer_range:
            total = np.float32(scale) * dequantize(tensor)[None]  # [1, D]
            if layer in directions:
                total += dequantize(directions[layer])
            directions[layer] = quantize(total, "F32", name=name)
