"""What a hub repository holds, which of its files is the model, and where our copies live.

Listings are kept on disk, so a model that was fetched once is found again without the network.
Counterpart: llama.cpp's common/hf-cache.cpp.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from refllm.errors import DownloadError
from refllm.files.address import MAIN
from refllm.files.atomic import atomic_write
from refllm.files.gguf_reader import SHARD_NAME, shard_names
from refllm.machine import cache_dir

LISTING_VERSION = 1
PREFERRED_TYPES = ("Q4_K_M", "Q8_0")

_MODEL_FILE = re.compile(r"\.gguf$|ggml[^/]*\.bin$", re.IGNORECASE)
# Files that are published beside a model. "MTP" inside a name means a whole model that has such layers,
# and "imatrix" after a type such as Q4_K_M a model that was quantized with one.
_COMPANION = re.compile(
    r"mmproj|projector|^(.*/)?(mtp[-_./]|ggml-vocab)|^(?!.*[-_.]I?Q\d_).*imatrix[^-/]*\.gguf$", re.IGNORECASE
)
_DRAFTER = re.compile(r"(?<![a-z])(draft(er)?|dspark|dflash|eagle3|speculator)(?![a-z])", re.IGNORECASE)
# Words beside a type that name a variant of it, as in UD-Q6_K.
_VARIANT = re.compile(r"[-_.](UD|i1|imat|imatrix)(?=[-_.])", re.IGNORECASE)


class RemoteFile(NamedTuple):
    size: int | None
    checksum: str  # changes when the file does


@dataclass(frozen=True)
class Listing:
    repo: str
    revision: str
    files: dict[str, RemoteFile]
    ref: str = MAIN  # the branch or tag that was asked for; `revision` is its commit

    def folder_for(self, names: Iterable[str]) -> Path:
        """Named after the files' contents: a new README costs no download, and shards never mix versions."""
        identity = json.dumps([(name, self.files[name].checksum) for name in sorted(names)])
        return repo_folder(self.repo) / digest(identity)

    def save(self) -> None:
        folder = repo_folder(self.repo)
        folder.mkdir(parents=True, exist_ok=True)
        record = {"version": LISTING_VERSION, **vars(self)}
        text = json.dumps(record)
        # 0.1.0 takes every listing-*.json for the main branch.
        kind = "listing" if self.ref == MAIN else "ref"
        with atomic_write(folder / f"{kind}-{digest(text)}.json") as file:
            file.write(text.encode())

    def model_files(self) -> list[str]:
        """The files that could be the model: a split one once, and no projector or drafter.

        Of a model that is published both whole and in shards, only the whole file counts.
        """
        names = [name for name in self.files if _MODEL_FILE.search(name) and not _COMPANION.search(name)]
        whole = {Path(name).name.lower() for name in names if not SHARD_NAME.fullmatch(name)}
        split = {name for name in names if SHARD_NAME.fullmatch(name)}
        repeats = {name for name in split if Path(_unsplit(name)).name.lower() in whole}
        names = sorted({shard_names(name)[0] for name in names if name not in repeats})
        models = [name for name in names if not _DRAFTER.search(name)]
        return models or (names if _DRAFTER.search(self.repo) else [])

    def projector_files(self, folder: str = "") -> list[str]:
        """Those in the folder, or else anywhere."""
        names = sorted(name for name in self.files if re.search(r"mmproj[^/]*\.gguf$", name, re.IGNORECASE))
        return [name for name in names if name.startswith(folder)] or names

    def choose(self, quant: str | None, folder: str = "") -> str | None:
        """The one model file of this type, or of a preferred type. None if there is no such file."""
        models = [name for name in self.model_files() if name.startswith(folder)]
        if quant:
            matches = of_type(models, quant)
        else:
            matches = next(filter(None, (of_type(models, name) for name in PREFERRED_TYPES)), models)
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


def saved_listings(repo: str, ref: str = MAIN) -> list[Listing]:
    """Newest first. An older one still finds the old model while an update is half fetched."""
    return [replace(listing, repo=repo) for listing in read_listings(repo_folder(repo)) if listing.ref == ref]


def read_listings(folder: Path) -> list[Listing]:
    listings = []
    paths = [*folder.glob("listing-*.json"), *folder.glob("ref-*.json")]
    for path in sorted(paths, key=lambda path: -path.stat().st_mtime_ns):
        try:
            record = json.loads(path.read_bytes())
            if record["version"] == LISTING_VERSION:
                files = {name: RemoteFile(*file) for name, file in record["files"].items()}
                repo = record.get("repo", folder.name.replace("--", "/"))
                listings.append(Listing(repo, record["revision"], files, record.get("ref", MAIN)))
        except (ValueError, LookupError, TypeError, AttributeError):
            continue  # damaged, and the hub can give it again
    return listings


def is_safe_name(name: str) -> bool:
    """Whether a name from the server stays inside our folder, on every system."""
    return name.isprintable() and not re.search(r"[\\:]", name) and not {"", ".", ".."} & {*name.split("/")}


def of_type(names: list[str], quant: str) -> list[str]:
    """The type must be a whole word: F16 is not BF16, and Q4_K is not Q4_K_M. Q6_K wins over UD-Q6_K."""
    spelling = {"F16": "FP?16", "F32": "FP?32"}.get(quant, re.escape(quant))
    word = re.compile(rf"(^|[-_./]){spelling}[-./]", re.IGNORECASE)
    matches = [name for name in names if word.search(_unsplit(name))]
    return [name for name in matches if not _VARIANT.search("-" + Path(name).name)] or matches


def _unsplit(name: str) -> str:
    return SHARD_NAME.sub(r"\g<stem>.gguf", name)


def repo_folder(repo: str) -> Path:
    return cache_dir("models") / repo.lower().replace("/", "--")  # the hub ignores letter case


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
