"""What quantizing did to each tensor: the differences between the weights of two model files."""

import math
from dataclasses import dataclass

import numpy as np

from refllm.errors import InvalidInputError
from refllm.files.opening import ModelSource, as_model_file
from refllm.quant import PackedTensor, dequantize
from refllm.quant.display import Table

__all__ = ["Comparison", "TensorError", "compare_tensors"]

_CHUNK = 2**20  # weights decoded at a time


@dataclass(frozen=True)
class TensorError:
    name: str
    shape: tuple[int, ...]
    format: str
    base_format: str
    rmse: float
    relative: float  # RMS error over the base's RMS weight
    worst: float  # the largest error of one weight


@dataclass(frozen=True, repr=False)
class Comparison:
    """Prints as a table. For more, use `pandas.DataFrame(comparison.tensors.values())`."""

    tensors: dict[str, TensorError]
    unmatched: list[str]  # in one file only, or with another shape in each

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()

    def _table(self) -> Table:
        rows = []
        for t in self.tensors.values():
            figures = f"{t.rmse:.3e}", f"{t.relative:.2%}", f"{t.worst:.3e}"
            rows.append((t.name, list(t.shape), t.format, t.base_format, *figures))
        caption = f"Not comparable: {', '.join(self.unmatched)}" if self.unmatched else ""
        return Table(caption, ("tensor", "shape", "format", "base", "RMSE", "relative", "worst"), rows)


def compare_tensors(model: ModelSource, base: ModelSource) -> Comparison:
    """The error of each of `model`'s tensors, taking `base`'s tensor of that name as the truth."""
    file = as_model_file(model)
    base_file = as_model_file(base)
    errors = {
        name: _error(name, tensor, base_file.tensors[name])
        for name, tensor in file.tensors.items()
        if name in base_file.tensors and tensor.shape == base_file.tensors[name].shape
    }
    if not errors:
        raise InvalidInputError(
            f"{file.path} and {base_file.path} share no tensor of the same name and shape"
        )
    return Comparison(errors, sorted((file.directory.keys() | base_file.directory.keys()) - errors.keys()))


def _error(name: str, tensor: PackedTensor, base: PackedTensor) -> TensorError:
    size = math.prod(tensor.shape)
    squared_error = squared_weight = worst = 0.0
    step = max(1, _CHUNK // max(tensor.shape[-1], 1))
    with np.errstate(all="ignore"):  # a damaged tensor shows as NaN
        for start in range(0, math.prod(tensor.shape[:-1]) if size else 0, step):
            weights, truth = (dequantize(t.take_rows(slice(start, start + step))) for t in (tensor, base))
            difference = np.abs(weights - truth)
            squared_error += np.square(difference, dtype=np.float64).sum()
            squared_weight += np.square(truth, dtype=np.float64).sum()
            worst = float(np.maximum(worst, difference.max()))
        relative = math.sqrt(squared_error / squared_weight) if squared_error else 0.0
    for each in (tensor, base):
        each.release(0, len(each.data))
    rmse = math.sqrt(squared_error / max(size, 1))
    return TensorError(name, tensor.shape, tensor.format.name, base.format.name, rmse, relative, worst)
