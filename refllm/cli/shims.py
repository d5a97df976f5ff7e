"""`refllm shims DIR`: launchers with the names of llama.cpp's programs, for scripts that call those."""

import argparse
import os
import shlex
import sys
from pathlib import Path

from refllm.errors import InvalidInputError

LAUNCHERS = {"llama-cli": "cli", "llama-server": "serve", "llama-bench": "bench", "main": "completion"}
_OTHERS = ("completion", "embedding", "tokenize", "quantize", "imatrix", "perplexity", "batched-bench")
_MARK = "written by refllm shims"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help=f"where to write {', '.join(LAUNCHERS)}")
    parser.add_argument("--all", action="store_true", help="also llama-quantize, llama-perplexity and so on")
    parser.add_argument("--force", action="store_true", help="replace other files that have those names")


def run(args: argparse.Namespace) -> None:
    from refllm.files import atomic_write

    commands = LAUNCHERS | {f"llama-{command}": command for command in _OTHERS if args.all}
    suffix = ".cmd" if os.name == "nt" else ""
    paths = {args.folder / (name + suffix): command for name, command in commands.items()}
    for path in paths:
        if os.path.lexists(path) and not (args.force or _is_launcher(path)):
            raise InvalidInputError(f"{path} exists and is not one of our launchers; --force replaces it")
    args.folder.mkdir(parents=True, exist_ok=True)
    for path, command in paths.items():
        if path.is_symlink():  # often a link to the real program, which must stay as it is
            path.unlink()
        with atomic_write(path) as file:
            file.write(_script(command))
        path.chmod(0o755)
        print(path)


def _script(command: str) -> bytes:
    """-P keeps Python files in the caller's folder from standing in for modules."""
    if os.name == "nt":
        python = sys.executable.replace("%", "%%")
        try:  # cmd.exe reads a script in the OEM code page
            return f'@rem {_MARK}\r\n@"{python}" -P -m refllm {command} %*\r\n'.encode("oem")
        except UnicodeEncodeError:
            raise InvalidInputError(f"cmd.exe's code page cannot spell {sys.executable}") from None
    python = shlex.quote(sys.executable)
    return os.fsencode(f'#!/bin/sh\n# {_MARK}\nexec {python} -P -m refllm {command} "$@"\n')


def _is_launcher(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _MARK.encode() in file.read(100)
