"""An opened model: metadata and packed tensors, whatever kind of file they came from.

Counterpart: llama.cpp's `llama_model_loader`.
"""

import difflib
import logging
import math
from collections import ChainMap
from collections.abc import Collection, Mapping, MutableSet
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from refllm.errors import InvalidInputError, ModelFileError, UnsupportedError
from refllm.files.mapped import MappedFile
from refllm.files.values import DTYPES, KeyType, ValueType, describe, fits, infer_type
from refllm.quant import Format, PackedTensor, get_format

log = logging.getLogger(__name__)

REQUIRED: Any = object()
QUANTIZATION_VERSION = 2  # general.quantization_version of today's block layouts
MAX_TENSORS = 1 << 18
MAX_DIMENSIONS = 4
MAX_NAME_LENGTH = 1024
MAX_ELEMENTS = 1 << 48

_KIND_NAMES = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "a string",
    list: "a list of strings",
    np.ndarray: "an array of numbers",
}


@dataclass(frozen=True)
class TensorEntry:
    """One entry of the tensor directory. It can be read even if the tensor's type is unknown."""

    name: str
    type_id: int
    format: Format | None  # None for an unknown type
    shape: tuple[int, ...]  # NumPy order
    path: Path
    offset: int  # from the start of that file
    nbytes: int  # for an unknown type, the distance to the next tensor

    @property
    def type_name(self) -> str:
        return self.format.name if self.format else f"type {self.type_id}"


@dataclass(eq=False, repr=False)
class ModelFile:
    """What `open_model` returns."""

    paths: tuple[Path, ...]  # every shard of a split model, in order
    container: str  # such as "GGUF v3" or "GGJT v3"
    metadata: dict[str, Any] = field(default_factory=dict)
    metadata_types: dict[str, KeyType] = field(default_factory=dict)
    tensors: dict[str, PackedTensor] = field(default_factory=dict)
    directory: dict[str, TensorEntry] = field(default_factory=dict)
    assumed: list[str] = field(default_factory=list)  # keys that a legacy file lacks, so we guessed
    # Those that `get` was asked for, so that a loader can name the ones that nothing read.
    keys_read: MutableSet[str] = field(default_factory=set, compare=False, kw_only=True)

    @property
    def path(self) -> Path:
        return self.paths[0]

    def __repr__(self) -> str:
        return f"<ModelFile {self.path}: {self.container}, {len(self.directory)} tensors>"

    def tensor(self, name: str) -> PackedTensor:
        """A tensor as it is stored; `dequantize` makes an array of it. ".weight" may be left off the name."""
        name = full_name(name, ChainMap[str, Any](self.tensors, self.directory), str(self.path))
        if name not in self.tensors:
            raise UnsupportedError(f"{name} has {self.directory[name].type_name}, which refllm cannot decode")
        return self.tensors[name]

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        """A metadata value of the given kind: int, float, bool, str, list (of strings) or np.ndarray."""
        self.keys_read.add(key)
        if key not in self.metadata:
            if default is REQUIRED:
                raise ModelFileError(f"{self.path} lacks the key {key}")
            return default
        value = self.metadata[key]
        if kind is float and type(value) is int:
            return float(value)
        if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
            found = _KIND_NAMES.get(type(value), type(value).__name__)
            raise ModelFileError(f"{self.path}: {key} should be {_KIND_NAMES[kind]}, but is {found}")
        return value

    def set(self, key: str, value: Any, key_type: KeyType | None = None) -> None:
        """Give a key the value it would have after being written and read again. The file is unchanged."""
        key_type = self.metadata_types[key] = key_type or infer_type(key, value)
        if key_type[-1] == ValueType.STRING:
            self.metadata[key] = value if isinstance(value, str) else list(value)
        else:
            numbers = np.array(value, DTYPES[key_type[-1]])
            self.metadata[key] = numbers if numbers.ndim else numbers.item()

    def override(self, overrides: Mapping[str, Any]) -> None:
        """Replace or add metadata, as `--override-kv` does. A key that exists keeps its type."""
        for key, value in overrides.items():
            key_type = self.metadata_types.get(key)
            if key_type is None:
                log.warning("the override adds %s, which %s does not have", key, self.path.name)
            elif not fits(value, key_type):
                raise InvalidInputError(
                    f"cannot override {key} with {value!r:.60}: it is {describe(key_type)}"
                )
            self.set(key, value, key_type)
        self.assumed = [key for key in self.assumed if key not in overrides]

    def add_entry(self, file: MappedFile, entry: TensorEntry) -> None:
        """Check a directory entry against its file, and list it."""
        name = entry.name
        format = entry.format
        if name in self.directory:
            raise file.damaged(f"it has two tensors named {name}")
        if format and entry.shape[-1] % format.block_size:
            raise file.damaged(
                f"{name} has rows of {entry.shape[-1]}, but {format.name} needs a multiple of "
                f"{format.block_size}"
            )
        file.require(entry.offset + entry.nbytes)
        self.directory[name] = entry


def full_name(name: str, known: Collection[str], owner: str) -> str:
    """The tensor that a user means, who may have left off ".weight"."""
    for key in (name, name + ".weight"):
        if key in known:
            return key
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"; did you mean {close[0]}?" if close else ""
    raise InvalidInputError(f"{owner} has no tensor named {name!r}{hint}")


def map_tensor(file: MappedFile, entry: TensorEntry, format: Format) -> PackedTensor:
    span = entry.offset, entry.nbytes
    return PackedTensor(format, entry.shape, file.view(*span), entry.name, file.releaser(*span))


def find_format(type_id: int) -> Format | None:
    try:
        return get_format(type_id)
    except UnsupportedError:
        return None


def is_name(name: str) -> bool:
    """Keys and tensor names end up in messages, so they must be short, single lines of text."""
    return 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()


def checked_name(file: MappedFile, name: str) -> str:
    if not is_name(name):
        raise file.damaged(f"{name[:40]!r} cannot be the name of a key or tensor")
    return name


def checked_shape(file: MappedFile, name: str, dimensions: tuple[int, ...]) -> tuple[int, ...]:
    """GGUF lists dimensions innermost first. This is the one place that reverses them into NumPy order."""
    if math.prod(max(size, 1) for size in dimensions) > MAX_ELEMENTS:
        raise file.damaged(f"{name} has the impossible shape {dimensions[::-1]}")
    return dimensions[::-1] or (1,)
