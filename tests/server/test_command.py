"""`refllm serve`: its flags, and its life as a process."""

import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import urllib.request
from contextlib import ExitStack

import pytest

from refllm.cli.main import main
from refllm.cli.serve import server_settings
from refllm.errors import InvalidInputError
from refllm.server import listener
from tests.outside import needs_signals
from tests.server.serving import (
    CHAT,
    HELLO,
    THINKING,
    answer_on,
    parse_flags,
    saying,
    serve_command,
    serving,
    until,
)
from tests.tiny_models import tiny_model

USUAL = ("--ctx-size", 4096, "-ngl", 99, "-ctk", "q4_0", "-ctv", "q4_0", "--jinja", "--metrics")


def settings_of(*flags):
    return server_settings(parse_flags(*flags))


def test_it_listens_on_loopback_unless_told_otherwise(monkeypatch):
    assert (settings_of().host, settings_of().port) == ("127.0.0.1", 8080)
    assert settings_of("--host", "0.0.0.0", *USUAL).host == "0.0.0.0"
    monkeypatch.setenv("LLAMA_ARG_PORT", "9000")
    assert settings_of().port == 9000


def test_keys_come_from_flags_a_file_or_the_environment(tmp_path, monkeypatch):
    (path := tmp_path / "my keys").write_bytes("# ours\r\nb \r\n\r\n".encode("utf-8-sig"))
    assert settings_of("--api-key", "a", "--api-key-file", path).api_keys == ["a", "b"]
    monkeypatch.setenv("LLAMA_API_KEY", "c, d")
    assert settings_of().api_keys == ["c", "d"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api-key", ""], "empty"),
        (["--port", 70000], "--port"),
        (["-np", 0], "-np"),
        (["--cors-origins", "example.com"], "http://"),
        (["--timeout", "nan"], "--timeout"),
        (["--cache-reuse", -1], "cache_reuse"),
    ],
)
def test_a_bad_flag_is_named(flags, cause):
    with pytest.raises(InvalidInputError, match=cause):
        settings_of(*flags)


