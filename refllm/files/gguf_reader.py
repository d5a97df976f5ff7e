"""Read GGUF: a header of typed keys, a tensor directory, then the tensors' bytes, each aligned.

    "GGUF"  version  tensor count  key count
    per key:     name, type, value
    per tensor:  name, dimension count, dimensions, type id, offset into the data
    padding, data

Versions 2 and 3 share this layout. In version 1, counts, lengths and dimensions are 32-bit.
A large model may be split into shards: several such files, the first of which holds the metadata.
Counterpart: ggml's gguf.cpp.
"""

import math
import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from refllm.errors import ModelFileError, UnsupportedError
from refllm.files.mapped import Cursor, MappedFile, round_up
from refllm.files.model_file import (
    MAX_DIMENSIONS,
    MAX_TENSORS,
    ModelFile,
    TensorEntry,
    checked_name,
    checked_shape,
    find_format,
    map_tensor,
)
from refllm.files.values import DTYPES, KeyType, ValueType
from refllm.quant import Format, get_format

MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32
MAX_ALIGNMENT = 1 << 30
MAX_KEYS = 1 << 16
SHARD_NAME = re.compile(
    r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE
)
SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")
Q2_0_TYPE_ID = 42  # Q2_0 was published with two block sizes under this one type id


class _TensorInfo(NamedTuple):
    """One entry of the tensor directory, before its type is resolved."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int


@dataclass
class _Shard:
    file: MappedFile
    header: ModelFile  # metadata only
    alignment: int
    infos: list[_TensorInfo]  # offsets count from the start of the file
    gaps: dict[str, int]  # bytes from each tensor's start to the next one's; the last has no entry


def read_gguf(file: MappedFile) -> ModelFile:
    """Parse the headers. Each tensor is a view of the memory-mapped file, so no weight is read yet."""
    shards = _all_shards(_read_shard(file))
    first = shards[0].header
    paths = tuple(shard.file.path for shard in shards)
    model = ModelFile(paths, first.container, first.metadata, first.metadata_types)
    ternary = _ternary_format(shards)
    for shard in shards:
        _add_tensors(model, shard, ternary)
    expected = model.get("split.tensors.count", int, 0)
    if len(shards) > 1 and expected != len(model.directory):
        raise shards[0].file.damaged(f"its shards should hold {expected} tensors, not {len(model.directory)}")
    for key in SPLIT_KEYS:  # the shards are one model now, and a rewritten copy is one file
        model.metadata.pop(key, None)
        model.metadata_types.pop(key, None)
    return model


def shard_names(name: str) -> list[str]:
    """All the file names of the split model that `name` belongs to; just `name` if it is not a shard."""
    match = SHARD_NAME.fullmatch(name)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [match.expand(rf"\g<stem>-{number:05d}-of-\g<count>\g<suffix>") for number in numbers]


def is_alignment(value: Any) -> bool:
    return isinstance(value, int | np.integer) and 0 < int(value) <= MAX_ALIGNMENT and value.bit_count() == 1


def peek_metadata(path: Path) -> dict[str, Any]:
    """The keys before the vocabulary, where converters put the hyperparameters. Far quicker than opening."""
    cursor = Cursor(MappedFile(path))
    _, _, key_count = _read_counts(cursor)
    metadata = {}
    for _ in range(key_count):
        if (key := cursor.string()) == "tokenizer.ggml.tokens":
            break
        _, metadata[key] = _read_value(cursor, key)
    return metadata


def _read_counts(cursor: Cursor) -> tuple[int, int, int]:
    """The version, and the numbers of tensors and of keys."""
    file = cursor.file
    if cursor.take(4) != MAGIC:
        raise file.error("is not a GGUF file")
    version = cursor.u32()
    if version in (2 << 24, 3 << 24):  # 2 or 3, byte-swapped
        raise UnsupportedError(f"{file.path} is a big-endian GGUF file; get the usual little-endian one")
    if version not in (1, 2, 3):
        raise UnsupportedError(f"{file.path} says it is GGUF version {version}; refllm reads 1, 2 and 3")
    cursor.length_format = "I" if version == 1 else "Q"  # lengths are uint32 in version 1, and uint64 since
    tensor_count = cursor.length()
    key_count = cursor.length()
    cursor.check_count(tensor_count, MAX_TENSORS, "tensors")
    cursor.check_count(key_count, MAX_KEYS, "keys")
    return version, tensor_count, key_count


def _read_shard(file: MappedFile) -> _Shard:
    cursor = Cursor(file)
    version, tensor_count, key_count = _read_counts(cursor)
    header = ModelFile((file.path,), f"GGUF v{version}")
    for _ in range(key_count):
        key = checked_name(file, cursor.string())
        if key in header.metadata:
            raise file.damaged(f"it has the key {key} twice")
        header.metadata_types[key], header.metadata[key] = _read_value(cursor, key)
    alignment = header.get("general.alignment", int, DEFAULT_ALIGNMENT)
    if not is_alignment(alignment):
        raise file.damaged(f"general.alignment is {alignment}, but must be a power of two up to 2^30")

    infos = [_read_tensor_info(cursor, alignment) for _ in range(tensor_count)]
    file.release(0, cursor.offset)  # the header's pages need not stay in memory
    data_start = round_up(cursor.offset, alignment)
    infos = [info._replace(offset=data_start + info.offset) for info in infos]
    ordered = sorted(infos, key=lambda info: (info.offset, math.prod(info.shape) > 0))  # empty tensors first
    gaps = {info.name: after.offset - info.offset for info, after in pairwise(ordered)}
    return _Shard(file, header, alignment, infos, gaps)


def _read_value(cursor: Cursor, key: str) -> tuple[KeyType, Any]:
    kind = _read_type(cursor, key)
    if kind == ValueType.STRING:
        return (kind,), cursor.string()
    if kind != ValueType.ARRAY:
        return (kind,), _read_numbers(cursor, kind, 1).item()
    kind = _read_type(cursor, key)
    count = cursor.length()
    if kind == ValueType.ARRAY:
        raise cursor.file.damaged(f"{key} is an array of arrays, which llama.cpp neither writes nor reads")
    items = cursor.strings(count) if kind == ValueType.STRING else _read_numbers(cursor, kind, count)
    return (ValueType.ARRAY, kind), items


def _read_type(cursor: Cursor, key: str) -> ValueType:
    code = cursor.u32()
    if code > max(ValueType):
        raise cursor.file.damaged(f"{key} has the unknown value type {code}")
    return ValueType(code)


def _read_numbers(cursor: Cursor, kind: ValueType, count: int) -> np.ndarray:
    raw = cursor.take(count * DTYPES[kind].itemsize)
    if kind == ValueType.BOOL:
        return np.frombuffer(raw, np.uint8) != 0
    return np.frombuffer(raw, DTYPES[kind]).copy()


def _read_tensor_info(cursor: Cursor, alignment: int) -> _TensorInfo:
    name = checked_name(cursor.file, cursor.string())
    rank = cursor.u32()
    cursor.check_count(rank, MAX_DIMENSIONS, f"dimensions for {name}")
    shape = checked_shape(cursor.file, name, cursor.unpack(cursor.length_format * rank))
    type_id, offset = cursor.unpack("IQ")
    if offset % alignment:
        raise cursor.file.damaged(f"{name} starts at {offset}, which is not a multiple of {alignment}")
    return _TensorInfo(name, shape, type_id, offset)


def _all_shards(opened: _Shard) -> list[_Shard]:
    """Every shard of the model, in order, whichever one the user named."""
    count = opened.header.get("split.count", int, 1)
    path = opened.file.path
    if count <= 1:
        return [opened]
    names = shard_names(path.name)
    if len(names) != count:
        raise ModelFileError(
            f"{path} is shard {opened.header.get('split.no', int) + 1} of {count}; to find the others, they "
            f"must keep names like NAME-00001-of-{count:05d}.gguf"
        )
    shards = [opened if name == path.name else _open_shard(path.with_name(name), count) for name in names]
    for index, shard in enumerate(shards):
        claim = shard.header.get("split.no", int) + 1, shard.header.get("split.count", int)
        if claim != (index + 1, count):
            raise shard.file.error(f"says it is shard {claim[0]} of {claim[1]}, not {index + 1} of {count}")
    return shards


def _open_shard(path: Path, count: int) -> _Shard:
    if not path.exists():
        raise ModelFileError(f"{path} is missing: this model is split into {count} files, and needs them all")
    return _read_shard(MappedFile(path))


def _ternary_format(shards: list[_Shard]) -> Format | None:
    """Which format `Q2_0_TYPE_ID` means here. The two differ in size, so the tensors' offsets tell."""
    tensors = [(shard, info) for shard in shards for info in shard.infos if info.type_id == Q2_0_TYPE_ID]
    if not tensors:
        return None

    def fills_gap(format: Format, shard: _Shard, info: _TensorInfo) -> bool:
        gap = shard.gaps.get(info.name, shard.file.size - info.offset)
        nbytes = format.nbytes(info.shape)
        return info.shape[-1] % format.block_size == 0 and nbytes <= gap <= round_up(nbytes, shard.alignment)

    # A shard's last tensor is tried last: its gap ends with the file, which may be truncated.
    formats = [get_format("Q2_0"), get_format("Q2_0_G128")]
    for shard, info in sorted(tensors, key=lambda pair: pair[1].name not in pair[0].gaps):
        fitting = [format for format in formats if fills_gap(format, shard, info)]
        if not fitting and info.name in shard.gaps:
            raise shard.file.damaged(
                f"the size of {info.name} does not fit type {Q2_0_TYPE_ID} with groups of "
                + " or ".join(str(format.block_size) for format in formats)
            )
        formats = fitting or formats
    return formats[0]


def _add_tensors(model: ModelFile, shard: _Shard, ternary: Format | None) -> None:
    file = shard.file
    entries = []
    for name, shape, type_id, offset in shard.infos:
        format = ternary if type_id == Q2_0_TYPE_ID else find_format(type_id)
        nbytes = format.nbytes(shape) if format else shard.gaps.get(name, max(file.size - offset, 0))
        entries.append(TensorEntry(name, type_id, format, shape, file.path, offset, nbytes))
    file.require(max((entry.offset + entry.nbytes for entry in entries), default=0))
    for entry in entries:
        model.add_entry(file, entry)
        if entry.format:
            model.tensors[entry.name] = map_tensor(file, entry, entry.format)
    for entry in entries:
        if entry.nbytes > shard.gaps.get(entry.name, entry.nbytes):
            raise file.damaged(
                f"{entry.name} needs {entry.nbytes} bytes as {entry.type_name}, but the next tensor starts "
                f"after {shard.gaps[entry.name]}"
            )
