"""Atomic writes: write a temporary file in the same folder, then rename it over the target."""

import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from refllm.errors import InvalidInputError

_TERMINATING = [signal.Signals[name] for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_PARTIAL_FILES: set[Path] = set()  # being written now, by any thread


@contextmanager
def atomic_write(
    path: str | os.PathLike[str], inputs: Iterable[str | os.PathLike[str]] = ()
) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` if the block raises nothing. It must not be one of `inputs`.

    An error, Ctrl+C or SIGTERM leaves nothing behind. SIGKILL can leave `NAME.*.partial`.
    """
    check_output(path, inputs)
    target = Path(os.path.realpath(path))  # write through a link, as open() would
    partial = target.with_name(f"{target.name[:48]}.{os.urandom(4).hex()}.partial")
    try:
        with _removed_afterwards(partial), partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the new name on unwritten blocks
            file.close()  # Windows cannot rename an open file
            partial.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):  # name the file that the user knows
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise


@contextmanager
def _removed_afterwards(partial: Path) -> Iterator[None]:
    """SIGTERM normally ends Python without running `finally` blocks, so it gets a handler meanwhile."""
    with ExitStack() as undo:
        for number in _TERMINATING if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) == signal.SIG_DFL:
                undo.callback(signal.signal, number, signal.signal(number, _remove_and_terminate))
        undo.callback(_PARTIAL_FILES.discard, partial)
        undo.callback(partial.unlink, missing_ok=True)
        _PARTIAL_FILES.add(partial)
        yield


def _remove_and_terminate(number: int, frame: object) -> None:
    for partial in list(_PARTIAL_FILES):
        partial.unlink(missing_ok=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process is immune to the default action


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
    if os.name == "nt":
        try:
            target.rename(target)  # Windows refuses this whenever it would refuse the replacement
        except PermissionError:
            raise InvalidInputError(f"cannot write {target}: it is in use, or protected") from None
