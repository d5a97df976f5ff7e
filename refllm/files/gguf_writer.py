"""Write GGUF version 3. Sizes follow from formats and shapes, so the whole directory can be written
before any tensor exists, and only one tensor need be in memory at a time.

Counterpart: `gguf_write_to_file` in ggml's gguf.cpp.
"""

import os
import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from refllm.errors import InvalidInputError
from refllm.files.atomic import atomic_write
from refllm.files.gguf_reader import DEFAULT_ALIGNMENT, MAGIC, is_alignment
from refllm.files.mapped import round_up
from refllm.files.model_file import MAX_DIMENSIONS, is_name
from refllm.files.values import DTYPES, KeyType, ValueType, describe, fits, infer_type
from refllm.quant import Format, PackedTensor

VERSION = 3
_CHUNK_BYTES = 16 << 20  # bounds both the wait for Ctrl+C and how much of a mapped input is resident


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is computed only when it is written. `produce` returns it whole, or in chunks of rows."""

    name: str
    format: Format
    shape: tuple[int, ...]
    produce: Callable[[], PackedTensor | Iterable[PackedTensor]]


Tensor = PackedTensor | LazyTensor


def parts_of(tensor: Tensor) -> Iterable[PackedTensor]:
    made = tensor.produce() if isinstance(tensor, LazyTensor) else tensor
    return [made] if isinstance(made, PackedTensor) else made


def write_gguf(
    path: str | os.PathLike[str],
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Tensor] | Iterable[Tensor],
    types: Mapping[str, KeyType] | None = None,
    *,
    inputs: Iterable[str | os.PathLike[str]] = (),
) -> None:
    """Write a GGUF file atomically, refusing to replace any of `inputs`.

    A key in `types` (such as `ModelFile.metadata_types`) is stored as that type. Otherwise an int is a
    uint32 and a float a float32, or wider or signed if need be, and NumPy values keep their own type.
    """
    named = list(tensors.items()) if isinstance(tensors, Mapping) else [(t.name, t) for t in tensors]
    for name in (*metadata, *dict(named)):
        if not is_name(name):
            raise InvalidInputError(f"{name!r:.60} cannot be the name of a key or tensor")
    _check_tensors(named)
    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if not is_alignment(alignment):
        raise InvalidInputError(f"general.alignment is {alignment!r}, but must be a power of two")
    alignment = int(alignment)

    header = _header(metadata, types, named, alignment)
    with atomic_write(path, inputs) as file:
        file.writelines(header)
        file.write(bytes(-file.tell() % alignment))
        for name, tensor in named:
            _write_tensor(file, name, tensor)
            file.write(bytes(-file.tell() % alignment))


def most_overhead(
    metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], types: Mapping[str, KeyType] | None = None
) -> int:
    """The most bytes that such a file has besides its tensors' own, whatever their formats."""
    alignment = int(metadata.get("general.alignment", DEFAULT_ALIGNMENT))
    header = _header(metadata, types, list(tensors.items()), alignment)
    return sum(map(len, header)) + alignment * (len(tensors) + 1)


def _header(
    metadata: Mapping[str, Any],
    types: Mapping[str, KeyType] | None,
    named: list[tuple[str, Tensor]],
    alignment: int,
) -> list[bytes]:
    header = [MAGIC, struct.pack("<IQQ", VERSION, len(named), len(metadata))]
    for key, value in metadata.items():
        header += [_string(key), _value(key, value, (types or {}).get(key))]
    offset = 0
    for name, tensor in named:
        rank = len(tensor.shape)
        header.append(_string(name))
        header.append(struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], tensor.format.type_id, offset))
        offset += round_up(tensor.format.nbytes(tensor.shape), alignment)
    return header


def _check_tensors(named: list[tuple[str, Tensor]]) -> None:
    names: set[str] = set()
    formats: dict[int, str] = {}
    for name, tensor in named:
        shape = tensor.shape
        format = tensor.format
        if name in names:
            raise InvalidInputError(f"two tensors are named {name}")
        names.add(name)
        if not 1 <= len(shape) <= MAX_DIMENSIONS or shape[-1] % format.block_size:
            raise InvalidInputError(f"{name} has shape {shape}, which GGUF cannot store as {format.name}")
        if formats.setdefault(format.type_id, format.name) != format.name:
            raise InvalidInputError(
                f"{formats[format.type_id]} and {format.name} share type id {format.type_id}, so one file "
                "cannot hold both"
            )


def _string(text: str) -> bytes:
    raw = text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(raw)) + raw


def _value(key: str, value: Any, key_type: KeyType | None) -> bytes:
    if key_type is None:
        key_type = infer_type(key, value)
    elif not fits(value, key_type):
        raise InvalidInputError(f"{key} is {describe(key_type)}, which cannot hold {value!r:.60}")
    kind = key_type[-1]
    is_array = len(key_type) > 1
    prefix = struct.pack("<IIQ", *key_type, len(value)) if is_array else struct.pack("<I", kind)
    if kind == ValueType.STRING:
        return prefix + b"".join(map(_string, value if is_array else [value]))
    return prefix + np.asarray(value, DTYPES[kind]).tobytes()


def _write_tensor(file: BinaryIO, name: str, tensor: Tensor) -> None:
    start = file.tell()
    expected = tensor.format.nbytes(tensor.shape)
    for part in parts_of(tensor):
        if (part.format.name, part.shape[-1]) != (tensor.format.name, tensor.shape[-1]):
            raise InvalidInputError(
                f"{name} was declared as {tensor.format.name} {tensor.shape}, but came as "
                f"{part.format.name} {part.shape}"
            )
        for at in range(0, len(part.data), _CHUNK_BYTES):
            file.write(part.data[at : at + _CHUNK_BYTES].data)
            part.release(at, min(at + _CHUNK_BYTES, len(part.data)))
    if file.tell() - start != expected:
        raise InvalidInputError(f"{name} was declared as {expected} bytes, but came as {file.tell() - start}")
