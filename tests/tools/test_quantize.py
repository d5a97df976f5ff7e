import signal
import threading
import tracemalloc

import numpy as np
import pytest

from refllm.cli.main import main
from refllm.files import LazyTensor, ModelFile, open_model, write_gguf
from refllm.files.imatrix import ImportanceMatrix
from refllm.quant import dequantize, get_format, quantize, random_tensor
from refllm.tools.quantize import quantize_model
from refllm.tools.recipes import recipe_names
from tests.logits import kl, our_logits, peer_logits, prose_tokens
from tests.outside import needs_signals, run_python
from tests.real_models import smollm2, smollm2_from_peer
from tests.tiny_models import tiny_model

UP = "blk.1.ffn_up.weight"


@pytest.fixture
def source(tmp_path):
    return tiny_model(tmp_path / "the source.gguf", "F16")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.gguf"


def command(*arguments):
    return main(["quantize", *map(str, arguments)])


def formats(path):
    return {name: tensor.format.name for name, tensor in open_model(path).tensors.items()}


def test_every_tensor_is_its_source_in_the_chosen_format_and_metadata_is_kept(source, output):
    calls = []
    report = quantize_model(source, output, "q4_k_m", threads=3, progress=lambda *call: calls.append(call))
    before, after = open_model(source), open_model(output)
    assert set(formats(output).values()) == {"Q4_K", "Q6_K", "F32"}
    for name, tensor in before.tensors.items():
        assert np.array_equal(
            after.tensors[name].data, quantize(dequantize(tensor), after.tensors[name].format).data
        )
    for key, value in before.metadata.items():
        assert np.array_equal(after.metadata[key], value)
        assert after.metadata_types[key] == before.metadata_types[key]
    assert (after.metadata["general.file_type"], after.metadata["general.quantization_version"]) == (15, 2)
    assert report.nbytes == sum(len(tensor.data) for tensor in after.tensors.values())
    assert calls == sorted(calls)
    assert calls[-1] == (report.weights, report.weights)


def test_width_576_falls_back_and_the_summary_gives_the_real_bits(tmp_path, output, capsys):
    source = tiny_model(
        tmp_path / "m.gguf", "F16", width=576, n_heads=9, n_kv_heads=3, head_dim=64, optional=()
    )
    assert command(source, output, "Q4_K_M", 2) == 0
    types, tensors = formats(output), open_model(output).tensors.values()
    names = "token_embd", "blk.0.attn_v", "blk.1.attn_v", "blk.0.ffn_down", "blk.1.ffn_down"
    assert [types[f"{name}.weight"] for name in names] == ["Q8_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K"]
    bits = 8 * sum(len(tensor.data) for tensor in tensors) / sum(np.prod(tensor.shape) for tensor in tensors)
    printed = capsys.readouterr()
    assert f"{bits:.2f} bits per weight" in printed.out
    assert "11 of 20 tensors fell back from Q4_K to Q5_0: rows of 576" in printed.out
    assert "100%" in printed.err


def test_the_flags_choose_formats(source, output):
    flags = ["--pure", "--output-tensor-type", "f16", "--token-embedding-type", "q8_0"]
    flags += ["--tensor-type", r"1\.ffn_up=q5_1", "--tensor-type", "FFN_UP=q4_1"]
    assert command(*flags, source, output, "Q4_K_M") == 0
    expected = {
        "output.weight": "F16",
        "token_embd.weight": "Q8_0",
        UP: "Q5_1",
        "blk.0.ffn_up.weight": "Q4_1",
    }
    assert (expected | {"blk.1.ffn_down.weight": "Q4_K"}).items() <= formats(output).items()


def test_overrides_are_written_into_the_file(source, output):
    assert command("--override-kv", "llama.context_length=int:99", source, output, "Q8_0") == 0
    assert open_model(output).metadata["llama.context_length"] == 99