def test_a_taken_port_a_missing_model_or_a_bad_default_ends_in_one_line(coder, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, cause in (
            (["-m", coder, "--port", taken.getsockname()[1]], "cannot listen on 127.0.0.1"),
            (["-m", "missing.gguf", "--port", 0], "missing.gguf"),
            (["-m", coder, "--port", 0, "-t", 1, "--grammar", "root ::= missing"], "missing"),
            (["-m", coder, "--port", 0, "--ssl-cert-file", coder], "certificate"),
        ):
            assert main(["serve", "--log-disable", *map(str, flags)]) == 1
            (line,) = capsys.readouterr().err.splitlines()
            assert cause in line


def test_where_sockets_are_limited_one_too_many_is_closed_and_the_server_goes_on(coder, monkeypatch):
    monkeypatch.setattr(listener, "MAX_CONNECTIONS", listener.MAX_CONNECTIONS or 20)
    with serving(coder) as client:
        with ExitStack() as stack:
            for _ in range(listener.MAX_CONNECTIONS + 20):
                last = stack.enter_context(socket.create_connection(("127.0.0.1", client.port), timeout=60))
            assert last.recv(1) == b""
        until(client.is_ready)


def test_flags_set_what_a_request_leaves_out(coder):
    flags = ("--top-k", 3, "-n", 2, "--ignore-eos", "--reasoning", "off", "--chat-template", THINKING)
    with serving(coder, *flags, "--no-webui", "--no-slots", "--pooling", "none") as client:
        result = client.post("/completion", prompt="Hi")
        assert (result["tokens_predicted"], result["generation_settings"]["top_k"]) == (2, 3)
        assert [client.complete(n_predict=n)["tokens_predicted"] for n in (4, -1)] == [4, 2]
        assert client.post("/apply-template", messages=HELLO)["prompt"].endswith("</think>\n\n")
        assert [client.ask(path).status for path in ("/", "/slots")] == [404, 404]
        assert len(client.post("/embedding", content=[5, 6, 7])[0]["embedding"]) == 3
        assert client.ask("/v1/embeddings", {"input": "Hi"}).status == 400


@pytest.mark.slow
def test_https(coder, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    with serving(coder, "--ssl-key-file", key, "--ssl-cert-file", certificate) as client:
        trust = ssl.create_default_context(cafile=certificate)
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        )
        assert json.load(opener.open(f"{client.server.url}/health")) == {"status": "ok"}


@pytest.mark.slow
@needs_signals
def test_curl_is_answered_and_sigterm_lets_a_stream_finish(coder, tmp_path):
    with serve_command(tmp_path / "log", "-m", coder, "-t", 1, *USUAL) as client:
        curl = [shutil.which("curl"), "-sN", "--noproxy", "*", client.url + CHAT, "-d"]
        body = {"messages": HELLO, "grammar": saying("Hi there")}
        reply = json.loads(subprocess.check_output([*curl, json.dumps(body)]))
        assert reply["choices"][0]["message"]["content"] == "Hi there"

        body = {"messages": HELLO, "stream": True, "max_tokens": 2000, "ignore_eos": True}
        with subprocess.Popen([*curl, json.dumps(body)], stdout=subprocess.PIPE, encoding="utf-8") as stream:
            assert stream.stdout.readline().startswith("data: ")
            client.process.send_signal(signal.SIGTERM)
            rest = stream.stdout.read()
        assert '"predicted_n":2000' in rest and rest.endswith("data: [DONE]\n\n")
        assert client.process.wait(60) == 0
        with pytest.raises(ConnectionRefusedError):
            client.ask("/health")
    assert "Traceback" not in (tmp_path / "log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("drain_timeout", [0, 600])
@needs_signals
def test_the_drain_ends_at_its_timeout_or_a_second_signal(coder, tmp_path, drain_timeout):
    log = tmp_path / "log"
    with serve_command(log, "-m", coder, "-t", 1, "--drain-timeout", drain_timeout) as client:
        connection = client.send(CHAT, {"messages": HELLO, "n": 128, "ignore_eos": True})
        until(lambda: client.ask("/slots").json[0]["is_processing"])
        client.process.send_signal(signal.SIGTERM)
        if drain_timeout:
            until(lambda: "stopping" in log.read_text())
            client.process.send_signal(signal.SIGINT)
        answer = answer_on(connection)
        assert (answer.status, answer.json["error"]["message"]) == (503, "the server is shutting down")
        assert client.process.wait(60) == 0
    assert "Traceback" not in log.read_text()


@pytest.mark.slow
@needs_signals
def test_sigterm_while_loading_ends_it_quietly(coder, tmp_path):
    os.mkfifo(endless := tmp_path / "template")  # loading waits for it
    with serve_command(tmp_path / "log", "-m", coder, "--chat-template-file", endless, wait=False) as client:
        assert client.ask("/health").status == 503
        client.process.send_signal(signal.SIGTERM)
        assert client.process.wait(300) == 0
    assert "Traceback" not in (tmp_path / "log").read_text()


def kernel_files(cache):
    return sorted(path for path in (cache / "kernels").rglob("*") if path.is_file())


@pytest.mark.peer
def test_nothing_compiles_once_a_recurrent_model_is_healthy(tmp_path):
    path, cache = tiny_model(tmp_path / "tiny.gguf", "Q1_0", like="qwen35"), tmp_path / "cache"
    flags = ("-m", path, "-t", 1, *USUAL)
    with serve_command(tmp_path / "log", *flags, env={"REFLLM_CACHE": str(cache)}) as client:
        compiled = kernel_files(cache)
        story = [{"role": "user", "content": "Once upon a time there was a little system. " * 4}]
        reply = client.chat(story, max_tokens=3, logprobs=True)["choices"][0]["message"]
        client.chat([*story, reply, *HELLO], max_tokens=3, n=3, temperature=1, dry_multiplier=1, stream=True)
        client.chat(response_format={"type": "json_object"}, max_tokens=3)
        client.post("/v1/completions", prompt="Hello world", echo=True, logprobs=1, max_tokens=1)
        client.post("/v1/embeddings", input=["Hello", "world"])
        assert compiled and kernel_files(cache) == compiled


def test_an_editors_preset_sets_defaults_that_other_flags_replace():
    args = parse_flags("--fim-qwen-3b-default")
    assert (args.hf_repo, args.hf_file) == (
        "ggml-org/Qwen2.5-Coder-3B-Q8_0-GGUF",
        "qwen2.5-coder-3b-q8_0.gguf",
    )
    assert (args.port, args.ubatch_size, args.ctx_size, args.cache_reuse) == (8012, 1024, 0, 256)
    args = parse_flags("--port", 9000, "--fim-qwen-7b-spec", "-c", 4096)
    assert (args.port, args.ctx_size, args.spec_draft_model) == (9000, 4096, "qwen2.5-coder-0.5b-q8_0.gguf")
