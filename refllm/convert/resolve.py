"""From what a user names, a file or a hub repository, to a model file on this machine.

Counterpart: `common_params_handle_model` in llama.cpp's common/arg.cpp.
"""

import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from refllm.convert.checkpoint import (
    ADAPTER_CONFIG,
    CONFIG,
    PROCESSOR_CONFIG,
    SMALL_FILES,
    Checkpoint,
    JsonConfig,
    has_weights,
)
from refllm.convert.conversion import FILE_TYPES, check_small_files, convert_model, plan_conversion
from refllm.convert.projectors import plan_projector, projector_planner
from refllm.convert.weights import match_weights
from refllm.errors import DownloadError, InvalidInputError, ModelFileError, UnsupportedError
from refllm.files import hub
from refllm.files.address import HubAddress, parse_address
from refllm.files.listing import Listing, of_type, saved_listings
from refllm.files.local_copies import hub_cache_listings, link_local_copy
from refllm.files.pytorch import require_torch
from refllm.files.stored_models import conversion_path

log = logging.getLogger(__name__)

DEFAULT_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TYPE = "Q8_0"
MMPROJ_PREFIX = "mmproj-"
CONVERTER_VERSION = 2  # raise it when a fix changes the output, so that cached conversions are redone
_FIRST_PARTS = re.compile(  # the files after which 0.1.0 named a checkpoint's folder
    r"(tokenizer_|preprocessor_|1_Pooling/)?config\.json|.*\.safetensors|model\.safetensors\.index\.json"
    r"|tokenizer\.(json|model)|(added_tokens|special_tokens_map|modules)\.json|chat_template\.(jinja|json)"
    r"|additional_chat_templates/[^/]+\.jinja"
)

# For each file that this process fetched or converted, how another machine can get its own copy.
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
    not asked again unless `refresh` is set. `file` names one file of the repository. `path` may be a
    checkpoint folder, which is converted again only when it changes.
    """
    if path is not None:
        if repo is not None or file is not None:
            raise InvalidInputError("name either a model file (-m) or a repository (-hf), not both")
        _refuse_repository_name(Path(path))
        return _converted_folder(Path(path).resolve()) if Path(path).is_dir() else Path(path)
    if repo is None:
        if file is not None:
            raise InvalidInputError("--hf-file needs the repository that has it: -hf OWNER/REPO")
        repo = f"{DEFAULT_REPO}:{DEFAULT_TYPE}"
        log.info(
            "no model named, so using %s at %s; choose another with -m or -hf", DEFAULT_REPO, DEFAULT_TYPE
        )
    address = parse_address(repo)
    if file is not None and address.file is not None:
        raise InvalidInputError("choose a file either by its address or by --hf-file, not both")
    if file is not None:
        address = address._replace(file=address.folder + file)
    if address.quant and address.file is not None:
        raise InvalidInputError(f"choose a file either by :{address.quant} or by --hf-file, not both")
    found = _from_hub(address, _LocalRepo.model, offline, refresh)
    FETCHERS[found] = partial(resolve_model, None, repo, file, offline=offline)
    return found


def resolve_projector(
    path: str | os.PathLike[str] | None = None,
    repo: str | None = None,
    *,
    offline: bool = False,
) -> Path:
    """As `resolve_model`, for an mmproj file: one that a repository has, or one made from a checkpoint."""
    if (path is None) == (repo is None):
        raise InvalidInputError("name either a projector's file or its repository")
    if path is not None:
        return _converted_folder(Path(path).resolve(), mmproj=True) if Path(path).is_dir() else Path(path)
    return _from_hub(parse_address(str(repo)), _LocalRepo.projector, offline, refresh=False)


def checkpoint_sees(path: str | None, repo: str | None) -> bool:
    """Whether the model comes from a checkpoint that is here, and has a vision encoder that converts."""
    try:
        if path is None:
            folder = _from_hub(parse_address(repo or DEFAULT_REPO), _LocalRepo.origin, True, refresh=False)
        checkpoint = Checkpoint(folder if path is None else Path(path))
        match_weights(checkpoint, plan_projector(checkpoint))
    except (DownloadError, ModelFileError, UnsupportedError):
        return False
    return True


def resolve_source(repo: str, *, offline: bool = False) -> Path:
    """What there is to convert in a repository: its checkpoint or adapter folder, or else its model file."""
    address = parse_address(repo)
    if address.quant or address.file:
        return resolve_model(repo=repo, offline=offline)
    return _from_hub(address, _LocalRepo.source, offline, refresh=False)


def resolve_config(repo: str, *, offline: bool = False) -> JsonConfig:
    """A repository's config.json, with none of its other files."""
    return Checkpoint(_from_hub(parse_address(repo), _LocalRepo.config, offline, refresh=False)).config


