"""List a Hugging Face repository and fetch its files. The hub client is imported only when needed.

The client does the transfer. We keep the partial file ourselves, because `hf_hub_download` discards its own
when it is interrupted.
Counterpart: llama.cpp's common/download.cpp.
"""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from refllm.errors import DownloadError
from refllm.files.address import MAIN
from refllm.files.listing import Listing, RemoteFile, is_safe_name
from refllm.files.local_copies import has_checksum, link_local_copy

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30


def fetch_listing(repo: str, ref: str = MAIN) -> Listing:
    from huggingface_hub import HfApi

    with _hub_errors(repo):
        info = HfApi().model_info(
            repo, revision=None if ref == MAIN else ref, files_metadata=True, timeout=TIMEOUT_SECONDS
        )
        revision = info.sha or ref
        files = {
            file.rfilename: RemoteFile(file.size, file.lfs.sha256 if file.lfs else file.blob_id or revision)
            for file in info.siblings or []
            if is_safe_name(file.rfilename)
        }
    return Listing(repo, revision, files, ref)


def fetch_file(listing: Listing, name: str, target: Path) -> None:
    """Bring one file to `target`, going on from wherever an earlier attempt stopped."""
    from filelock import FileLock

    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):  # a second process waits here, then finds the file
        if target.exists():
            return
        listing = _with_size(listing, name)
        if link_local_copy(listing, name, target):
            return
        partial = target.with_name(f"{target.name}.partial")
        size = listing.files[name].size
        _check_free_space(name, size, partial)
        if _needs_xet(size):
            _download_with_xet(listing, name, partial)
        else:
            with partial.open("ab") as file:
                _download(listing, name, file)
                file.flush()
                os.fsync(file.fileno())
        if problem := _mismatch(partial, listing.files[name]):
            partial.unlink()
            raise DownloadError(f"{name} from {listing.repo} arrived damaged ({problem}); try again")
        partial.replace(target)


def _with_size(listing: Listing, name: str) -> Listing:
    """Some mirrors list bare names, and tell a file's size and checksum only when asked for that file."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    if listing.files[name].size is not None:
        return listing
    with _hub_errors(f"{name} from {listing.repo}"):
        found = get_hf_file_metadata(
            hf_hub_url(listing.repo, name, revision=listing.revision), timeout=TIMEOUT_SECONDS
        )
    return replace(listing, files={name: RemoteFile(found.size, found.etag or "")})


def _check_free_space(name: str, size: int | None, partial: Path) -> None:
    needed = (size or 0) - (partial.stat().st_size if partial.exists() else 0)
    if needed > (free := shutil.disk_usage(partial.parent).free):
        raise DownloadError(
            f"{name} needs {needed} more bytes, and the disk has {free}; set REFLLM_CACHE to another disk"
        )


def _needs_xet(size: int | None) -> bool:
    from huggingface_hub import constants

    return size is not None and size > constants.MAX_HTTP_DOWNLOAD_SIZE


def _download_with_xet(listing: Listing, name: str, partial: Path) -> None:
    """The hub does not serve its largest files over plain HTTP. This way cannot resume."""
    from huggingface_hub import hf_hub_download

    log.info("downloading %s from %s", name, listing.repo)
    with TemporaryDirectory(dir=partial.parent) as folder, _hub_errors(f"{name} from {listing.repo}"):
        Path(hf_hub_download(listing.repo, name, revision=listing.revision, local_dir=folder)).replace(
            partial
        )


def _download(listing: Listing, name: str, file: BinaryIO) -> None:
    """Append what the file still lacks. The client retries, and draws the progress bar."""
    from huggingface_hub import hf_hub_url
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers

    size = listing.files[name].size
    done = file.tell()
    if size is None or done < size:
        log.info("%s %s from %s", "resuming" if done else "downloading", name, listing.repo)
        url = hf_hub_url(listing.repo, name, revision=listing.revision)
        with _hub_errors(f"{name} from {listing.repo}", "; run the command again to resume"):
            http_get(url, file, resume_size=done, headers=build_hf_headers(), expected_size=size)


def _mismatch(path: Path, expected: RemoteFile) -> str | None:
    if expected.size not in (None, path.stat().st_size):
        return f"expected {expected.size} bytes, found {path.stat().st_size}"
    if len(expected.checksum) == 64 and not has_checksum(path, expected.checksum):
        return "its SHA-256 is wrong"
    return None


@contextmanager
def _hub_errors(subject: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's HTTP libraries have no narrower base in common
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise DownloadError(
                f"Hugging Face does not offer {subject} (HTTP {status}): check the name; for a gated or "
                "private model, accept its terms and set HF_TOKEN"
            ) from None
        cause = f"HTTP {status}" if status else str(error).partition("\n")[0] or type(error).__name__
        raise DownloadError(f"cannot get {subject}: {cause}{advice}") from None
