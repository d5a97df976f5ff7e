"""The emulator and the self-check must notice kernels that are wrong."""

import re

import pytest

from refllm.api.loading import LoadOptions, load_runner
from refllm.backends import CacheSpec, conformance
from refllm.backends.conformance import Nonconforming
from refllm.backends.cuda import CudaBackend, SelfCheckFailed, self_check
from refllm.backends.cuda.compiler import FOLDER
from refllm.errors import BackendError
from refllm.files import open_model

pytestmark = pytest.mark.slow

CASES = {  # that run each file's kernels
    "matvec.cu": ["matmul/Q4_0/bias", "record/Q4_0/epilogues"],
    "norm.cuh": ["layer_norm/sizes"],
    "matmul.cu": ["matmul/F32/bias"],
    "few_tokens.cu": ["matmul/Q4_0/long-rows"],
    "many_tokens.cu": ["matmul/Q4_0/bias"],
    "prompt_attention.cu": ["attend/f16/several-sequences"],
    "top_k.cu": ["record/candidates"],
    "hadamard.cu": ["hadamard/sizes"],
    "rows.cu": ["layer_norm/sizes", "columns/sizes"],
    "experts.cu": ["route/sizes", "route_by/groups", "matmul_experts/Q4_0/token-counts"],
}


def barriers():
    """Each barrier or wait for copies with the lines around it, and those lines without it.

    Those of handoff.cuh order memory between blocks that run at once, and the emulator runs one at a time.
    """
    for path in sorted(set(FOLDER.glob("*/*.cu*")) - {FOLDER / "kernels/handoff.cuh"}):
        lines = path.read_text().splitlines(keepends=True)
        for number, line in enumerate(lines):
            if re.search(r"__sync(threads|warp)\(|wait_for_copies\(\);", line):
                before, after = lines[number - 1], lines[number + 1]
                yield pytest.param(
                    path.name, before + line + after, before + after, id=f"{path.name}:{number + 1}"
                )


def run_cases(emulate, file, arch=90):
    known = {case.name: case for case in (*conformance.cases(), *self_check.FAMILIES["products"]("Q4_0"))}
    for backwards in (False, True):
        emulate(archs=(arch,), backwards=backwards)
        with CudaBackend(checked=False) as backend:
            for name in CASES[file]:
                known[name].run(backend)


@pytest.mark.parametrize(("file", "old", "new"), list(barriers()))
def test_every_barrier_is_missed_when_deleted(emulate, sabotage, file, old, new):
    sabotage(old, new)
    with pytest.raises((Nonconforming, BackendError), match=r"values are off|GPU 0 failed"):
        run_cases(emulate, file)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("matvec.cu", " && column < args.n_out) {", ") {", "matvec: (wrote outside|illegal address)"),
        ("rows.cu", "    args.out[i] = column <", "    args.out[i - 1] = column <", "gather: wrote outside"),
        (
            "rows.cu",
            "    args.out[i] = column <",
            "    args.out[i + 4096] = column <",
            "gather: illegal address",
        ),
        ("matvec.cu", "partial[warp][t][row] = sum", "partial[warp + 1][t][row] = sum", "index out of range"),
        ("rows.cu", "*(Floats*)(row + start) = x", "*(Floats*)(row + start + 1) = x", "misaligned"),
        (
            "rows.cu",
            "    x = lane_sum(x);\n",
            "    if (lane()) x = lane_sum(x);\n",
            "lanes wait for ever|index",
        ),
    ],
    ids=["past-the-end", "before-the-start", "far-away", "shared-memory", "misaligned", "missing-lane"],
)
def test_a_bad_access_is_an_error(emulate, sabotage, file, old, new, message):
    sabotage(old, new)
    with pytest.raises(BackendError, match=message):
        run_cases(emulate, file)


