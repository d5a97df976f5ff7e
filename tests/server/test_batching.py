"""Requests that share the engine: each gets what it would get alone, and none can hold up or harm another."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from refllm.engine.prefix_cache import common_prefix
from tests.engine.pausing import paused
from tests.server.serving import (
    CHAT,
    HELLO,
    LETTERS,
    THINKING,
    WEATHER,
    answer_on,
    saying,
    serving,
    slowed,
    until,
)
from tests.tiny_models import tiny_model

STORY = "Once upon a time there was a little system that read one token after another. "


def prompt_of(client, messages):
    return client.model.chat_prompt(messages).tokens


def test_sixteen_clients_at_once_get_what_they_get_alone(client):
    def ask(i, cache_prompt=True):
        messages = [{"role": "user", "content": STORY * (i % 5) + f"Question {i}"}]
        sampling = {"temperature": 1.2, "seed": i, "repeat_penalty": 1.1} if i % 2 else {}
        events = client.chat(messages, stream=True, logprobs=True, max_tokens=20 + i, ignore_eos=True,
                             cache_prompt=cache_prompt, **sampling)  # fmt: skip
        return [event["choices"] for event in events]

    alone = [ask(i, cache_prompt=False) for i in range(16)]
    engine = client.model.engine
    client.model.clear_cache()
    with ThreadPoolExecutor(16) as pool:
        with paused(engine) as scheduler:
            together, n_steps = pool.map(ask, range(16)), scheduler.n_steps
            until(lambda: len(engine.jobs) == 16)
        assert list(together) == alone  # the log-probabilities too, to the last bit
    assert engine.scheduler.n_steps - n_steps < 60  # one by one, they take over 400


def test_a_later_turn_computes_only_what_follows_the_common_prefix(client):
    messages = [{"role": "system", "content": STORY * 3}, *HELLO]
    first = client.chat(messages, grammar=LETTERS, logprobs=True, ignore_eos=True)["choices"][0]
    computed = prompt_of(client, messages) + [entry["id"] for entry in first["logprobs"]["content"][:-1]]
    client.chat([{"role": "user", "content": "Someone else asks in between"}])

    messages += [first["message"], {"role": "user", "content": "And then?"}]
    second, prompt = client.chat(messages), prompt_of(client, messages)
    n_common = common_prefix(computed, prompt)
    assert (second["timings"]["cache_n"], second["timings"]["prompt_n"]) == (n_common, len(prompt) - n_common)
    assert n_common >= len(computed) - 7
    fresh = client.chat(messages, cache_prompt=False)
    assert fresh["timings"]["cache_n"] == 0 and fresh["choices"] == second["choices"]


def test_cache_reuse_keeps_what_follows_a_cut(coder):
    before = list(range(10, 310))
    after = before[:50] + before[80:] + [7]
    with serving(coder, "--cache-reuse", 32) as client:
        for fields, n_computed in (({}, 1), ({"n_cache_reuse": 0}, 221)):
            client.model.clear_cache()
            client.complete(before)
            assert client.complete(after, **fields)["timings"]["prompt_n"] == n_computed


def test_a_stream_flows_while_a_long_prompt_is_read(client):
    engine = client.model.engine
    with slowed(client.model):
        stream = client.send("/completion", {"prompt": "Hi", "stream": True, "ignore_eos": True})
        job = until(lambda: next((job for job in engine.jobs if job.timings.n_generated), None))
        with paused(engine):
            long = client.send("/completion", {"prompt": [9] * 1000, "n_predict": 1, "cache_prompt": False})
            until(lambda: len(engine.jobs) == 2)
            n_before = job.timings.n_generated
        assert answer_on(long).status == 200
        assert job.timings.n_generated - n_before >= 6
        stream.close()
        until(lambda: not engine.jobs)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("in_prefill", [True, False])
def test_a_dropped_request_is_cancelled(coder, stream, in_prefill):
    with serving(coder, "-np", 1, "-b", 8) as client:
        with slowed(client.model):
            body = {"prompt": [5] * (4000 if in_prefill else 4), "stream": stream, "ignore_eos": True}
            connection = client.send("/v1/completions", body)
            (job,) = until(lambda: list(client.model.engine.scheduler.running))
            until(lambda: job.timings.n_prompt if in_prefill else job.timings.n_generated)
            connection.close()
            assert client.complete(n_predict=1)["tokens_predicted"] == 1
        assert job.finish_reason == "cancelled" and job.in_prefill == in_prefill
        until(lambda: client.server.service.n_admitted == 0)


def test_a_request_that_fails_midway_harms_no_other(client):
    expected = client.chat(max_tokens=20)["choices"]
    (b,) = client.post("/tokenize", content="~")["tokens"]
    doomed = {"messages": HELLO, "grammar": 'root ::= "a~"', "logit_bias": [[b, False]]}
    with paused(client.model.engine):
        good = client.send(CHAT, {"messages": HELLO, "temperature": 0, "max_tokens": 20})
        whole, streamed = client.send(CHAT, doomed), client.send(CHAT, doomed | {"stream": True})
        until(lambda: len(client.model.engine.jobs) == 3)
    assert answer_on(good).json["choices"] == expected
    assert answer_on(whole).status == 400
    *_, said, failure = answer_on(streamed).events
    assert (
        said["choices"][0]["delta"] == {"content": "a"} and "no token is left" in failure["error"]["message"]
    )


@pytest.mark.slow
def test_a_client_that_stops_reading_is_dropped(coder, caplog):
    with serving(coder, "--timeout", 0.5) as client:
        body = {"prompt": "Hi", "stream": True, "n_probs": 100, "n": 4, "ignore_eos": True}
        connection = client.send("/completion", body)
        until(lambda: "has read nothing" in caplog.text)
        until(lambda: not client.model.engine.jobs and not client.server.service.n_admitted)
        connection.close()


def test_a_fault_in_the_engine_is_a_500_for_that_request_alone(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(client.model.engine.runner, "start", lambda *args: 1 / 0)
        answer = client.ask(CHAT, {"messages": HELLO})
    assert (answer.status, answer.json["error"]["type"]) == (500, "server_error")
    assert client.chat()["choices"][0]["message"]["content"]


def test_a_silent_stream_is_kept_open_with_comments(coder):
    with serving(coder, "--sse-ping-interval", 0.01) as client, paused(client.model.engine):
        connection = client.send(CHAT, {"messages": HELLO, "stream": True})
        assert connection.getresponse().read(6) == b":\n\n:\n\n"
        connection.close()


@pytest.mark.parametrize("busy_with", ["prompt", "call"])
def test_comments_go_on_while_the_engine_works_but_has_nothing_to_send(coder, busy_with):
    call = '<tool_call>{"name": "weather", "arguments": {"city": "%s"}}' % ("z" * 40)
    body = {
        "prompt": {"messages": [{"role": "user", "content": "z" * 400}], "max_tokens": 1},
        "call": {"messages": HELLO, "tools": [WEATHER], "grammar": saying(call)},
    }[busy_with]
    flags = ("-b", 8) if busy_with == "prompt" else ()
    with serving(coder, "--sse-ping-interval", 0.2, *flags) as client, slowed(client.model):
        assert client.ask(CHAT, body | {"stream": True}).text.count(":\n\n") >= 2


def test_a_recurrent_model_resumes_near_the_last_prompts_end_though_thinking_is_dropped(tmp_path):
    path = tiny_model(tmp_path / "tiny.gguf", "Q8_0", like="qwen35")
    with serving(path, "--chat-template", THINKING) as client:
        messages = [{"role": "system", "content": STORY * 5}, *HELLO]
        body = {"grammar": saying("Yes."), "reasoning_budget_tokens": 40, "max_tokens": 60, "logprobs": True}
        first = client.chat(messages, **body)
        for _ in range(2):
            assert first["choices"][0]["message"]["reasoning_content"]
            messages += [first["choices"][0]["message"], *HELLO]
            later = client.chat(messages, **body)
            assert 0 < first["usage"]["prompt_tokens"] - later["timings"]["cache_n"] <= 32
            first = later
        assert client.chat(messages, cache_prompt=False, **body)["choices"] == later["choices"]
