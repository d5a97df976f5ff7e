"""What a hub repository holds, which of its files is the model, and where our copies live.

Listings are kept on disk, so a model that was fetched once is found again without the network.
Counterpart: llama.cpp's common/hf-cache.cpp.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from refllm.errors import DownloadError, InvalidInputError
from refllm.files.atomic import atomic_write
from refllm.files.gguf_reader import SHARD_NAME, shard_names
from refllm.machine import cache_dir

LISTING_VERSION = 1
PREFERRED_TYPES = ("Q4_K_M", "Q8_0")

_REPO = re.compile(
    r"(?:(?:https?://)?(?:huggingface\.co|hf\.co)/)?(?P<repo>(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95})/?"
    r"(?::(?P<quant>[\w.-]+))?",
    re.ASCII,
)
_MODEL_FILE = re.compile(r"\.gguf$|ggml[^/]*\.bin$", re.IGNORECASE)
# Files that are published beside a model. "MTP" inside a name means a whole model that has such layers,
# and "imatrix" after a type such as Q4_K_M a model that was quantized with one.
_COMPANION = re.compile(
    r"mmproj|projector|^(.*/)?(mtp[-_./]|ggml-vocab)|^(?!.*[-_.]I?Q\d_).*imatrix[^-/]*\.gguf$", re.IGNORECASE
)
_DRAFTER = re.compile(r"(?<![a-z])(draft(er)?|dspark|dflash|eagle3|speculator)(?![a-z])", re.IGNORECASE)


class RemoteFile(NamedTuple):
    size: int | None
    checksum: str  # changes when the file does


@dataclass(frozen=True)
class Listing:
    repo: str
    revision: str
    files: dict[str, RemoteFile]

    def folder_for(self, names: Iterable[str]) -> Path:
        """Named after the files' contents: a new README costs no download, and shards never mix versions."""
        identity = json.dumps([(name, self.files[name].checksum) for name in sorted(names)])
        return _repo_folder(self.repo) / _digest(identity)

    def save(self) -> None:
        folder = _repo_folder(self.repo)
        folder.mkdir(parents=True, exist_ok=True)
        record = {"version": LISTING_VERSION, "revision": self.revision, "files": self.files}
        text = json.dumps(record)
        with atomic_write(folder / f"listing-{_digest(text)}.json") as file:
            file.write(text.encode())

    def model_files(self) -> list[str]:
        """The files that could be the model: a split one once, and no projector or drafter."""
        names = [name for name in self.files if _MODEL_FILE.search(name) and not _COMPANION.search(name)]
        names = sorted({shard_names(name)[0] for name in names})
        models = [name for name in names if not _DRAFTER.search(name)]
        return models or (names if _DRAFTER.search(self.repo) else [])

    def choose(self, quant: str | None) -> str | None:
        """The one model file of this type, or of a preferred type. None if there is no such file."""
        models = self.model_files()
        if quant:
            matches = _of_type(models, quant)
        else:
            matches = next(filter(None, (_of_type(models, name) for name in PREFERRED_TYPES)), models)
        if len(matches) > 1:
            raise DownloadError(
                f"{self.repo} has several models that fit; choose with {self.repo}:QUANT or --hf-file: "
                + ", ".join(matches)
            )
        return matches[0] if matches else None

    def shards_of(self, name: str) -> list[str]:
        names = shard_names(name)
        for shard in names:
            if shard not in self.files:
                choices = ", ".join(self.model_files()) or "none"
                raise DownloadError(f"{self.repo} has no file {shard}; its model files are: {choices}")
        return names


def parse_repo(text: str) -> tuple[str, str | None]:
    """Split `OWNER/REPO[:QUANT]`. A repository's web address will also do."""
    match = _REPO.fullmatch(text.strip())
    if not match:
        raise InvalidInputError(f"{text!r} is not a Hugging Face repository; expected OWNER/REPO[:QUANT]")
    return match["repo"], None if match["quant"] in (None, "latest") else match["quant"].upper()


def saved_listings(repo: str) -> list[Listing]:
    """Newest first. An older one still finds the old model while an update is half fetched."""
    listings = []
    for path in sorted(_repo_folder(repo).glob("listing-*.json"), key=lambda path: -path.stat().st_mtime_ns):
        try:
            record = json.loads(path.read_bytes())
            if record["version"] == LISTING_VERSION:
                files = {name: RemoteFile(*file) for name, file in record["files"].items()}
                listings.append(Listing(repo, record["revision"], files))
        except (ValueError, LookupError, TypeError, AttributeError):
            continue  # damaged, and the hub can give it again
    return listings


def is_safe_name(name: str) -> bool:
    """Whether a name from the server stays inside our folder, on every system."""
    return name.isprintable() and not re.search(r"[\\:]", name) and not {"", ".", ".."} & {*name.split("/")}


def _of_type(names: list[str], quant: str) -> list[str]:
    """The type must be a whole word: F16 is not BF16, and Q4_K is not Q4_K_M."""
    word = re.compile(rf"(^|[-_./]){re.escape(quant)}[-./]", re.IGNORECASE)
    return [name for name in names if word.search(SHARD_NAME.sub(r"\g<stem>.gguf", name))]


def _repo_folder(repo: str) -> Path:
    return cache_dir("models") / repo.lower().replace("/", "--")  # the hub ignores letter case


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
