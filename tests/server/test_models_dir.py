"""Several models in one server, and sleeping."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import psutil
import pytest

from refllm.cli import serve
from refllm.errors import InvalidInputError
from refllm.files import write_gguf
from refllm.server.model_folder import find_models
from refllm.server.running import Server
from tests.outside import needs_signals
from tests.server.serving import (
    CHAT,
    HELLO,
    Client,
    answer_on,
    parse_flags,
    serve_command,
    serving,
    slowed,
    until,
)
from tests.tiny_models import tiny_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate("abc"):
        tiny_model(folder / f"{name}.gguf", "Q8_0", seed=seed)
    (folder / "broken.gguf").write_bytes(b"GGUF")
    return folder


@contextmanager
def serving_folder(folder, *flags):
    """A client, with `loads`: each model that has been loaded, in order."""
    args = parse_flags("--models-dir", folder, "--port", 0, "-t", 1, "-c", 256, *flags)
    settings = serve.server_settings(args)

    def load(loader):
        model, defaults = loader()
        client.loads.append(model)
        return model, defaults

    def catalog():
        entries = serve.model_loaders(args, settings)
        return {name: entry._replace(load=partial(load, entry.load)) for name, entry in entries.items()}

    try:
        with Server(settings) as server:
            client = Client(server.port)
            client.loads = []
            server.serve_on_demand(catalog)
            yield client
    finally:
        gc.unfreeze()


def loaded(client):
    return [
        entry["id"] for entry in client.ask("/v1/models").json["data"] if entry["status"]["value"] == "loaded"
    ]


def test_a_request_chooses_its_model_and_the_least_recently_used_one_goes(folder):
    with serving(folder / "b.gguf") as alone:
        expected = alone.chat()["choices"]
    with serving_folder(folder, "--models-max", 2) as client:
        assert client.is_ready() and loaded(client) == []
        replies = {name: client.chat(model=name) for name in "aba"}
        assert replies["b"]["choices"] == expected != replies["a"]["choices"]
        assert replies["b"]["model"] == "b"
        runner = weakref.ref(client.loads[1].engine.runner)
        assert client.post("/v1/embeddings", model="c", input="Hi")["model"] == "c"
        assert loaded(client) == ["a", "c"] and runner() is None
        assert client.ask("/metrics?model=b").status == 503
        assert client.ask("/props?model=b").json["model_alias"] == "b"
        assert client.chat(model="b")["choices"] == expected
        assert [model.path.stem for model in client.loads] == list("abcb")


def test_an_unknown_or_broken_model_leaves_the_others_serving(folder):
    with serving_folder(folder) as client:
        expected = client.chat(model="a")["choices"]
        for name, status in (("d", 404), ("../a", 404), (["a"], 404), (None, 400)):
            answer = client.ask(CHAT, {"messages": HELLO, "model": name})
            assert answer.status == status and "a, b, broken, c" in answer.text
        answer = client.ask("/v1/messages", {"messages": HELLO, "model": "broken"})
        assert answer.status == 500 and "broken could not be loaded" in answer.json["error"]["message"]
        assert client.is_ready() and client.chat(model="a")["choices"] == expected
        assert len(client.loads) == 1


def test_a_file_that_cannot_load_takes_no_models_place(folder, tmp_path):
    whole = (folder / "a.gguf").read_bytes()
    for name, data in {"a": whole, "cut": whole[:-999], "new": whole.replace(b"llama", b"llamb", 1)}.items():
        (tmp_path / f"{name}.gguf").write_bytes(data)
    with serving_folder(tmp_path, "--models-max", 1) as client:
        client.chat(model="a")
        for name, cause in (("cut", "incomplete"), ("new", "llamb")):
            answer = client.ask(CHAT, {"model": name, "messages": HELLO})
            assert answer.status == 500 and cause in answer.text
        assert loaded(client) == ["a"] and len(client.loads) == 1


def test_the_list_tells_embedding_models_apart_without_loading_them(tmp_path):
    tiny_model(tmp_path / "chat.gguf")
    tiny_model(tmp_path / "encoder.gguf", like="bert")
    write_gguf(tmp_path / "pooled.gguf", {"general.architecture": "qwen3", "qwen3.pooling_type": 3}, [])
    (tmp_path / "broken.gguf").write_bytes(b"GGUF")
    with serving_folder(tmp_path) as client:
        entries = client.ask("/v1/models").json["data"]
        outputs = {
            one["id"]: one["architecture"]["output_modalities"] for one in entries if "architecture" in one
        }
        assert outputs == {"encoder": ["embeddings"], "pooled": ["embeddings"]} and not client.loads


def test_a_busy_model_finishes_its_requests_before_it_is_unloaded(folder):
    with serving_folder(folder, "--models-max", 1) as client:
        client.chat(model="a")
        engine = client.loads[0].engine
        with slowed(client.loads[0], 0.01):
            long = client.send(CHAT, {"messages": HELLO, "model": "a", "max_tokens": 50, "ignore_eos": True})
            until(lambda: engine.jobs)
            assert client.chat(model="b")["model"] == "b"
        assert answer_on(long).json["usage"]["completion_tokens"] == 50
        with ThreadPoolExecutor(6) as pool:
            assert [
                reply["model"] for reply in pool.map(lambda name: client.chat(model=name), "abcabc")
            ] == list("abcabc")
        assert len(loaded(client)) == 1


def test_an_idle_model_sleeps_and_wakes(folder):
    with serving_folder(folder, "--sleep-idle-seconds", 0.1) as client:
        expected = client.chat(model="a")["choices"]
        until(lambda: not loaded(client))
        assert client.chat(model="a")["choices"] == expected and len(client.loads) == 2


@pytest.mark.slow
@needs_signals
def test_the_only_model_sleeps_too_and_its_file_is_released(folder, tmp_path):
    path = folder / "a.gguf"
    with serve_command(tmp_path / "log", "-m", path, "-t", 1, "--sleep-idle-seconds", 0.5) as client:
        process = psutil.Process(client.process.pid)
        for _ in range(2):
            assert client.chat(model="any")["model"] == "a.gguf"
            until(lambda: not loaded(client))
            if hasattr(process, "memory_maps"):
                until(lambda: str(path) not in [region.path for region in process.memory_maps()])
            assert client.is_ready()
        client.process.terminate()
        assert client.process.wait() == 0


def test_how_a_folder_is_read(tmp_path):
    names = "one.gguf notes.txt .hidden.gguf mmproj-x.gguf big-00001-of-00002.gguf big-00002-of-00002.gguf"
    for name in [*names.split(), "eyes/model-Q8_0.gguf", "eyes/mmproj-F16.gguf", "two/x.gguf", "two/y.gguf"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert {
        name: [path and path.name for path in paths] for name, paths in find_models(tmp_path).items()
    } == {
        "one": ["one.gguf", None],
        "big": ["big-00001-of-00002.gguf", None],
        "eyes": ["model-Q8_0.gguf", "mmproj-F16.gguf"],
        "x": ["x.gguf", None],
        "y": ["y.gguf", None],
    }


@pytest.mark.parametrize("flags", [("-m", "a.gguf"), ("--lora", "a.gguf"), ("--alias", "a")])
def test_a_flag_for_one_model_is_refused(folder, flags):
    with pytest.raises(InvalidInputError, match=f"{flags[0]} is for one model"):
        serve.server_settings(parse_flags("--models-dir", folder, *flags))
