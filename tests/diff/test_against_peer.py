"""Live llama.cpp, and real weights, whose outliers are what the tolerances have to survive."""

import sys
from dataclasses import replace

import pytest

from refllm.convert import resolve_model
from refllm.errors import BackendError, UnsupportedError
from refllm.files import open_model, write_gguf
from refllm.quant import FORMATS
from refllm.tools.diff import diff, record
from refllm.tools.synthetic import TINY_SHAPES
from tests.files.raw_files import legacy_weights, raw_legacy
from tests.logits import PROSE
from tests.outside import peer_path
from tests.real_models import smollm2, smollm2_from_peer
from tests.tiny_models import tiny_model

TOKENS = list(range(7, 67))
TEXT = PROSE.read_text(encoding="utf-8")[:200]
# Hardly an op goes unseen. These build one of llama.cpp's ops from several, or have a norm with no weight.
MOST_UNSEEN = {
    "deepseek2-old": 3,
    "mistral4": 4,
    "gemma4-ple": 5,
    "lfm2": 5,
    "muse-glimmer": 3,
    "qwen2moe": 3,
    "qwen35moe": 3,
    "qwen3next": 3,
}
# The scan and two of its inputs have no weight by which to find them in llama.cpp's graph.
MOST_UNSEEN |= dict.fromkeys(("mamba2", "granitehybrid", "nemotron_h", "nemotron_h_moe"), 3)
NOT_IN_LLAMA_CPP = ("PQ2_0", "Q2_0_G128")


def judged(path, **options):
    return diff(path, "llama.cpp", llama_cpp=peer_path("build"), threads=1, **options)


@pytest.mark.peer
@pytest.mark.parametrize("kind", ["F32", "Q4_K_M"])
@pytest.mark.parametrize("like", TINY_SHAPES)
def test_every_architecture_agrees_op_by_op(like, kind, tiny):
    report = judged(tiny(like, kind), tokens=TOKENS)
    assert report
    assert max(len(check.covers) for check in report.checks) <= MOST_UNSEEN.get(like, 2)


@pytest.mark.peer
@pytest.mark.parametrize("kind", [name for name in FORMATS if name.upper() not in NOT_IN_LLAMA_CPP])
def test_every_format_agrees(kind, tiny):
    assert judged(tiny("llama", kind), prompt=TEXT)


@pytest.mark.peer
@pytest.mark.parametrize("cache_type", ["f32", "q8_0", "q4_0"])
def test_every_cache_type_agrees(cache_type, tiny):
    assert judged(tiny("qwen3"), tokens=TOKENS, cache_type=cache_type)


@pytest.mark.peer
def test_fused_tensors_and_a_long_context_agree(tmp_path):
    fused = ("output.weight", "attn_qkv_gate.weight", "ssm_beta_alpha.weight")
    assert judged(tiny_model(tmp_path / "fused.gguf", like="qwen35", optional=fused), tokens=TOKENS)
    assert judged(tiny_model(tmp_path / "long.gguf", like="phi3"), tokens=TOKENS * 36)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("key", "value", "name"),
    [
        ("attention.layer_norm_rms_epsilon", 1e-6, "blk.0.attn_norm"),
        ("rope.freq_base", 11000.0, "blk.0.attn_q.rope"),
    ],
)
def test_a_fault_planted_in_llama_cpp_is_named(key, value, name, tiny, tmp_path):
    file = open_model(tiny("llama", "Q4_0"), {f"llama.{key}": value})
    write_gguf(tmp_path / "other.gguf", file.metadata, file.tensors, file.metadata_types)
    trace = record(tmp_path / "other.gguf", "llama.cpp", llama_cpp=peer_path("build"), threads=1)
    assert diff(tiny("llama", "Q4_0"), trace, threads=1).first_fault.name == name
    with pytest.raises(UnsupportedError, match="cannot be overridden"):
        judged(file)


@pytest.mark.peer
def test_a_legacy_file_reaches_llama_cpp_with_its_overrides(tmp_path):
    weights = legacy_weights("Q6_K", width=256, heads=8, kv_heads=4, ffn=512)
    (path := tmp_path / "old.bin").write_bytes(raw_legacy(weights, heads=8, file_type=18))
    report = judged(open_model(path, {"llama.rope.freq_base": 1e6}), prompt="Hello world")
    assert report
    assert diff(path, report.trace, threads=1).first_fault.op == "rope"


@pytest.mark.peer
def test_the_library_is_found_inside_llama_cpp_python(tiny, tmp_path, monkeypatch):
    (tmp_path / "llama_cpp").mkdir()
    (tmp_path / "llama_cpp" / "__init__.py").touch()
    (tmp_path / "llama_cpp" / "lib").symlink_to(peer_path("build/bin"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "llama_cpp", raising=False)
    monkeypatch.delenv("LLAMA_CPP_LIB_PATH", raising=False)
    assert diff(tiny(), "llama.cpp", threads=1)


@pytest.mark.peer
def test_a_file_that_llama_cpp_refuses_is_an_error_with_its_reason(tiny):
    with pytest.raises(BackendError, match=r"llama.cpp could not run .*type"):
        judged(tiny("llama", "PQ2_0"))


@pytest.mark.peer
@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0", "Q4_K_M"])
def test_smollm2_agrees(kind):
    assert judged(smollm2_from_peer(kind), prompt=TEXT)


@pytest.mark.peer
@pytest.mark.parametrize("repo", ["openai-community/gpt2:Q8_0", "sentence-transformers/all-MiniLM-L6-v2:F16"])
def test_other_real_models_agree(repo):
    assert judged(resolve_model(repo=repo), prompt=TEXT)
    assert diff(resolve_model(repo=repo), "cpu", prompt=TEXT, threads=1)


@pytest.mark.real
def test_smollm2_agrees_on_cpu_however_little_the_trace_holds():
    report = diff(smollm2("Q8_0"), "cpu", prompt=TEXT, threads=1)
    assert report
    for ending in (".out", "logits"):
        tensors = {name: values for name, values in report.trace.tensors.items() if name.endswith(ending)}
        assert diff(smollm2("Q8_0"), replace(report.trace, tensors=tensors), threads=1)
