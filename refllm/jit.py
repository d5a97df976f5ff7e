"""Numba compilation with a disk cache that cannot serve stale or foreign code.

Numba's own cache notices edits to one file only, and two processes that add different signatures to
one index can overwrite each other's machine code. So each compiled signature gets a file to itself,
named after the sources that it can depend on, the compiler and the processor.
"""

import contextlib
import gc
import hashlib
import logging
import os
import pickle
import sys
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
import numpy as np
from llvmlite import binding
from numba.core import serialize
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.core.runtime import _nrt_python

from refllm.machine import cache_dir, collector_paused

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

_NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

# For code under each prefix, the modules and packages whose edits can change it. The first match counts.
_DEPENDS_ON = {
    "refllm.backends.cpu.": (
        "refllm.backends.cpu",
        "refllm.backends.batch",
        "refllm.backends.cache",
        "refllm.quant",
    ),
    "refllm.quant.": ("refllm.quant",),
}


def inline(function: Function) -> Function:
    """Mark a helper that only compiled code calls. It is built into its callers, and cached with them."""
    return cast(Function, numba.njit(error_model="numpy", forceinline=True, **_NO_WRAPPERS)(function))


def splice(function: Function) -> Function:
    """Like `inline`, but before types are known, so that a large helper is not optimized twice."""
    return cast(Function, numba.njit(inline="always")(function))


def jit(function: Function) -> Function:
    """Mark a function that Python calls. It is compiled on first use, and runs without the GIL."""

    @wraps(function)
    def call(*args: Any) -> Any:
        return compile_function(function, tuple(map(_type_of, args)))(*args)

    return cast(Function, call)


_ARRAY_TYPES: dict[tuple[np.dtype, int, int], Any] = {}


def _type_of(value: Any) -> Any:
    """`numba.typeof` takes microseconds for an array, which shows beside a short loop."""
    if type(value) is not np.ndarray:
        return numba.typeof(value)
    key = value.dtype, value.ndim, value.flags.num
    if key not in _ARRAY_TYPES:
        _ARRAY_TYPES[key] = numba.typeof(value)
    return _ARRAY_TYPES[key]


@cache
def compile_function(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> Any:
    """`function` for these argument types, callable from Python."""
    return _compile(function, argument_types, nogil=True)


@cache
def compile_native(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> int:
    """The address of `function`, with Numba's calling convention. It cannot allocate arrays."""
    (result,) = _compile(function, argument_types, _nrt=False, **_NO_WRAPPERS).overloads.values()
    _KEPT_ALIVE.append(result)
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


@cache
def compile_callback(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> int:
    """The address of `function`, with the C calling convention. It returns nothing."""
    callback = CFunc(function, (argument_types, numba.void), locals={}, options={"_nrt": False})
    callback._cache = _CacheFile(function, argument_types)
    callback.compile()
    _KEPT_ALIVE.append(callback)
    return int(callback.address)


def is_cached(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> bool:
    return _CacheFile(function, argument_types).path.exists()


_KEPT_ALIVE: list[Any] = []


def key_cpu_kernels(tier: str) -> None:
    """Add the tier to their cache key, and read their sources now, before an upgrade can change them."""
    _TIER.append(tier)
    for module in _DEPENDS_ON["refllm.backends.cpu."]:
        _source_digest(module)


_TIER: list[str] = []


@cache
def processor() -> tuple[str, str, str]:
    """The target triple, CPU name and features that Numba compiles for."""
    return cast(tuple[str, str, str], cpu_target.target_context.codegen().magic_tuple())


def _compile(function: Callable[..., Any], argument_types: tuple[Any, ...], **options: Any) -> Any:
    dispatcher = numba.njit(error_model="numpy", **options)(function)
    dispatcher._cache = _CacheFile(function, argument_types)
    with contextlib.nullcontext() if is_cached(function, argument_types) else collector_paused():
        dispatcher.compile(argument_types)
    dispatcher.disable_compile()
    return dispatcher


class _CacheFile:
    """Stands in for Numba's cache of one function. The file is a checksum, then the pickled result."""

    def __init__(self, function: Callable[..., Any], argument_types: tuple[Any, ...]) -> None:
        name = f"{function.__name__}-{_digest(function.__module__, argument_types)}"
        self.path = _folder(function.__module__) / name

    def load_overload(self, _: Any, context: Any) -> Any:
        with contextlib.suppress(OSError):
            content = self.path.read_bytes()
            if hashlib.sha256(content[32:]).digest() == content[:32]:
                _link_runtime()
                return CompileResult._rebuild(context, *pickle.loads(content[32:]))
        _announce_compiling()
        return None

    def save_overload(self, _: Any, result: Any) -> None:
        assert not result.library.has_dynamic_globals  # an address means nothing to the next process
        content, partial = serialize.dumps(result._reduce()), self.path.with_suffix(f".{os.getpid()}")
        with contextlib.suppress(OSError):  # with a full disk, the next run compiles again
            self.path.parent.mkdir(exist_ok=True)
            partial.write_bytes(hashlib.sha256(content).digest() + content)
            partial.replace(self.path)
        gc.collect(0)  # the compiler's garbage, since the collector is paused


@cache
def _link_runtime() -> None:
    """Name the C functions that loaded code may call. Setting up all of Numba for that takes 0.2 s."""
    for name, address in _nrt_python.c_helpers.items():
        binding.add_symbol(name if name.startswith("_") else f"NRT_{name}", address)


@cache
def _folder(module: str) -> Path:
    modules = next((names for prefix, names in _DEPENDS_ON.items() if module.startswith(prefix)), (module,))
    sources = [_source_digest(name) for name in (__name__, *modules)]
    tier, compiler = (
        _TIER if "refllm.backends.cpu" in modules else [],
        (numba.__version__, llvmlite.__version__),
    )
    return cache_dir("kernels") / _digest(sources, tier, compiler, sys.version, processor())


@cache
def _source_digest(module: str) -> str:
    path = Path(import_module(module).__file__ or "")
    paths = sorted(path.parent.rglob("*.py")) if path.name == "__init__.py" else [path]
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@cache
def _announce_compiling() -> None:
    log.info("compiling kernels for this machine; later runs load them from %s", cache_dir("kernels"))
