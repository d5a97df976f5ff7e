"""From what a user names, a file or a hub repository, to a model file on this machine.

Counterpart: `common_params_handle_model` in llama.cpp's common/arg.cpp.
"""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from refllm.convert.checkpoint import CONFIG, TOKENIZER_FILES, WEIGHT_INDEX, WEIGHTS, Checkpoint
from refllm.convert.conversion import FILE_TYPES, convert_model, plan_conversion
from refllm.errors import DownloadError, InvalidInputError
from refllm.files import hub
from refllm.files.listing import Listing, parse_repo, saved_listings

log = logging.getLogger(__name__)

DEFAULT_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TYPE = "Q8_0"
CONVERTER_VERSION = 1  # raise it when a fix changes the output, so that cached conversions are redone

# For each file that this process got from the hub, how another machine can get its own copy.
FETCHERS: dict[Path, Callable[[], Path]] = {}


def resolve_model(
    path: str | os.PathLike[str] | None = None,
    repo: str | None = None,
    file: str | None = None,
    *,
    offline: bool = False,
    refresh: bool = False,
) -> Path:
    """The local file for `path`, or for `repo` ("OWNER/REPO[:QUANT]"), or for the default model.

    A model is downloaded, and converted from safetensors if need be, only once: after that the hub is
    not asked again unless `refresh` is set. `file` names one file of the repository.
    """
    if path is not None:
        if repo is not None or file is not None:
            raise InvalidInputError("name either a model file (-m) or a repository (-hf), not both")
        return Path(path)
    if repo is None:
        if file is not None:
            raise InvalidInputError("--hf-file needs the repository that has it: -hf OWNER/REPO")
        repo = f"{DEFAULT_REPO}:{DEFAULT_TYPE}"
        log.info(
            "no model named, so using %s at %s; choose another with -m or -hf", DEFAULT_REPO, DEFAULT_TYPE
        )
    name, quant = parse_repo(repo)
    if quant and file is not None:
        raise InvalidInputError(f"choose a file either by :{quant} or by --hf-file, not both")
    found = _from_hub(name, lambda local: local.model(quant, file), offline, refresh)
    FETCHERS[found] = partial(resolve_model, None, repo, file, offline=offline)
    return found


def resolve_source(repo: str, *, offline: bool = False) -> Path:
    """What there is to convert in a repository: its checkpoint folder, or else its model file."""
    name, quant = parse_repo(repo)
    if quant:
        return resolve_model(repo=repo, offline=offline)
    return _from_hub(
        name,
        lambda local: local.checkpoint() if local.has_checkpoint else local.model(None, None),
        offline,
        False,
    )


def _from_hub(repo: str, provide: Callable[["_LocalRepo"], Path], offline: bool, refresh: bool) -> Path:
    offline = offline or os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    problems = []
    for listing in saved_listings(repo) if offline or not refresh else []:
        try:
            return provide(_LocalRepo(listing, may_fetch=False))
        except DownloadError as problem:
            problems.append(problem)
    if offline:
        raise (
            problems[0] if problems else DownloadError(f"{repo} has not been downloaded, and we are offline")
        )
    listing = hub.fetch_listing(repo)
    listing.save()
    return provide(_LocalRepo(listing, may_fetch=True))


@dataclass(frozen=True)
class _LocalRepo:
    """Our copy of one revision of a repository, filled in as files are asked for."""

    listing: Listing
    may_fetch: bool

    @property
    def has_checkpoint(self) -> bool:
        return CONFIG in self.listing.files and bool({WEIGHTS, WEIGHT_INDEX} & self.listing.files.keys())

    def model(self, quant: str | None, file: str | None) -> Path:
        listing = self.listing
        name = listing.choose(quant) if file is None else file
        if name is not None:
            shards = listing.shards_of(name)
            return self._fetch(listing.folder_for(shards), shards) / shards[0]
        if self.has_checkpoint:
            return self._converted(quant or DEFAULT_TYPE)
        if models := listing.model_files():
            raise DownloadError(f"{listing.repo} has no {quant} file; it has: {', '.join(models)}")
        raise DownloadError(f"{listing.repo} has no model in GGUF, GGML or safetensors form")

    def checkpoint(self) -> Path:
        folder = self._checkpoint_folder()
        files = self.listing.files
        plan_conversion(Checkpoint(self._fetch(folder, [CONFIG])).config)  # refuse before the big download
        self._fetch(folder, [name for name in files if TOKENIZER_FILES.fullmatch(name)])
        if WEIGHTS in files:
            return self._fetch(folder, [WEIGHTS])
        return self._fetch(folder, Checkpoint(self._fetch(folder, [WEIGHT_INDEX])).weight_files())

    def _converted(self, outtype: str) -> Path:
        repo = self.listing.repo
        if outtype not in FILE_TYPES:
            raise DownloadError(
                f"{repo} has no {outtype} file. Its safetensors can be run as {', '.join(FILE_TYPES)}, or "
                f"make a file with `refllm convert {repo} --outtype {outtype}`"
            )
        name = repo.rpartition("/")[2]
        target = self._checkpoint_folder() / f"gguf-{CONVERTER_VERSION}" / f"{name}-{outtype}.gguf"
        if not target.exists():
            folder = self.checkpoint()
            log.info("converting %s to %s; this happens once", repo, outtype)
            target.parent.mkdir(exist_ok=True)
            convert_model(folder, target, outtype, name=name)
        return target

    def _checkpoint_folder(self) -> Path:
        return self.listing.folder_for(
            name
            for name in self.listing.files
            if name in (CONFIG, WEIGHT_INDEX)
            or name.endswith(".safetensors")
            or TOKENIZER_FILES.fullmatch(name)
        )

    def _fetch(self, folder: Path, names: list[str]) -> Path:
        for name in names:
            if name not in self.listing.files:
                raise DownloadError(f"{self.listing.repo} lacks {name}")
            if (folder / name).exists():
                continue
            if not self.may_fetch:
                raise DownloadError(
                    f"{name} of {self.listing.repo} has not been downloaded, and we are offline"
                )
            hub.fetch_file(self.listing, name, folder / name)
        return folder
