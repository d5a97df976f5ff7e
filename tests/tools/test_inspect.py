import json
import re
import struct

import numpy as np
import pytest

from refllm.cli.main import main
from refllm.errors import InvalidInputError
from refllm.files import open_model, write_gguf
from refllm.quant import FORMATS, dequantize, quantize, random_tensor
from refllm.tools.compare import compare_tensors
from refllm.tools.inspect import inspect_model
from tests.tiny_models import tiny_model

UP = "blk.0.ffn_up.weight"
HOSTILE = "<script>alert(1)</script>\x1b[2J\udcff"


@pytest.fixture
def model(tmp_path):
    return tiny_model(tmp_path / "m.gguf", "Q4_0")


@pytest.fixture
def inspect(capsys):
    def inspect(*arguments):
        assert main(["inspect", *map(str, arguments)]) == 0
        printed = capsys.readouterr().out
        return json.loads(printed, parse_constant=pytest.fail) if "--json" in arguments else printed

    return inspect


def cells(shown):
    return [re.findall(r"<t[dh][^>]*>([^<]*)<", row) for row in shown._repr_html_().split("<tr>")[1:]]


def test_json_has_the_sizes_and_says_where_each_tensor_lies(model, inspect):
    report, file = inspect(model, "--json", "-c", 1024, "-ctk", "F32"), open_model(model)
    nbytes = sum(len(tensor.data) for tensor in file.tensors.values())
    assert (report["architecture"], report["problem"], report["bytes"]) == ("llama", None, nbytes)
    assert report["formats"]["Q4_0"]["bits_per_weight"] == 4.5 < report["bits_per_weight"] < 4.55
    cache = 2 * 1024 * 2 * 32 * (4 + 2)  # layers, tokens, KV heads, head width, bytes of a key and a value
    assert report["memory"] == {
        "n_ctx": 1024,
        "weight_bytes": nbytes,
        "cache_bytes": cache,
        "is_estimate": False,
    }
    assert report["metadata"]["tokenizer.ggml.tokens"] == file.metadata["tokenizer.ggml.tokens"]
    (up,) = (tensor for tensor in report["tensors"] if tensor["name"] == UP)
    assert model.read_bytes()[up["offset"] :][: up["bytes"]] == file.tensors[UP].data.tobytes()


def test_a_tokenizer_that_we_lack_is_a_reason_not_to_run(model, inspect):
    report = inspect(model, "--json", "--override-kv", "tokenizer.ggml.pre=str:foo")
    assert "pre-tokenizer 'foo'" in report["problem"] and not report["memory"]["is_estimate"]


def test_recurrent_layers_cost_the_same_at_any_context(tmp_path):
    path = tiny_model(tmp_path / "m.gguf", like="qwen35")
    short, long = (inspect_model(path, n_ctx).memory.cache_bytes for n_ctx in (1000, 2000))
    assert long - short == 1000 * 2 * 64 * (2 + 2) < short  # only one layer keeps keys and values


def test_the_tables_list_keys_tensors_and_memory(model, inspect):
    lines = [" ".join(line.split()) for line in inspect("-m", model).splitlines()]
    assert {"llama.block_count uint32 2", f"{UP} [512, 256] Q4_0 73,728", "runs yes"} <= set(lines)
    assert lines[-1].endswith("cache 2.0 for 4096 tokens")


def test_an_unknown_architecture_is_described_and_its_cache_estimated(tmp_path, inspect):
    settings = {"context_length": 131072, "embedding_length": 64, "attention.head_count": 4}
    settings |= {"attention.head_count_kv": [2, 0, 1], "attention.value_length": 8, "odd": float("nan")}
    metadata = {"general.architecture": "foo"} | {f"foo.{key}": value for key, value in settings.items()}
    write_gguf(tmp_path / "foo.gguf", metadata, [quantize(np.ones(32), "F32", name="x")])
    report = inspect(tmp_path / "foo.gguf", "--json")
    assert re.search("'foo'.*llama", report["problem"])
    cache = 8192 * 3 * (16 + 8) * 2
    assert report["memory"] == {"n_ctx": 8192, "weight_bytes": 128, "cache_bytes": cache, "is_estimate": True}
    assert inspect(tmp_path / "foo.gguf", "--json", "-c", 0)["memory"]["n_ctx"] == 131072


