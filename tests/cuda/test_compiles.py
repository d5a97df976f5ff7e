"""The real NVRTC turns every kernel into a cubin for each architecture. That needs no GPU and no driver."""

import re
from collections import defaultdict

import pytest

from refllm.backends import CacheSpec
from refllm.backends.cache import CACHE_TYPES
from refllm.backends.cuda import compiler
from refllm.backends.cuda.compiler import KernelSource
from refllm.backends.cuda.fast_kernels import FAST_KERNELS, fast_kernels_for
from refllm.backends.cuda.ops.attention import cache_source, prompt_plan
from refllm.backends.cuda.ops.products import SPLIT, product_kernel
from refllm.backends.cuda.ops.recurrent import state_source
from refllm.backends.cuda.top_k import TOP_K
from refllm.backends.cuda.weights import INTERLEAVE, LAYOUTS
from refllm.errors import BackendError
from refllm.quant import FORMATS

pytestmark = pytest.mark.slow

ARCHS = [75, 90, *(pytest.param(arch, marks=pytest.mark.peer) for arch in (80, 89, 120))]
T4_SHARED_BYTES = 64 << 10
SAMPLED_FORMATS = ("F16", "BF16", "Q4_0", "Q4_K", "Q6_K")
FEW_SPILLED_BYTES = 192  # less than any `Packed`, so that cannot have left the registers

SOURCES = defaultdict(list)  # in families that are compiled together
SOURCES["others"] = [
    KernelSource.of(f"kernels/{name}.cu")
    for name in ("rows", "experts", "hadamard", "interleave", "bandwidth", "timer", "angles")
]
SOURCES["others"] += [state_source(128, 4), TOP_K.source, SPLIT.source]
for layout in LAYOUTS.values():
    fast, plain = (
        [product_kernel(layout, tokens, names).source for tokens in (1, 16, 64, 8)]
        for names in (FAST_KERNELS, ())
    )
    SOURCES[layout.file] += [fast[0], layout.kernel("embed").source]
    family = "products" if layout.format.name in SAMPLED_FORMATS else "more-products"
    SOURCES[family] += fast[1:3] + plain[1:3]
    SOURCES["more-products"] += [source for source in (fast[3], plain[0]) if source not in fast[:3]]
for kind, (head_dim, tokens, heads) in zip(
    [*CACHE_TYPES, "f16", "f16"],
    [(72, 4, 1), (128, 1, 4), (64, 1, 4), (256, 1, 3), (128, 1, 1), (256, 2, 2)],
    strict=True,
):
    spec = CacheSpec(1, head_dim, kind, kind)
    SOURCES["attention"] += [
        cache_source("store", spec),
        cache_source("attention", spec, TOKENS=tokens, HEADS=heads),
    ]
for spec in (CacheSpec(1, 512, "q8_0", "q8_0"), CacheSpec(1, 576, value_dim=512, latent=True)):
    SOURCES["attention"] += [cache_source("store", spec), cache_source("attention", spec, TOKENS=1, HEADS=2)]
for family, group, spec in [
    ("attention", 4, CacheSpec(1, 128)),
    ("attention", 8, CacheSpec(1, 64, "q8_0", "q4_0")),
    ("more-attention", 1, CacheSpec(1, 72)),
    ("more-attention", 4, CacheSpec(1, 128, "q8_0", "q8_0")),
    ("more-attention", 2, CacheSpec(1, 256, score_cap=50.0)),
    ("more-attention", 16, CacheSpec(1, 576, value_dim=512, latent=True)),
]:
    SOURCES[family] += [prompt_plan(spec, group).kernel.source]
FAMILIES = [pytest.param(name, marks=pytest.mark.peer if name.startswith("more") else ()) for name in SOURCES]


@pytest.fixture(scope="module")
def nvrtc():
    from cupy.cuda import nvrtc

    return nvrtc


