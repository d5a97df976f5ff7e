"""Hugging Face's safetensors: the length of a JSON header, the header, then raw tensors.

llama.cpp reads these only in its converter, through PyTorch. A memory map is all that it takes.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from refllm.errors import UnsupportedError
from refllm.files.mapped import Cursor, MappedFile
from refllm.files.model_file import checked_name, checked_shape
from refllm.files.opening import explain_wrong_file
from refllm.quant import PackedTensor, get_format

FLOAT_TYPES = ("F32", "F16", "BF16")  # safetensors and GGUF name these alike
_MAX_DIMENSIONS = 8


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor of any dtype: checkpoints carry integer buffers that nobody needs to decode."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: np.ndarray = field(repr=False)
    release: Callable[[int, int], None] = field(repr=False)

    def packed(self) -> PackedTensor:
        if self.dtype not in FLOAT_TYPES:
            raise UnsupportedError(f"{self.name} is stored as {self.dtype!r}; refllm reads F32, F16 and BF16")
        return PackedTensor(get_format(self.dtype), self.shape, self.data, self.name, self.release)


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    return read_with_metadata(path)[0]


def read_with_metadata(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    file = MappedFile(path)
    if file.bytes[5:9] != b"\0\0\0{":
        raise file.error(explain_wrong_file(file) or "is not a safetensors file")
    cursor = Cursor(file)
    raw = cursor.take(cursor.length())
    try:
        header = json.loads(raw.decode())
    except (ValueError, RecursionError):
        raise file.damaged("its header is not valid JSON") from None
    about = header.pop("__metadata__", None)
    entries = {name: _entry(file, checked_name(file, name), entry) for name, entry in header.items()}
    file.require(cursor.offset + max((stop for *_, stop in entries.values()), default=0))
    tensors = {}
    for name, (dtype, shape, start, stop) in entries.items():
        span = cursor.offset + start, stop - start
        tensors[name] = StoredTensor(name, dtype, shape, file.view(*span), file.releaser(*span))
    return tensors, {key: str(value) for key, value in about.items()} if isinstance(about, dict) else {}


def write_safetensors(
    file: BinaryIO, tensors: Mapping[str, tuple[str, np.ndarray]], metadata: Mapping[str, str]
) -> None:
    """Each tensor is the name of its dtype, and a contiguous array that holds those bytes."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    offset = 0
    for name, (dtype, array) in tensors.items():
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [offset, offset + array.nbytes]}
        offset += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # so that the tensors are aligned
    file.write(len(text).to_bytes(8, "little") + text)
    file.writelines(array.data for _, array in tensors.values())


def _entry(file: MappedFile, name: str, entry: Any) -> tuple[str, tuple[int, ...], int, int]:
    match entry:
        case {"dtype": str(dtype), "shape": list(sizes), "data_offsets": [start, stop]} if (
            all(type(number) is int and number >= 0 for number in (*sizes, start, stop))
            and start <= stop
            and len(sizes) <= _MAX_DIMENSIONS
        ):
            shape = checked_shape(file, name, tuple(sizes[::-1]))
            if dtype in FLOAT_TYPES and stop - start != get_format(dtype).nbytes(shape):
                raise file.damaged(f"{name} has {stop - start} bytes for {math.prod(shape)} {dtype} values")
            return dtype, shape, start, stop
    raise file.damaged(f"{name} lacks a valid dtype, shape or data_offsets")
