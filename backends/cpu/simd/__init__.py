"""SIMD from Python: a small vector type, and the only code that knows an instruction set.

Kernels are Numba functions that loop over arrays. The straight-line code inside their loops is written on
`Vec`, a tile of registers that behaves like a 2-D NumPy array, and each operation on it emits LLVM vector
instructions. Read `vector`, then `tracing`.
"""

from refllm.backends.cpu.simd.array import Array
from refllm.backends.cpu.simd.dot import dot, dot_class, dot_zero, words_for_dot
from refllm.backends.cpu.simd.floats import erf, exp, fma, from_half, largest_magnitude, round_to_int, to_half
from refllm.backends.cpu.simd.memory import (
    CACHE_LINE,
    load,
    load_part,
    pin,
    prefetch,
    store,
    store_part,
    zeros,
)
from refllm.backends.cpu.simd.tables import look_up_bytes, look_up_pairs
from refllm.backends.cpu.simd.tier import LANES, TIER
from refllm.backends.cpu.simd.tracing import Static, simd
from refllm.backends.cpu.simd.vector import (
    Vec,
    full,
    lane_numbers,
    maximum,
    minimum,
    stack,
    transposed,
    where,
)

__all__ = [
    "CACHE_LINE",
    "LANES",
    "TIER",
    "Array",
    "Static",
    "Vec",
    "dot",
    "dot_class",
    "dot_zero",
    "erf",
    "exp",
    "fma",
    "from_half",
    "full",
    "lane_numbers",
    "largest_magnitude",
    "load",
    "load_part",
    "look_up_bytes",
    "look_up_pairs",
    "maximum",
    "minimum",
    "pin",
    "prefetch",
    "round_to_int",
    "simd",
    "stack",
    "store",
    "store_part",
    "to_half",
    "transposed",
    "where",
    "words_for_dot",
    "zeros",
]
