"""Bad requests, limits and access: each gets a quick error that names its cause."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refllm.server import schema
from refllm.server.running import Server
from refllm.server.settings import ServerSettings
from tests.engine.pausing import paused
from tests.server.serving import CHAT, HELLO, WEATHER, Client, answer_on, serving, until

GOOD = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/completion": {"prompt": "Hi", "n_predict": 1},
    "/infill": {"input_prefix": "a", "input_suffix": "b", "n_predict": 1},
    "/v1/embeddings": {"input": "Hi"},
    "/embedding": {"content": "Hi"},
    "/tokenize": {"content": "Hi"},
    "/detokenize": {"tokens": [5]},
    "/apply-template": {"messages": HELLO},
    "/v1/chat/completions/input_tokens": {"messages": HELLO},
}
GENERATING = {CHAT, "/v1/completions", "/completion", "/infill", "/v1/embeddings", "/embedding"}


def refusal(answer, status=400):
    error = answer.json["error"]
    assert (answer.status, error["code"]) == (status, status) and {"type", "param"} < set(error)
    return error["message"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"messages": [', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b'{"user": "\xff"}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b"{}", "messages"),
        (b'{"messages": [], "temperature": 1e999}', "finite"),
        pytest.param(b'{"a":' + b"[" * 64 + b"]" * 64 + b"}", "nested", id="deep"),
        pytest.param(b"[" * 100_000, "nested", id="very deep"),
        pytest.param(b'{"a":[' + b"0," * 2**20 + b"0]}", "values", id="many values"),
    ],
)
def test_a_malformed_body(client, body, cause):
    assert cause in refusal(client.ask(CHAT, body))


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"max_tokens": -2}, "max_tokens"),
        (CHAT, {"n": 129}, "128"),
        (CHAT, {"messages": []}, "at least one"),
        (CHAT, {"messages": [{"content": "Hi"}]}, "role"),
        (CHAT, {"messages": [{"role": "user", "content": "x" * 2**21}]}, "characters"),
        (CHAT, {"top_logprobs": 2}, "logprobs"),
        (CHAT, {"add_generation_prompt": True, "continue_final_message": True}, "cannot both"),
        (CHAT, {"logprobs": True, "top_logprobs": 101}, "100"),
        (CHAT, {"stop": ["a"] * 65}, "64"),
        (CHAT, {"grammar": "root ::= missing"}, "missing"),
        (CHAT, {"json_schema": {"description": "x" * 2**19}}, "limit"),
        (CHAT, {"tools": [WEATHER] * 5000}, "limit"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"logit_bias": {"99999": 1}}, "99999"),
        (CHAT, {"samplers": ["best"]}, "best"),
        (CHAT, {"lora": [{"id": 0, "scale": 1}]}, "lora"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": "false"}}, "enable_thinking"),
        ("/v1/completions", {"prompt": ["a"] * 65, "n": 2}, "1 to 64"),
        ("/v1/completions", {"prompt": [5, 99999]}, "99999"),
        ("/v1/completions", {"best_of": 3}, "best_of"),
        ("/completion", {"prompt": [5] + ["a"] * 1025}, "1024 strings"),
        (CHAT, {"samplers": ["typ_p"] * 64}, "at most 16"),
        (CHAT, {"n": 128, "logprobs": True, "top_logprobs": 100, "max_tokens": 41}, "40 tokens each"),
        (
            "/v1/completions",
            {"prompt": [5] * 250, "echo": True, "logprobs": 100, "n": 32},
            "log-probabilities",
        ),
        ("/completion", {"prompt": {"prompt_string": "Hi", "multimodal_data": ["AAAA"]}}, "multimodal_data"),
        ("/completion", {"prompt": {"text": "Hi"}}, "prompt"),
        ("/completion", {"image_data": [{"id": 1, "data": "AAAA"}]}, "image_data"),
        ("/completion", {"grammar": 'root ::= "a"', "json_schema": {"type": "string"}}, "only one"),
        ("/infill", {"input_extra": [{"filename": "a"}]}, "input_extra[0].text"),
        ("/v1/embeddings", {"input": ["a", ""]}, "input 1 is empty"),
        ("/v1/embeddings", {"input": ["a", [5] * 1025]}, "input 1 has 1025"),
        ("/v1/embeddings", {"dimensions": 257}, "256"),
        ("/detokenize", {"tokens": [-1]}, "outside the vocabulary"),
    ],
)
def test_a_bad_field(client, path, fields, cause):
    assert cause in refusal(client.ask(path, GOOD[path] | fields))


_SCHEMAS = [body for name, body in vars(schema).items() if name.endswith("Request")]
FIELDS = sorted(
    {name for body in (*_SCHEMAS, schema.SamplingFields) for name in body.model_fields} - {"n_predict"}
)
KEYS = st.sampled_from(["role", "content", "type", "text", "function", "name", "schema", "tool_calls", "5"])
ATOMS = st.sampled_from(
    [None, True, False, -1, 0, 1, 2, 2**31, 10**400, 0.5, -1e300, 1e-300, "", "a", "user", "\0"]
)
VALUES = st.recursive(
    ATOMS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3), max_leaves=6
)


@settings(max_examples=200)
@given(st.sampled_from(list(GOOD)), st.dictionaries(st.sampled_from(FIELDS), VALUES, min_size=1, max_size=2))
def test_no_value_in_any_field_is_a_server_error(client, path, fields):
    answer = client.ask(path, GOOD[path] | fields)
    assert answer.status in (200, 400) and "server_error" not in answer.text, answer.text


def test_nulls_unknown_fields_and_a_byte_order_mark_are_fine(client):
    body = GOOD[CHAT] | dict.fromkeys(["stop", "n", "tools", "seed", "top_k"])
    body |= {"user": "me", "store": False, "response_format": {}}
    assert client.ask(CHAT, json.dumps(body).encode("utf-8-sig")).status == 200


def test_unknown_paths_and_methods(client):
    assert "/v2/chat" in refusal(client.ask("/v2/chat"), 404)
    assert "GET" in refusal(answer := client.ask(CHAT), 405) and answer.headers["Allow"] == "POST"


def test_the_context_is_each_requests_own(coder):
    with serving(coder, "-c", 64, "-np", 4) as client:
        answer = client.ask("/v1/completions", {"prompt": [5] * 200, "stream": True})
        assert "200" in refusal(answer) and "64" in refusal(answer)
        assert "exceeds the available context size" in refusal(answer)
        assert answer.json["error"]["type"] == "exceed_context_size_error"
        prompts = [[5 + i] * 20 for i in range(4)]
        reply = client.post("/v1/completions", prompt=prompts, max_tokens=500, ignore_eos=True)
        assert [choice["finish_reason"] for choice in reply["choices"]] == ["length"] * 4
        assert reply["usage"]["total_tokens"] == 4 * 64


def test_a_templates_complaint_reaches_the_client(coder):
    template = "{% if messages | length > 1 %}{{ raise_exception('Roles must alternate') }}{% endif %}Hi"
    with serving(coder, "--chat-template", template) as client:
        assert "Roles must alternate" in refusal(client.ask(CHAT, {"messages": HELLO * 2}))


def test_the_size_of_a_body_its_time_and_the_queue_are_limited(coder):
    with serving(coder, "--max-body-size", 0.01, "--max-queue", 1, "-np", 1, "--timeout", 2) as client:
        announced = client.send(CHAT, b"", {"Content-Length": str(10**12)})
        assert "--max-body-size" in refusal(answer_on(announced), 413)
        assert "--max-body-size" in refusal(client.ask(CHAT, iter([b" " * 6000] * 2)), 413)

        with paused(client.model.engine):
            waiting = client.send(CHAT, GOOD[CHAT])
            stalled = client.send(CHAT, b"{", {"Content-Length": "100"})
            waiting_too = client.send(CHAT, GOOD[CHAT])
            until(lambda: client.server.service.n_admitted == 2)
            full = client.ask(CHAT, GOOD[CHAT])
            assert "queue" in refusal(full, 503) and full.headers["Retry-After"] == "1"
            assert client.is_ready()
            for path in set(GOOD) - GENERATING:
                assert client.ask(path, GOOD[path]).status == 200
        assert answer_on(waiting).status == answer_on(waiting_too).status == 200
        assert "did not arrive" in refusal(answer_on(stalled), 408)
        assert len(client.chat(n=5)["choices"]) == 5  # alone, a request may be larger than the queue


def test_while_loading_only_the_page_is_served():
    with Server(ServerSettings(port=0)) as server:
        client = Client(server.port)
        for answer in (client.ask("/health"), client.ask("/v1/models"), client.ask(CHAT, GOOD[CHAT])):
            assert refusal(answer, 503) == "Loading model" and answer.headers["Retry-After"]
        assert client.ask("/").status == 200


def test_a_key_is_needed_for_everything_but_health_and_the_page(coder):
    with serving(coder, "--api-key", "one,two") as client:
        for path, body in [
            *GOOD.items(),
            *dict.fromkeys(["/props", "/slots", "/metrics", "/v1/models"]).items(),
        ]:
            refusal(client.ask(path, body), 401)
            assert client.ask(path, body, {"Authorization": "Bearer two"}).status == 200
        for wrong in ("Bearer", "Bearer on", "Bearer one,two", "Bearer é"):
            refusal(client.ask("/props", headers={"Authorization": wrong}), 401)
        assert client.ask("/props", headers={"X-Api-Key": "one", "Host": "llm.example.com"}).status == 200
        assert [client.ask(path).status for path in ("/health", "/", "/chat.js")] == [200] * 3


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://example.com"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:3000", "Host": "localhost:8080"}, 403),
        ({"Origin": "http://example.com:8080", "Host": "example.com:8080"}, 403),
        ({"Host": "localhost.example.com"}, 403),
        ({"Origin": "http://localhost:8080", "Host": "localhost:8080"}, 200),
        ({"Origin": "http://[::1]:8080", "Host": "[::1]:8080"}, 200),
        ({"Host": "host.docker.internal:8080"}, 200),
    ],
)
def test_only_the_servers_own_page_may_use_it(client, headers, status):
    answer = client.ask("/tokenize", GOOD["/tokenize"], headers | {"Content-Type": "text/plain"})
    assert answer.status == status and "Access-Control-Allow-Origin" not in answer.headers


@pytest.mark.parametrize(
    ("site", "status"), [("cross-site", 403), ("same-site", 403), ("same-origin", 200), ("none", 200)]
)
def test_another_pages_images_and_links_reach_only_the_chat_page(client, site, status):
    assert [client.ask(path, headers={"Sec-Fetch-Site": site}).status for path in ("/props", "/")] == [
        status,
        200,
    ]


def test_a_listed_origin_gets_cors_headers_and_no_other_does(coder):
    with serving(coder, "--cors-origins", "https://App.example.com/", "--api-key", "k") as client:
        ours, other = {"Origin": "https://app.example.com"}, {"Origin": "https://example.com"}
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        key = {"Authorization": "Bearer k"}
        for answer in (
            client.ask(CHAT, headers=ours | asking, method="OPTIONS"),
            client.ask(CHAT, GOOD[CHAT] | {"stream": True}, ours | key),
        ):
            assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (200, ours["Origin"])
        assert client.ask(CHAT, headers=other | asking, method="OPTIONS").status == 400
        refusal(client.ask(CHAT, GOOD[CHAT], other | key), 403)
