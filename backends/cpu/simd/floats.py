"""Float operations beyond the four operators. Each gives the same bits in any lane, and for a scalar."""

import math

import numpy as np

from refllm.backends.cpu.simd.tier import IS_ARM, TIER
from refllm.backends.cpu.simd.tracing import simd
from refllm.backends.cpu.simd.vector import Operand, Vec, broadcast, call_intrinsic, maximum, minimum, where

HAS_FMA = IS_ARM or "fma" in TIER.features
HAS_HALF = IS_ARM or "f16c" in TIER.features

_ROUNDER = 1.5 * 2**23  # adding it leaves a float no bits for a fraction


@simd
def fma(a: Operand, b: Operand, c: Operand) -> Vec:
    """a * b + c, in one instruction and with one rounding where the processor can."""
    a, b, c = broadcast(a, b, c)
    if not HAS_FMA:
        return a * b + c
    name = f"llvm.fma.v{a.lanes}f32" if a.lanes else "llvm.fma.f32"
    rows = zip(a.rows, b.rows, c.rows, strict=True)
    return Vec([call_intrinsic(name, row[0].type, *row) for row in rows], np.float32)


def round_to_int(x: Vec) -> Vec:
    """The nearest int32, for magnitudes below 2^22."""
    return (x + _ROUNDER).view(np.int32) - int(np.float32(_ROUNDER).view(np.int32))


@simd
def exp(x: Vec) -> Vec:
    """e^x = 2^n * e^r with r small, to a few units in the last place. It saturates at e^88."""
    x = minimum(maximum(x, -88.0), 88.0)
    rounded = fma(x, math.log2(math.e), _ROUNDER + 127)  # its low bits are the exponent field of 2^n
    r = fma(rounded - (_ROUNDER + 127), -math.log(2), x)
    series = fma(r, 1 / math.factorial(6), 1 / math.factorial(5))
    for power in range(4, -1, -1):
        series = fma(series, r, 1 / math.factorial(power))
    return series * (rounded.view(np.int32) << 23).view(np.float32)  # at -88 the field is 0, and so is this


def erf(x: Vec) -> Vec:
    """Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7."""
    t = 1 / fma(maximum(x, -x), 0.3275911, 1.0)
    series = t * 1.061405429
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * t
    magnitude = 1 - series * exp(-x * x)
    return where(x < 0.0, -magnitude, magnitude)


def largest_magnitude(x: Vec) -> Vec:
    """Of each row. As integers, magnitudes sort the same way and NaN is the largest, so it is not lost."""
    return (x.view(np.int32) & 0x7FFFFFFF).max().view(np.float32)


def from_half(bits: Vec) -> Vec:
    """float16, given as uint16, to float32."""
    if HAS_HALF:
        return bits.view(np.float16).astype(np.float32)
    bits = bits.astype(np.uint32)
    magnitude = (bits & 0x7FFF) << 13
    finite = (magnitude.view(np.float32) * 2.0**112).view(np.uint32)  # the exponents' biases differ by 112
    return (where(magnitude < 0x7C00 << 13, finite, magnitude | 0x7F800000) | bits >> 15 << 31).view(
        np.float32
    )


def to_half(x: Vec) -> Vec:
    """float32 to the nearest finite float16, as uint16. NaN stays NaN."""
    x = minimum(maximum(x, -65504.0), 65504.0)
    if HAS_HALF:
        return x.astype(np.float16).view(np.uint16)
    bits = x.view(np.uint32)
    magnitude = bits & 0x7FFFFFFF
    normal = magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1) >> 13
    subnormal = round_to_int(magnitude.view(np.float32) * 2.0**24).view(np.uint32)
    half = where(magnitude > 0x7F800000, 0x7E00, where(magnitude < 113 << 23, subnormal, normal))
    return (half | bits >> 31 << 15).astype(np.uint16)