@pytest.mark.parametrize(
    "arguments",
    ["--dry-run IN OUT Q5_K_S", "--dry-run IN Q5_K_S", "--dry-run IN Q5_K_S 2", "IN OUT --dry-run 16 1"],
)
def test_a_dry_run_lists_the_formats_and_writes_nothing(source, output, capsys, arguments):
    assert command(*({"IN": source, "OUT": output}.get(word, word) for word in arguments.split())) == 0
    assert [UP, "(512,", "256)", "F16", "->", "Q5_K"] in map(str.split, capsys.readouterr().out.splitlines())
    assert list(source.parent.iterdir()) == [source]


def test_a_flag_with_no_value_does_not_take_the_input_for_one(source, output, capsys):
    with pytest.raises(SystemExit):
        command(source, output, "Q4_0", 2, "--imatrix")
    assert "--imatrix: expected one argument" in capsys.readouterr().err


def test_requantizing_must_be_asked_for_but_copying_need_not(tmp_path, output, capsys):
    source = tiny_model(tmp_path / "m.gguf", "IQ2_S")
    assert command(source, output, "Q8_0") == 1
    assert "--allow-requantize" in capsys.readouterr().err
    assert command(source, output, "COPY") == 0
    assert np.array_equal(open_model(output).tensors[UP].data, open_model(source).tensors[UP].data)
    assert command("--allow-requantize", source, output, "F32") == 0
    assert np.array_equal(*(dequantize(open_model(path).tensors[UP]) for path in (source, output)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["IN", "OUT", "Q4_X"], "no type 'Q4_X'"),
        (["IN", "OUT", "IQ2_XS"], "IQ2_XS needs an importance matrix"),
        (["IN", "OUT", "Q4_0", "--tensor-type", "attn_v"], "REGEX=FORMAT"),
        (["IN", "OUT", "Q4_0", "--tensor-type", "(=q8_0"], "not a regular expression"),
        (["IN", "OUT", "Q4_0", "--imatrix", "IN"], "importance matrix"),
        (["IN", "OUT", "Q4_0", "-2"], "threads"),
        (["IN", "OUT", "Q4_0", "99999"], "threads"),
        (["IN", "Q4_K_M", "2"], "name the input, the output and the type"),
        (["IN", "IN", "Q4_0"], "also an input"),
        (["OUT", "IN", "Q4_0"], "does not exist"),
        (["IN", "Q4_0"], "name the input, the output and the type"),
    ],
)
def test_bad_arguments_get_one_error_and_change_nothing(source, output, capsys, arguments, message):
    before = source.read_bytes()
    assert command(*({"IN": source, "OUT": output}.get(word, word) for word in arguments)) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert (list(source.parent.iterdir()), source.read_bytes()) == ([source], before)


@pytest.mark.parametrize("name", [UP, "blk.1.ffn_norm.weight"])
def test_a_nan_is_refused_with_its_tensors_name(source, output, capsys, name):
    entry = open_model(source).directory[name]
    with source.open("r+b") as file:
        file.seek(entry.offset + 64)
        file.write(b"\xff" * 4)
    assert command(source, output, "Q4_0") == 1
    assert f"{name} holds NaN" in capsys.readouterr().err
    assert list(source.parent.iterdir()) == [source]
    assert not [thread for thread in threading.enumerate() if "quantize" in thread.name]


