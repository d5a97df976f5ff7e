import os
import subprocess
from pathlib import Path

import pytest

from refllm.backends.cpu.simd.tier import IS_X86, TIER, TIERS, available_tiers
from tests.outside import ROOT, run_python

# Small codes; whole bytes through a table; groups of 16 with offsets; a converted layout; a grid; floats.
FORMATS = ["Q4_0", "IQ4_NL", "Q2_K", "Q6_K", "IQ1_S", "F16"]
# A format takes up to a minute to compile with twins, so CI has only one.
MORE_ON_WIDER_TIERS = {
    "avx512-vnni": ["Q4_0 --model", "--cache", "Q8_0 IQ4_NL F16", "Q3_K Q4_K Q6_K", "Q1_0 IQ2_XS"],
    "avx512": ["Q4_0 Q8_0"],
    "avx-vnni": ["Q4_0 Q8_0"],
}

COMPILE_A_DOT = """
import numba, numpy as np
from refllm.backends.cpu.simd import TIER, dot, load, simd, store

@simd
def step(words):
    store(words, 0, dot(load(words, 0), load(words, 64), [words.scalar(128)], 255))

kernel = numba.njit("void(int32[::1])")(lambda words: step(words))
print(TIER.name, *kernel.inspect_asm().values())
"""


@pytest.mark.slow
@pytest.mark.parametrize("tier", [tier.name for tier in available_tiers() if tier != TIER])
def test_lower_tiers_give_right_answers(tier):
    more = [*FORMATS, "--model", "--cache"] if tier in ("avx2", "portable") else FORMATS[:2]
    result = run_python("-m", "tests.cpu.on_tier", tier, *more, env={"REFLLM_CPU_TIER": tier})
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in TIER.features, reason="the twins are made of AVX2's instructions")
@pytest.mark.parametrize(
    ("tier", "checks"),
    [
        ("avx512-vnni", "Q4_0"),
        *(
            pytest.param(tier, checks, marks=pytest.mark.peer)
            for tier, runs in MORE_ON_WIDER_TIERS.items()
            for checks in runs
        ),
    ],
)
def test_wider_tiers_give_right_answers_with_twins_of_their_instructions(tier, checks):
    result = run_python("-m", "tests.cpu.on_wider_tier", tier, *checks.split(), env={"REFLLM_CPU_TIER": ""})
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.skipif(not IS_X86, reason="Numba compiles for the machine's own architecture only")
@pytest.mark.parametrize(("name", "register"), [("avx512-vnni", "zmm"), ("avx-vnni", "ymm")])
def test_vnni_tiers_compile_to_their_instruction_on_any_x86(name, register):
    (tier,) = (tier for tier in TIERS if tier.name == name)
    features = ",".join(f"+{feature}" for feature in tier.features)
    env = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features, "REFLLM_CPU_TIER": ""}
    result = run_python("-c", COMPILE_A_DOT, env=env)
    assert result.stdout.startswith(f"{name} "), result.stderr
    assert any("vpdpbusd" in line and register in line for line in result.stdout.splitlines())


def test_a_tier_that_the_processor_lacks_is_refused():
    foreign = "neon" if IS_X86 else "avx2"
    result = run_python("-c", "import refllm.backends.cpu", env={"REFLLM_CPU_TIER": foreign})
    assert f"REFLLM_CPU_TIER is '{foreign}'; this processor can run" in result.stderr


@pytest.mark.arm
@pytest.mark.parametrize(
    ("processor", "tier", "checks"),
    [
        ("max,pauth=off", "neon-i8mm", ["Q4_0", "Q2_K"]),
        pytest.param("max,pauth=off", "neon-i8mm", ["IQ4_NL", "--model", "--cache"], marks=pytest.mark.peer),
        ("neoverse-n1", "neon-sdot", ["Q8_0"]),
        ("cortex-a72", "neon", ["Q4_0"]),
        pytest.param("cortex-a72", "neon", ["Q8_0", "--cache"], marks=pytest.mark.peer),
    ],
)
def test_arm_processors_choose_their_tier_and_give_right_answers(processor, tier, checks):
    arm = Path(os.environ.get("REFLLM_ARM") or Path.home() / ".cache" / "refllm-arm")
    assert (arm / "ready").exists(), "run .ci/arm, or set REFLLM_ARM"
    programs = arm / "root" / "usr" / "bin"
    python = [
        programs / "qemu-aarch64-static",
        "-L",
        arm / "root",
        "-cpu",
        processor,
        programs / "python3.11",
    ]
    env = {**os.environ, "PYTHONPATH": f"{ROOT}:{arm / 'site'}", "REFLLM_CPU_TIER": ""}
    command = [*python, "-m", "tests.cpu.on_tier", tier, *checks]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=3000)
    assert result.returncode == 0, result.stderr
