import numpy as np
import pytest

from refllm.api import LoadOptions
from refllm.cli.main import main
from refllm.files import open_model
from refllm.files.imatrix import read_imatrix, write_imatrix
from refllm.quant import dequantize, quantize
from refllm.text import Tokenizer
from refllm.tools.imatrix import measure_importance
from refllm.tools.perplexity import measure_perplexity
from refllm.tools.quantize import quantize_model
from refllm.tools.synthetic import TINY_SHAPES
from tests.logits import PROSE
from tests.outside import run_peer
from tests.real_models import smollm2
from tests.tiny_models import ENCODERS, tiny_model

TEXT = PROSE.read_text("utf-8")
Q = "blk.0.attn_q.weight"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("imatrix") / "m.gguf")


def measure(model, backend="reference", **options):
    return measure_importance(
        model, TEXT, n_ctx=32, chunks=2, options=LoadOptions(backend=backend, **options)
    )


def command(*arguments):
    return main(["imatrix", "--backend", "reference", "-t", "1", *map(str, arguments)])


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_the_first_matrix_is_given_the_normalized_embeddings(model, backend):
    file, matrix = open_model(model), measure(model, backend=backend, threads=1, n_batch=20)
    x = dequantize(file.tensor("token_embd"))[Tokenizer(file).encode(TEXT)[:64]]
    x *= dequantize(file.tensor("blk.0.attn_norm")) / np.sqrt(np.square(x).mean(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(matrix.importance(Q), np.square(x).mean(0, keepdims=True), rtol=1e-4)
    layers = {name for name, tensor in file.tensors.items() if name[:4] == "blk." and len(tensor.shape) == 2}
    assert {name: counts.item() for name, counts in matrix.counts.items()} == dict.fromkeys(layers, 64)


def test_a_fused_tensor_counts_each_token_once(model):
    file, name = open_model(model), "blk.0.attn_qkv.weight"
    parts = [dequantize(file.tensors.pop(f"blk.0.attn_{part}.weight")) for part in "qkv"]
    file.tensors[name] = quantize(np.vstack(parts), "F32", name=name)
    assert np.array_equal(measure(file).sums[name], measure(model).sums[Q])


def test_each_expert_counts_the_tokens_that_chose_it(tmp_path):
    file = open_model(tiny_model(tmp_path / "m.gguf", like="mixtral"))
    matrix, used = measure(file), file.metadata["llama.expert_used_count"]
    up, router = "blk.0.ffn_up_exps.weight", "blk.0.ffn_gate_inp.weight"
    assert (matrix.counts[up].sum(), len(set(matrix.counts[up])) > 1) == (64 * used, True)
    np.testing.assert_allclose(matrix.sums[up].sum(axis=0), used * matrix.sums[router][0])


def test_the_command_adds_to_earlier_matrices_and_quantize_takes_the_result(model, tmp_path, caplog):
    first, both = tmp_path / "first.gguf", tmp_path / "both.gguf"
    flags = "-m", model, "-f", PROSE, "-c", 32, "--chunks", 2
    assert command(*flags, "-o", first, "--process-output") == 0
    assert command(*flags, "-o", both, "--in-file", first) == 0
    matrix = read_imatrix(both)
    assert (matrix.counts[Q], matrix.counts["output.weight"]) == ([128], [64])
    assert (matrix.datasets, matrix.chunk_count, matrix.chunk_size) == (["prose.txt"] * 2, 4, 32)
    np.testing.assert_allclose(matrix.importance(Q), measure(model).importance(Q), rtol=1e-6)
    quantize_model(model, None, "Q2_K_S", imatrix=both, dry_run=True)
    assert "WARNING" not in caplog.text


def test_bad_arguments_get_one_line_and_change_nothing(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("refllm.cluster.find_spec", str)  # as if Ray were installed
    text, narrow, wide = (tmp_path / name for name in ("text.txt", "narrow.gguf", "wide.gguf"))
    text.write_text(TEXT, "utf-8")
    write_imatrix(narrow, measure(tiny_model(tmp_path / "narrow-model.gguf", width=64)))
    write_imatrix(wide, measure(model))
    before = {path: path.read_bytes() for path in [model, *tmp_path.iterdir()]}
    for arguments, message in [
        (["-m", model], "give a text"),
        (["-m", model, "-f", text, "--ray", "local"], "leave out --ray"),
        (["-m", model, "-f", text, "-o", text], "also an input"),
        (["-m", model, "-f", text, "-o", model], "also an input"),
        (["--in-file", narrow, "--in-file", wide], "different models"),
    ]:
        assert command("-o", tmp_path / "out.gguf", *arguments) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    assert {path: path.read_bytes() for path in [model, *tmp_path.iterdir()]} == before


@pytest.mark.peer
@pytest.mark.parametrize("like", [name for name in TINY_SHAPES if name not in ENCODERS])
def test_the_file_holds_what_llama_imatrixs_does(tmp_path, like):
    """llama-imatrix adds statistics for its own reports, which llama-quantize does not read."""
    model = tiny_model(tmp_path / "m.gguf", like=like)
    flags = "-m", model, "-f", PROSE, "-c", 128, "-b", 128, "--chunks", 2, "-t", 1, "--process-output"
    flags += "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    run_peer("llama-imatrix", *flags, "-o", tmp_path / "theirs.gguf")
    assert command(*flags, "-o", tmp_path / "ours.gguf") == 0
    ours, theirs = (open_model(tmp_path / name) for name in ("ours.gguf", "theirs.gguf"))
    assert ours.metadata_types.items() <= theirs.metadata_types.items()
    assert list(ours.tensors) == [name for name in theirs.tensors if name.endswith((".in_sum2", ".counts"))]
    for name, tensor in ours.tensors.items():
        found, expected = (dequantize(each).squeeze() for each in (tensor, theirs.tensors[name]))
        np.testing.assert_allclose(found, expected, rtol=0.01, err_msg=name)


@pytest.mark.peer
@pytest.mark.real
def test_a_matrix_brings_smollm2_closer_to_f16_on_other_text(tmp_path):
    f16, seen, unseen = smollm2("F16"), TEXT[: len(TEXT) // 2], TEXT[len(TEXT) // 2 :]
    results = []
    for matrix in (None, measure_importance(f16, seen, n_ctx=256)):
        quantize_model(f16, tmp_path / "q.gguf", "Q4_K_M", imatrix=matrix)
        results.append(np.mean(measure_perplexity(tmp_path / "q.gguf", unseen, against=f16, n_ctx=256).kl))
    print("KL without and with a matrix:", results)
    assert results[1] < 0.9 * results[0]
