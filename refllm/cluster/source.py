"""How a node finds its own copy of a file, and proves that it is the same as the driver's."""

import hashlib
import json
import logging
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from refllm.convert.resolve import FETCHERS
from refllm.errors import ModelFileError
from refllm.files import ModelFile, atomic_write, open_model
from refllm.files.values import KeyType
from refllm.machine import cache_dir
from refllm.quant import PackedTensor

log = logging.getLogger(__name__)

HEADER = ""  # the name of the header's checksum, which no tensor can have
READ_BYTES = 32 << 20  # the most of a file that checking it keeps in memory
SLOW_BYTES = 1 << 30
CACHE_VERSION = 1

Checksums = dict[str, int]


@dataclass(frozen=True)
class FileReference:
    """A file of the driver's, in terms that can be sent to a node."""

    path: Path
    fetch: Callable[[], Path] | None  # for a file from the hub, which each node then fetches for itself
    settings: dict[str, tuple[Any, KeyType]]  # the metadata, with the driver's overrides
    checksums: Checksums

    @classmethod
    def of(cls, file: ModelFile) -> "FileReference":
        settings = {
            key: (value, file.metadata_types[key])
            for key, value in file.metadata.items()
            if not isinstance(value, list)  # the vocabulary is large, and no part of the maths
        }
        return cls(file.path.absolute(), FETCHERS.get(file.path), settings, _all_checksums(file))

    def open(self) -> ModelFile:
        """On a node. The weights are not checked yet, since it may need only some."""
        file = open_model(self.fetch() if self.fetch else self.path)
        self._compare(file, HEADER, _header_checksum(file))
        for key, (value, key_type) in self.settings.items():
            file.set(key, value, key_type)
        return file

    def check(self, file: ModelFile, names: Iterable[str]) -> None:
        for name in names:
            self._compare(file, name, _checksum(file.tensors[name]))

    def _compare(self, file: ModelFile, name: str, checksum: int) -> None:
        if checksum != self.checksums.get(name):
            raise ModelFileError(
                f"{file.path} is not the same file as the driver's: {name or 'its header'} differs"
            )


def _all_checksums(file: ModelFile) -> Checksums:
    """Kept on disk until the file changes, so that the driver reads a large model only once."""
    stamps = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, file.paths)]
    key = hashlib.sha256(ascii((CACHE_VERSION, file.path.absolute(), stamps)).encode()).hexdigest()
    kept = cache_dir("checksums") / f"{key}.json"
    with suppress(OSError, ValueError):
        return json.loads(kept.read_bytes())
    is_slow = sum(size for _, size, _, _ in stamps) >= SLOW_BYTES
    if is_slow:
        log.info("reading %s, to check the nodes' copies against it; this happens once", file.path)
    checksums = {name: _checksum(tensor) for name, tensor in file.tensors.items()}
    checksums[HEADER] = _header_checksum(file)
    if is_slow:
        with suppress(OSError), atomic_write(kept) as output:
            output.write(json.dumps(checksums).encode())
    return checksums


def _header_checksum(file: ModelFile) -> int:
    """Of all that comes before the first tensor, in every shard."""
    checksum = 0
    for path in file.paths:
        offsets = (entry.offset for entry in file.directory.values() if entry.path == path)
        with path.open("rb") as shard:
            checksum = zlib.crc32(shard.read(min(offsets, default=-1)), checksum)
    return checksum


def _checksum(tensor: PackedTensor) -> int:
    checksum = 0
    for start in range(0, len(tensor.data), READ_BYTES):
        checksum = zlib.crc32(tensor.data[start : start + READ_BYTES].data, checksum)
        tensor.release(start, start + READ_BYTES)
    return checksum
