"""Tests that share one real Ray cluster. test_cluster.py runs them; to run some by hand:

python -m tests.cluster.sandbox python -m pytest tests/cluster/on_three_nodes.py -k NAME
"""

import gc
import io
import json
import os
import re
import signal
import socket
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from refllm import Llama
from refllm.api import GenerationOptions, LoadOptions, Sampling, TextModel
from refllm.cli.main import main
from refllm.cluster.nodes import connect, usable_nodes
from refllm.cluster.pipeline import choose_nodes
from refllm.errors import BackendError, InvalidInputError, UnsupportedError
from refllm.files import open_model, write_gguf
from refllm.quant import quantize
from refllm.tools.synthetic import TINY_SHAPES
from tests.cluster.sandbox import ADDRESS, NO_TOKEN, require_sandbox, start_node
from tests.commands.helpers import LETTERS
from tests.convert import mock_hub
from tests.outside import run_refllm
from tests.server.serving import serve_command, serving, until
from tests.tiny_models import ENCODERS, tiny_model

TOKENS = np.random.default_rng(0).integers(10, 250, 200).tolist()
TWO = {"ray": ADDRESS, "tensor_split": (1, 1)}
QUICK = ["--backend", "reference"]  # its workers start soonest
LONG = GenerationOptions(sampling=Sampling(seed=1, ignore_eos=True), max_tokens=30)


@pytest.fixture(scope="module", autouse=True)
def hub(tmp_path_factory):
    """Starts the cluster. Each node has its own folder of models from this hub; kernels are shared."""
    require_sandbox()
    with mock_hub.serving() as server:
        server.caches = [tmp_path_factory.mktemp("cache") for _ in range(3)]
        for number, (cache, megabytes) in enumerate(zip(server.caches, (100, 100, 200), strict=True)):
            (cache / "kernels").symlink_to(Path(os.environ["REFLLM_CACHE"], "kernels"))
            env = {"REFLLM_CACHE": str(cache), "HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0"}
            start_node(number, f"--memory={megabytes << 20}", **env)
        yield server


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {
        like: tiny_model(folder / f"{like} 8.gguf", "Q8_0", like=like, n_layers=8)
        for like in ("llama", "qwen35")
    }


def load(path, **options):
    return TextModel(path, LoadOptions(**{"threads": 1, "n_ctx": 512, "n_sequences": 4} | options))


def workers(model):
    return model.engine.runner.stages[0].workers.actors


def pids_in(log):
    return [int(pid) for pid in re.findall(r"process (\d+) on", log)]


