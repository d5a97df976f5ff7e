"""The models in refllm's cache: what `refllm list` shows and `refllm remove` deletes.

    models/OWNER--REPO/   listing-*.json   DIGEST/FILE   DIGEST/gguf-VERSION/NAME-TYPE.gguf
    converted/DIGEST/     source.json      gguf-DIGEST/NAME-TYPE.gguf

People keep files of their own beside these, so a file is ours only if a record there accounts for it.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from refllm.errors import InvalidInputError
from refllm.files.address import parse_address
from refllm.files.atomic import atomic_write
from refllm.files.gguf_reader import shard_names
from refllm.files.listing import Listing, RemoteFile, digest, of_type, read_listings
from refllm.machine import cache_dir

SOURCE_RECORD = "source.json"
SOURCE_VERSION = 1

_UNFINISHED = re.compile(r"(\.lock|(\.[0-9a-f]{8})?\.partial)$")


@dataclass(frozen=True)
class StoredModel:
    name: str  # a repository, or the folder that was converted
    folder: Path
    files: list[Path]

    @property
    def models(self) -> list[Path]:
        """The GGUF and legacy files, a split one once."""
        names = (path for path in self.files if re.search(r"\.gguf$|ggml.*\.bin$", path.name, re.IGNORECASE))
        return sorted({path.with_name(shard_names(path.name)[0]) for path in names})

    @property
    def nbytes(self) -> int:
        return sum({status.st_ino: status.st_size for status in map(Path.lstat, self.files)}.values())


def stored_models() -> list[StoredModel]:
    found = []
    for folder in _real_folders(cache_dir("models")):
        if listings := read_listings(folder):
            repo = listings[0].repo
            names = {name for listing in listings for name in listing.files}
            records = [
                path for path in folder.glob("*.json") if re.fullmatch(r"(listing|ref)-\w{12}", path.stem)
            ]
            found.append(StoredModel(repo, folder, records + _our_files(folder, repo.split("/")[-1], names)))
    for folder in _real_folders(cache_dir("converted")):
        with suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads((folder / SOURCE_RECORD).read_bytes())
            if record["version"] == SOURCE_VERSION:
                files = _our_files(folder, Path(record["source"]).name, set())
                found.append(StoredModel(record["source"], folder, [folder / SOURCE_RECORD, *files]))
    return sorted(found, key=lambda model: model.name.lower())


def remove_stored(name: str) -> int:
    """Delete a repository, one `:QUANT` or file of it, or a folder's conversion. Returns the bytes freed."""
    stored = {model.name.lower(): model for model in stored_models()}
    for owner in stored.values():
        if shards := _listed_file(owner, name):
            return _delete(shards, owner.folder)
    quant = None
    model = stored.get(name.lower()) or stored.get(os.path.realpath(name).lower())
    if model is None:
        with suppress(InvalidInputError):
            address = parse_address(name)
            if not (address.file or address.folder):  # which must not stand for the whole repository
                model = stored.get(address.repo.lower())
                quant = address.quant
    if model is None:
        raise InvalidInputError(f"refllm has stored nothing named {name}; `refllm list` shows the names")
    files = model.files if quant is None else _files_of_type(model, quant)
    if not files:
        present = ", ".join(sorted({path.name for path in model.models})) or "no GGUF file"
        raise InvalidInputError(f"no {quant} file of {model.name} is stored; there is {present}")
    return _delete(files, model.folder)


def conversion_path(source: Path, stamp: str, type_name: str) -> Path:
    """Where a local folder's conversion belongs. `stamp` changes whenever the result would."""
    folder = cache_dir("converted") / digest(str(source))
    target = folder / f"gguf-{digest(stamp)}" / f"{source.name}-{type_name}.gguf"
    if not target.exists():
        outdated = [path for path in _our_files(folder, source.name, set()) if path.parent != target.parent]
        with suppress(OSError):  # Windows keeps a file that is in use
            _delete(outdated, folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder / SOURCE_RECORD) as file:
            file.write(json.dumps({"version": SOURCE_VERSION, "source": str(source)}).encode())
    return target


def _real_folders(parent: Path) -> Iterator[Path]:
    return (path for path in parent.iterdir() if path.is_dir() and not path.is_symlink())


def _our_files(folder: Path, model_name: str, listed: set[str]) -> list[Path]:
    conversion = re.compile(
        rf"([0-9a-f]{{12}}/)?gguf-\w+/(mmproj-)?{re.escape(model_name)}-(F32|F16|BF16|Q8_0|LoRA)\.gguf",
        re.IGNORECASE,
    )
    ours = []
    for parent, _, names in os.walk(folder):  # it follows no link
        for path in (Path(parent, name) for name in names):
            relative = _UNFINISHED.sub("", path.relative_to(folder).as_posix())
            download = re.fullmatch(r"[0-9a-f]{12}/(.+)", relative)
            if conversion.fullmatch(relative) or (download and download[1] in listed):
                ours.append(path)
    return ours


def _listed_file(model: StoredModel, name: str) -> list[Path]:
    """The shards of the model file that has this path, in full or as `refllm list` shows it."""
    for path in model.models:
        if path == model.folder / name or path.resolve() == Path(name).resolve():
            return [shard for shard in map(path.with_name, shard_names(path.name)) if shard in model.files]
    return []


def _files_of_type(model: StoredModel, quant: str) -> list[Path]:
    """The files that `-hf REPO:QUANT` would choose, in every stored version."""
    names = {path: _UNFINISHED.sub("", path.relative_to(model.folder).as_posix()) for path in model.files}
    names = {path: shard_names(name.partition("/")[2])[0] for path, name in names.items()}
    listing = Listing(model.name, "", dict.fromkeys(names.values(), RemoteFile(None, "")))
    chosen = of_type(listing.model_files(), quant)
    return [path for path, name in names.items() if name in chosen]


def _delete(files: Iterable[Path], top: Path) -> int:
    """Bytes that are hard-linked from elsewhere, such as Hugging Face's cache, stay and do not count."""
    statuses = {path: path.lstat() for path in files}
    links = Counter(status.st_ino for status in statuses.values())
    for path in sorted(statuses, key=lambda path: path.parent == top):  # records last, in case of Ctrl+C
        path.unlink(missing_ok=True)
        with suppress(OSError):  # a folder that is not empty
            for parent in path.parents[: len(path.relative_to(top).parts)]:
                parent.rmdir()
    return sum({s.st_ino: s.st_size for s in statuses.values() if s.st_nlink == links[s.st_ino]}.values())
