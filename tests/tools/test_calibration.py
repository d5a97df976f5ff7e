import gc
import weakref

import numpy as np
import pytest

from refllm.cli.main import main
from refllm.files import open_model
from refllm.quant import dequantize, get_format, quantize
from refllm.text import Tokenizer
from refllm.tools.calibration import sensitivity
from refllm.tools.calibration.budget import Option, spend
from refllm.tools.calibration.hessians import Hessian, hessians_by_layer
from refllm.tools.calibration.text import calibration_text
from refllm.tools.imatrix import measure_importance
from refllm.tools.perplexity import measure_perplexity
from refllm.tools.quantize import Calibration, quantize_model
from refllm.tools.tiny_vocabulary import vocabulary_for
from tests.logits import PROSE
from tests.tiny_models import tiny_model

TEXT = PROSE.read_text("utf-8")
SEEN, UNSEEN = TEXT[:3600], TEXT[3600:]
slow = pytest.mark.slow


@pytest.fixture
def source(tmp_path):
    return tiny_model(tmp_path / "source.gguf", "F16")


def command(*arguments):
    return main(["quantize", *map(str, arguments)])


def mean_kl(path, source):
    return np.mean(measure_perplexity(path, UNSEEN, against=source, n_ctx=128, chunks=4).kl)


@pytest.mark.parametrize(
    "like",
    [
        "llama",
        *(pytest.param(name, marks=slow) for name in ("qwen3moe", "qwen35", "deepseek2", "gemma4-ple")),
    ],
)
def test_layer_by_layer_sees_the_inputs_that_the_whole_model_does(tmp_path, like):
    file = open_model(tiny_model(tmp_path / "m.gguf", like=like))
    expected = measure_importance(file, TEXT, n_ctx=64, chunks=5, process_output=True)
    chunks = calibration_text(file, Calibration(text=TEXT))
    tokenizer = Tokenizer(file)
    start = [tokenizer.bos] * tokenizer.add_bos
    sequences = [start + chunks[0][at + len(start) : at + 64] for at in range(0, 320, 64)]
    found = {}
    for layer in hessians_by_layer(file, sequences, 1):
        for name, experts in layer.items():
            found[name] = {expert: hessian.feedback().importance for expert, hessian in experts.items()}
    assert {name for name in expected.sums if name.startswith("blk.")} <= found.keys()
    for name, experts in found.items():
        wanted = expected.importance(name).reshape(-1, file.tensors[name].shape[-1])
        assert list(np.flatnonzero(np.resize(expected.counts[name], len(wanted)))) == sorted(experts)
        for expert, importance in experts.items():
            assert importance == pytest.approx(wanted[expert], rel=1e-3, abs=1e-9)


@pytest.mark.parametrize("like", ["llama", pytest.param("qwen3moe", marks=slow)])
def test_a_calibrated_file_has_the_imatrix_files_formats_and_less_kl(tmp_path, like):
    source = tiny_model(tmp_path / "m.gguf", "F16", like=like)
    plain, calibrated = tmp_path / "plain.gguf", tmp_path / "calibrated.gguf"
    imatrix = measure_importance(source, SEEN, process_output=True)
    reports = [
        quantize_model(source, plain, "Q3_K_S", imatrix=imatrix, threads=1),
        quantize_model(source, calibrated, "Q3_K_S", calibration=Calibration(text=SEEN), threads=1),
    ]
    assert set(reports[0].tensors) == set(reports[1].tensors)
    assert mean_kl(calibrated, source) < 0.9 * mean_kl(plain, source)


def test_the_command_needs_no_text_repeats_exactly_and_leaves_nothing_behind(source, capsys):
    outputs = [source.with_name(name) for name in ("one.gguf", "two.gguf")]
    for output in outputs:
        assert command("--calibrate", "--calibration-tokens", 512, source, output, "Q2_K_S", 1) == 0
    assert outputs[0].read_bytes() == outputs[1].read_bytes()
    assert sorted(source.parent.iterdir()) == sorted([source, *outputs])
    assert "sampling text: 100%" in capsys.readouterr().err


