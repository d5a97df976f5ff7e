import json
import struct
from dataclasses import replace

import numpy as np
import pytest

from refllm import Llama
from refllm.cli.main import main
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import open_model
from refllm.quant import dequantize, quantize
from refllm.text import Tokenizer
from tests.files.raw_files import count_refusals, legacy_weights, mutations, raw_legacy
from tests.logits import PROSE, exact_logits, kl, our_logits, peer_logits
from tests.outside import peer_path, run_python
from tests.tiny_vocab import spm_metadata

EPSILON, CONTEXT, BASE = (
    "llama.attention.layer_norm_rms_epsilon",
    "llama.context_length",
    "llama.rope.freq_base",
)
SIMPLE_TYPES = ["F32", "F16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
TOKENS = np.random.default_rng(0).integers(0, 300, 48).tolist()
# Upstream's script gives shapes in weights, but its gguf package has since come to expect them in bytes.
RUN_UPSTREAM = """
import runpy, sys
source = sys.argv.pop(1)
sys.path.insert(0, source + "/gguf-py")
import gguf.gguf_writer
gguf.gguf_writer.quant_shape_from_byte_shape = lambda shape, kind: shape
runpy.run_path(source + "/convert_llama_ggml_to_gguf.py", run_name="__main__")
"""


@pytest.fixture
def save(tmp_path):
    def save(data):
        path = tmp_path / f"old{len(list(tmp_path.iterdir()))}.bin"
        path.write_bytes(data)
        return path

    return save


@pytest.mark.parametrize(
    ("magic", "version", "type_name"),
    [(b"lmgg", 1, name) for name in SIMPLE_TYPES[:3]]
    + [(b"fmgg", 1, name) for name in SIMPLE_TYPES[:4]]
    + [(b"tjgg", version, name) for version in (1, 2, 3) for name in SIMPLE_TYPES],
)
def test_every_old_layout_gives_todays_tensors(save, magic, version, type_name):
    weights = legacy_weights(type_name, layers=1)
    model = open_model(save(raw_legacy(weights, magic, version)))
    roles = [
        "attn_q",
        "attn_k",
        "attn_v",
        "attn_output",
        "attn_norm",
        "ffn_gate",
        "ffn_down",
        "ffn_up",
        "ffn_norm",
    ]
    names = ["token_embd", "output_norm", "output", *(f"blk.0.{role}" for role in roles)]
    assert list(model.tensors) == [f"{name}.weight" for name in names]
    for read, written in zip(model.tensors.values(), weights.values(), strict=True):
        assert (read.format, read.shape) == (written.format, written.shape)
        assert read.data.tobytes() == written.data.tobytes()
        assert read.data.ctypes.data % 4 == 0


def test_a_first_generation_block_decodes_as_it_did_then(save):
    weights = legacy_weights("Q4_0", layers=1)
    last = weights.pop("output.weight")
    data = raw_legacy(weights | {"output.weight": last}, version=1)
    block = struct.pack("<f", 0.5) + bytes([0x10, 0x32, 0xF8] + [0x88] * 13)
    decoded = dequantize(open_model(save(data[:-20] + block)).tensors["output.weight"])
    assert decoded[-1, -32:].tolist() == [-4, -3.5, -3, -2.5, 0, 3.5] + [0] * 26


@pytest.mark.parametrize("magic", [b"lmgg", b"tjgg"])
def test_the_vocabulary_gets_its_sentencepiece_spelling_back(save, magic):
    model = open_model(save(raw_legacy(legacy_weights("F16"), magic, 1)))
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type"):
        assert list(model.metadata[key]) == list(spm_metadata()[key])
    if magic == b"tjgg":
        assert model.metadata["tokenizer.ggml.scores"].tolist() == list(
            spm_metadata()["tokenizer.ggml.scores"]
        )
    else:
        assert (np.diff(model.metadata["tokenizer.ggml.scores"]) < 0).all()
    assert Tokenizer(model).encode("é", add_special=False)[-2:] == [3 + 0xC3, 3 + 0xA9]


@pytest.mark.parametrize(
    ("version", "kv_heads", "epsilon", "context"),
    [(2, 4, 1e-6, 2048), (3, 4, 5e-6, 2048), (3, 2, 1e-5, 4096)],
)
def test_shapes_are_recovered_and_guesses_reported(save, caplog, version, kv_heads, epsilon, context):
    model = open_model(save(raw_legacy(legacy_weights("F16", kv_heads=kv_heads), version=version)))
    assert model.metadata["llama.attention.head_count_kv"] == kv_heads
    assert model.metadata["llama.feed_forward_length"] == 96
    assert [model.metadata[key] for key in model.assumed] == [np.float32(epsilon), context, 1e4]
    assert f"{EPSILON}=float:{epsilon},{CONTEXT}=int:{context},{BASE}=float:10000" in caplog.text


def test_convert_writes_a_gguf_with_the_overrides(save, tmp_path, capsys):
    path, output = save(raw_legacy(legacy_weights("Q4_0"))), tmp_path / "new.gguf"
    assert main(["convert", str(path), "-o", str(output), "--override-kv", f"{CONTEXT}=int:4096"]) == 0
    assumed = capsys.readouterr().err
    assert (EPSILON in assumed, CONTEXT in assumed) == (True, False)
    model = open_model(output)
    assert (model.container, model.metadata[CONTEXT], model.assumed) == ("GGUF v3", 4096, [])
    np.testing.assert_array_equal(
        our_logits(output, TOKENS, "reference"), our_logits(path, TOKENS, "reference")
    )

    before = path.read_bytes()
    assert main(["convert", str(path), "-o", str(path)]) == 1
    assert main(["convert", str(path), "-o", str(tmp_path / "mmproj.gguf"), "--mmproj"]) == 1
    assert "projector is made from a checkpoint folder" in capsys.readouterr().err
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "arguments",
    [
        "tokenize -m MODEL -p hello",
        "completion -m MODEL -p hello -n 4 --temp 0 --backend reference",
        "inspect MODEL --json",
        "perplexity -m MODEL -f TEXT -c 16 --chunks 1 --against MODEL",
        "imatrix -m MODEL -f TEXT -c 16 --chunks 1 --backend reference -o OUT",
        "quantize MODEL OUT Q8_0",
    ],
)
def test_commands_treat_an_old_file_as_they_do_its_conversion(save, tmp_path, capsys, arguments):
    old, new, output = save(raw_legacy(legacy_weights("F16"))), tmp_path / "new.gguf", tmp_path / "out"
    assert main(["convert", str(old), "-o", str(new)]) == 0
    results = []
    for model in (old, new):
        capsys.readouterr()
        words = {"MODEL": model, "TEXT": PROSE, "OUT": output}
        assert main([str(words.get(word, word)) for word in arguments.split()]) == 0
        printed = capsys.readouterr().out
        if "--json" in arguments:
            printed = [json.loads(printed)[key] for key in ("problem", "memory", "metadata")]
        results.append((printed, output.exists() and output.read_bytes()))
    assert results[0] == results[1]