def build(nvrtc, sources, arch, target=None):
    """The numbers that the assembler reports for each kernel of each source.

    Starting the compiler costs as much as a kernel does, so each source gets a namespace in one program.
    """
    text = ""
    for number, source in enumerate(sources):
        own = re.sub(r"^KERNEL\((\w+)", rf"KERNEL(\1_{number}", source.text(arch), flags=re.MULTILINE)
        macros = re.findall(r"^#define (\w+)", own, re.MULTILINE)
        text += f"namespace source_{number} {{\n{own}}}\n" + "".join(f"#undef {name}\n" for name in macros)
    image, log = compiler.run_nvrtc(nvrtc, text, f"sm_{target or arch}", "--ptxas-options=-v")
    assert image.startswith(b"\x7fELF") and "warning" not in log, log
    reports = [{} for _ in sources]
    for report in log.split("Compiling entry function")[1:]:
        name, number = report.split("'")[1].rsplit("_", 1)
        reports[int(number)][name] = {
            what: int(n) for n, what in re.findall(r"(\d+) bytes ([a-z ]+)", report)
        }
    assert sum(map(len, reports)) == text.count("\nKERNEL(")
    return reports


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("family", FAMILIES)
def test_compiles_and_decodes_without_spills(nvrtc, family, arch):
    for source, report in zip(SOURCES[family], build(nvrtc, SOURCES[family], arch), strict=True):
        for name, numbers in report.items():
            if name in ("few_tokens", "many_tokens", "prompt_attention"):
                assert numbers["stack frame"] <= FEW_SPILLED_BYTES, source
            elif name != "matmul":  # which only prompts use
                assert numbers["spill stores"] == numbers["stack frame"] == 0, source
            if arch == 75:
                assert blocks_on_a_t4(source, name) * numbers.get("smem", 0) <= T4_SHARED_BYTES, source


def blocks_on_a_t4(source, name):
    """How many should fit in a multiprocessor's shared memory."""
    few_floats = name == "few_tokens" and "mma/f16_operands.cuh" in source.files
    return 1 if few_floats or dict(source.macros).get("SHARES") == 4 else 2


def test_the_path_without_tensor_cores_compiles(nvrtc):
    """For the oldest card that this NVRTC knows."""
    layouts, fast = [LAYOUTS[FORMATS[name]] for name in ("Q4_0", "Q2_K")], fast_kernels_for(61)
    sources = [product_kernel(layout, tokens, fast).source for layout in layouts for tokens in (1, 4, 64)]
    assert build(nvrtc, sources, 61, min(nvrtc.getSupportedArchs()))


def test_no_kernel_has_a_generic_lambda():
    """NVRTC 12 takes one for a host function, and these tests have only NVRTC 13."""
    for path in compiler.FOLDER.glob("*/*.cu*"):
        assert not re.search(r"\[[&=]?\]\([^)]*\bauto\b", path.read_text()), path.name


def test_no_file_or_format_is_left_out():
    assert {format.name for format in LAYOUTS} == set(FORMATS)
    text = "".join(source.text(90) for sources in SOURCES.values() for source in sources)
    assert set(re.findall(r'#line 1 "(.+)"', text)) == {path.name for path in compiler.FOLDER.glob("*/*.cu*")}


def test_images_are_cached_and_a_damaged_one_is_compiled_again(nvrtc, tmp_path, monkeypatch):
    monkeypatch.setenv("REFLLM_CACHE", str(tmp_path))
    image = compiler.compile_source(nvrtc, INTERLEAVE.source, 75)
    (path,) = (tmp_path / "cuda").iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    assert compiler.compile_source(nvrtc, INTERLEAVE.source, 75) == image and path.read_bytes() == whole
    monkeypatch.delattr(compiler, "run_nvrtc")
    assert compiler.compile_source(nvrtc, INTERLEAVE.source, 75) == image


def test_a_card_newer_than_the_compiler_gets_ptx_and_an_older_one_advice(nvrtc, tmp_path, monkeypatch):
    monkeypatch.setenv("REFLLM_CACHE", str(tmp_path))
    text = compiler.compile_source(nvrtc, INTERLEAVE.source, 990)
    assert b".entry interleave" in text and text.endswith(b"\0")
    with pytest.raises(BackendError, match=r"cannot compile for sm_30; .*refllm\[cuda12\]"):
        compiler.compile_source(nvrtc, INTERLEAVE.source, 30)
