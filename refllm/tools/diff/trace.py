"""What an engine computed for some tokens, and its safetensors file. docs/diff.md has the layout."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from refllm.backends.cache import CACHE_TYPES
from refllm.errors import InvalidInputError, ModelFileError, UnsupportedError
from refllm.files import atomic_write
from refllm.files.safetensors import StoredTensor, read_with_metadata, write_safetensors
from refllm.quant import dequantize, get_format

FORMAT = "refllm-trace"
VERSIONS = ("1", "2")  # 2 adds the keys of _CHOICES, and is written only if one is not the default
_CHOICES = {"qk_order": ("gguf", "hf"), "weights": ("file", "original")}  # the default comes first
UNTRACED = "logits.untraced"  # from a second run with nothing watching, and so with fused ops
_INTEGERS = {"I32": "<i4", "I64": "<i8", "U32": "<u4"}


@dataclass(frozen=True, eq=False)
class Trace:
    """Any of the named intermediates, each with one row per token. `logits` alone is enough."""

    tokens: np.ndarray  # [T]: the prompt, then the tokens that were fed one at a time
    tensors: Mapping[str, np.ndarray] = field(repr=False)
    n_prompt: int | None = None  # by default all of the tokens
    engine: str = "the trace"
    cache_type: str = "f16"  # the coarser of the key and value types
    logit_rows: np.ndarray | None = None  # the tokens that have logits, if not all do
    stored_as: Mapping[str, str] = field(default_factory=dict, repr=False)  # F16 or BF16, if not F32
    qk_order: str = "gguf"  # "hf" if Q and K are in Hugging Face's order
    weights: str = "file"  # "original" if the engine had the weights as they were before quantization

    def __post_init__(self) -> None:
        size = len(_integers("tokens", self.tokens, 2**31))
        if self.n_prompt is not None and not 1 <= self.n_prompt <= size:
            raise InvalidInputError(f"n_prompt is {self.n_prompt}, but there are {size} tokens")
        if self.cache_type not in CACHE_TYPES:
            raise InvalidInputError(f"cache_type is {self.cache_type!r}, not one of {', '.join(CACHE_TYPES)}")
        for key, choices in _CHOICES.items():
            if getattr(self, key) not in choices:
                raise InvalidInputError(f"{key} is {getattr(self, key)!r}, not {' or '.join(choices)}")
        if not self.tensors.keys() - {UNTRACED}:
            raise InvalidInputError("a trace needs logits or at least one intermediate")
        n_logits = size if self.logit_rows is None else len(_integers("logits.rows", self.logit_rows, size))
        for name, values in self.tensors.items():
            rows = n_logits if name in ("logits", UNTRACED) else size
            if np.shape(values)[:1] != (rows,):
                raise InvalidInputError(
                    f"{name} has shape {np.shape(values)}; it needs {rows} rows, one a token"
                )

    @property
    def prompt(self) -> list[int]:
        return [int(token) for token in self.tokens[: self.n_prompt]]

    def rows_of(self, name: str) -> np.ndarray:
        """The tokens for which the trace has this tensor."""
        if name in ("logits", UNTRACED) and self.logit_rows is not None:
            return np.array(self.logit_rows)
        return np.arange(len(self.tokens))

    def like(self, name: str, ours: np.ndarray) -> np.ndarray:
        """A tensor in float32, with each row shaped as the reference's are."""
        values = np.asarray(self.tensors[name], np.float32)
        if values[0].size != ours[0].size:
            raise InvalidInputError(
                f"the trace's {name} has shape {values.shape}; this model's has {ours.shape}"
            )
        return values.reshape(-1, *ours.shape[1:])

    def rounding_of(self, name: str) -> float:
        """The relative error with which a tensor is stored."""
        return get_format(self.stored_as.get(name, "F32")).error_bound

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        stored, metadata = read_with_metadata(Path(path))
        if metadata.get("format") != FORMAT or "tokens" not in stored:
            raise ModelFileError(
                f'{path} is not a trace: that needs a tensor "tokens" and the format "{FORMAT}"'
            )
        if metadata.get("version") not in VERSIONS:
            raise UnsupportedError(
                f"{path} is a trace of version {metadata.get('version')}; refllm reads 1 and 2"
            )
        try:
            tokens = _read_integers(stored.pop("tokens"))
            rows = stored.pop("logits.rows", None)
            return cls(
                tokens,
                {name: _read_floats(tensor) for name, tensor in stored.items()},
                int(metadata["n_prompt"]) if "n_prompt" in metadata else None,
                metadata.get("engine", Path(path).name),
                metadata.get("cache_type", "f16").lower(),
                None if rows is None else _read_integers(rows),
                {name: tensor.dtype for name, tensor in stored.items()},
                **{key: metadata[key] for key in _CHOICES if key in metadata},
            )
        except ValueError as error:
            raise ModelFileError(f"{path} is not a valid trace: {error}") from None

    def save(self, path: str | os.PathLike[str], inputs: Iterable[str | os.PathLike[str]] = ()) -> None:
        """`inputs` are files that must not be overwritten."""
        tensors = {
            name: ("I32", np.ascontiguousarray(values, "<i4"))
            for name, values in (("tokens", self.tokens), ("logits.rows", self.logit_rows))
            if values is not None
        }
        for name, values in self.tensors.items():
            dtype = self.stored_as.get(name, "F32")
            tensors[name] = dtype, _encoded(values, dtype)
        about = {"engine": self.engine, "n_prompt": str(len(self.prompt)), "cache_type": self.cache_type}
        chosen = {key: getattr(self, key) for key in _CHOICES if getattr(self, key) != _CHOICES[key][0]}
        about |= {"version": "2" if chosen else "1", **chosen}
        with atomic_write(path, inputs) as file:
            write_safetensors(file, tensors, {"format": FORMAT, **about})


def _integers(name: str, values: np.ndarray, limit: int) -> np.ndarray:
    array = np.asarray(values)
    if (
        array.ndim != 1
        or not array.size
        or array.dtype.kind not in "iu"
        or array.min() < 0
        or array.max() >= limit
    ):
        raise InvalidInputError(f"{name} must be a list of at least one integer, each from 0 to {limit - 1}")
    return array


def _encoded(values: np.ndarray, dtype: str) -> np.ndarray:
    encode = get_format(dtype).encode
    assert encode
    return encode(np.ascontiguousarray(values, np.float32).reshape(-1, 1)).reshape(np.shape(values))


def _read_integers(tensor: StoredTensor) -> np.ndarray:
    if tensor.dtype not in _INTEGERS:
        raise InvalidInputError(f"{tensor.name} is {tensor.dtype}, not {' or '.join(_INTEGERS)}")
    return tensor.data.view(_INTEGERS[tensor.dtype]).reshape(tensor.shape)


def _read_floats(tensor: StoredTensor) -> np.ndarray:
    """F32 stays in the mapped file."""
    if tensor.dtype == "F32":
        return tensor.data.view("<f4").reshape(tensor.shape)
    return dequantize(tensor.packed())