def folder_stamp(folder: Path) -> str:
    """It changes when a file that converting reads does."""
    paths = {path.relative_to(folder).as_posix(): path for path in [*folder.glob("*"), *folder.glob("*/*")]}
    statuses = {name: path.stat() for name, path in paths.items() if _is_part(name) and path.is_file()}
    stamps = sorted((name, status.st_size, status.st_mtime_ns) for name, status in statuses.items())
    return repr((CONVERTER_VERSION, stamps))


def _is_part(name: str) -> bool:
    """Whether a checkpoint or adapter may need this file."""
    return bool(SMALL_FILES.fullmatch(name) or re.fullmatch(r"[^/]+\.safetensors|[^/]*model[^/]*\.bin", name))


def _refuse_repository_name(path: Path) -> None:
    """Other engines take a repository where we take a path."""
    name = path.as_posix()
    is_file_name = path.suffix.lower() in (".gguf", ".bin")
    if re.fullmatch(r"\w[\w.-]*/[\w.:-]+", name) and not (is_file_name or path.parent.exists()):
        raise ModelFileError(f"{path} does not exist; for a Hugging Face repository, write -hf {name}")


def _converted_folder(folder: Path, mmproj: bool = False) -> Path:
    Checkpoint(folder)  # refuses a folder that holds no model
    target = conversion_path(folder, folder_stamp(folder), DEFAULT_TYPE)
    target = target.with_name(MMPROJ_PREFIX + target.name) if mmproj else target
    if not target.exists():
        log.info(
            "converting %s%s to %s; this happens once",
            "the vision encoder of " if mmproj else "",
            folder,
            DEFAULT_TYPE,
        )
        convert_model(folder, target, DEFAULT_TYPE, mmproj=mmproj)
    FETCHERS[target] = partial(resolve_projector if mmproj else resolve_model, folder)
    return target


def _from_hub(
    address: HubAddress, provide: Callable[["_LocalRepo"], Path], offline: bool, refresh: bool
) -> Path:
    """Try our own copies, then the hub, then Hugging Face's cache, which may be incomplete."""
    offline = offline or os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    problems = []
    for listing in saved_listings(address.repo, address.ref) if offline or not refresh else []:
        try:
            return provide(_LocalRepo(listing, address, may_fetch=False))
        except DownloadError as problem:
            problems.append(problem)
    if not offline:
        try:
            listing = hub.fetch_listing(address.repo, address.ref)
        except DownloadError as problem:
            if refresh:
                raise
            problems = [problem]
        else:
            listing.save()
            return provide(_LocalRepo(listing, address, may_fetch=True))
    for listing in hub_cache_listings(address.repo, address.ref):
        listing.save()  # so that `refllm list` knows its files
        try:
            return provide(_LocalRepo(listing, address, may_fetch=False))
        except DownloadError as problem:
            problems.append(problem)
    raise (
        problems[0]
        if problems
        else DownloadError(f"{address.repo} has not been downloaded, and we are offline")
    )


