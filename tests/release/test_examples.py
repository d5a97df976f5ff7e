"""The Python examples in the manual of release 0.1.0 still run, unchanged, on tiny models."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from refllm import Llama, LlamaDraftModel
from refllm.backends import conformance
from refllm.files import open_model, write_gguf
from refllm.models import ARCHITECTURES
from refllm.quant import FORMATS
from refllm.tools.diff import Trace, diff, record
from refllm.tools.quantize import quantize_model
from refllm.tools.synthetic import write_random_projector
from tests.outside import ROOT
from tests.server.serving import WEATHER, serving
from tests.tiny_models import tiny_model

EXAMPLES = Path(__file__).parent / "0.1.0" / "examples"


def source(example):
    return (EXAMPLES / f"{example}.txt").read_text(encoding="utf-8")


def run(*examples, **names):
    for example in examples:
        exec(compile(source(example), example, "exec"), names)
    return names


@pytest.fixture(autouse=True)
def leave_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved = [(registry, dict(registry)) for registry in (ARCHITECTURES, FORMATS)]
    yield
    for registry, entries in saved:
        registry.clear()
        registry.update(entries)


@pytest.fixture
def tiny_pretrained(tmp_path, monkeypatch):
    """`from_pretrained` gives a tiny model with the 16 layers that the examples need."""
    path = tiny_model(tmp_path / "pretrained.gguf", n_layers=16)

    def from_pretrained(repo_id, **options):
        return Llama(str(path), backend="reference", n_threads=1, **options)

    monkeypatch.setattr(Llama, "from_pretrained", from_pretrained)


def test_every_example_is_run():
    tests = Path(__file__).read_text(encoding="utf-8")
    assert not [path.stem for path in EXAMPLES.iterdir() if f'"{path.stem}"' not in tests]


def test_the_readme(tmp_path, capsys):
    tiny_model(tmp_path / "smollm2-q4_0.gguf", "Q4_0")
    run("README-1")["llm"].close()
    assert capsys.readouterr().out.strip()


def test_completion_and_chat(tiny_pretrained, capsys):
    names = run("python-1")
    with names["llm"] as llm:
        assert names["chunk"]["choices"][0]["finish_reason"] in ("length", "stop")
        assert llm.n_ctx() == 2048 and llm.metadata["general.architecture"] == "llama"
        assert llm.n_tokens and len(llm.input_ids) and len(llm.scores)


def test_hooks(tiny_pretrained, capsys):
    names = run("hooks-1", "hooks-2", "hooks-3")
    names["llm"].close()
    printed = capsys.readouterr().out
    assert "blk.0.attn_q.rope rope (" in printed and "\n15 b" in printed
    assert np.any(names["states"][0] != names["states"][1])


def test_the_outside_backend(tmp_path):
    names = run("backends-1", "backends-2")
    for case in conformance.cases(ops=["rms_norm", "record"], formats="F32"):
        names["test_conforms"](case)
    for architecture in ("llama", "qwen35", "gpt-oss"):
        path = tiny_model(tmp_path / f"{architecture}.gguf", like=architecture)
        assert diff(path, names["EinsumBackend"](1), threads=1)


def test_the_outside_architecture():
    names = run("models-1", "models-2")
    assert diff("tiny-granite.gguf", "cpu", threads=1)
    tensors = record("tiny-granite.gguf", "reference").tensors
    np.testing.assert_allclose(tensors["token_embd.scale"], 12 * tensors["token_embd"], rtol=1e-6)
    config = names["GraniteModel"].read_config(open_model("tiny-granite.gguf"))
    assert config.attention_scale == pytest.approx(0.1) and config.logit_scale == 8


def test_the_outside_format(tmp_path):
    names = run("formats-1", "formats-2")
    assert names["packed"].data.size == 1152 and 0 < np.std(names["error"]) < 0.1
    quantize_model(tiny_model(tmp_path / "f32.gguf"), tmp_path / "q.gguf", "Q8_64")
    assert "Q8_64" in {tensor.format.name for tensor in open_model("q.gguf").tensors.values()}
    assert diff("q.gguf", "cpu", threads=1)


def test_running_the_commands_from_an_outside_package(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["my_package", "--version"])
    with pytest.raises(SystemExit) as stop:
        run("extending-1", __name__="__main__")
    assert stop.value.code == 0 and capsys.readouterr().out.startswith("refllm ")


def test_stages(tmp_path):
    tiny_model(tmp_path / "model.gguf", n_layers=30)
    logits = run("cache-1")["logits"]
    with Llama("model.gguf", backend="reference", logits_all=True, verbose=False) as llm:
        llm.eval([1, 2, 3])
        np.testing.assert_allclose(logits, llm.scores[:3], atol=0.05)


def test_a_trace_of_another_engine(tmp_path):
    pytest.importorskip("safetensors")
    from safetensors.numpy import load_file

    record(tiny_model(tmp_path / "tiny-llama-Q8_0.gguf", "Q8_0"), "reference").save("ours")
    ours = load_file("ours")
    run("diff-1", "diff-2", tokens=ours["tokens"], logits=ours["logits"])["test_my_engine"]()
    assert list(Trace.load("my-engine.safetensors").tensors) == ["logits"]


def test_images(tmp_path):
    tiny_model(tmp_path / "model.gguf", "Q8_0", like="qwen35")
    write_random_projector(tmp_path / "mmproj.gguf", "tiny", "Q8_0")
    Image.new("RGB", (230, 100), "red").save("photo.jpg")
    names = run("images-1")
    with names["llm"] as llm:

        def prompt_tokens(content):
            reply = llm.create_chat_completion([{"role": "user", "content": content}], max_tokens=1)
            return reply["usage"]["prompt_tokens"]

        assert prompt_tokens(names["content"]) >= prompt_tokens(names["content"][1:]) + 3 * 7


def test_measuring_an_edited_model(tmp_path):
    tiny_model(tmp_path / "f16.gguf", "F16")
    shutil.copy(ROOT / "tests/data/prose.txt", "other.txt")
    names = run("quantize-1")
    assert [name for name, error in names["errors"].tensors.items() if error.rmse] == [names["name"]]
    assert np.mean(names["result"].kl) > 1e-3


def test_the_openai_client(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    names = {}
    with serving(tiny_model(tmp_path / "m.gguf", "Q8_0"), "-c", 64) as client:
        exec(source("server-1").replace("http://localhost:8080", client.url), names)
    assert names["chunk"].choices[0].finish_reason in ("length", "stop")


def test_drafters(tmp_path):
    tiny_model(tmp_path / "model.gguf", "Q8_0")
    asked = []

    class Repeater(LlamaDraftModel):
        def __call__(self, input_ids, /, **kwargs):
            asked.append(len(input_ids))
            return input_ids[-2:]

    def text(llm):
        with llm:
            return llm("one two one two one", max_tokens=12, temperature=0)["choices"][0]["text"]

    plain = text(Llama("model.gguf", verbose=False))
    assert text(run("speculation-1")["llm"]) == plain
    assert text(Llama("model.gguf", draft_model=Repeater(), verbose=False)) == plain and asked


def test_text(tmp_path):
    file = open_model(tiny_model(tmp_path / "tiny.gguf"))
    # The example decodes two of SmolLM2's ids, so the vocabulary must be that long.
    extra = [f"<extra{number}>" for number in range(20_000)]
    metadata = dict(file.metadata)
    metadata["tokenizer.ggml.tokens"] = [*metadata["tokenizer.ggml.tokens"], *extra]
    types = np.append(metadata["tokenizer.ggml.token_type"], [1] * len(extra))
    metadata["tokenizer.ggml.token_type"] = types.astype(np.int32)
    write_gguf("smollm2.gguf", metadata, {}, file.metadata_types)

    names = run("text-1", "text-2", "text-3")
    assert names["stream"].stopped_by == "\nUser:"
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
    names = run(
        "text-4", **names, tools=[WEATHER], generated=names["tokenizer"].encode(call, add_special=False)
    )
    assert names["grammar"]
    assert names["parser"].message["tool_calls"][0]["function"]["name"] == "weather"
