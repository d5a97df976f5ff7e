"""Kernels with natural signatures, all callable from one loop.

The loop that replays a tape can call only `void (int64 *words, item, thread)`. So each kernel is inlined in
such an entry point, which reads the other arguments from the words: a number takes one, an array takes its
address and shape, and a `Static` takes none.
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
from numba.extending import intrinsic, overload

from refllm.backends.cpu.simd import Static
from refllm.backends.cpu.simd.tracing import add_attributes
from refllm.jit import HELPER_OPTIONS, compile_native, inline, is_cached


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
    return overload(stub, jit_options=HELPER_OPTIONS | {"forceinline": False}, strict=False)


@inline
def ceil_div(size: int, step: int) -> int:
    """Division that rounds up, for kernels."""
    return (size + step - 1) // step


@intrinsic
def bytes_at(typing: Any, address: Any, count: Any) -> Any:
    """For kernels: a uint8 array at an address."""
    return _array_at(types.uint8[::1])


@intrinsic
def words_at(typing: Any, address: Any, rows: Any, columns: Any) -> Any:
    """Likewise, a table of int64."""
    return _array_at(types.int64[:, ::1])


def _array_at(kind: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: list[Any]) -> Any:
        return _array(context, builder, kind, values[0], list(values[1:]))

    return kind(*[types.int64] * (1 + kind.ndim)), emit


@cache
def address_of(kernel: Kernel, argument_types: tuple[Any, ...]) -> int:
    """Of the kernel's entry point."""
    return compile_native(kernel.function, (types.int64, types.int64, *argument_types), _write_entry)


def is_compiled(kernel: Kernel, argument_types: tuple[Any, ...]) -> bool:
    return is_cached(kernel.function, (types.int64, types.int64, *argument_types))


def _write_entry(context: Any, function: Any, name: str, kinds: tuple[Any, ...]) -> None:
    word = ir.IntType(64)
    entry = ir.Function(
        function.module, ir.FunctionType(ir.VoidType(), [word.as_pointer(), word, word]), name
    )
    builder = ir.IRBuilder(entry.append_basic_block())
    words, item, thread = entry.args
    position = itertools.count()

    def next_word() -> Any:
        return builder.load(builder.gep(words, [word(next(position))]))

    def argument(kind: Any) -> Any:
        if isinstance(kind, Static):
            return context.get_dummy_value()
        if not isinstance(kind, types.Array):
            return builder.bitcast(next_word(), context.get_value_type(kind))
        address = next_word()
        return _array(context, builder, kind, address, [next_word() for _ in range(kind.ndim)])

    arguments = [item, thread, *map(argument, kinds[2:])]
    context.call_conv.call_function(builder, function, types.none, kinds, arguments)
    builder.ret_void()
    add_attributes(entry)


def _array(context: Any, builder: Any, kind: Any, address: Any, shape: list[Any]) -> Any:
    from numba.np.arrayobj import populate_array  # which takes 25 ms, and only compiling needs it

    array = context.make_array(kind)(context, builder)
    strides = [ir.IntType(64)(kind.dtype.bitwidth // 8)]
    for size in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], size))
    data = builder.inttoptr(address, array.data.type)
    return populate_array(array, data, shape, strides, strides[-1], meminfo=None)._getvalue()
