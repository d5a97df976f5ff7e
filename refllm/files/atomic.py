"""Write a file so that its name never holds half of it: fill a neighbour, then rename that."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from refllm.errors import InvalidInputError


@contextmanager
def atomic_write(
    path: str | os.PathLike[str], inputs: Iterable[str | os.PathLike[str]] = ()
) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` when the block ends well. It must not be one of `inputs`.

    An error or Ctrl+C leaves nothing behind. A kill can leave `NAME.*.partial`, which is safe to delete.
    """
    check_output(path, inputs)
    target = Path(os.path.realpath(path))  # write through a link, as open() would
    partial = target.with_name(f"{target.name[:48]}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the new name on unwritten blocks
        partial.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):  # name the file that the user knows
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        if partial.exists():
            partial.unlink()


def check_output(path: str | os.PathLike[str], inputs: Iterable[str | os.PathLike[str]] = ()) -> None:
    """What `atomic_write` checks first. Call it before long work, so that a bad name wastes no time."""
    target = Path(path)
    if not target.parent.is_dir():
        raise InvalidInputError(f"cannot write {target}: the folder {target.parent} does not exist")
    if not target.exists():
        return
    if not target.is_file():
        raise InvalidInputError(f"cannot write {target}: it is a folder or a device, not a file")
    if any(Path(source).exists() and target.samefile(source) for source in inputs):
        raise InvalidInputError(f"cannot write {target}: it is also an input; choose another name")
