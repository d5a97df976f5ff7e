import mmap
import struct
import tracemalloc

import gguf
import numpy as np
import psutil
import pytest

from refllm import Llama
from refllm.api import GenerationOptions, LoadOptions, TextModel
from refllm.errors import InvalidInputError, ModelFileError, UnsupportedError
from refllm.files import LazyTensor, ValueType, open_model, write_gguf
from refllm.quant import PackedTensor, dequantize, get_format, quantize
from tests.files.raw_files import count_refusals, mutations, raw_gguf, raw_string
from tests.outside import peer_path, run_refllm
from tests.tiny_models import tiny_model

WEIGHTS = np.random.default_rng(0).normal(size=(2, 8, 256)).astype(np.float32)
METADATA = {
    "general.architecture": "llama",
    "count": 7,
    "negative": -7,
    "wide": 2**40,
    "ratio": 0.5,
    "flag": True,
    "small": np.uint8(3),
    "double": np.float64(0.1),
    "words": ["", "é", "two words"],
    "numbers": np.arange(3, dtype=np.int16),
    "flags": [True, False],
    "sections": [11, 11, 10, 0],
}
F32_ROW = ("w", (8,), 0, 0)


def tensors():
    return {"norm": quantize(WEIGHTS[0, 0, :5], "F32"), "experts": quantize(WEIGHTS, "Q8_0")}


def u32(number):
    return struct.pack("<I", number)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "a model.gguf"
    write_gguf(path, METADATA, tensors())
    return path


def test_the_gguf_package_reads_what_we_write(path):
    reader = gguf.GGUFReader(path)
    assert [" ".join(kind.name for kind in reader.fields[key].types) for key in METADATA] == [
        *("STRING", "UINT32", "INT32", "UINT64", "FLOAT32", "BOOL", "UINT8", "FLOAT64"),
        *("ARRAY STRING", "ARRAY INT16", "ARRAY BOOL", "ARRAY INT32"),
    ]
    for key, value in METADATA.items():
        assert reader.fields[key].contents() == np.asarray(value).tolist()
    assert reader.tensors[1].shape.tolist() == [256, 8, 2]
    assert [t.data.tobytes() for t in reader.tensors] == [t.data.tobytes() for t in tensors().values()]


def test_we_read_what_the_gguf_package_writes_and_rewrite_the_same_bytes(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "llama")
    writer.add_custom_alignment(64)
    writer.add_int8("tiny", -3)
    writer.add_uint64("size", 5)
    writer.add_array("scores", [0.5, -1.0])
    writer.add_array("tokens", [b"\xff\xfe", b"ok"])
    writer.add_tensor("z", WEIGHTS[0, :3, :5].astype(np.float16))
    writer.add_tensor("a", WEIGHTS)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    model = open_model(tmp_path / "theirs.gguf")
    assert (model.metadata["tiny"], model.metadata["scores"].tolist()) == (-3, [0.5, -1.0])
    assert list(model.tensors) == ["z", "a"]
    np.testing.assert_array_equal(dequantize(model.tensors["a"]), WEIGHTS)
    write_gguf(tmp_path / "ours.gguf", model.metadata, model.tensors, model.metadata_types)
    assert (tmp_path / "ours.gguf").read_bytes() == (tmp_path / "theirs.gguf").read_bytes()


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_version_opens(tmp_path, version):
    size = "I" if version == 1 else "Q"
    words = u32(8) + struct.pack(f"<{size}", 2) + raw_string("a", size) + raw_string("bc", size)
    data = raw_gguf([("words", 9, words)], [("w", (4, 2), 0, 0)], WEIGHTS[0, 0, :8].tobytes(), version)
    (tmp_path / "m").write_bytes(data)
    model = open_model(tmp_path / "m")
    assert (model.container, model.metadata) == (f"GGUF v{version}", {"words": ["a", "bc"]})
    np.testing.assert_array_equal(dequantize(model.tensors["w"]), WEIGHTS[0, 0, :8].reshape(2, 4))


def test_the_typed_getter_names_a_missing_or_mistyped_key(path):
    model = open_model(path)
    assert (model.get("count", int), model.get("count", float), model.get("absent", int, None)) == (
        7,
        7,
        None,
    )
    assert model.get("sections", np.ndarray).tolist() == [11, 11, 10, 0]
    with pytest.raises(ModelFileError, match="lacks the key absent"):
        model.get("absent", str)
    for key, kind in [("flag", int), ("count", bool), ("ratio", int), ("numbers", list), ("words", str)]:
        with pytest.raises(ModelFileError, match=f"{key} should be"):
            model.get(key, kind, None)


def test_overrides_keep_a_keys_type(path):
    model = open_model(path, {"small": 200, "ratio": 2, "new": "text"})
    assert (model.metadata["small"], model.metadata["new"]) == (200, "text")
    assert repr(model.metadata["ratio"]) == "2.0"
    assert model.metadata_types["small"] == (ValueType.UINT8,)
    for key, value in [
        ("small", 256),
        ("count", -1),
        ("count", 1.5),
        ("flag", 1),
        ("ratio", 1e39),
        ("words", "a"),
    ]:
        with pytest.raises(InvalidInputError, match=f"cannot override {key}"):
            open_model(path, {key: value})


