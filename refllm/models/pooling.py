"""From a text's final hidden states to its embedding, or to a reranker's score.

Pooling keeps one vector of the text. Dense layers may then project it, or a rank head may classify it. That
is a product or two for a whole text, so NumPy does it, whichever backend ran the model.
Counterparts: llama.cpp's `build_pooling` and `build_dense_out`.
"""

from functools import cached_property

import numpy as np

from refllm.backends.activations import ACTIVATIONS
from refllm.errors import InvalidInputError, ModelFileError, UnsupportedError
from refllm.files import ModelFile
from refllm.models.config import POOLINGS, Config
from refllm.models.settings import Settings
from refllm.quant import dequantize

DENSE_LAYERS = ("dense_2", "dense_3")  # numbered as sentence-transformers' modules, which follow the pooling
_ACTIVATIONS = {"tanh": "tanh", "gelu": "gelu_erf", "silu": "silu"}  # GGUF's names, and ours


def has_rank_head(file: ModelFile) -> bool:
    return "cls.weight" in file.tensors or "cls.output.weight" in file.tensors


class _Linear:
    """Checked at once, and read on first use."""

    def __init__(self, file: ModelFile, name: str, n_in: int, activation: str | None = None) -> None:
        self._weight = file.tensors[f"{name}.weight"]
        self._bias = file.tensors.get(f"{name}.bias")
        self._activation = activation
        self.tensor_names = [f"{name}.weight", f"{name}.bias"]
        *rows, columns = self._weight.shape  # a matrix of one row may be stored as a vector
        self.n_out = rows[0] if rows else 1
        if columns != n_in or len(rows) > 1 or not self.n_out:
            raise ModelFileError(f"{name}.weight has shape {self._weight.shape}; its input is {n_in} wide")
        if self._bias is not None and self._bias.shape != (self.n_out,):
            raise ModelFileError(f"{name}.bias has shape {self._bias.shape}, not {(self.n_out,)}")

    @cached_property
    def _matrix(self) -> np.ndarray:
        return dequantize(self._weight).reshape(self.n_out, -1)

    @cached_property
    def _offset(self) -> np.ndarray:
        return np.zeros(self.n_out, np.float32) if self._bias is None else dequantize(self._bias)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        y = np.einsum("oi,...i->...o", self._matrix, x) + self._offset  # BLAS's threads would fight ours
        with np.errstate(over="ignore"):
            return ACTIVATIONS[self._activation](y) if self._activation else y


class RankHead:
    """A classifier: `cls` with its activation, a LayerNorm, and `cls.output`. A file may lack some."""

    def __init__(self, file: ModelFile, cfg: Config) -> None:
        settings = Settings(file)
        is_modern_bert = settings.prefix == "modern-bert."
        usual = "mean" if is_modern_bert else "last" if cfg.causal else "cls"
        number = settings.count("classifier.pooling_type", POOLINGS.index(usual), at_most=3)
        self.pooling = POOLINGS[number]
        self.gives_probabilities = settings.prefix in ("qwen3.", "qwen3vl.")  # of "yes" and "no"
        activation = _activation(settings, "classifier.activation", "gelu" if is_modern_bert else "tanh")
        self._eps = cfg.norm_eps
        self._hidden = self._output = self._norm = None
        self.tensor_names = []
        width = cfg.width
        if "cls.weight" in file.tensors:
            self._hidden = _Linear(file, "cls", width, activation)
            self._norm = file.tensors.get("cls.norm.weight")
            self.tensor_names += [*self._hidden.tensor_names, "cls.norm.weight"]
            width = self._hidden.n_out
        if self._norm is not None and self._norm.shape != (width,):
            raise ModelFileError(f"cls.norm.weight has shape {self._norm.shape}, not {(width,)}")
        if "cls.output.weight" in file.tensors:
            self._output = _Linear(file, "cls.output", width)
            self.tensor_names += self._output.tensor_names

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """A score for each label. The first is the relevance. [D] -> [labels]"""
        if self._hidden:
            x = self._hidden(x)
        if self._norm is not None:
            x = (x - x.mean()) / np.sqrt(x.var() + np.float32(self._eps)) * dequantize(self._norm)
        if self._output:
            x = self._output(x)
        return np.exp(x - np.logaddexp.reduce(x)) if self.gives_probabilities else x


class Pooler:
    """All that a file has for the steps after the last layer."""

    def __init__(self, file: ModelFile, cfg: Config) -> None:
        settings = Settings(file)
        self.rank_head = RankHead(file, cfg) if has_rank_head(file) else None
        self.width = cfg.width  # of an embedding
        self._dense_layers = []
        for name in DENSE_LAYERS:
            if f"{name}.weight" in file.tensors:
                layer = _Linear(file, name, self.width, _activation(settings, f"{name}_activation", None))
                self._dense_layers.append(layer)
                self.width = layer.n_out
        self.tensor_names = [name for layer in self._dense_layers for name in layer.tensor_names]
        if self.rank_head:
            self.tensor_names += self.rank_head.tensor_names

    def rows_pooled(self, pooling: str) -> str:
        """Which tokens' states this pooling reads: "none", "mean", "cls" or "last"."""
        if pooling not in POOLINGS:
            raise InvalidInputError(f"pooling must be one of {', '.join(POOLINGS)}, not {pooling!r}")
        if pooling != "rank":
            return pooling
        if self.rank_head is None:
            raise UnsupportedError("this model is not a reranker: it has no rank head (cls.output.weight)")
        return self.rank_head.pooling

    def __call__(self, states: np.ndarray, pooling: str) -> np.ndarray:
        """[T, D] -> [width], or [T, width] with no pooling, or [labels] with "rank"."""
        match self.rows_pooled(pooling):
            case "mean":
                x = states.mean(0)
            case "cls":
                x = states[0]
            case "last":
                x = states[-1]
            case _:
                x = states
        if pooling == "rank" and self.rank_head:
            return self.rank_head(x)
        for layer in self._dense_layers:
            x = layer(x)
        return x


def _activation(settings: Settings, key: str, default: str | None) -> str | None:
    name = settings.get(key, str, default)
    if name is not None and name not in _ACTIVATIONS:
        raise UnsupportedError(f"{settings.prefix}{key} = {name!r:.60} is not supported")
    return name and _ACTIVATIONS[name]
