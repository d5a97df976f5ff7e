"""Numba compilation with a disk cache that cannot serve stale or foreign code.

Numba's own cache notices edits to one file only, and two processes that add different signatures to
one index can overwrite each other's machine code. So each compiled signature gets a folder to itself,
named after every source file of its package, the compiler and the processor.
"""

import hashlib
import logging
import shutil
import sys
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from refllm.machine import cache_dir

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])


def inline(function: Function) -> Function:
    """Mark a helper that only compiled code calls. It is built into its callers, and cached with them."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def jit(function: Function) -> Function:
    """Mark a function that Python calls. It is compiled on first use, and runs without the GIL."""

    @wraps(function)
    def call(*args: Any) -> Any:
        return compile_function(function, tuple(numba.typeof(arg) for arg in args))(*args)

    return cast(Function, call)


@cache
def compile_function(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> Any:
    """`function` for these argument types, callable from Python."""
    compiler = numba.njit([argument_types], cache=True, nogil=True, error_model="numpy")
    return _through_cache(function, argument_types, compiler)


@cache
def compile_callback(function: Callable[..., Any], signature: Any) -> Any:
    """`function` with the C calling convention, so that compiled code can call its `.address`."""
    return _through_cache(function, signature, numba.cfunc(signature, cache=True, error_model="numpy"))


@cache
def processor() -> tuple[str, str, str]:
    """The target triple, CPU name and features that Numba compiles for."""
    return cast(tuple[str, str, str], cpu_target.target_context.codegen().magic_tuple())


def _through_cache(function: Callable[..., Any], signature: Any, compiler: Callable[..., Any]) -> Any:
    depth = function.__module__.count(".") - 2 if function.__module__.startswith("refllm.") else 0
    package = Path(function.__code__.co_filename).parents[max(depth, 0)]  # all of quant/, or of backends/
    name = f"{function.__name__}-{_digest(function.__module__, signature)}"
    folder = cache_dir("kernels") / _build_id(package) / name
    with global_compiler_lock:
        if not any(folder.glob("*/*.nbc")):
            _announce_compiling()
        users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            return compiler(function)
        except numba.errors.NumbaError:
            raise
        except Exception:  # unpickling a damaged cache file can raise anything
            shutil.rmtree(folder, ignore_errors=True)
            _announce_compiling()
            return compiler(function)
        finally:
            numba.config.CACHE_DIR = users_folder


@cache
def _build_id(package: Path) -> str:
    sources = [path.read_bytes() for path in (Path(__file__), *sorted(package.rglob("*.py")))]
    return _digest(package, sources, numba.__version__, sys.version, processor())


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@cache
def _announce_compiling() -> None:
    log.info("compiling kernels for this machine; later runs load them from %s", cache_dir("kernels"))
