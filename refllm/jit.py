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
from collections.abc import Callable, Iterator
from functools import cache, wraps
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
import numpy as np
from llvmlite import binding
from numba.core import serialize
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import _nrt_python

from refllm.jit_pipeline import FunctionCompiler, HelperCompiler, OptimizedOnce
from refllm.machine import cache_dir, collector_paused

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

# Given Numba's context, a function's declaration, a name and the argument types, it defines a caller.
WriteEntry = Callable[[Any, Any, str, tuple[Any, ...]], None]

HELPER_OPTIONS = {
    "error_model": "numpy",
    "forceinline": True,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "pipeline_class": HelperCompiler,
}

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
    return cast(Function, numba.njit(**HELPER_OPTIONS)(function))


def splice(function: Function) -> Function:
    """Like `inline`, but before types are known, which compiles a large helper sooner."""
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
def compile_function(
    function: Callable[..., Any], argument_types: tuple[Any, ...], allocates: bool = True
) -> Callable[..., Any]:
    """`function` for these argument types, callable from Python. It does not check the arguments' types."""
    options = {"nogil": True, "_nrt": allocates, "no_cfunc_wrapper": True}
    dispatcher = numba.njit(error_model="numpy", pipeline_class=FunctionCompiler, **options)(function)
    dispatcher._cache = _CacheFile(function, argument_types)
    _KEPT_ALIVE.append(dispatcher)
    with contextlib.nullcontext() if is_cached(function, argument_types) else _compiling():
        return cast(Callable[..., Any], dispatcher.compile(argument_types))


@global_compiler_lock
@cache
def compile_native(
    function: Callable[..., Any], argument_types: tuple[Any, ...], write_entry: WriteEntry
) -> int:
    """The address of a C function that `function` is inlined in. It cannot allocate arrays."""
    file = _CacheFile(function, argument_types)
    name = file.path.name.replace("-", "_")
    context = cpu_target.target_context
    library = OptimizedOnce(context.codegen(), name)
    _KEPT_ALIVE.append(library)
    if machine_code := file.read():
        library._set_compiled_object(machine_code)
        library._finalize_final_module()
    else:
        with _compiling():
            helper = numba.njit(_nrt=False, **HELPER_OPTIONS)(function)
            helper.compile(argument_types)
            (result,) = helper.overloads.values()
            module = library.create_ir_module(name)
            write_entry(context, context.declare_function(module, result.fndesc), name, argument_types)
            library.add_ir_module(module)
            library.add_linking_library(result.library)
            library.finalize()
            file.write(library, library._get_compiled_object())
    return int(context.codegen()._engine.get_function_address(name))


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


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    """The compiler's garbage is collected at the end, unless the caller has paused the collector too."""
    was_collecting = gc.isenabled()
    with collector_paused():
        yield
        if was_collecting:
            gc.collect(0)


class _CacheFile:
    """One function's file: a checksum, and then its code. It can stand in for Numba's cache."""

    def __init__(self, function: Callable[..., Any], argument_types: tuple[Any, ...]) -> None:
        name = f"{function.__name__}-{_digest(function.__module__, argument_types)}"
        self.path = _folder(function.__module__) / name

    def read(self) -> bytes | None:
        with contextlib.suppress(OSError):
            content = self.path.read_bytes()
            if hashlib.sha256(content[32:]).digest() == content[:32]:
                _link_runtime()
                return content[32:]
        _announce_compiling()
        return None

    def write(self, library: Any, content: bytes) -> None:
        assert not library.has_dynamic_globals  # an address means nothing to the next process
        partial = self.path.with_suffix(f".{os.getpid()}")
        with contextlib.suppress(OSError):  # with a full disk, the next run compiles again
            self.path.parent.mkdir(exist_ok=True)
            partial.write_bytes(hashlib.sha256(content).digest() + content)
            partial.replace(self.path)

    def load_overload(self, _: Any, context: Any) -> Any:
        content = self.read()
        return CompileResult._rebuild(context, *pickle.loads(content)) if content else None

    def save_overload(self, _: Any, result: Any) -> None:
        self.write(result.library, serialize.dumps(result._reduce()))


@cache
def _link_runtime() -> None:
    """Name the C functions that loaded code may call. Setting up all of Numba for that takes 0.2 s."""
    for name, address in _nrt_python.c_helpers.items():
        binding.add_symbol(name if name.startswith("_") else f"NRT_{name}", address)


@cache
def _folder(module: str) -> Path:
    modules = next((names for prefix, names in _DEPENDS_ON.items() if module.startswith(prefix)), (module,))
    sources = [_source_digest(name) for name in (__name__, HelperCompiler.__module__, *modules)]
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