def test_llama_opens_an_old_file_with_overrides(save):
    path = save(raw_legacy(legacy_weights("Q4_0")))
    options = {"n_ctx": 64, "logits_all": True, "verbose": False, "backend": "reference"}
    with Llama(str(path), **options) as plain, Llama(str(path), kv_overrides={BASE: 1e6}, **options) as other:
        plain.eval(TOKENS)
        other.eval(TOKENS)
        np.testing.assert_array_equal(plain.scores[:48], our_logits(path, TOKENS, "reference"))
        assert not np.allclose(plain.scores[:48], other.scores[:48], atol=0.01)


def test_what_cannot_be_read_is_refused_by_name(save):
    weights = legacy_weights("F16", layers=1)
    embedding = weights["tok_embeddings.weight"]
    retired = replace(embedding, format=replace(embedding.format, type_id=4))
    half = quantize(dequantize(embedding)[:, :32], "F16")
    for data, message in [
        (raw_legacy(weights, version=3).replace(b"tjgg\3", b"tjgg\4"), "is GGJT v4"),
        (raw_legacy(legacy_weights("Q4_1"), b"lmgg", 1), "Q4_1 tensors in a GGML file"),
        (raw_legacy(weights | {"tok_embeddings.weight": retired}, version=1), "Q4_2 tensors in a GGJT v1"),
        (raw_legacy(weights | {"tok_embeddings.weight": half}, b"fmgg", 1), "one of 2 parts"),
        (raw_legacy(weights | {"model/wte": embedding}), "other than llama.*model/wte"),
        (raw_legacy(dict(list(weights.items())[:-1])), "incomplete: expected 12 tensors, found 11"),
        (raw_legacy(weights)[:-1], "incomplete"),
        (b"algg" + bytes(64), "GGLA"),
        (b"ccgg" + bytes(64), "GGCC"),
    ]:
        with pytest.raises((ModelFileError, UnsupportedError), match=message):
            open_model(save(data))


@pytest.mark.parametrize(("magic", "version"), [(b"lmgg", 1), (b"fmgg", 1), (b"tjgg", 1), (b"tjgg", 3)])
def test_damaged_legacy_files_give_only_clean_errors(tmp_path, magic, version):
    weights = legacy_weights("Q4_0", width=32, layers=1, ffn=32, vocab=4)
    weights = {
        name: tensor.take_rows(slice(8)) if name[0] == "l" else tensor for name, tensor in weights.items()
    }
    data = raw_legacy(weights, magic, version)
    assert 100 < count_refusals(tmp_path, mutations(data, 400, len(data))) < 400


@pytest.mark.peer
@pytest.mark.parametrize(("type_name", "file_type"), [("F32", 0), ("Q4_0", 2), ("Q6_K", 18)])
@pytest.mark.parametrize(("kv_heads", "options"), [(8, []), (4, ["--gqa", 2, "--eps", 1e-5, "-c", 4096])])
def test_ggjt_v3_gives_the_logits_of_upstreams_conversion(
    save, tmp_path, type_name, file_type, kv_heads, options
):
    weights = legacy_weights(type_name, width=256, heads=8, kv_heads=kv_heads, ffn=512)
    path, theirs = save(raw_legacy(weights, heads=8, file_type=file_type)), tmp_path / "theirs.gguf"
    result = run_python("-c", RUN_UPSTREAM, peer_path("source"), "-i", path, "-o", theirs, *options)
    assert result.returncode == 0, result.stderr

    ours = our_logits(path, TOKENS, "reference", cache_type="f32")
    assert kl(exact_logits(theirs, TOKENS), ours).mean() < 1e-9
    assert main(["convert", str(path), "-o", str(tmp_path / "ours.gguf")]) == 0
    np.testing.assert_array_equal(peer_logits(tmp_path / "ours.gguf", TOKENS), peer_logits(theirs, TOKENS))
