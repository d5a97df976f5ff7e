import struct

import numpy as np
import pytest

from refllm.errors import InvalidInputError, ModelFileError
from refllm.files import open_model, write_gguf
from refllm.files.imatrix import ImportanceMatrix, read_imatrix, write_imatrix
from refllm.quant import dequantize, quantize, random_tensor
from refllm.tools.quantize import quantize_model
from tests.outside import run_peer
from tests.quant.ggml import ggml_quantize
from tests.tiny_models import tiny_model

NAME = "blk.0.ffn_up.weight"


def sample(name=NAME, width=256, experts=1):
    matrix, rng = (
        ImportanceMatrix(datasets=["/home/someone/wiki.txt"], chunk_count=3, chunk_size=7),
        np.random.default_rng(0),
    )
    for expert in range(experts):
        matrix.add(name, rng.standard_normal((2, width)), expert, experts)
    return matrix


def legacy_bytes(values, calls, trailer=True):
    entry = struct.pack("<ii", 1, len(NAME)) + NAME.encode() + struct.pack("<ii", calls, len(values))
    return entry + np.asarray(values, "<f4").tobytes() + (struct.pack("<ii", 9, 4) + b"wiki") * trailer


def test_importance_is_the_mean_square_and_survives_a_file(tmp_path):
    matrix = ImportanceMatrix(datasets=["a.txt"], chunk_count=2, chunk_size=512)
    matrix.add(NAME, np.array([[1, 2], [3, 0]]), expert=1, experts=2)
    matrix.add(NAME, np.array([[-(2**0.5), 2**0.5]]), expert=1, experts=2)
    write_imatrix(tmp_path / "i.gguf", matrix)
    again = read_imatrix(tmp_path / "i.gguf")
    assert again.importance(NAME).tolist() == [[1, 1], [4, 2]]
    assert (again.datasets, again.chunk_count, again.chunk_size) == (["a.txt"], 2, 512)


@pytest.mark.parametrize("trailer", [True, False])
def test_the_legacy_form_is_read(tmp_path, trailer):
    (tmp_path / "i.dat").write_bytes(legacy_bytes([8, 2], calls=4, trailer=trailer))
    matrix = read_imatrix(tmp_path / "i.dat")
    assert matrix.importance(NAME).tolist() == [[2, 0.5]]
    assert (matrix.datasets, matrix.chunk_count) == ((["wiki"], 9) if trailer else ([], 0))


def test_a_legacy_matrix_may_be_larger_than_a_header(tmp_path, monkeypatch):
    monkeypatch.setattr("refllm.files.mapped.MAX_HEADER_BYTES", 100)
    (tmp_path / "i.dat").write_bytes(legacy_bytes(range(1000), calls=1))
    assert read_imatrix(tmp_path / "i.dat").importance(NAME).tolist() == [list(range(1000))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Some text to measure on.", "not an importance matrix"),
        (legacy_bytes([1, 2], 1, trailer=False)[:-1], "incomplete"),
        (legacy_bytes([1, np.nan], 1), "NaN"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0) + bytes(8), "no entries"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "i.dat").write_bytes(content)
    with pytest.raises(ModelFileError, match=message):
        read_imatrix(tmp_path / "i.dat")


def test_each_expert_is_encoded_with_its_own_importance(tmp_path):
    name, shape = "blk.0.ffn_up_exps.weight", (3, 1500, 256)  # the second run starts inside an expert
    tensor, matrix = random_tensor("F32", shape, np.random.default_rng(0)), sample(name, experts=3)
    write_gguf(tmp_path / "m.gguf", {"general.architecture": "llama"}, {name: tensor})
    write_imatrix(tmp_path / "i.gguf", matrix)
    quantize_model(tmp_path / "m.gguf", tmp_path / "q.gguf", "Q4_0", imatrix=tmp_path / "i.gguf")
    result = open_model(tmp_path / "q.gguf")
    expected = quantize(dequantize(tensor), "Q4_0", matrix.importance(name)[:, None])
    assert np.array_equal(result.tensors[name].data, expected.data)
    assert [result.metadata[f"quantize.imatrix.{key}"] for key in ("file", "dataset")] == [
        "i.gguf",
        "wiki.txt",
    ]


@pytest.mark.parametrize(
    ("recipe", "matrix", "message"),
    [
        ("Q4_0", sample(width=128), f"128 values for {NAME}"),
        ("Q4_0", sample("encoder.weight"), "none of this model's"),
        ("Q2_K_S", None, "needs an importance matrix"),
        ("Q2_K_S", sample(), "covers blk.0.attn_k"),
    ],
)
def test_a_wrong_or_missing_matrix_is_refused(tmp_path, recipe, matrix, message):
    with pytest.raises(InvalidInputError, match=message):
        quantize_model(tiny_model(tmp_path / "m.gguf"), tmp_path / "q.gguf", recipe, imatrix=matrix)


@pytest.mark.parametrize(("recipe", "message"), [("Q8_0", "has no effect"), ("Q4_0", "lacks 13 tensors")])
def test_a_matrix_that_does_little_is_reported(tmp_path, caplog, recipe, message):
    quantize_model(tiny_model(tmp_path / "m.gguf"), None, recipe, imatrix=sample(), dry_run=True)
    assert message in caplog.text


@pytest.mark.peer
@pytest.mark.parametrize("legacy", [False, True])
def test_llama_quantize_reads_the_same_importance(tmp_path, legacy):
    source, path, matrix = tiny_model(tmp_path / "m.gguf"), tmp_path / "imatrix", sample()
    write_imatrix(path, matrix)
    if legacy:
        path.write_bytes(legacy_bytes(matrix.sums[NAME][0], calls=2))
    run_peer("llama-quantize", "--imatrix", path, source, tmp_path / "q.gguf", "Q4_0")
    weights = dequantize(open_model(source).tensors[NAME])
    expected = ggml_quantize(weights, "Q4_0", read_imatrix(path).importance(NAME))
    assert np.array_equal(open_model(tmp_path / "q.gguf").tensors[NAME].data, expected.data)
