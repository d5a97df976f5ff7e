"""The real NVRTC turns every kernel into a cubin for each architecture. That needs no GPU and no driver."""

import re

import pytest

from refllm.backends import CacheSpec, StateSpec
from refllm.backends.cache import CACHE_TYPES
from refllm.backends.cuda import compiler
from refllm.backends.cuda.compiler import Source
from refllm.backends.cuda.ops.attention import cache_source
from refllm.backends.cuda.ops.products import TOKENS_AT_ONCE
from refllm.backends.cuda.ops.recurrent import state_source
from refllm.backends.cuda.weights import LAYOUTS
from refllm.quant import FORMATS

pytestmark = pytest.mark.slow

ARCHS = [75, 80, 89, 90, 120]
T4_SHARED_BYTES = 64 << 10

SOURCES = {name: Source.of(f"kernels/{name}.cu") for name in ("rows", "experts", "interleave")}
SOURCES["recurrent"] = state_source(StateSpec(48, 128, 10240, 4))
for layout in LAYOUTS.values():
    SOURCES[f"matmul/{layout.format.name}"] = layout.kernel("matmul").source
    for tokens in (1, TOKENS_AT_ONCE):
        SOURCES[f"matvec/{layout.format.name}/{tokens}"] = layout.kernel("matvec", TOKENS=tokens).source
for kind, (head_dim, tokens, heads) in zip(
    [*CACHE_TYPES, "f16", "f16"],
    [(72, 4, 1), (128, 1, 4), (64, 1, 4), (256, 1, 3), (128, 1, 1), (256, 2, 2)],
    strict=True,
):
    spec = CacheSpec(1, head_dim, kind, kind)
    SOURCES[f"store/{kind}/{head_dim}"] = cache_source("store", spec)
    SOURCES[f"attention/{kind}/{head_dim}/{tokens}x{heads}"] = cache_source(
        "attention", spec, TOKENS=tokens, HEADS=heads
    )


@pytest.fixture(scope="module")
def nvrtc():
    from cupy.cuda import nvrtc

    return nvrtc


def build(nvrtc, source, arch, target=None):
    """The numbers that the assembler reports for each kernel."""
    image, log = compiler.run_nvrtc(nvrtc, source.text(arch), f"sm_{target or arch}", "--ptxas-options=-v")
    assert image.startswith(b"\x7fELF") and "warning" not in log, log
    reports = log.split("Compiling entry function")[1:]
    assert len(reports) == source.text(arch).count("\nKERNEL(")
    return [{name: int(n) for n, name in re.findall(r"(\d+) bytes ([a-z ]+)", report)} for report in reports]


@pytest.mark.parametrize("name", SOURCES)
def test_compiles_and_decodes_without_spills(nvrtc, name):
    for arch in ARCHS:
        for report in build(nvrtc, SOURCES[name], arch):
            if not name.startswith("matmul"):  # the one kernel that only prompts use
                assert report["spill stores"] == report["stack frame"] == 0, arch
            if arch == 75:
                assert 2 * report.get("smem", 0) <= T4_SHARED_BYTES


@pytest.mark.parametrize("format", ["Q4_0", "Q2_K"])
def test_the_path_without_tensor_cores_compiles(nvrtc, format):
    """For the oldest card that this NVRTC knows."""
    assert build(nvrtc, SOURCES[f"matmul/{format}"], 61, min(nvrtc.getSupportedArchs()))


def test_no_file_or_format_is_left_out():
    assert {format.name for format in LAYOUTS} == set(FORMATS)
    compiled = {
        name for source in SOURCES.values() for name in re.findall(r'#line 1 "(.+)"', source.text(90))
    }
    assert compiled == {path.name for path in compiler.FOLDER.glob("*/*.cu*")}