def test_an_unknown_tensor_type_and_a_wrong_shape_are_the_reason_given(model, inspect):
    assert "calls for" in inspect(model, "--override-kv", "llama.feed_forward_length=int:64")
    entry = UP.encode() + struct.pack("<IQQ", 2, 256, 512)
    model.write_bytes(model.read_bytes().replace(entry + b"\2", entry + b"\x63"))
    report = inspect(model, "--json")
    assert f"{UP} has type 99" in report["problem"]
    assert report["formats"]["type 99"]["bits_per_weight"] == 4.5


@pytest.mark.parametrize("value", ["text", -1, 0, 2**63, True, 1.5, ["a"], np.array([], np.int32)])
@pytest.mark.parametrize(
    "key", ["general.architecture", "llama.context_length", "llama.attention.head_count"]
)
def test_no_odd_value_stops_an_inspection(model, key, value):
    file = open_model(model)
    file.set(key, value)
    report = inspect_model(file)
    assert report.problem
    assert (UP in str(report), UP in json.dumps(report.as_dict())) == (True, True)


def test_a_files_text_stays_text(tmp_path, inspect):
    write_gguf(tmp_path / "m.gguf", {"general.name": HOSTILE, "<b>": [HOSTILE]}, [])
    assert r"<script>alert(1)</script>\x1b[2J\udcff" in inspect(tmp_path / "m.gguf")
    assert inspect(tmp_path / "m.gguf", "--json")["metadata"]["general.name"] == HOSTILE
    for shown in (inspect_model(tmp_path / "m.gguf"), quantize(np.ones(32), "Q8_0", name=HOSTILE)):
        assert not re.search("<script|<b>|\x1b", shown._repr_html_())


def test_a_notebook_shows_a_blocks_fields_beside_its_weights():
    packed = quantize([[-4, 0.5] + [0] * 30], "Q4_0")
    assert cells(packed) == [
        ["row", "d", "qs", "weights"],
        ["0", "0.5", "80 89 88 88 88 88 88 88 ...", "-4 0.5 0 0 0 0 0 0 ..."],
    ]
    assert cells(packed.format)[1:] == [["d", "float16", "1", "0", "2"], ["qs", "uint8", "16", "2", "16"]]


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_can_be_shown(name):
    packed = random_tensor(name, (2, 3, 512), np.random.default_rng(0))
    assert float(cells(packed)[4][-1].split()[1]) == pytest.approx(dequantize(packed)[1, 0, 1], rel=1e-3)
    assert sum(int(row[-1]) for row in cells(packed.format)[1:]) == packed.format.block.itemsize
    assert len(cells(packed.take_rows(slice(0)))) == 1


def test_a_mistyped_tensor_name_gets_a_suggestion(model):
    with pytest.raises(InvalidInputError, match=f"did you mean {UP}"):
        open_model(model).tensor("blk.0.ffn_upp.weight")


def test_the_error_table_gives_each_tensors_error(tmp_path):
    truth = np.full((3000, 512), 4.0)  # more than one run
    edited = truth.copy()
    edited[-1, :15] -= 64
    base = {"a": truth, "zeros": np.zeros(8), "reshaped": np.ones(4), "dropped": np.ones(4)}
    model = {"a": edited, "zeros": np.zeros(8), "reshaped": np.ones(5)}
    for name, arrays, format in (("base.gguf", base, "F32"), ("m.gguf", model, "F16")):
        write_gguf(tmp_path / name, {}, [quantize(array, format, name=key) for key, array in arrays.items()])
    comparison = compare_tensors(tmp_path / "m.gguf", tmp_path / "base.gguf")
    assert cells(comparison)[1:] == [
        ["a", "[3000, 512]", "F16", "F32", "2.000e-01", "5.00%", "6.400e+01"],
        ["zeros", "[8]", "F16", "F32", "0.000e+00", "0.00%", "0.000e+00"],
    ]
    assert comparison.unmatched == ["dropped", "reshaped"]