@pytest.mark.parametrize(
    "mishap", ["SIGINT", *(pytest.param(name, marks=needs_signals) for name in ("full disk", "SIGKILL"))]
)
def test_a_mishap_while_writing_leaves_the_old_output_and_the_input(source, output, mishap):
    if mishap == "full disk":  # a write past this limit fails as it would with no space left
        setup, status = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))", 1
    else:
        stop = f"lambda done, total: done > total / 2 and signal.raise_signal(signal.{mishap})"
        setup = f"quantize.tool_progress = lambda: contextlib.nullcontext({stop})"
        status = 130 if mishap == "SIGINT" else -signal.SIGKILL
    code = (
        "import contextlib, signal, sys; from refllm.cli import main, quantize;"
        f"signal.signal(signal.SIGINT, signal.default_int_handler); {setup}; sys.exit(main.main())"
    )
    before = source.read_bytes()
    output.write_bytes(b"an older file")
    result = run_python("-c", code, "quantize", source, output, "Q8_0")
    assert (result.returncode, "Traceback" in result.stderr) == (status, False)
    assert (output.read_bytes(), source.read_bytes()) == (b"an older file", before)
    assert len(list(output.parent.glob("*.partial"))) == (mishap == "SIGKILL")


def test_memory_holds_less_than_one_large_tensor(tmp_path, output):
    tensor = random_tensor("BF16", (2**14, 2048), np.random.default_rng(0), name=UP)
    write_gguf(tmp_path / "m.gguf", {"general.architecture": "llama"}, [tensor])
    tracemalloc.start()
    try:
        report = quantize_model(tmp_path / "m.gguf", output, "Q8_0", threads=2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.7 * report.nbytes


def test_a_tensor_that_arrives_in_parts_is_quantized_like_a_whole_one(tmp_path, output):
    whole = random_tensor("F32", (10, 256), np.random.default_rng(0))
    parts = [whole.take_rows(slice(0, 3)), whole.take_rows(slice(3, 10))]
    lazy = LazyTensor(UP, get_format("F32"), whole.shape, lambda: parts)
    model = ModelFile(
        (tmp_path / "nowhere",), "memory", {"general.architecture": "llama"}, tensors={UP: lazy}
    )
    quantize_model(model, output, "Q5_0")
    assert np.array_equal(open_model(output).tensors[UP].data, quantize(dequantize(whole), "Q5_0").data)


@pytest.mark.peer
@pytest.mark.parametrize("width", [256, 576])
@pytest.mark.parametrize("recipe", [name for name in recipe_names() if name not in ("Q2_0_G128", "PQ2_0")])
def test_llama_cpp_loads_the_file_and_sees_the_same_model(tmp_path, output, recipe, width):
    source, tokens = tiny_model(tmp_path / "m.gguf", "F16", width=width), list(range(32))
    matrix = ImportanceMatrix()
    for name, tensor in open_model(source).tensors.items():
        matrix.add(name, np.ones((1, tensor.shape[-1])))
    needs_matrix = recipe.startswith(("Q2_K_S", "IQ1", "IQ2", "IQ3_X"))
    quantize_model(source, output, recipe, imatrix=matrix if needs_matrix else None)
    ours = our_logits(output, tokens, "reference")
    assert (peer_logits(output, tokens) - ours).std() < 0.05 * ours.std()  # llama.cpp rounds activations


@pytest.mark.peer
@pytest.mark.real
@pytest.mark.parametrize("recipe", ["Q4_K_M", "Q5_K_M", "IQ4_XS"])
def test_smollm2_stays_as_close_to_f16_as_llama_quantizes_does(output, recipe):
    f16, peers = smollm2("F16"), smollm2_from_peer(recipe)
    quantize_model(f16, output, recipe)
    assert formats(output) == formats(peers)
    tokens = prose_tokens(f16)
    truth = peer_logits(f16, tokens)
    ours, theirs = (kl(truth, peer_logits(path, tokens)).mean() for path in (output, peers))
    print(f"{recipe}: KL {ours:.4f}, llama-quantize's {theirs:.4f}")
    assert ours <= 1.1 * theirs


@pytest.mark.parametrize("name", ["Q2_0", "Q2_0_G128", "PQ2_0"])
def test_each_ternary_layout_is_read_back_as_itself(source, output, name):
    quantize_model(source, output, name)
    assert [formats(output)[tensor] for tensor in (UP, "token_embd.weight")] == [name, "Q4_K"]
