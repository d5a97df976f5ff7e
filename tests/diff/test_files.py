"""A file against its source."""

import json
from functools import cache

import pytest

from refllm.cli.main import main
from refllm.convert import convert_model
from refllm.errors import InvalidInputError
from refllm.files import open_model
from refllm.tools.diff import check_file, file_check
from refllm.tools.quantize import quantize_model
from tests.diff.file_faults import FILE_FAULTS, write_faulty
from tests.models.hf_models import stored_layout, write_checkpoint
from tests.tiny_models import ALL_SHAPES


@pytest.fixture(scope="module")
def quantized(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")

    @cache
    def make(like, kind):
        quantize_model(tiny(like), folder / f"{like}-{kind}.gguf", kind, threads=1)
        return folder / f"{like}-{kind}.gguf"

    return make


@pytest.mark.parametrize("fault", FILE_FAULTS, ids=lambda fault: fault.plant.__name__)
def test_a_planted_fault_is_named(fault, tiny, quantized, tmp_path):
    path = write_faulty(fault, quantized(fault.like, "Q8_0"), tmp_path / "bad.gguf")
    report = check_file(path, tiny(fault.like), threads=1)
    assert not report
    assert report.first_fault.part == fault.part
    assert fault.name in report.first_fault.name
    assert report.verdict.startswith("DIFFER: bad.gguf")
    assert fault.cause in report.verdict if fault.cause else report.first_fault.cause is None
    json.dumps(report.to_json(), allow_nan=False)


@pytest.mark.parametrize("like", ALL_SHAPES)
def test_every_architecture_agrees_with_what_it_was_quantized_from(like, tiny, quantized):
    report = check_file(quantized(like, "Q8_0"), tiny(like), threads=1)
    assert report, report
    assert "could have missed a change of" in report.verdict


@pytest.mark.parametrize(
    ("kind", "source"),
    [("F32", "F32"), ("F16", "F32"), ("F32", "BF16"), ("Q4_0", "Q8_0"), ("Q8_0", "Q4_1"), ("Q4_0", "Q4_1")]
    + [pytest.param(kind, "F32", marks=pytest.mark.slow) for kind in ("Q4_K_M", "Q2_K", "IQ4_XS", "MXFP4")],
)
def test_each_sides_rounding_is_allowed_for(kind, source, quantized):
    report = check_file(quantized("llama", kind), quantized("llama", source), threads=1)
    assert report, report


def test_defaults_and_a_reworded_template_are_no_fault(tiny):
    file = open_model(tiny())
    file.set("llama.rope.scaling.type", "none")
    file.set("general.name", "another name")
    file.set("tokenizer.chat_template", "{# a comment #}" + file.metadata["tokenizer.chat_template"])
    report = check_file(file, tiny(), threads=1)
    assert report, report
    assert "has no effect" in report.text(everything=True)


def test_the_pre_tokenizer_is_named_as_the_cause(tiny):
    def with_digits(pre):
        file = open_model(tiny(), {"tokenizer.ggml.pre": pre})
        file.metadata["tokenizer.ggml.tokens"][300] = "12"
        file.metadata["tokenizer.ggml.merges"][300 - 259 :] = ["1 2"]
        return file

    fault = check_file(with_digits("gpt-2"), with_digits("smollm"), threads=1).first_fault
    assert (fault.part, fault.cause) == ("tokenizer", "with tokenizer.ggml.pre = smollm")


def test_another_architecture_differs(tiny):
    assert check_file(tiny("qwen2"), tiny(), threads=1).first_fault.name == "general.architecture"


def test_the_command_takes_a_folder_a_file_and_a_hub_name(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = write_checkpoint(tmp_path / "checkpoint", stored_layout("mistral"))
    monkeypatch.setattr(file_check, "resolve_source", lambda name, offline: {"a/b": folder}[name])
    convert_model(folder, "q8.gguf", "Q8_0")
    convert_model(folder, "f16.gguf", "F16")
    common = ["diff", "-m", "q8.gguf", "-t", "1", "--against"]
    for source in ("checkpoint", "f16.gguf", "a/b"):
        assert main([*common, source]) == 0
        assert "AGREE: q8.gguf passes all" in capsys.readouterr().out
    assert main([*common, "checkpoint", "--json", "--override-kv", "llama.rope.freq_base=float:5e5"]) == 1
    assert json.loads(capsys.readouterr().out)["first_fault"]["detail"] == "is 500000, not 10000"
    assert main([*common, "checkpoint", "--save", "trace"]) == 2
    assert "--save is for an engine" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["nothing", "models/typo.gguf", "./a/b", "a/b/c"])
def test_a_mistyped_path_is_not_taken_for_a_hub_name(name, tiny):
    with pytest.raises(InvalidInputError, match="not a file, a folder or a hub name"):
        check_file(tiny(), name, offline=True)
