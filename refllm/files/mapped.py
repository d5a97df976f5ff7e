"""A memory-mapped (mmap) file, and a bounds-checked cursor for reading its header.

Mapping costs nothing until a page is touched, so opening a 30 GB model is instant.
Counterpart: llama.cpp's llama-mmap.cpp.
"""

import contextlib
import mmap
import os
import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np

from refllm.errors import ModelFileError
from refllm.files.file_guard import WatchedMapping

MAX_HEADER_BYTES = 256 << 20
MAX_STRINGS = 4 << 20  # over all arrays; the largest vocabularies have under a million, merges included


class MappedFile:
    """The mapping lasts as long as any array that views it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path = Path(os.path.expanduser(path))  # noqa: PTH111 - Path's raises for an unknown user
        try:
            if path.is_dir():
                raise self.error("is a folder; `refllm convert` makes a model file from a checkpoint folder")
            if not path.is_file():
                raise self.error("is not a regular file" if path.exists() else "does not exist")
            if path.stat().st_size == 0:
                raise self.error("is empty; download it again")
            with path.open("rb") as file:
                self.bytes = WatchedMapping(path, file.fileno())
            self.size = len(self.bytes)
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}") from None

    def error(self, problem: str) -> ModelFileError:
        return ModelFileError(f"{self.path} {problem}")

    def damaged(self, problem: str) -> ModelFileError:
        return self.error(f"is damaged: {problem}")

    def require(self, size: int) -> None:
        """Touching a mapped page past the end of the file would kill the process, so check first."""
        if size > self.size:
            raise self.error(
                f"is incomplete or damaged: expected at least {size} bytes, found {self.size}; "
                "download it again"
            )

    def view(self, offset: int, nbytes: int) -> np.ndarray:
        self.require(offset + nbytes)
        return np.frombuffer(self.bytes, np.uint8, nbytes, offset)

    def releaser(self, offset: int, nbytes: int) -> Callable[[int, int], None]:
        """A `PackedTensor.release` for the tensor stored here."""
        return lambda start, stop: self.release(offset + max(start, 0), offset + min(stop, nbytes))

    def release(self, start: int, stop: int) -> None:
        """Drop these bytes' pages from this process. The next read maps them again."""
        if hasattr(mmap, "MADV_DONTNEED") and start < stop:
            start -= start % mmap.PAGESIZE
            with contextlib.suppress(OSError):  # only advice: locked pages refuse it
                self.bytes.madvise(mmap.MADV_DONTNEED, start, stop - start)


class Cursor:
    """Reads little-endian values in order. Every length is checked against the file's size."""

    def __init__(self, file: MappedFile, offset: int = 0, length_format: str = "Q") -> None:
        self.file = file
        self.offset = offset
        self.length_format = length_format  # the struct code of counts and string lengths
        self._bytes_left = MAX_HEADER_BYTES
        self._strings_left = MAX_STRINGS

    def take(self, nbytes: int) -> bytes:
        self._advance(nbytes)
        return self.file.bytes[self.offset - nbytes : self.offset]

    def unpack(self, codes: str) -> tuple:
        return struct.unpack("<" + codes, self.take(struct.calcsize("<" + codes)))

    def u32(self) -> int:
        return self.unpack("I")[0]

    def length(self) -> int:
        return self.unpack(self.length_format)[0]

    def string(self) -> str:
        return decode(self.take(self.length()))

    def strings(self, count: int) -> list[str]:
        """`count` calls of `string`, with the checks hoisted: a vocabulary has half a million."""
        self.check_count(count, self._strings_left, "strings in arrays")
        self._strings_left -= count
        prefix = struct.Struct("<" + self.length_format)
        read_length = prefix.unpack_from
        width = prefix.size
        data = self.file.bytes
        at = self.offset
        limit = min(self.file.size, self.offset + self._bytes_left)
        items = []
        for _ in range(count):
            start = at + width
            at = start + read_length(data, at)[0] if start <= limit else start
            if at > limit:
                break
            try:
                items.append(data[start:at].decode())  # faster with no arguments
            except UnicodeDecodeError:
                items.append(decode(data[start:at]))
        self._advance(at - self.offset)  # raises if the loop broke off
        return items

    def check_count(self, count: int, limit: int, things: str) -> None:
        if count > limit:
            raise self.file.damaged(f"its header claims {count} {things}, and the limit is {limit}")

    def _advance(self, nbytes: int) -> None:
        if nbytes > self._bytes_left:
            raise self.file.damaged(
                f"a length of {nbytes} bytes at offset {self.offset} takes its header past the limit of "
                f"{MAX_HEADER_BYTES >> 20} MiB"
            )
        self.file.require(self.offset + nbytes)
        self.offset += nbytes
        self._bytes_left -= nbytes


def decode(raw: bytes) -> str:
    """Some vocabularies hold bytes that are not UTF-8; as surrogates they survive a rewrite."""
    return raw.decode("utf-8", "surrogateescape")


def round_up(size: int, alignment: int) -> int:
    return size + -size % alignment
