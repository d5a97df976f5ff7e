"""The same requests, sent to refllm and to a live llama-server."""

import re
from contextlib import closing

import pytest

from tests.outside import peer_path
from tests.real_models import smollm2
from tests.server.serving import CHAT, HELLO, WEATHER, joined, llama_server, saying, serving, until

pytestmark = pytest.mark.peer

SHORT = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "logit_bias": [[5, 1]]}
FORCED = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
STREAM = {"stream": True}
EXTRAS = STREAM | {
    "stream_options": {"include_usage": True},
    "timings_per_token": True,
    "return_progress": True,
}
INFILL = {
    "input_prefix": "def f(",
    "input_suffix": "):",
    "prompt": "x",
    "input_extra": [{"text": "a = 1", "filename": "a.py"}],
}
TOOLS_TEMPLATE = "source/models/templates/Qwen-Qwen3-0.6B.jinja"

REQUESTS = [
    *((path, None) for path in ("/health", "/v1/models", "/props", "/no-such-path")),
    *(
        (path, SHORT | body | mode)
        for path, body in [
            (CHAT, {"messages": HELLO}),
            (CHAT, {"messages": HELLO, "n": 2, "logprobs": True, "top_logprobs": 2}),
            (CHAT, {"messages": HELLO, "ignore_eos": False, "reasoning_effort": "none"} | FORCED),
            ("/v1/completions", {"prompt": "Hello", "logprobs": 2}),
            ("/completion", {"prompt": "Hello", "n_probs": 2, "return_tokens": True}),
            ("/infill", INFILL),
        ]
        for mode in ({}, STREAM, EXTRAS)
    ),
    ("/completion", SHORT | {"prompt": ["Hello", "world"]}),
    ("/completion", SHORT | {"prompt": [5] * 2000}),
    (CHAT, {"messages": "Hello"}),
    ("/v1/embeddings", {"input": ["Hello", "world"]}),
    ("/v1/embeddings", {"input": "Hello", "encoding_format": "base64"}),
    ("/embedding", {"content": "Hello"}),
    ("/tokenize", {"content": "Hello é", "with_pieces": True}),
    ("/detokenize", {"tokens": [1, 500]}),
    ("/apply-template", {"messages": HELLO}),
]  # fmt: skip

LEFT_OUT = {
    ".media_marker:str",  # for images in /completion, which we do not take
    ".chat_template_caps.reasoning_effort_levels:list",  # we pass any level to the template
    ".chat_template_caps.reasoning_effort_rejected:list",
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    fim = ",".join(
        f"tokenizer.ggml.fim_{name}_token_id=int:{5 + i}"
        for i, name in enumerate(("pre", "suf", "mid", "sep"))
    )
    flags = (
        "-t",
        1,
        "-np",
        2,
        "-c",
        1024,
        "--embeddings",
        "--pooling",
        "mean",
        "--metrics",
        "--override-kv",
        fim,
    )
    flags += ("--chat-template-file", peer_path(TOOLS_TEMPLATE))
    log, path = tmp_path_factory.mktemp("peer") / "log", smollm2("F16")
    with serving(path, *flags) as ours, llama_server(log, "-m", path, "--kv-unified", *flags) as theirs:
        yield ours, theirs


def fields(value, path=""):
    """Every path that holds something, with its JSON type: {".choices[].index:number", ...}."""
    if isinstance(value, dict):
        return {field for key, item in value.items() for field in fields(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {f"{path}:list"} | {field for item in value for field in fields(item, f"{path}[]")}
    kind = "number" if type(value) in (int, float) else type(value).__name__
    return set() if value is None else {f"{path}:{kind}"}


@pytest.mark.parametrize(("path", "body"), REQUESTS)
def test_a_reply_has_every_field_of_llama_servers(servers, path, body):
    answers = [client.ask(path, body) for client in servers]
    assert answers[0].status == answers[1].status, answers[1].text
    ours, theirs = (fields(a.events if body and body.get("stream") else a.json) for a in answers)
    if body and "tools" in body:  # beside a call, we follow OpenAI: no content, rather than an empty one
        theirs = {field for field in theirs if not field.endswith(".content:str")}
    assert theirs
    assert theirs - ours - LEFT_OUT == set()


def test_slots_and_metrics_have_llama_servers_fields(servers):
    def busy_slot(client):
        with closing(client.send("/completion", {"prompt": "Hi", "ignore_eos": True})):
            return until(lambda: [s for s in client.ask("/slots").json if s["is_processing"]])

    ours, theirs = (fields(busy_slot(client)) for client in servers)
    assert not theirs - ours
    ours, theirs = (set(re.findall(r"# TYPE (.*)", client.ask("/metrics").text)) for client in servers)
    assert theirs
    assert theirs - ours == set()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/completion", {"prompt": "The capital of France is", "n_predict": 8}),
        ("/completion", {"prompt": "1, 2, 3,", "stop": ["6"]}),
        ("/completion", {"prompt": "Hi", "grammar": saying("a\n    b\nc\n    d"), "n_indent": 4}),
        ("/completion", {"prompt": "Hi", "grammar": saying(" there")}),
        ("/infill", INFILL | {"n_predict": 4}),
    ],
)
def test_greedy_completions_are_llama_servers(servers, path, body):
    same = [
        "content",
        "prompt",
        "stop_type",
        "stopping_word",
        "tokens_evaluated",
        "has_new_line",
        "truncated",
    ]
    same += [] if "n_indent" in body else ["tokens", "tokens_predicted", "tokens_cached"]
    ours, theirs = (
        c.post(path, temperature=0, return_tokens=True, response_fields=same, **body) for c in servers
    )
    assert ours == theirs


BEGUN = [*HELLO, {"role": "assistant", "content": "Hello! How"}]


@pytest.mark.parametrize("messages", [HELLO, BEGUN, [*BEGUN, {"role": "user", "content": "Go on"}]])
def test_a_greedy_chat_is_llama_servers(servers, messages):
    ours, theirs = (client.chat(messages, cache_prompt=False) for client in servers)
    assert (ours["choices"][0]["message"], ours["usage"]) == (
        theirs["choices"][0]["message"],
        theirs["usage"],
    )
    ours, theirs = (joined(client.chat(messages, stream=True)) for client in servers)
    assert ours == theirs


def test_embeddings_are_llama_servers(servers):
    ours, theirs = (c.post("/v1/embeddings", input="Hello world")["data"][0]["embedding"] for c in servers)
    assert ours == pytest.approx(theirs, abs=2e-3)
