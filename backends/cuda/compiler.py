"""From the CUDA C files to cubins, which are kept on disk under a hash of everything that shapes them."""

import contextlib
import hashlib
import logging
import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from refllm.backends.batch import PAGE_SIZE
from refllm.backends.cuda import installation
from refllm.backends.hadamard import MAX_BLOCK_SIZE
from refllm.errors import BackendError
from refllm.machine import cache_dir

log = logging.getLogger(__name__)

FOLDER = Path(__file__).parent

# What both Python and the kernels must know.
MAX_MERGED = 4  # independent launches that can run as one
PANEL = 16  # rows of a matrix that are interleaved
CHUNK = 4  # groups of weights that a thread takes at a time
TILE_OUT = 128  # a block's tile of a product with many tokens: rows of the matrix
TILE_TOKENS = 64
MAX_EXPERTS = 1024
_CONSTANTS = {
    "MAX_MERGED": MAX_MERGED,
    "PANEL": PANEL,
    "CHUNK": CHUNK,
    "TILE_OUT": TILE_OUT,
    "TILE_TOKENS": TILE_TOKENS,
    "MAX_EXPERTS": MAX_EXPERTS,
    "MAX_HADAMARD": MAX_BLOCK_SIZE,
    "PAGE_SIZE": PAGE_SIZE,
}


@dataclass(frozen=True)
class KernelSource:
    """Files that are compiled as one, and the macros that specialize them."""

    files: tuple[str, ...]
    macros: tuple[tuple[str, int | str], ...] = ()

    @classmethod
    def of(cls, *files: str, **macros: int | str) -> "KernelSource":
        return cls(files, tuple(macros.items()))

    def text(self, arch: int) -> str:
        macros = {"ARCH": arch, **_CONSTANTS, **dict(self.macros)}
        return "".join(f"#define {name} {value}\n" for name, value in macros.items()) + _joined(self.files)


@dataclass(frozen=True)
class Kernel:
    source: KernelSource
    name: str

    @property
    def args(self) -> "ArgsStruct":
        return _args_struct(self.source.files, self.name)


@dataclass(frozen=True)
class ArgsStruct:
    """A kernel's argument struct, as its source declares it."""

    fields: tuple[str, ...]
    outputs: frozenset[str]  # the pointers that are not const
    argument: np.dtype  # Merged<Args>


def compile_source(nvrtc: Any, source: KernelSource, arch: int) -> bytes:
    """An image that the driver can load."""
    try:
        version = nvrtc.getVersion()
        known = nvrtc.getSupportedArchs()
    except (ImportError, OSError, RuntimeError) as error:  # the CuPy wheel does not bring NVRTC with it
        command = installation.nvrtc_install_command()
        raise BackendError(f"cannot compile a test kernel, as CuPy finds no NVRTC; run: {command}") from error
    if arch < min(known):
        raise BackendError(
            f"CUDA {version[0]} cannot compile for sm_{arch}; uninstall CuPy and run: "
            f"{installation.install_command()}"
        )
    # For a GPU that is newer than the compiler, the driver finishes the job from PTX.
    target = f"sm_{arch}" if arch in known else f"compute_{max(older for older in known if older < arch)}"
    text = source.text(arch)
    name = hashlib.sha256(repr((text, target, version)).encode()).hexdigest()[:32]
    path = cache_dir("cuda") / f"{name}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():  # the driver may crash on a damaged image
            return stored[32:]
    _announce_compiling()
    image, _ = run_nvrtc(nvrtc, text, target)
    partial = path.with_suffix(f".{os.urandom(4).hex()}.partial")
    with contextlib.suppress(OSError):  # a full disk costs only time
        partial.write_bytes(hashlib.sha256(image).digest() + image)
        partial.replace(path)
    return image


def run_nvrtc(nvrtc: Any, text: str, target: str, *options: str) -> tuple[bytes, str]:
    """The image, and the compiler's log."""
    program = nvrtc.createProgram(text, "refllm.cu", [], [])
    try:
        try:
            nvrtc.compileProgram(program, [f"--gpu-architecture={target}", "--std=c++17", *options])
        except nvrtc.NVRTCError as error:
            lines = nvrtc.getProgramLog(program).splitlines()
            reason = next((line for line in lines if "error" in line), error)
            raise BackendError(f"a CUDA kernel does not compile for {target}: {reason}") from error
        image = nvrtc.getCUBIN(program) if target.startswith("sm_") else nvrtc.getPTX(program)
        return image + b"\0", nvrtc.getProgramLog(program)  # CuPy drops the last byte, which is a zero
    finally:
        nvrtc.destroyProgram(program)


@cache
def enumerators(file: str) -> dict[str, int]:
    """The values of the enum in a file."""
    body = re.findall(r"enum \w+ \{(.*?)\}", _joined((file,)), re.DOTALL)[-1]
    return {name: value for value, name in enumerate(re.findall(r"\w+", body))}


@cache
def _joined(files: tuple[str, ...]) -> str:
    """The files with their includes in place, each once. Errors still name the right file and line."""
    seen: set[Path] = set()

    def expand(path: Path) -> list[str]:
        if (path := path.resolve()) in seen:
            return []
        seen.add(path)
        lines = [f'#line 1 "{path.name}"']
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 2):
            included = re.fullmatch(r'#include "(.+)"', line)
            lines += (
                [*expand(path.parent / included[1]), f'#line {number} "{path.name}"'] if included else [line]
            )
        return lines

    return "".join(line + "\n" for file in files for line in expand(FOLDER / file))


@cache
def _args_struct(files: tuple[str, ...], kernel: str) -> ArgsStruct:
    text = _joined(files)
    (struct,) = re.findall(rf"^KERNEL\({kernel}, (\w+)", text, re.MULTILINE)
    (body,) = re.findall(rf"^struct {struct} \{{$(.*?)^\}};", text, re.MULTILINE | re.DOTALL)
    declared = re.findall(r"^ +(const )?(\w+)(\*?) (\w+);", body, re.MULTILINE)
    types = [(name, "u8" if star else {"int": "i4", "float": "f4"}[kind]) for _, kind, star, name in declared]
    args = np.dtype(types, align=True)
    return ArgsStruct(
        tuple(name for name, _ in types),
        frozenset(name for const, _, star, name in declared if star and not const),
        np.dtype([("ends", "i4", (MAX_MERGED,)), ("args", args, (MAX_MERGED,))], align=True),
    )


@cache
def _announce_compiling() -> None:
    log.info("compiling kernels for this GPU; later runs load them from %s", cache_dir("cuda"))