@dataclass(frozen=True)
class _LocalRepo:
    """Our copy of one revision of a repository, filled in as files are asked for."""

    listing: Listing
    address: HubAddress
    may_fetch: bool

    def model(self) -> Path:
        listing = self.listing
        quant = self.address.quant
        name = self.address.file or listing.choose(quant, self.address.folder)
        if name is not None:
            shards = listing.shards_of(name)
            return self._fetch(listing.folder_for(shards), shards) / shards[0]
        if has_weights(CONFIG, self._exists):
            return self._converted(quant or DEFAULT_TYPE)
        if has_weights(ADAPTER_CONFIG, self._exists):
            raise DownloadError(
                f"{listing.repo} is a LoRA adapter, not a model; `refllm convert {listing.repo}` "
                "makes a file for --lora"
            )
        if models := listing.model_files():
            raise DownloadError(f"{listing.repo} has no {quant or 'such'} file; it has: {', '.join(models)}")
        inner = sorted(name.removesuffix(CONFIG) for name in listing.files if name.endswith("/" + CONFIG))
        hint = f"; for a folder in it, write {listing.repo}/tree/main/{inner[0]}" if inner else ""
        raise DownloadError(f"{listing.repo} has no model in GGUF, GGML, safetensors or PyTorch form{hint}")

    def projector(self) -> Path:
        """Of several, the one of the model's type, or else the smallest of the usual types."""
        listing = self.listing
        quant = self.address.quant
        if names := listing.projector_files(self.address.folder):
            wanted = (of_type(names, kind) for kind in (quant, DEFAULT_TYPE, "F16", "BF16") if kind)
            name = next(filter(None, wanted), names)[0]
            return self._fetch(listing.folder_for([name]), [name]) / name
        if not has_weights(CONFIG, self._exists):
            raise DownloadError(f"{listing.repo} has no image projector; give one with --mmproj")
        outtype = quant if quant in FILE_TYPES else DEFAULT_TYPE
        name = listing.repo.rpartition("/")[2]
        target = (
            self._checkpoint_folder() / f"gguf-{CONVERTER_VERSION}" / f"{MMPROJ_PREFIX}{name}-{outtype}.gguf"
        )
        if not target.exists():
            projector_planner(Checkpoint(self.config()).config)  # refuses before the weights are fetched
            folder = self._checkpoint()
            log.info("converting the vision encoder of %s to %s; this happens once", listing.repo, outtype)
            target.parent.mkdir(parents=True, exist_ok=True)
            convert_model(folder, target, outtype, name=name, mmproj=True)
        return target

    def origin(self) -> Path:
        """The checkpoint that `model` converts."""
        if self.address.file or self.listing.choose(self.address.quant, self.address.folder):
            raise DownloadError(f"the model of {self.listing.repo} is not made from a checkpoint")
        return self._checkpoint()

    def source(self) -> Path:
        if has_weights(CONFIG, self._exists):
            return self._checkpoint()
        if not has_weights(ADAPTER_CONFIG, self._exists):
            return self.model()
        folder = self._fetch_parts([name for name in (ADAPTER_CONFIG, CONFIG) if self._exists(name)])
        return self._fetch_parts(Checkpoint(folder, ADAPTER_CONFIG).weight_files(self._exists)[0])

    def config(self) -> Path:
        return self._fetch_parts([CONFIG])

    def _checkpoint(self) -> Path:
        """What can be refused is refused before the large files are downloaded."""
        older = self._first_folder()
        if not self.may_fetch and (older / CONFIG).exists():
            weights, _ = Checkpoint(older).weight_files(self._exists)
            if older != self._checkpoint_folder() and all((older / name).exists() for name in weights):
                return older
        plan_conversion(Checkpoint(self.config()).config)
        names = [name for name in self._parts() if SMALL_FILES.fullmatch(name) and name != ADAPTER_CONFIG]
        if "tokenizer.json" in names:  # which holds the same
            names = [name for name in names if not name.startswith(("vocab.", "merges."))]
        if self.may_fetch and self._exists(PROCESSOR_CONFIG):  # not in `_parts`, which name the folder
            names.append(PROCESSOR_CONFIG)
        checkpoint = Checkpoint(self._fetch_parts(names))
        weights, tensor_names = checkpoint.weight_files(self._exists)
        if not all((checkpoint.folder / name).exists() for name in weights):
            if weights[0].endswith(".bin"):
                require_torch(f"{weights[0]} of {self.listing.repo}")
            check_small_files(checkpoint, tensor_names)
        return self._fetch_parts(weights)

    def _converted(self, outtype: str) -> Path:
        repo = self.listing.repo
        if outtype not in FILE_TYPES:
            raise DownloadError(
                f"{repo} has no {outtype} file. Its checkpoint can be run as {', '.join(FILE_TYPES)}, or "
                f"make a file with `refllm convert {repo} --outtype {outtype}`"
            )
        name = repo.rpartition("/")[2]
        target = self._checkpoint_folder() / f"gguf-{CONVERTER_VERSION}" / f"{name}-{outtype}.gguf"
        if not target.exists():
            older = self._first_folder() / "gguf-1" / target.name
            if older.exists() and not self.may_fetch:
                return older
            folder = self._checkpoint()
            log.info("converting %s to %s; this happens once", repo, outtype)
            target.parent.mkdir(parents=True, exist_ok=True)
            convert_model(folder, target, outtype, name=name)
        return target

    def _exists(self, name: str) -> bool:
        return self.address.folder + name in self.listing.files

    def _parts(self) -> list[str]:
        """The checkpoint's files, named from its own folder."""
        prefix = self.address.folder
        names = (name.removeprefix(prefix) for name in self.listing.files if name.startswith(prefix))
        return list(filter(_is_part, names))

    def _checkpoint_folder(self) -> Path:
        return self.listing.folder_for(self.address.folder + name for name in self._parts())

    def _first_folder(self) -> Path:
        """Where 0.1.0 kept the checkpoint. What is there stays in use until `refllm download` updates it."""
        names = [] if self.address.folder else filter(_FIRST_PARTS.fullmatch, self.listing.files)
        return self.listing.folder_for(names)

    def _fetch_parts(self, names: list[str]) -> Path:
        prefix = self.address.folder
        return self._fetch(self._checkpoint_folder(), [prefix + name for name in names]) / prefix

    def _fetch(self, folder: Path, names: list[str]) -> Path:
        listing = self.listing
        if missing := [name for name in names if name not in listing.files]:
            raise DownloadError(f"{listing.repo} lacks {missing[0]}")
        for name in names:
            if (folder / name).exists():
                continue
            if self.may_fetch:
                hub.fetch_file(listing, name, folder / name)
            elif not link_local_copy(listing, name, folder / name):
                raise DownloadError(f"{name} of {listing.repo} has not been downloaded, and we are offline")
        return folder
