"""The types that a GGUF metadata value can have, and which one suits a Python value.

Counterpart: `enum gguf_type` in ggml's gguf.h.
"""

import re
from enum import IntEnum
from typing import Any

import numpy as np

from refllm.errors import InvalidInputError


class ValueType(IntEnum):
    UINT8 = 0
    INT8 = 1
    UINT16 = 2
    INT16 = 3
    UINT32 = 4
    INT32 = 5
    FLOAT32 = 6
    BOOL = 7
    STRING = 8
    ARRAY = 9
    UINT64 = 10
    INT64 = 11
    FLOAT64 = 12


# A key's full type: (UINT32,) for one number, (ARRAY, STRING) for a list of strings.
KeyType = tuple[ValueType, ...]

DTYPES: dict[ValueType, np.dtype] = {
    kind: np.dtype(kind.name.lower()).newbyteorder("<")
    for kind in ValueType
    if kind not in (ValueType.STRING, ValueType.ARRAY)
}
_TYPE_OF_DTYPE = {dtype.name: kind for kind, dtype in DTYPES.items()}
# llama.cpp checks types, and wants nearly every count unsigned and nearly every list of numbers signed.
_FOR_ONE_INTEGER = (ValueType.UINT32, ValueType.INT32, ValueType.UINT64, ValueType.INT64)
_FOR_INTEGERS = (ValueType.INT32, ValueType.INT64, ValueType.UINT64)
LONE_SURROGATES = re.compile("[\ud800-\udc7f\udd00-\udfff]")  # the other surrogates stand for raw bytes


def infer_type(key: str, value: Any) -> KeyType:
    """NumPy values keep their type. Python's get 32 bits, or 64 if they need them."""
    if isinstance(value, np.generic | np.ndarray) and value.dtype.name in _TYPE_OF_DTYPE and value.ndim <= 1:
        kind = _TYPE_OF_DTYPE[value.dtype.name]
        return (ValueType.ARRAY, kind) if value.ndim else (kind,)
    is_list = isinstance(value, list | tuple)
    integers = _FOR_INTEGERS if is_list else _FOR_ONE_INTEGER
    has_fraction = any(isinstance(item, float | np.floating) for item in (value if is_list else [value]))
    numbers = (ValueType.FLOAT32, ValueType.FLOAT64) if has_fraction else integers
    for kind in (ValueType.STRING, ValueType.BOOL, *numbers):
        key_type = (ValueType.ARRAY, kind) if is_list else (kind,)
        if fits(value, key_type):
            return key_type
    raise InvalidInputError(f"{key} has a value that GGUF cannot store: {value!r:.60}")


def fits(value: Any, key_type: KeyType) -> bool:
    """Whether `value` can be stored as this type, losing at most the last digits of a float."""
    kind = key_type[-1]
    is_array = len(key_type) > 1
    if is_array != (isinstance(value, list | tuple | np.ndarray) and getattr(value, "ndim", 1) == 1):
        return False
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    items = value if is_array else [value]
    if kind == ValueType.STRING:
        return all(isinstance(item, str) for item in items) and not LONE_SURROGATES.search("".join(items))
    dtype = DTYPES[kind]
    if dtype.kind == "b":
        return all(isinstance(item, bool | np.bool_) for item in items)
    allowed = (int, np.integer, float, np.floating) if dtype.kind == "f" else (int, np.integer)
    if not all(isinstance(item, allowed) and not isinstance(item, bool) for item in items):
        return False
    if dtype.kind == "f":
        largest = float(np.finfo(dtype).max)
        return not any(largest < abs(item) < float("inf") for item in items)
    limits = np.iinfo(dtype)
    return not items or (limits.min <= int(min(items)) and int(max(items)) <= limits.max)


def describe(key_type: KeyType) -> str:
    return " of ".join(kind.name.lower() for kind in key_type)
