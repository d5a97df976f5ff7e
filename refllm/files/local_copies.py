"""Find a hub file that this machine already has: in Hugging Face's own cache, or in an older download."""

import hashlib
import shutil
from contextlib import suppress
from pathlib import Path

from refllm.files.atomic import atomic_write
from refllm.files.listing import Listing, RemoteFile, is_safe_name, repo_folder

FROM_HUB_CACHE = ""  # the `ref` of a listing that shows only what Hugging Face's cache holds


def hub_cache_listings(repo: str, ref: str) -> list[Listing]:
    """What Hugging Face's cache has of a branch, the newest snapshot first.

    A snapshot does not say which branch it was once the head of, so only `main` falls back on older ones.
    """
    snapshots = sorted(_snapshots(repo), key=lambda path: -path.stat().st_mtime_ns)
    commit = ref
    with suppress(OSError, IndexError):
        commit = (snapshots[0].parents[1] / "refs" / ref).read_text().strip()
    older = [path for path in snapshots if path.name != commit] if ref == "main" else []
    listings = []
    for snapshot in [path for path in snapshots if path.name == commit] + older:
        paths = {
            path.relative_to(snapshot).as_posix(): path for path in snapshot.rglob("*") if path.is_file()
        }
        files = {
            # A snapshot links to blobs that are named after their checksums. Windows may hold plain copies.
            name: RemoteFile(
                path.stat().st_size, path.readlink().name if path.is_symlink() else snapshot.name
            )
            for name, path in paths.items()
            if is_safe_name(name)
        }
        listings.append(Listing(repo, snapshot.name, files, FROM_HUB_CACHE))
    return listings


def link_local_copy(listing: Listing, name: str, target: Path) -> bool:
    """Whether there was one. A hard link takes no space, and outlives the removal of the other name."""
    expected = listing.files[name]
    for folder in [*_snapshots(listing.repo), *repo_folder(listing.repo).glob("*/")]:
        path = folder / name
        if not path.is_file() or expected.size not in (None, path.stat().st_size):
            continue
        same_commit = folder.name == listing.revision and len(expected.checksum) != 64
        if same_commit or has_checksum(path, expected.checksum):
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                target.hardlink_to(path.resolve())
            except OSError:
                with path.open("rb") as source, atomic_write(target) as copy:
                    shutil.copyfileobj(source, copy)
            return True
    return False


def has_checksum(path: Path, checksum: str) -> bool:
    """The hub gives a SHA-256 for large files, and Git's SHA-1 blob id for small ones."""
    if len(checksum) not in (40, 64):
        return False
    start = hashlib.sha256() if len(checksum) == 64 else hashlib.sha1(b"blob %d\0" % path.stat().st_size)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: start).hexdigest() == checksum


def _snapshots(repo: str) -> list[Path]:
    from huggingface_hub import constants

    wanted = "models--" + repo.lower().replace("/", "--")
    snapshots = Path(constants.HF_HUB_CACHE).glob("models--*/snapshots/*")
    return [path for path in snapshots if path.parents[1].name.lower() == wanted]