def test_an_unknown_tensor_type_is_refused_but_can_be_listed(tmp_path):
    (tmp_path / "m").write_bytes(raw_gguf([], [("odd", (128, 2), 999, 0), ("w", (8,), 0, 64)], bytes(96)))
    with pytest.raises(UnsupportedError, match="odd has tensor type 999"):
        open_model(tmp_path / "m")
    model = open_model(tmp_path / "m", allow_unknown_types=True)
    entry = model.directory["odd"]
    assert (entry.type_name, entry.shape, entry.nbytes, list(model.tensors)) == (
        "type 999",
        (2, 128),
        64,
        ["w"],
    )


@pytest.mark.parametrize("name", ["Q2_0", "Q2_0_G128", "PQ2_0"])
@pytest.mark.parametrize("shapes", [[(16, 256)], [(1, 128), (16, 256), (1, 128)]])
def test_the_ternary_layouts_are_told_apart(tmp_path, name, shapes):
    written = {f"w{i}": quantize(np.resize(WEIGHTS, shape), name) for i, shape in enumerate(shapes)}
    write_gguf(tmp_path / "m", {}, written)
    for key, tensor in open_model(tmp_path / "m").tensors.items():
        assert (tensor.format.name, tensor.data.tobytes()) == (name, written[key].data.tobytes())


def test_one_file_cannot_mix_the_two_layouts_of_id_42(tmp_path):
    with pytest.raises(InvalidInputError, match="share type id 42"):
        write_gguf(tmp_path / "m", {}, {name: quantize(WEIGHTS, name) for name in ("Q2_0", "Q2_0_G128")})
    directory = [("a", (4096,), 42, 0), ("b", (4096,), 42, 1152), ("w", (8,), 0, 1152 + 1088)]
    (tmp_path / "m").write_bytes(raw_gguf([], directory, bytes(2400)))
    with pytest.raises(ModelFileError, match="size of b does not fit type 42"):
        open_model(tmp_path / "m")