def wait_until_gone(pids):
    def is_running(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    assert pids
    until(lambda: not any(map(is_running, pids)))


def interrupted(model, faults, prompts=(TOKENS[:100], TOKENS[100:])):
    """Two streams' tokens. Each fault happens when the first stream has so many."""
    faults, first = dict(faults), model.generate(prompts[0], LONG)
    generations = [first, *(model.generate(prompt, LONG) for prompt in prompts[1:])]
    for _ in first:
        for count in [count for count in faults if len(first.tokens) >= count]:
            assert not first.done
            faults.pop(count)()
    assert not faults
    return [(generation.wait().text, generation.tokens) for generation in generations]


def observe(model):
    """The bytes of logits: of a prompt, of streams that share pages of the cache, and after a restore."""
    seen = {}

    def options(name):
        def keep(index, rows):
            seen.update({(name, at): row.tobytes() for at, row in enumerate(rows, index)})

        return GenerationOptions(sampling=LONG.sampling, max_tokens=8, on_logits=keep), keep

    model.evaluate(TOKENS, 0, options("prompt")[1])
    for generation in [model.generate([*TOKENS[:n], n], options(n)[0]) for n in (3, 70, 150, 200)]:
        generation.wait()
    seen["embedding"] = model.embed(TOKENS[:90]).result().tobytes()
    seen["snapshot"] = model.snapshot(TOKENS)
    model.allow_sequences(5)  # empties the cache
    n_restored = len(model.restore(seen["snapshot"]))
    assert model.generate([*TOKENS, 7], options("restored")[0]).wait().timings.n_cached == n_restored > 100
    return seen


@pytest.mark.parametrize("n_stages", [2, 3])
@pytest.mark.parametrize("like", ["llama", "qwen35"])
def test_logits_are_those_of_one_process_even_if_workers_are_killed(paths, like, n_stages, caplog, capfd):
    with load(paths[like]) as alone:
        expected, texts = observe(alone), interrupted(alone, {})
    with load(paths[like], **TWO if n_stages == 2 else {"ray": ADDRESS}) as model:
        assert [worker.node.address[-1] for worker in workers(model)] == list("234"[:n_stages])
        assert all(" on cpu, " in worker.loaded.backends for worker in workers(model))
        if n_stages == 2:
            total = sum(tensor.data.nbytes for tensor in model.file.tensors.values())
            assert all(0.4 * total < worker.weight_bytes <= 0.6 * total for worker in workers(model))
        else:  # as the nodes' memory
            assert [len(worker.layers) for worker in workers(model)] == [2, 2, 4]
        assert observe(model) == expected

        index = {("llama", 2): 0, ("llama", 3): 1}.get((like, n_stages), -1)
        victim = workers(model)[index]
        assert interrupted(model, {10: lambda: os.kill(victim.info.pid, signal.SIGKILL)}) == texts
        successor = workers(model)[index]
        assert (successor.node, successor.layers) == (victim.node, victim.layers)
        assert successor.info.pid != victim.info.pid and "has taken over" in caplog.text
        pids = pids_in(model.summary()["backend"])
    wait_until_gone(pids)
    assert capfd.readouterr().out == ""  # a command's text goes there


def test_two_batches_are_worked_on_at_once(paths):
    """With the second worker stopped, the first still gets through the next batch."""
    with load(paths["llama"], backend="reference", **TWO) as model:
        runner, (first, second) = model.engine.runner, workers(model)

        def has_second_batch():
            return first.expect(first.call("read", 0, np.arange(64, 128)))[0].any()

        assert not has_second_batch()
        os.kill(second.info.pid, signal.SIGSTOP)
        try:
            thread = threading.Thread(target=runner.logits, args=[TOKENS])
            thread.start()
            until(has_second_batch)
            assert thread.is_alive()
        finally:
            os.kill(second.info.pid, signal.SIGCONT)
        thread.join()


def test_llama_keeps_its_adapter_overrides_and_edits_through_a_replacement(paths, tmp_path):
    adapter, rng = tmp_path / "adapter.gguf", np.random.default_rng(1)
    write_gguf(
        adapter,
        {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"},
        [
            quantize(rng.normal(0, 0.1, shape), "F32", name=f"blk.{layer}.attn_q.weight.lora_{part}")
            for layer in (0, 7)
            for part, shape in (("a", (32, 256)), ("b", (256, 32)))
        ],
    )
    settings = {"lora_path": adapter, "rope_freq_base": 500, "backend": "reference"}
    edit = rng.uniform(0.5, 1.5, 256)

    def use(llm):
        llm.replace_tensor("blk.6.attn_norm.weight", edit)
        return llm("Once upon", max_tokens=8, temperature=0, logprobs=1)["choices"]

    common = {"n_threads": 1, "logits_all": True, "verbose": False}
    with Llama(paths["llama"], **settings, **common) as alone:
        expected = use(alone)
    llm = Llama(paths["llama"], **settings, **common, **TWO)
    assert use(llm) == expected
    with pytest.raises(UnsupportedError, match="hooks need the model"), llm.hook("*", lambda tensor: None):
        llm("Once")

    os.kill(killed := workers(llm._model)[1].info.pid, signal.SIGKILL)
    crew = workers(llm._model)
    until(lambda: crew[1].info.pid != killed)  # though nothing is running
    assert llm("Once upon", max_tokens=8, temperature=0, logprobs=1)["choices"] == expected

    pids = [worker.info.pid for worker in crew]
    crew = llm = None  # never closed
    gc.collect()
    wait_until_gone(pids)


def test_health_tells_of_a_worker_that_cannot_be_replaced(tmp_path):
    path = tiny_model(tmp_path / "model.gguf")
    with serving(path, *QUICK, "--ray", "auto", "-ts", "1,1") as client:
        expected = client.complete()["content"]
        path.rename(tmp_path / "moved")
        os.kill(workers(client.model)[0].info.pid, signal.SIGKILL)
        for answer, status in (
            (client.ask("/completion", {"prompt": "a"}), 500),
            (client.ask("/health"), 503),
        ):
            assert answer.status == status
            assert re.match(
                r"the worker for layers 0 to 0 on 127.0.0.2 died, and cannot be replaced: .*does not exist",
                answer.json["error"]["message"],
            )
        (tmp_path / "moved").rename(path)
        until(client.is_ready)
        assert client.complete()["content"] == expected


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*args, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
        found = main([*map(str, args), "-t", "1", *QUICK])
        out, err = capsys.readouterr()
        assert found == status, err
        return out, err

    return run


def test_each_node_fetches_its_own_copy_and_a_changed_one_is_refused(hub, run, paths, tmp_path, monkeypatch):
    hub.repos["me/m"] = {"m-Q8_0.gguf": paths["llama"].read_bytes()}
    # The small context has to shift, which moves keys within each worker.
    command = ["completion", "-hf", "me/m", "-p", "Once", "-n", 40, "-c", 32, "--context-shift", *LETTERS]
    on_ray = ["--ray", ADDRESS, "-ts", "0,1,1"]
    with mock_hub.only_hub(hub, tmp_path):
        expected = run(*command)[0]
    monkeypatch.setenv("REFLLM_CACHE", str(tmp_path / "cache"))  # where the driver now has its copy
    assert run(*command, *on_ray)[0] == expected
    copies = [list(cache.glob("models/**/*.gguf")) for cache in hub.caches]
    assert list(map(len, copies)) == [0, 1, 1]

    offset = open_model(copies[2][0]).directory["blk.7.ffn_down.weight"].offset + 4321
    data = bytearray(copies[2][0].read_bytes())
    data[offset] ^= 1
    copies[2][0].write_bytes(data)
    last_line = run(*command, *on_ray, status=1)[1].splitlines()[-1]
    assert last_line.startswith("refllm: error: on the node 127.0.0.4: ")
    assert last_line.endswith("is not the same file as the driver's: blk.7.ffn_down.weight differs")


def test_chat_with_a_draft_model_and_bench(run, paths):
    on_ray, model = ["--ray", ADDRESS, "-ts", "1/1"], paths["llama"]
    chat = ["cli", "-m", model, "-md", model, "--draft-min", 2, "-n", 12, *LETTERS]
    out, log = run(*chat, *on_ray)
    assert out == run(*chat)[0] and len(pids_in(log)) == 2 and "draft acceptance" in log
    records = json.loads(run("bench", "-m", model, "-p", 130, "-n", 4, "-r", 1, "-o", "json", *on_ray)[0])
    assert [(record["backends"], record["test"]) for record in records] == [("ray", "pp130"), ("ray", "tg4")]
    assert all(record["avg_ts"] > 0 for record in records)


def test_nodes_are_taken_in_the_order_of_their_addresses(monkeypatch):
    listed = [
        {"NodeID": "", "NodeManagerAddress": f"127.0.0.{last}", "Alive": alive, "Resources": resources}
        for last, alive, resources in (
            *((last, True, {"CPU": 4}) for last in (10, 9, 11)),
            (2, True, {"memory": 1e9}),
            (3, False, {"CPU": 4}),
        )
    ]
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    monkeypatch.setattr("ray.nodes", lambda: listed)
    nodes = usable_nodes()
    assert [node.address for node in nodes] == ["127.0.0.9", "127.0.0.10", "127.0.0.11"]
    assert choose_nodes(nodes, (), False) == (nodes, [])
    assert choose_nodes(nodes, (0, 3), False) == ([nodes[1]], [3])
    assert choose_nodes(nodes[:1], (), True) == ([nodes[0]] * 2, [1, 1])
    with pytest.raises(InvalidInputError, match=r"has 4 shares, but the nodes are: 127\.0\.0\.9, "):
        choose_nodes(nodes, (1, 1, 1, 1), False)


def test_an_address_where_nothing_listens_fails_at_once(monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", None)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(BackendError, match=r"there is no Ray cluster at 127\.0\.0\.1"):
            connect(f"127.0.0.1:{silent.getsockname()[1]}")


def test_the_environment_of_all_other_tests_keeps_ray_from_starting(paths):
    result = run_refllm(
        "completion", "-m", paths["llama"], "-p", "a", "-n", 1, "--ray", "local", env=NO_TOKEN
    )
    assert result.returncode == 1
    assert re.search("error: cannot use the Ray cluster 'local': .*may/not/start", result.stderr)


def test_a_second_cluster_and_bad_settings_are_refused(paths, monkeypatch):
    with pytest.raises(InvalidInputError, match="has 4 shares"):
        load(paths["llama"], ray=ADDRESS, tensor_split=(1, 1, 1, 1))
    with pytest.raises(InvalidInputError, match="already connected"):
        load(paths["llama"], ray="local")
    monkeypatch.setenv("REFLLM_RAY_TIMEOUT", "soon")
    with pytest.raises(InvalidInputError, match="REFLLM_RAY_TIMEOUT"):
        load(paths["llama"], **TWO)


@contextmanager
def server_on(address, log, path):
    with serve_command(log, "-m", path, "-t", 1, *QUICK, "--ray", address, "-ts", "1,1") as client:
        assert client.complete()["tokens_predicted"] == 8
        yield client.process
    wait_until_gone(pids_in(log.read_text()))


def test_no_worker_outlives_a_killed_driver(paths, tmp_path):
    with server_on(ADDRESS, tmp_path / "log", paths["llama"]) as process:
        process.kill()


def test_a_local_cluster_ends_with_its_server(paths, tmp_path):
    with server_on("local", tmp_path / "log", paths["llama"]) as process:
        started = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        process.terminate()
        assert process.wait() == 0
    wait_until_gone(started)
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_a_stuck_worker_and_then_a_whole_node_are_replaced(paths, monkeypatch):
    """This comes last, since the cluster loses a node."""
    with load(paths["llama"], **TWO) as model:
        texts, victim = interrupted(model, {}), workers(model)[1]
        with monkeypatch.context() as patch:
            patch.setenv("REFLLM_RAY_TIMEOUT", "3")
            assert interrupted(model, {5: lambda: os.kill(victim.info.pid, signal.SIGSTOP)}) == texts
        assert workers(model)[1] is not victim
        wait_until_gone([victim.info.pid])  # its node kills it, so that must still be there

        worker = psutil.Process(workers(model)[1].info.pid)
        assert worker.parent().name() == "raylet"

        def lose_node():
            worker.parent().kill()
            worker.wait(120)  # it outlives its node for a moment, in which a short text could finish

        assert interrupted(model, {5: lose_node}) == texts
        assert [worker.node.address for worker in workers(model)] == ["127.0.0.2", "127.0.0.4"]
        runner = model.engine.runner
    with pytest.raises(BackendError, match="closed"):
        runner.logits(TOKENS)


@pytest.mark.peer
@pytest.mark.parametrize("like", [like for like in TINY_SHAPES if like not in ENCODERS])
def test_every_architecture_gives_the_logits_of_one_process(like, tmp_path):
    path = tiny_model(tmp_path / "m.gguf", "Q8_0", like=like)
    found = []
    for options in ({}, TWO):
        with load(path, backend="reference", **options) as model:
            found.append(model.engine.runner.logits(TOKENS[:50]))
    np.testing.assert_allclose(found[1], found[0], atol=0.02)
