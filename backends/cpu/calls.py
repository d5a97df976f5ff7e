"""Kernels with natural signatures, all callable from one loop.

The loop that replays a tape can call only `void (int64 *words, item, thread)`. Such a trampoline is compiled
here for each list of argument types. The first word is the kernel's address, and the rest are its arguments:
a number takes one word, an array takes its address and shape, and a `Static` takes none.
"""

import inspect
import itertools
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model
from numba.np.arrayobj import populate_array

from refllm.backends.cpu.simd import Static
from refllm.jit import compile_callback, compile_native, inline, is_cached


@dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    name: str
    function: Any
    written: frozenset[int]  # positions of the arguments that it changes
    per_token: bool  # item t touches only row t of the batch's tensors

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickled by name, as a function is."""
        return pkgutil.resolve_name, (f"{self.function.__module__}:{self.function.__name__}",)


def kernel(writes: Sequence[str], per_token: bool = False) -> Callable[[Callable[..., None]], Kernel]:
    """Mark a Numba function of (item, thread, arguments...) as a kernel."""

    def wrap(function: Callable[..., None]) -> Kernel:
        names = list(inspect.signature(function).parameters)[2:]
        name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        return Kernel(name, function, frozenset(map(names.index, writes)), per_token)

    return wrap


def chooses(stub: Callable[..., Any]) -> Any:
    """Mark a function that is given the types of `stub`'s arguments, and returns what kernels call for it.

    If Numba inlined those, attention would take 1.5 times as long to compile, and run no faster.
    """
    return overload(stub, jit_options={"error_model": "numpy", "no_cfunc_wrapper": True}, strict=False)


@inline
def ceil_div(size: int, step: int) -> int:
    """Division that rounds up, for kernels."""
    return (size + step - 1) // step


@intrinsic
def bytes_at(typing: Any, address: Any, count: Any) -> Any:
    """For kernels: a uint8 array at an address."""
    kind = types.Array(types.uint8, 1, "C")

    def emit(context: Any, builder: Any, _: Any, values: list[Any]) -> Any:
        array = context.make_array(kind)(context, builder)
        data = builder.inttoptr(values[0], array.data.type)
        one = ir.IntType(64)(1)
        return populate_array(array, data, [values[1]], [one], one, meminfo=None)._getvalue()

    return kind(types.int64, types.int64), emit


@cache
def addresses_of(kernel: Kernel, argument_types: tuple[Any, ...]) -> tuple[int, int]:
    """The trampoline's address and the kernel's."""
    erased = tuple(_ANY_STATIC if isinstance(kind, Static) else kind for kind in argument_types)
    return (
        compile_callback(call_kernel, (ArgumentWords(erased), types.int64, types.int64)),
        compile_native(kernel.function, (types.int64, types.int64, *argument_types)),
    )


def is_compiled(kernel: Kernel, argument_types: tuple[Any, ...]) -> bool:
    return is_cached(kernel.function, (types.int64, types.int64, *argument_types))


_ANY_STATIC = Static(None)


class ArgumentWords(types.Opaque):
    """A pointer to words, whose type says what they hold."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.arguments = arguments
        super().__init__(f"ArgumentWords({', '.join(map(str, arguments))})")


register_model(ArgumentWords)(models.OpaqueModel)


def call_kernel(words: Any, item: int, thread: int) -> None:
    _unpack_and_call(words, item, thread)


@intrinsic
def _unpack_and_call(typing: Any, words: ArgumentWords, item: Any, thread: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: list[Any]) -> Any:
        word = ir.IntType(64)
        pointer = builder.bitcast(values[0], word.as_pointer())
        position = itertools.count()

        def next_word() -> Any:
            return builder.load(builder.gep(pointer, [word(next(position))]))

        def argument(kind: Any) -> Any:
            if isinstance(kind, Static):
                return context.get_dummy_value()
            if not isinstance(kind, types.Array):
                return builder.bitcast(next_word(), context.get_value_type(kind))
            array = context.make_array(kind)(context, builder)
            data = builder.inttoptr(next_word(), array.data.type)
            shape = [next_word() for _ in range(kind.ndim)]
            strides = [word(kind.dtype.bitwidth // 8)]
            for size in reversed(shape[1:]):
                strides.insert(0, builder.mul(strides[0], size))
            return populate_array(array, data, shape, strides, strides[-1], meminfo=None)._getvalue()

        kinds = (item, thread, *words.arguments)
        convention = context.call_conv
        function = builder.inttoptr(next_word(), convention.get_function_type(types.none, kinds).as_pointer())
        arguments = [*values[1:], *map(argument, words.arguments)]
        convention.call_function(builder, function, types.none, kinds, arguments)
        return context.get_dummy_value()

    return types.void(words, item, thread), emit