def test_a_cut_ternary_file_is_not_mistaken_for_the_smaller_layout(tmp_path):
    write_gguf(tmp_path / "m", {}, {name: quantize(WEIGHTS, "Q2_0") for name in "ab"})
    (tmp_path / "cut").write_bytes((tmp_path / "m").read_bytes()[: 1088 - 1152])
    with pytest.raises(ModelFileError, match="incomplete"):
        open_model(tmp_path / "cut")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer.*git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page.*refllm download"),
        (b'{"error": "no"}', "is JSON"),
        (b'\x40\0\0\0\0\0\0\0{"a"', "safetensors file.*refllm convert"),
        (b"PK\x03\x04", "zip archive"),
        (b"", "is empty"),
        (b"GG", "not a GGUF"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (raw_gguf(version=4), "version 4"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**63, 0), "claims 9223372036854775808 tensors"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**63), "claims 9223372036854775808 keys"),
        (raw_gguf([("k", 9, u32(8) + struct.pack("<Q", 2**63))]), "claims 9223372036854775808 strings"),
        (raw_gguf([("k", 9, u32(4) + struct.pack("<Q", 2**63))]), "limit of 256 MiB"),
        (raw_gguf([("k", 9, u32(8) + struct.pack("<QQ", 1, 2**63))]), "limit of 256 MiB"),
        (raw_gguf([("k", 9, u32(8) + struct.pack("<Q", 10**6))]), "incomplete"),
        (raw_gguf([("k", 9, u32(9) + bytes(8))]), "array of arrays"),
        (raw_gguf([("k", 13, b"")]), "k has the unknown value type 13"),
        (raw_gguf([("k", 4, u32(1))] * 2), "key k twice"),
        (raw_gguf([("general.alignment", 4, u32(0))]), "general.alignment is 0"),
        (raw_gguf([("general.alignment", 4, u32(24))]), "general.alignment is 24"),
        (raw_gguf([], [("w", (1,) * 5, 0, 0)]), "5 dimensions for w"),
        (raw_gguf([], [("w", (2**63, 0), 0, 0)]), "impossible shape"),
        (raw_gguf([], [("w", (8,), 0, 4)], bytes(64)), "w starts at 4"),
        (raw_gguf([], [("w", (8,), 0, 2**63)], bytes(64)), "incomplete"),
        (raw_gguf([], [("w", (33,), 8, 0)], bytes(64)), "rows of 33.*Q8_0"),
        (raw_gguf([], [F32_ROW, ("w", (8,), 0, 32)], bytes(64)), "two tensors named w"),
        (raw_gguf([], [F32_ROW, ("x", (8,), 0, 0)], bytes(64)), "w needs 32 bytes.*next tensor"),
        (raw_gguf([], [("a\nb", (8,), 0, 0)], bytes(64)), "cannot be the name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_for_what_it_is_in_flat_memory(tmp_path, content, message):
    (tmp_path / "bad.gguf").write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises((ModelFileError, UnsupportedError), match=f"bad.gguf.*{message}"):
            open_model(tmp_path / "bad.gguf")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(ModelFileError, match="absent does not exist"):
        open_model(tmp_path / "absent")
    with pytest.raises(ModelFileError, match="is a folder"):
        open_model(tmp_path)


def test_a_cut_file_is_refused_with_both_sizes(path):
    whole = path.read_bytes()
    path.write_bytes(whole[:1000])
    with pytest.raises(ModelFileError, match=f"incomplete.*{len(whole)} bytes, found 1000"):
        open_model(path)


def test_the_command_line_gives_one_line_for_an_lfs_pointer(tmp_path):
    (tmp_path / "m.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    result = run_refllm("tokenize", "-m", tmp_path / "m.gguf", "-p", "hi")
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert "Git LFS pointer" in result.stderr


def test_an_unknown_architecture_is_named_with_those_that_run(tmp_path):
    write_gguf(tmp_path / "m", {"general.architecture": "foo"}, {"w": quantize(WEIGHTS, "F32")})
    with pytest.raises(UnsupportedError, match=r"'foo'.*llama"):
        Llama(str(tmp_path / "m"), verbose=False)


def test_a_long_training_context_costs_no_memory_until_it_is_used(tmp_path):
    """Its whole cache would take 16 GiB, and one for the default context 1 GiB."""
    path = tiny_model(
        tmp_path / "m", n_ctx=131072, n_layers=8, width=32, n_heads=16, n_kv_heads=16, head_dim=256
    )
    before = psutil.Process().memory_info().rss
    with TextModel(path, LoadOptions(backend="reference")) as model:
        list(model.generate("Hello", GenerationOptions(max_tokens=8)))
        assert psutil.Process().memory_info().rss - before < 200 << 20


def test_damaged_headers_give_only_clean_errors(tmp_path):
    small = {name: quantize(WEIGHTS[0, :2], name) for name in ("Q2_0", "F16", "Q4_0")}
    write_gguf(tmp_path / "m", METADATA | {"general.alignment": 32, "split.count": np.uint16(1)}, small)
    span = open_model(tmp_path / "m").directory["Q2_0"].offset
    assert 1000 < count_refusals(tmp_path, mutations((tmp_path / "m").read_bytes(), 2000, span)) < 2000


def test_released_pages_leave_memory_but_stay_readable(tmp_path):
    size = 32 << 20
    write_gguf(
        tmp_path / "m", {}, [PackedTensor(get_format("F32"), (size // 4,), np.ones(size, np.uint8), "w")]
    )
    tensor = open_model(tmp_path / "m").tensors["w"]
    assert tensor.data.min() == 1
    before = psutil.Process().memory_info().rss
    tensor.release(0, size + 1000)
    if psutil.LINUX and hasattr(mmap, "MADV_DONTNEED"):  # elsewhere the advice need not act at once
        assert before - psutil.Process().memory_info().rss > size * 0.8
    assert tensor.data.min() == 1


def test_lazy_tensors_are_written_whole_or_in_runs(tmp_path):
    whole, shape = quantize(WEIGHTS, "Q8_0"), WEIGHTS.shape
    lazy = [
        LazyTensor("whole", whole.format, shape, lambda: whole),
        LazyTensor("runs", whole.format, shape, lambda: (quantize(rows, "Q8_0") for rows in WEIGHTS)),
    ]
    write_gguf(tmp_path / "m", {}, lazy)
    assert [t.data.tobytes() for t in open_model(tmp_path / "m").tensors.values()] == [
        whole.data.tobytes()
    ] * 2


@pytest.mark.parametrize(
    ("metadata", "made", "message"),
    [
        ({}, quantize(WEIGHTS[0], "Q8_0"), "declared as 4352 bytes"),
        ({}, quantize(WEIGHTS, "F16"), "came as F16"),
        ({"k": None}, None, "k has a value that GGUF cannot store"),
        ({"k": 2**64}, None, "k has a value"),
        ({"k": ["a", 1]}, None, "k has a value"),
        ({"k": "\ud800"}, None, "k has a value"),
        ({"": 1}, None, "cannot be the name"),
        ({"general.alignment": 0}, None, "power of two"),
    ],
)
def test_the_writer_refuses_what_could_not_be_read_back(tmp_path, metadata, made, message):
    with pytest.raises(InvalidInputError, match=message):
        write_gguf(
            tmp_path / "m", metadata, [LazyTensor("w", get_format("Q8_0"), WEIGHTS.shape, lambda: made)]
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.peer
def test_a_128k_vocabulary_survives_a_rewrite(tmp_path):
    source = peer_path("source/models/ggml-vocab-llama-bpe.gguf")
    model = open_model(source)
    assert model.get("tokenizer.ggml.tokens", list)[128000] == "<|begin_of_text|>"
    write_gguf(tmp_path / "m", model.metadata, {}, model.metadata_types)
    assert (tmp_path / "m").read_bytes().rstrip(b"\0") == source.read_bytes().rstrip(b"\0")