def test_sampled_text_has_plain_openings_and_chats(source):
    sequences = calibration_text(source, Calibration(n_tokens=1024), threads=1)
    assert 1024 <= sum(map(len, sequences)) < 1024 + 256
    texts = [Tokenizer(open_model(source)).decode(tokens) for tokens in sequences]
    assert b"The history of" in texts[0]
    assert b"Explain something surprising" in texts[2]


def test_chats_leave_messages_unfinished_and_go_on_past_the_end_of_a_turn(source):
    file = open_model(source)
    tokenizer = Tokenizer(file)
    sequences = calibration_text(source, Calibration(n_tokens=4096), threads=1)
    assert {len(tokens) for tokens in sequences} == {256}
    unfinished = tokenizer.decode(sequences[5])
    assert b"You are a" in unfinished
    assert b"Explain something surprising" not in unfinished


def test_chats_that_leave_no_room_for_a_reply_are_left_out(tmp_path):
    template = "{% for m in messages %}" + "Be kind. " * 300 + "{{ m.content }}{% endfor %}"
    metadata = vocabulary_for("llama") | {"tokenizer.chat_template": template}
    wordy = tiny_model(tmp_path / "wordy.gguf", metadata=metadata)
    sequences = calibration_text(wordy, Calibration(n_tokens=512), threads=1)
    assert len(sequences) == 8
    assert not any(b"Be kind" in Tokenizer(open_model(wordy)).decode(tokens) for tokens in sequences)


def test_a_massive_token_is_a_sink_in_the_layers_that_it_passes_through(source):
    file = open_model(source)
    table = dequantize(file.tensors["token_embd.weight"])
    table[7] *= 1000
    file.tensors["token_embd.weight"] = quantize(table, "F32", name="token_embd.weight")
    for layer in hessians_by_layer(file, [[5, 7, *range(10, 40)], list(range(10, 42))], 1):
        assert {experts[0].n_tokens for experts in layer.values()} == {63}


def test_a_sink_does_not_hide_the_other_tokens():
    rng = np.random.default_rng(0)
    inputs = (rng.standard_normal((4096, 16)) @ rng.standard_normal((16, 256))).astype(np.float32)
    weights = rng.normal(0, 0.1, (32, 256))
    inputs[0, :3] = 1e5
    errors = []
    for is_sink in (None, np.arange(4096) == 0):
        hessian = Hessian(256)
        hessian.add(inputs, is_sink)
        error = dequantize(hessian.feedback().quantize(weights, "Q3_K")) - weights
        errors.append(np.square(inputs[1:] @ error.T).mean())
    assert errors[1] < 0.5 * errors[0]


def test_only_one_layers_hessians_are_in_memory(source):
    gc.disable()  # large arrays do not prompt a collection
    try:
        earlier = []
        for layer in hessians_by_layer(open_model(source), [list(range(16))], 1):
            assert all(hessian() is None for hessian in earlier)
            earlier += [weakref.ref(experts[0]) for experts in layer.values()]
    finally:
        gc.enable()
    assert earlier


def test_a_text_shorter_than_wanted_is_pointed_out(source, caplog):
    assert len(calibration_text(source, Calibration(text=SEEN, n_tokens=1024))) == 2
    assert not caplog.text
    assert len(calibration_text(source, Calibration(text=SEEN[:1000]))) == 1
    assert "only 512 tokens of the 8192 wanted" in caplog.text


def test_bytes_go_where_they_save_most():
    small, middle, large = map(get_format, ("Q2_K", "Q4_K", "Q8_0"))
    options = {
        "touchy": [Option(10, 100, small), Option(20, 10, middle), Option(40, 0, large)],
        "dull": [Option(10, 3, small), Option(20, 1, middle), Option(40, 0, large)],
    }
    assert spend(29, options) == {"touchy": small, "dull": small}
    assert spend(30, options) == {"touchy": middle, "dull": small}
    assert spend(40, options) == {"touchy": middle, "dull": middle}
    assert spend(50, options) == {"touchy": large, "dull": small}


