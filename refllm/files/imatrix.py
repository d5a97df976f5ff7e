"""Importance matrices (imatrix): the mean squared activation at each matrix input, on a calibration text.

An error in a weight reaches the output multiplied by that weight's input, so these values
tell the quantizer which columns need precision.
Counterpart: llama.cpp's common/imatrix-loader.cpp.
"""

import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from refllm.errors import InvalidInputError
from refllm.files import gguf_reader
from refllm.files.gguf_writer import write_gguf
from refllm.files.mapped import Cursor, MappedFile
from refllm.files.model_file import MAX_NAME_LENGTH, MAX_TENSORS
from refllm.quant import dequantize, quantize

__all__ = ["ImportanceMatrix", "read_imatrix", "write_imatrix"]

_SUMS = ".in_sum2"
_COUNTS = ".counts"


@dataclass(eq=False)
class ImportanceMatrix:
    """Running totals, by tensor name. A tensor with no experts counts as having one."""

    sums: dict[str, np.ndarray] = field(default_factory=dict)  # [experts, in]: sums of squared inputs
    counts: dict[str, np.ndarray] = field(default_factory=dict)  # [experts]: the tokens in each sum
    datasets: list[str] = field(default_factory=list)  # names of the texts
    chunk_count: int = 0
    chunk_size: int = 0  # tokens; a legacy file does not say
    path: Path | None = None  # where it was read from

    def add(self, name: str, inputs: np.ndarray, expert: int = 0, experts: int = 1) -> None:
        """Record the inputs [T, in] that a tensor, or one of its experts, has just multiplied."""
        if name not in self.sums:
            self.sums[name] = np.zeros((experts, inputs.shape[-1]))
            self.counts[name] = np.zeros(experts)
        self.sums[name][expert] += np.square(inputs, dtype=np.float64).sum(axis=0)
        self.counts[name][expert] += len(inputs)

    def merge(self, other: "ImportanceMatrix") -> None:
        """Add another's totals, as if its text had been measured too."""
        for name in self.sums.keys() & other.sums.keys():
            if self.sums[name].shape != other.sums[name].shape:
                raise InvalidInputError(
                    f"cannot merge importance matrices of different models: {name} has shape "
                    f"{self.sums[name].shape} in one and {other.sums[name].shape} in another"
                )
        if not other.chunk_size:
            raise InvalidInputError(
                f"cannot merge {other.path or 'a matrix'}: it does not say how many tokens it has seen"
            )
        for name in other.sums:
            self.sums[name] = self.sums.get(name, 0) + other.sums[name]
            self.counts[name] = self.counts.get(name, 0) + other.counts[name]
        self.datasets += other.datasets
        self.chunk_size = self.chunk_size or other.chunk_size
        self.chunk_count += other.chunk_count * other.chunk_size // self.chunk_size

    def importance(self, name: str) -> np.ndarray:
        """Mean squares: float32 [experts, in]. An expert that no token chose gets 1 everywhere."""
        sums = self.sums[name]
        counts = self.counts[name][:, None]
        return np.where(counts > 0, sums / np.maximum(counts, 1), 1).astype(np.float32)


def read_imatrix(path: str | os.PathLike[str]) -> ImportanceMatrix:
    """Read either of llama.cpp's forms: GGUF, or the older `.dat`."""
    file = MappedFile(path)
    matrix = _read_gguf(file) if file.bytes[:4] == gguf_reader.MAGIC else _read_legacy(file)
    if problem := _problem(matrix):
        raise file.error(f"is not a usable importance matrix: {problem}")
    matrix.path = file.path
    return matrix


def write_imatrix(
    path: str | os.PathLike[str], matrix: ImportanceMatrix, *, inputs: Iterable[str | os.PathLike[str]] = ()
) -> None:
    """Write the GGUF form, atomically, refusing to replace any of `inputs`."""
    if problem := _problem(matrix):
        raise InvalidInputError(f"cannot write the importance matrix: {problem}")
    metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": matrix.datasets,
        "imatrix.chunk_count": int(matrix.chunk_count),
        "imatrix.chunk_size": int(matrix.chunk_size),
    }
    tensors = []
    for name in sorted(matrix.sums):
        tensors.append(quantize(matrix.sums[name], "F32", name=name + _SUMS))
        tensors.append(quantize(matrix.counts[name][:, None], "F32", name=name + _COUNTS))
    write_gguf(path, metadata, tensors, inputs=inputs)


def _problem(matrix: ImportanceMatrix) -> str | None:
    for name, sums in matrix.sums.items():
        if not all((np.isfinite(values) & (values >= 0)).all() for values in (sums, matrix.counts[name])):
            return f"the entry for {name} has negative, NaN or infinite values"
    return None if matrix.sums else "it has no entries"


def _read_gguf(file: MappedFile) -> ImportanceMatrix:
    gguf = gguf_reader.read_gguf(file)
    matrix = ImportanceMatrix(
        datasets=gguf.get("imatrix.datasets", list, []),
        chunk_count=gguf.get("imatrix.chunk_count", int, 0),
        chunk_size=gguf.get("imatrix.chunk_size", int, 0),
    )
    for name in (key.removesuffix(_SUMS) for key in gguf.tensors if key.endswith(_SUMS)):
        if name + _COUNTS not in gguf.tensors:
            raise file.damaged(f"it has sums for {name}, but no counts")
        sums, counts = (dequantize(gguf.tensors[name + part]).ravel() for part in (_SUMS, _COUNTS))
        if not counts.size or sums.size % counts.size:
            raise file.damaged(f"it has {sums.size} sums for {name}, and {counts.size} counts")
        matrix.sums[name] = sums.reshape(counts.size, -1).astype(np.float64)
        matrix.counts[name] = counts.astype(np.float64)
    return matrix


def _read_legacy(file: MappedFile) -> ImportanceMatrix:
    """A count of entries, each with a name, a count of calls and floats; then perhaps the text's name."""
    entries, name_length = struct.unpack("<II", file.bytes[:8].ljust(8, b"\0"))
    if not (0 < entries <= MAX_TENSORS and 0 < name_length <= MAX_NAME_LENGTH):
        raise file.error(f"is not an importance matrix: it starts with {file.bytes[:8]!r}")
    cursor = Cursor(file, offset=4, length_format="I")
    matrix = ImportanceMatrix()
    for _ in range(entries):
        name = cursor.string()
        calls = cursor.u32()
        nbytes = 4 * cursor.u32()
        # One count covers all experts here, so they stay end to end in one row.
        matrix.sums[name] = file.view(cursor.offset, nbytes).view("<f4").astype(np.float64)[None]
        cursor.offset += nbytes  # not `take`: with many experts, the values outgrow a header's limit
        matrix.counts[name] = np.array([max(calls, 1)], np.float64)
    if cursor.offset < file.size:
        matrix.chunk_count = cursor.u32()
    if cursor.offset < file.size and (dataset := cursor.string()):
        matrix.datasets.append(dataset)
    return matrix