LAYOUT_FAULTS = {
    "int8": ("many_tokens.cu", 90, "a.words[1], a.words[2], a", "a.words[2], a.words[1], a"),
    "int8-turing": ("few_tokens.cu", 75, "c + 2, a.words[2 * half + 1]", "c + 2, a.words[half + 2]"),
    "ldmatrix": ("few_tokens.cu", 90, "row + 4 * (lane() / 16)", "row + 4 * (lane() / 8 % 2)"),
    "f16": ("prompt_attention.cu", 90, "lower.x, upper.y", "upper.y, lower.x"),
    "f16-turing": ("prompt_attention.cu", 75, "k8(c, a.words[2], a.words[3]", "k8(c, a.words[3], a.words[2]"),
    "transposed": ("prompt_attention.cu", 90, "ldmatrix_x4_trans(b,", "ldmatrix_x4(b,"),
    "unfinished-copy": ("prompt_attention.cu", 75, "if (!is_last) key_copies.finish(keys);", ""),
    "single-buffer": ("many_tokens.cu", 90, "copies.start(x[now ^ 1]", "copies.start(x[now]"),
}


@pytest.mark.parametrize(("file", "arch", "old", "new"), LAYOUT_FAULTS.values(), ids=LAYOUT_FAULTS)
def test_the_twins_mind_fragment_layouts_and_copies(emulate, sabotage, file, arch, old, new):
    sabotage(old, new)
    with pytest.raises(Nonconforming):
        run_cases(emulate, file, arch)


@pytest.mark.parametrize(
    ("like", "old", "new", "case"),
    [
        ("llama", "case GATE_SILU: return x *", "case GATE_SILU: return", "glu/silu"),
        ("llama", "product -= Format::ZERO", "product += Format::ZERO", "matmul/Q4_0"),
        (
            "llama",
            "rotated<KEY_ROTATION>(query), args.scale",
            "rotated<KEY_ROTATION>(query), 1",
            "attend/f16",
        ),
        ("llama", "atomicInc(counter, n_parts - 1)", "atomicInc(counter, n_parts)", "epilogues"),
        ("llama", "panel, glu && first)", "panel, false)", "epilogues"),
        ("llama", "(code - Format::ZERO)", "code", "embed/Q4_0"),
        ("llama", "(is_sine << 62)", "(is_sine << 61)", "rope"),
        ("llama", "bits >> 31 ? ~bits", "bits >> 31 ? bits ^ 1u << 31", "candidates"),
        ("qwen35", "S[c] = times(S[c], decay);", "", "delta_rule"),
    ],
    ids=["rows", "products", "attention", "counter", "glu", "embedding", "angles", "top-k", "recurrence"],
)
def test_a_wrong_kernel_fails_the_self_check_even_under_auto(emulate, sabotage, tiny, like, old, new, case):
    sabotage(old, new)
    machine = emulate()
    with pytest.raises(SelfCheckFailed, match=rf"failed the self-check.*-ngl 0.*{case}"):
        load_runner(open_model(tiny("Q4_0", like=like)), LoadOptions(n_ctx=64))
    assert not machine.allocations and not machine.objects


def test_the_self_check_covers_only_what_a_model_needs_and_runs_once(emulate, tiny, monkeypatch):
    emulate()
    asked = []
    for family, cases in self_check.FAMILIES.items():
        monkeypatch.setitem(
            self_check.FAMILIES, family, lambda *v, f=family, c=cases: asked.append((f, *v)) or c(*v)
        )
    for _ in range(2):
        load_runner(open_model(tiny("Q4_0", like="qwen3moe")), LoadOptions(n_ctx=64)).close()
    products = [("products", "Q4_0"), ("products", "F32"), ("experts", "Q4_0"), ("embeddings", "Q4_0")]
    assert sorted(asked) == sorted([("rows",), ("attention", 4, CacheSpec(1, 32, "f16", "f16")), *products])


@pytest.mark.parametrize(
    "variant",
    [
        ("attention", 7, CacheSpec(1, 128, "f16", "f16")),
        ("attention", 4, CacheSpec(1, 128, "q8_0", "q8_0")),
        ("attention", 6, CacheSpec(1, 256, "q4_0", "q4_0")),
        ("attention", 8, CacheSpec(1, 64, "q8_0", "q4_0")),
        ("attention", 1, CacheSpec(1, 72, "f32", "f32")),
        ("recurrence", 128, 4),
    ],
    ids=str,
)
def test_sound_kernels_pass_the_self_check_with_real_models_heads(emulate, variant):
    """A false alarm would keep a model off the GPU."""
    emulate()
    with CudaBackend() as backend:
        fast = frozenset(self_check.FAST_IN_FAMILY.get(variant[0], ()))
        assert backend.verify(*variant) == fast
