"""Which instruction set the kernels use: the best that there is, unless REFLLM_CPU_TIER says less."""

import ctypes
import os
import sys
from dataclasses import dataclass

import numba
from llvmlite import binding

from refllm.errors import BackendError
from refllm.jit import key_cpu_kernels, processor
from refllm.machine import sysctl


@dataclass(frozen=True)
class Tier:
    name: str
    features: tuple[str, ...]  # as LLVM names them
    register_bytes: int
    registers: int


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512vl", "avx512dq")
IS_X86 = binding.get_process_triple().startswith("x86_64")  # which under emulation is not the machine's
IS_ARM = binding.get_process_triple().startswith(("aarch64", "arm64"))

TIERS = (  # best first
    Tier("avx512-vnni", (*_AVX512, "avx512vnni"), 64, 32),
    Tier("avx512", _AVX512, 64, 32),
    Tier("avx-vnni", (*_AVX2, "avxvnni"), 32, 16),
    Tier("avx2", _AVX2, 32, 16),
    Tier("neon-i8mm", ("neon", "dotprod", "i8mm"), 16, 32),
    Tier("neon-sdot", ("neon", "dotprod"), 16, 32),
    Tier("neon", ("neon",), 16, 32),
    Tier("portable", (), 16, 32 if IS_ARM else 16),
)


def available_tiers() -> list[Tier]:
    """Those that this processor can run, best first."""
    return _usable(_arm_features() if IS_ARM else _enabled(_host_features()))


def _choose() -> Tier:
    wanted = os.environ.get("REFLLM_CPU_TIER", "").lower()
    if not wanted:  # on x86, Numba may have been told to use less than the processor has
        return (available_tiers() if IS_ARM else _usable(_enabled(processor()[2])))[0]
    tiers = {tier.name: tier for tier in available_tiers()}
    if wanted not in tiers:
        raise BackendError(f"REFLLM_CPU_TIER is {wanted!r}; this processor can run {', '.join(tiers)}")
    tier = tiers[wanted]
    if IS_X86:  # hold the compiler to the tier too, or it would use the wider registers on its own account
        numba.config.CPU_NAME = "haswell" if "avx2" in tier.features else "generic"
        numba.config.CPU_FEATURES = ",".join(f"+{feature}" for feature in tier.features)
        if tier not in _usable(_enabled(processor()[2])):
            raise BackendError(f"REFLLM_CPU_TIER is {wanted!r}, but Numba was already set up without it")
    return tier


def _usable(features: set[str]) -> list[Tier]:
    return [tier for tier in TIERS if features.issuperset(tier.features)]


def _enabled(llvm_features: str) -> set[str]:
    return {feature[1:] for feature in llvm_features.split(",") if feature.startswith("+")}


def _host_features() -> str:
    try:
        return str(binding.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot tell on some systems
        return ""


def _arm_features() -> set[str]:
    """From the operating system, since LLVM misses these on macOS, on Windows and under emulation."""
    found: dict[str, object] = {}
    if sys.platform == "linux":
        capabilities = ctypes.CDLL(None).getauxval  # 16 is AT_HWCAP, and 26 is AT_HWCAP2
        found = {"dotprod": capabilities(16) >> 20 & 1, "i8mm": capabilities(26) >> 13 & 1}
    elif sys.platform == "darwin":
        names = {"dotprod": "FEAT_DotProd", "i8mm": "FEAT_I8MM"}
        found = {feature: sysctl(f"hw.optional.arm.{name}") for feature, name in names.items()}
    elif sys.platform == "win32":  # 43 is PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE
        found = {"dotprod": ctypes.windll.kernel32.IsProcessorFeaturePresent(43)}
    return {"neon", *(feature for feature, present in found.items() if present)}


TIER = _choose()
key_cpu_kernels(TIER.name)

HAS_AVX2 = "avx2" in TIER.features
HAS_AVX512 = "avx512f" in TIER.features
HAS_NEON = "neon" in TIER.features

# A vector is two registers of 32-bit lanes, so that every loaded activation is used twice.
LANES = 2 * TIER.register_bytes // 4
