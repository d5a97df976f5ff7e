"""Temporary folders for files that get mapped, which Windows cannot delete until the last view is gone."""

import atexit
import gc
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_UNDELETED: set[Path] = set()


@contextmanager
def scratch_folder(prefix: str = "refllm-", parent: str | os.PathLike[str] | None = None) -> Iterator[Path]:
    """A file that is still in use afterwards goes with the next scratch folder, or at exit."""
    folder = Path(parent or tempfile.gettempdir(), prefix + os.urandom(8).hex()).absolute()
    folder.mkdir(0o700)  # on Windows, `mkdtemp` would keep trying if it may not write there
    try:
        yield folder
    finally:
        _UNDELETED.add(folder)
        _delete_unused()


@atexit.register
def _delete_unused() -> None:
    for folder in list(_UNDELETED):
        shutil.rmtree(folder, ignore_errors=True)
        if folder.exists():
            gc.collect()  # a reference cycle may hold the mapping
            shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            _UNDELETED.discard(folder)
