"""Which instruction set the kernels use: the best that the processor has, unless REFLLM_CPU_TIER says less."""

import os
import platform
from dataclasses import dataclass

import numba
from llvmlite import binding

from refllm.errors import BackendError
from refllm.jit import processor


@dataclass(frozen=True)
class Tier:
    name: str
    features: tuple[str, ...]  # as LLVM names them
    register_bytes: int
    registers: int


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512vl", "avx512dq")
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")

TIERS = (  # best first
    Tier("avx512-vnni", (*_AVX512, "avx512vnni"), 64, 32),
    Tier("avx512", _AVX512, 64, 32),
    Tier("avx-vnni", (*_AVX2, "avxvnni"), 32, 16),
    Tier("avx2", _AVX2, 32, 16),
    Tier("portable", (), 16, 32 if IS_ARM else 16),
)


def _choose() -> Tier:
    wanted = os.environ.get("REFLLM_CPU_TIER", "").lower()
    if not wanted:
        return _usable(processor()[2])[0]
    tiers = {tier.name: tier for tier in _usable(_host_features())}
    if wanted not in tiers:
        raise BackendError(f"REFLLM_CPU_TIER is {wanted!r}; this processor can run {', '.join(tiers)}")
    # Hold the compiler to the tier too, or it would use the wider registers on its own account.
    numba.config.CPU_NAME = "haswell" if "avx2" in tiers[wanted].features else "generic"
    numba.config.CPU_FEATURES = ",".join(f"+{feature}" for feature in tiers[wanted].features)
    if tiers[wanted] not in _usable(processor()[2]):
        raise BackendError(f"REFLLM_CPU_TIER is {wanted!r}, but Numba was already set up without it")
    return tiers[wanted]


def _host_features() -> str:
    try:
        return str(binding.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot tell on some systems
        return ""


def _usable(features: str) -> list[Tier]:
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    return [tier for tier in TIERS if present.issuperset(tier.features)]


TIER = _choose()

# A vector is two registers of 32-bit lanes, so that every loaded activation is used twice.
LANES = 2 * TIER.register_bytes // 4