@slow
@pytest.mark.parametrize("like", ["llama", "gemma4-ple"])
def test_trials_from_the_damaged_layer_on_equal_trials_of_the_whole_model(tmp_path, monkeypatch, like):
    file = open_model(tiny_model(tmp_path / "m.gguf", "Q4_0", like=like))
    names = [name for name in file.tensors if name.endswith(("ffn_down.weight", "token_embd.weight"))]
    sequences = [tokens[:64] for tokens in calibration_text(file, Calibration(text=SEEN, n_tokens=512))]

    def measured():
        return {name: value for name, value, _ in sensitivity.sensitivities(names, file, sequences, 1)}

    found = measured()
    assert sorted(found) == sorted(names)
    assert min(found.values()) > 0
    monkeypatch.setattr(sensitivity, "layers_run_alone", lambda file, n_layers: False)
    assert found == pytest.approx(measured(), rel=1e-4)


@slow
def test_a_target_size_is_met_and_beats_the_recipe_of_that_size(source, capsys):
    text, recipe, chosen = (source.with_name(name) for name in ("text.txt", "recipe.gguf", "chosen.gguf"))
    text.write_text(SEEN, "utf-8")
    assert command("--calibration-file", text, source, recipe, "Q3_K_S", 1) == 0
    size = recipe.stat().st_size
    assert command("--calibration-file", text, "--target-size", f"{size / 1000}kB", source, chosen, 1) == 0
    assert 0.98 * size < chosen.stat().st_size <= size
    listed = {line.split()[0]: line.split()[-1] for line in capsys.readouterr().out.splitlines()}
    assert {name: t.format.name for name, t in open_model(chosen).tensors.items()}.items() <= listed.items()
    assert mean_kl(chosen, source) < mean_kl(recipe, source)


@slow
def test_target_bits_respect_row_lengths_and_overrides(tmp_path):
    source = tiny_model(
        tmp_path / "m.gguf", "F16", width=96, n_heads=3, n_kv_heads=1, head_dim=32, optional=()
    )
    options = {"calibration": Calibration(text=SEEN), "tensor_types": {"attn_v": "F16"}, "threads": 1}
    report = quantize_model(source, None, None, target_bpw=5.5, dry_run=True, **options)
    assert 5.3 < report.bits_per_weight <= 5.5
    assert all(choice.shape[-1] % choice.format.block_size == 0 for choice in report.tensors)
    assert {choice.format.name for choice in report.tensors if "attn_v.weight" in choice.name} == {"F16"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--calibrate IN OUT Q8_0", "would change nothing"),
        ("--calibrate --imatrix IN IN OUT Q4_0", "leave out --imatrix"),
        ("--calibration-tokens 999 IN OUT Q4_0", "needs --calibrate"),
        ("--calibrate --calibration-tokens 5 IN OUT Q4_0", "calibration tokens"),
        ("--calibration-file SHORT IN OUT Q4_0", "one chunk needs 512; give more text\n"),
        ("--calibration-file SHORT IN SHORT Q4_0", "also an input"),
        ("--calibration-file= IN OUT Q4_0", "cannot read"),
        ("--target-bpw 4 --pure IN OUT", "leave out --pure"),
        ("--target-bpw 1 IN OUT", "target is too small"),
        ("--target-bpw nan IN OUT", "bits per weight"),
        ("--target-size 1kB IN OUT", "target is too small"),
        ("--target-size 1GB IN OUT Q4_0", "give one of"),
        ("--target-size 1GB --target-bpw 4 IN OUT", "give one of"),
        ("--target-size 1GB IN", "name an output"),
    ],
)
def test_bad_requests_are_refused_and_write_nothing(source, capsys, arguments, message):
    short = source.with_name("short.txt")
    short.write_text("Too short.")
    names = {"IN": source, "OUT": source.with_name("out.gguf"), "SHORT": short}
    assert command(*(names.get(word, word) for word in arguments.split())) == 1
    assert message in capsys.readouterr().err
    assert sorted(source.parent.iterdir()) == sorted([source, short])
