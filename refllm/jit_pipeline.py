"""Have LLVM optimize a kernel once.

Numba optimizes every function three times and makes machine code of it, even a helper that is only inlined.
Its callers then do all that again. Here a helper stays unoptimized LLVM IR until it is part of a kernel,
which takes a fifth off the time to compile. Code that allocates is left to Numba, which needs the extra
rounds to remove reference counting.
"""

from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class OptimizedOnce(JITCodeLibrary):
    def __init__(self, codegen: Any, name: str) -> None:
        super().__init__(codegen, name)
        self.enable_object_caching()

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes = self._codegen._module_pass_manager()
        manager, *builder = passes if isinstance(passes, tuple) else [passes]  # newer Numba gives a pair
        manager.run(self._final_module, *builder)


class _NeverOptimized(OptimizedOnce):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    @property
    def codegen(self) -> Any:
        """Without machine code, there is no place for the address of the function's Python environment."""
        return SimpleNamespace(set_env=lambda name, environment: None)


class FunctionCompiler(Compiler):
    """For a function that Python calls."""

    library_class: type = OptimizedOnce

    def compile_extra(self, function: Any) -> Any:
        state = self.state
        if not state.flags.nrt:
            state.library = self.library_class(state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


class HelperCompiler(FunctionCompiler):
    """For a function that only compiled code calls."""

    library_class = _NeverOptimized
