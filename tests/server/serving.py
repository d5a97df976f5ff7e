"""Servers on a free loopback port, in this process or as a command, and a plain client for them."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np

from refllm.api import GenerationOptions
from refllm.cli import serve
from refllm.cli.load_flags import load_model
from refllm.cli.parser import Parser
from refllm.server.running import Server
from refllm.text.vocabulary import TokenType
from tests.outside import ROOT, peer_path
from tests.tiny_models import tiny_model
from tests.tiny_vocab import N_VOCAB, bpe_metadata

PATIENCE = 600  # seconds; a first run compiles kernels
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
LETTERS = "root ::= [a-z ]+"  # keeps a random model's output printable
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Paris", "Rome"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
# As in Qwen3.5, the prompt opens the thinking, and earlier turns are written without theirs.
THINKING = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}"
    "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)


def coder_model(path, **changes):
    """The tiny model, with the tokens for filling in the middle."""
    metadata = bpe_metadata()
    metadata["tokenizer.ggml.tokens"] += FIM
    types = np.append(metadata["tokenizer.ggml.token_type"], [TokenType.CONTROL] * len(FIM))
    metadata["tokenizer.ggml.token_type"] = types.astype(np.int32)
    return tiny_model(path, "Q8_0", metadata=metadata, n_vocab=N_VOCAB + len(FIM), **changes)


def saying(text):
    """The grammar that makes any model write this."""
    return "root ::= " + json.dumps(text, ensure_ascii=False)


def joined(events, field="content", index=0):
    choices = [choice for event in events for choice in event["choices"] if choice["index"] == index]
    return "".join(choice["delta"].get(field) or "" for choice in choices)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        data = [line.removeprefix("data: ") for line in self.text.split("\n") if line.startswith("data: ")]
        return [json.loads(item) for item in data if item != "[DONE]"]

    @property
    def event_names(self):
        return re.findall(r"^event: (.*)\ndata: ", self.text, re.MULTILINE)


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def send(self, path, body=None, headers=None, method=None):
        """The connection, with the answer not yet read."""
        data = json.dumps(body) if isinstance(body, dict) else body
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def ask(self, *args, **options):
        return answer_on(self.send(*args, **options))

    def post(self, path, **body):
        """The JSON of a request that must succeed; for a stream, the list of its events."""
        answer = self.ask(path, body)
        assert answer.status == 200, answer.text
        return answer.events if body.get("stream") else answer.json

    def chat(self, messages=HELLO, **body):
        return self.post(CHAT, messages=messages, **{"temperature": 0, "max_tokens": 8} | body)

    def complete(self, prompt="Once upon", **body):
        return self.post("/completion", prompt=prompt, **{"temperature": 0, "n_predict": 8} | body)

    def is_ready(self):
        try:
            return self.ask("/health").status == 200
        except ConnectionError:
            return False


def answer_on(connection):
    with closing(connection):
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read().decode())


def parse_flags(*flags):
    parser = Parser("refllm serve")
    serve.add_arguments(parser)
    return parser.parse_args(list(map(str, flags)))


@contextmanager
def serving(path, *flags):
    """A client, with the `model` and `server` that answer it."""
    args = parse_flags("-m", path, "--port", 0, "-t", 1, "-np", 4, *flags)
    with load_model(args, n_sequences=args.parallel) as model, Server(serve.server_settings(args)) as server:
        server.serve(model)
        client = Client(server.port)
        client.model, client.server = model, server
        yield client


class Script:
    """A logits processor that makes the model write given replies, one for each request in turn."""

    def __init__(self, model):
        self._tokenizer = model.tokenizer
        self.say()

    def say(self, *replies):
        """A reply is a text, or a text and the exception that follows it."""
        self.prompts = []
        self._replies = list(replies)
        self._context = None
        self._left = []

    def __call__(self, tokens, logits):
        if tokens[:-1].tolist() == self._context and tokens[-1] in self._left:
            del self._left[: self._left.index(tokens[-1]) + 1]
        else:
            self.prompts.append(self._tokenizer.decode(tokens.tolist(), special=True).decode())
            reply = self._replies.pop(0)
            text, ending = (reply, self._tokenizer.eos) if isinstance(reply, str) else reply
            self._left = [*self._tokenizer.encode(text, add_special=False, parse_special=True), ending]
        self._context = tokens.tolist()
        if isinstance(self._left[0], Exception):
            raise self._left[0]
        for token in self._left:  # where a grammar allows no white space, the model leaves it out
            if isinstance(token, int) and not self._tokenizer.piece(token, special=True).isspace():
                logits[token] = 500
                break
        logits[self._left[0]] = 1000
        return logits


def point_clients_at(server, monkeypatch):
    """As a user would point agent frameworks at a server. None of them may send traces anywhere."""
    for name, value in {
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": "none",
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_KEY": "none",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
        "OTEL_SDK_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)


def call_text(name, **arguments):
    """A call, in the syntax that a template with none of its own is taught."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@contextmanager
def scripted(path, *flags):
    """A client, with the `script` that its model follows."""
    with serving(path, *flags) as client:
        client.script = Script(client.model)
        client.server.serve(client.model, GenerationOptions(logits_processors=[client.script]))
        yield client


@contextmanager
def slowed(model, seconds=0.02):
    """Make every forward pass take a while, as a real model's does."""
    runner, start = model.engine.runner, model.engine.runner.start
    runner.start = lambda *args, **options: (time.sleep(seconds), start(*args, **options))[1]
    try:
        yield
    finally:
        del runner.start


@contextmanager
def _process(command, log, env):
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, env=os.environ | env
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def _alive(process, log):
    assert process.poll() is None, log.read_text()
    return True


@contextmanager
def serve_command(log, *flags, env=None, wait=True):
    """A client, with the `process` of `refllm serve`."""
    command = [sys.executable, "-m", "refllm", "serve", "--port", 0, *flags]
    with _process(command, log, {"PYTHONPATH": str(ROOT), **(env or {})}) as process:
        port = until(lambda: _alive(process, log) and re.search(r"listening on \S+:(\d+)\n", log.read_text()))
        client = Client(int(port[1]))
        client.process = process
        if wait:
            until(lambda: _alive(process, log) and client.is_ready())
        yield client


@contextmanager
def llama_server(log, *flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        client = Client(probe.getsockname()[1])
    command = [peer_path("build/bin/llama-server"), "--host", "127.0.0.1", "--port", client.port, *flags]
    with _process(command, log, {}) as process:
        until(lambda: _alive(process, log) and client.is_ready())
        yield client
