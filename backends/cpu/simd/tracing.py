"""`@simd`: call a Python function on `Vec`s from Numba code.

The function runs while the kernel is being compiled, not when it runs. Its arguments stand for values to
come, and what it does to them becomes instructions at the place of the call. So its `for` loops unroll,
its `if`s choose which code exists, and all of Python is available to it at no cost. This is Numba's
`@intrinsic`, with the types worked out by a dry run.
"""

import inspect
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import lower_builtin, lower_getattr_generic, models, register_model
from numba.np.numpy_support import as_dtype

from refllm.backends.cpu.simd.array import Array
from refllm.backends.cpu.simd.tier import HAS_AVX2, TIER
from refllm.backends.cpu.simd.vector import BUILDER, Vec, llvm_type


class VecType(types.Type):
    """Lets Numba code keep a `Vec` in a variable, which is to say in registers."""

    def __init__(self, dtype: np.dtype, height: int, lanes: int) -> None:
        self.element = dtype
        self.height = height
        self.lanes = lanes
        super().__init__(f"Vec_{dtype.name}_{height}x{lanes}")


@register_model(VecType)
class _VecModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VecType) -> None:
        super().__init__(manager, kind, ir.ArrayType(llvm_type(kind.element, kind.lanes), kind.height))


_STATIC_VALUES: dict[str, Any] = {}


class Static(types.Dummy):
    """A Python object as part of a kernel's type: the kernel is compiled anew for each one.

    It is known by its `repr`, which has to be the same in every process for the disk cache to work.
    """

    def __init__(self, value: Any) -> None:
        _STATIC_VALUES[repr(value)] = value
        super().__init__(repr(value))

    @property
    def value(self) -> Any:
        return _STATIC_VALUES[self.name]


register_model(Static)(models.OpaqueModel)


@infer_getattr
class _StaticAttributes(AttributeTemplate):
    key = Static

    def generic_resolve(self, static: Static, name: str) -> Any:
        value = getattr(static.value, name)
        return types.literal(value) if isinstance(value, int) else Static(value)


@lower_getattr_generic(Static)
def _static_attribute(context: Any, builder: Any, static: Static, _: Any, name: str) -> Any:
    value = getattr(static.value, name)
    if isinstance(value, int):
        return context.get_constant(types.unliteral(types.literal(value)), value)
    return context.get_dummy_value()


def simd(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `function` callable from Numba code, with positional arguments. Python calls it as before.

    Numba code passes arrays and numbers, which `function` sees as `Array`s and `Vec`s.
    """
    _expose(function, lambda kinds: True, [(types.VarArg(types.Any),)])
    return function


def _expose(function: Callable[..., Any], applies: Callable[..., bool], patterns: list[tuple]) -> None:
    class Template(AbstractTemplate):
        key = function
        prefer_literal = True

        def generic(self, kinds: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            return _result_type(function, kinds)(*kinds) if applies(kinds) and not keywords else None

    def lower(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        add_attributes(builder.function)
        result = _trace(function, context, builder, signature.args, values)
        if result is None:
            return context.get_dummy_value()
        return cgutils.pack_array(builder, result.rows) if _is_tile(result) else result.rows[0]

    infer_global(function, types.Function(Template))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


def add_attributes(function: Any) -> None:
    """For an LLVM function with vector code, or one that such code is inlined in."""
    # Or a register may be saved across a page boundary, and its loop takes up to 1.7 times as long.
    if HAS_AVX2:  # llvmlite's own `alignstack` is lost unless the function has another attribute
        set.add(function.attributes, f"alignstack({TIER.register_bytes})")
    if "dotprod" in TIER.features:  # LLVM may not know that an Arm processor has it
        features = ",".join(f"+{feature}" for feature in TIER.features)
        set.add(function.attributes, f'"target-features"="{features}"')


@cache
def _result_type(function: Callable[..., Any], kinds: tuple[Any, ...]) -> Any:
    """Trace into a function that is then thrown away, to see what comes out."""
    if inspect.get_annotations(function).get("return", Vec) is None:
        return types.none
    context = cpu_target.target_context
    signature = ir.FunctionType(ir.VoidType(), [context.get_value_type(kind) for kind in kinds])
    scratch = ir.Function(ir.Module(), signature, "dry_run")
    result = _trace(function, context, ir.IRBuilder(scratch.append_basic_block()), kinds, scratch.args)
    if result is None:
        return types.none
    return VecType(result.dtype, len(result), result.lanes) if _is_tile(result) else from_dtype(result.dtype)


def _is_tile(result: Vec) -> bool:
    return result.lanes > 0 or len(result) > 1


def _trace(function: Callable[..., Any], context: Any, builder: Any, kinds: Any, values: Any) -> Vec | None:
    def stand_in(kind: Any, value: Any) -> Any:
        if isinstance(kind, types.Literal):
            return kind.literal_value
        if isinstance(kind, Static):
            return kind.value
        if isinstance(kind, VecType):
            return Vec(cgutils.unpack_tuple(builder, value, kind.height), kind.element)
        if isinstance(kind, types.Array) and kind.layout == "C":
            array = context.make_array(kind)(context, builder, value)
            shape = [Vec([size], np.int64) for size in cgutils.unpack_tuple(builder, array.shape, kind.ndim)]
            return Array(array.data, tuple(shape), as_dtype(kind.dtype))
        return Vec([value], as_dtype(kind))

    token = BUILDER.set(builder)
    try:
        return function(*map(stand_in, kinds, values))
    finally:
        BUILDER.reset(token)


for _operator in (operator.add, operator.iadd, operator.sub, operator.mul, operator.imul, operator.truediv):
    _expose(
        _operator,
        lambda kinds: any(isinstance(kind, VecType) for kind in kinds),
        [(VecType, VecType), (VecType, types.Number), (types.Number, VecType)],
    )
