"""Beside the worst legal request of each kind, a plain stream goes on, and memory stays bounded."""

import asyncio
import http.client
import json
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from refllm.api import GenerationOptions, Grammar, Sampling
from refllm.api.replies import logprob_entries
from refllm.cancellation import CancelScope
from refllm.engine.dry import find_breakers
from refllm.engine.gbnf import gbnf_to_lark
from refllm.engine.logprobs import Logprobs
from refllm.errors import Cancelled, InvalidInputError
from refllm.grammars import limits as grammar_limits
from refllm.grammars.schema import MAX_PROPERTIES
from refllm.server import service, workers
from refllm.server import settings as limits
from refllm.text import sandbox as template_sandbox
from tests.outside import needs_signals
from tests.real_models import smollm2
from tests.server.serving import CHAT, HELLO, WEATHER, answer_on, serve_command, serving, slowed, until

ENDLESS = {"messages": HELLO, "ignore_eos": True, "temperature": 0}
SHORT = {"messages": HELLO, "max_tokens": 1}


def optional_properties(n):
    return {"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(n)}}


@contextmanager
def held_preparation(model):
    """Chats with tools stay in their worker thread until the block ends. Yields those that have begun."""
    begun, released, chat_prompt = [], threading.Event(), model.chat_prompt

    def hold(messages, options):
        if options.tools:
            begun.append(messages[0]["content"])
            released.wait()
        return chat_prompt(messages, options)

    model.chat_prompt = hold
    try:
        yield begun
    finally:
        released.set()
        del model.chat_prompt


def test_costly_requests_delay_no_plain_one_and_their_work_ends_with_their_clients(coder):
    def costly(name):
        return SHORT | {"messages": [{"role": "user", "content": name}], "tools": [WEATHER]}

    with serving(coder) as client:
        with held_preparation(client.model) as begun:
            connections = [client.send(CHAT, costly(str(i))) for i in range(6)]
            until(lambda: begun and client.server.service.n_admitted == 6)
            assert client.ask(CHAT, SHORT).status == 200
            for connection in connections:
                connection.close()
            until(lambda: not client.server.service.n_admitted)
        assert client.ask(CHAT, costly("last")).status == 200
        assert len(begun) == 1 and client.server.service.totals["n_generated"] <= 2


@pytest.mark.parametrize(
    ("worker", "body"),
    [
        (template_sandbox._worker, {"tools": [WEATHER]}),
        (grammar_limits._worker, {"grammar": 'root ::= "never compiled"'}),
    ],
    ids=["template", "grammar"],
)
def test_a_child_process_is_killed_when_its_client_leaves(client, worker, body, monkeypatch):
    """The child is suspended, so it would never answer and its own time limit cannot end it."""
    client.chat(tools=[WEATHER], max_tokens=1)
    child = psutil.Process(worker._running_process().pid)
    asked, exchange = threading.Event(), worker._exchange
    monkeypatch.setattr(worker, "_exchange", lambda *args: (asked.set(), exchange(*args))[1])
    child.suspend()
    try:
        with closing(client.send(CHAT, SHORT | body)):
            until(asked.is_set)
        until(lambda: not child.is_running())
    finally:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    assert client.ask(CHAT, SHORT | body).status == 200


@pytest.mark.parametrize(
    "work",
    [
        lambda model: Grammar.from_json_schema(optional_properties(10)),
        lambda model: gbnf_to_lark('root ::= "a"', int),
        lambda model: model.chat_prompt(HELLO),
        lambda model: model.tokenize("Hello"),
        lambda model: find_breakers(["a"], model.vocabulary),
        lambda model: logprob_entries(model.vocabulary.piece, [Logprobs(1, 0.0, [])], with_ids=False),
    ],
    ids=["schema", "grammar", "template", "tokenizing", "dry", "logprobs"],
)
def test_each_kind_of_work_stops_when_it_is_cancelled_or_out_of_time(client, work):
    scope = CancelScope()
    with pytest.raises(InvalidInputError, match="takes over"):
        scope.run(-1, work, client.model)
    scope.cancelled = True
    with pytest.raises(Cancelled):
        scope.run(60, work, client.model)
    work(client.model)


def test_many_short_pieces_of_costly_work_rest_as_a_long_one_does(monkeypatch):
    clock = SimpleNamespace(worked=0.0, slept=0.0)
    clock.thread_time = lambda: clock.worked
    clock.monotonic = lambda: clock.worked + clock.slept
    clock.sleep = lambda seconds: setattr(clock, "slept", clock.slept + seconds)
    monkeypatch.setattr(workers, "time", clock)

    async def work_for_10_s():
        with closing(workers.WorkQueue(1, rests=True)) as queue:
            for _ in range(200):
                await queue.run(lambda: setattr(clock, "worked", clock.worked + 0.05))

    asyncio.run(work_for_10_s())
    assert 9.5 < clock.slept < 10


def test_preparation_has_a_time_limit(client, monkeypatch):
    monkeypatch.setattr(service, "MAX_PREPARATION_S", 0.001)
    answer = client.ask(CHAT, SHORT | {"n": 128, "json_schema": optional_properties(200)})
    assert answer.status == 400 and "preparing this request takes over" in answer.text
    until(lambda: not client.model.engine.jobs)


def test_large_bodies_share_a_budget_that_small_ones_do_not_need(coder):
    large = SHORT | {"user": "x" * 100_000}
    with serving(coder, "--max-body-size", 0.1) as client:
        with held_preparation(client.model):
            held = [client.send(CHAT, large | {"tools": [WEATHER]}) for _ in range(limits.MAX_LARGE_BODIES)]
            until(lambda: client.server._state.n_large_bytes > limits.MAX_LARGE_BODIES * 100_000)
            assert client.ask(CHAT, large).status == 503
            assert client.ask(CHAT, SHORT).status == 200
        assert {answer_on(connection).status for connection in held} == {200}
        assert client.ask(CHAT, large).status == 200


def test_log_probabilities_with_no_token_limit_end_at_their_own(client, monkeypatch):
    monkeypatch.setattr(service, "MAX_LOGPROBS", 60)
    reply = client.post(CHAT, n=2, logprobs=True, top_logprobs=2, **ENDLESS)
    assert reply["usage"]["completion_tokens"] == 20 and reply["choices"][0]["finish_reason"] == "length"


def test_a_request_with_many_choices_takes_turns_with_a_later_one(coder):
    with serving(coder, "-np", 2) as client, slowed(client.model, 0.005):
        engine = client.model.engine
        with closing(client.send(CHAT, ENDLESS | {"n": 100, "max_tokens": 20})):
            until(lambda: len(engine.jobs) > 90)
            assert client.ask(CHAT, SHORT).status == 200
            assert len(engine.jobs) > 50


def test_a_job_that_is_slow_to_sample_sits_out_steps_and_writes_the_same_tokens(client):
    def slow(tokens, logits):
        deadline = time.thread_time() + 0.06
        while time.thread_time() < deadline:
            pass
        return logits

    model = client.model
    options = GenerationOptions(sampling=Sampling(seed=0, ignore_eos=True), max_tokens=40)
    with slowed(model, 0.002):
        costly = model.generate("Hi", replace(options, logits_processors=[slow]))
        plain = model.generate("Hi", options).wait()
        n_meanwhile = len(costly.tokens)
        until(lambda: len(costly.tokens) > n_meanwhile + 1)  # alone, it has every step
        costly.cancel()
    assert n_meanwhile < 25
    assert costly.wait().tokens == plain.tokens[: len(costly.tokens)]


N_CTX = 8192  # which the timed stream must not fill
SORTING = {"top_k": 0, "top_p": 1, "min_p": 0, "typical_p": 0.999999, "temperature": 5, "ignore_eos": True}
PROMPT = {"prompt": "Once upon a time", "n": 3}
FULL_CONTEXT = {"prompt": list(range(100, 98 + N_CTX)), "max_tokens": 1, "cache_prompt": False}
MANY_TOOLS = [
    {"type": "function", "function": {"name": f"f{i}", "parameters": optional_properties(60)}}
    for i in range(250)
]
WORST = {
    "prefill": ("/completion", FULL_CONTEXT | {"n": 128}),
    "short prompts": ("/completion", FULL_CONTEXT | {"prompt": list(range(100, 200))}),
    "scoring": (
        "/v1/completions",
        FULL_CONTEXT | {"prompt": list(range(limits.MAX_LOGPROBS // 102)), "echo": True, "logprobs": 100},
    ),
    "embeddings": ("/v1/embeddings", {"input": [FULL_CONTEXT["prompt"]] * 100}),
    "tools": (CHAT, SHORT | {"tools": MANY_TOOLS}),
    "largest schema": (CHAT, SHORT | {"json_schema": optional_properties(MAX_PROPERTIES)}),
    "schema": (CHAT, SHORT | {"json_schema": optional_properties(15_000)}),
    "schemas": (CHAT, SHORT | {"json_schema": optional_properties(450), "n": 128}),
    "grammar": ("/completion", PROMPT | {"grammar": 'root ::= (root root | [a-z ] | [a-z ] root)+ "@"'}),
    "template": (CHAT, SHORT | {"messages": HELLO * limits.MAX_MESSAGES}),
    "samplers": ("/completion", PROMPT | SORTING | {"samplers": ["typ_p"] * limits.MAX_SAMPLERS}),
    "dry": (
        "/completion",
        PROMPT | SORTING | {"dry_multiplier": 1, "dry_sequence_breakers": ["e" * n for n in range(1, 65)]},
    ),
    "biases": (
        "/completion",
        PROMPT | {"n": 128, "seed": 1, "logit_bias": [[i, 1] for i in range(limits.MAX_BIASES)]},
    ),
    "stops": ("/completion", PROMPT | SORTING | {"stop": [" " * 1023 + chr(n) for n in range(200, 264)]}),
    "logprobs": ("/v1/completions", PROMPT | {"logprobs": 100, "ignore_eos": True}),
    "tokenize": ("/tokenize", {"content": "Llamas é " * (2**20 // 9), "with_pieces": True}),
    "long text": ("/completion", {"prompt": "🦙" * 2**19}),
    "values": (CHAT, SHORT | {"user": [{}] * (limits.MAX_VALUES // 2 - 10)}),
}
WINDOW_S = 8


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    log = tmp_path_factory.mktemp("soak") / "log"
    with serve_command(log, "-m", smollm2(), "-c", N_CTX, "-t", 1, "-np", 4) as client:
        yield client


@pytest.mark.peer
@pytest.mark.parametrize("kind", WORST)
def test_a_plain_stream_keeps_a_third_of_its_speed_and_memory_grows_by_under_500_mb(process, kind):
    """The request is sent again whenever it has been answered, for as long as the stream is timed."""
    server = psutil.Process(process.process.pid)
    path, body = WORST[kind]
    data = json.dumps(body, ensure_ascii=False).encode()
    statuses, connections, done = [], [], threading.Event()

    def memory():
        return sum(each.memory_info().rss for each in [server, *server.children()]) / 1e6

    def repeat():
        while not done.is_set():
            connections.append(process.send(path, data))
            response = connections[-1].getresponse()
            statuses.append(response.status)
            response.read()

    def speed(seconds):
        """Tokens a second, and the most memory in use meanwhile."""
        first, started, peak = n_decoded(), time.monotonic(), 0
        while time.monotonic() < started + seconds:
            peak = max(peak, memory())
            time.sleep(0.05)
        return (n_decoded() - first) / (time.monotonic() - started), peak

    def n_running():
        return sum(slot["is_processing"] for slot in process.ask("/slots").json)

    def n_decoded():
        return process.ask("/slots").json[0]["next_token"][0]["n_decoded"]

    process.chat(n=2)  # once this is answered, the last test's preparation is over too
    until(lambda: not n_running())
    with closing(process.send(CHAT, ENDLESS | {"stream": True})) as stream:
        stream.getresponse().readline()
        alone, before = speed(WINDOW_S / 2)
        sender = threading.Thread(target=lambda: _ignoring_disconnects(repeat), daemon=True)
        sender.start()
        beside, peak = speed(WINDOW_S)
        until(lambda: statuses or n_running() > 1 or not sender.is_alive())  # it was served, or refused
        assert sender.is_alive()
        peak = max(peak, memory())
        done.set()
        if open_socket := connections[-1].sock:
            open_socket.shutdown(socket.SHUT_RDWR)
        sender.join()
    for connection in connections:
        connection.close()
    print(f"{kind}: {beside / alone:.2f} of {alone:.0f} tokens/s, +{peak - before:.0f} MB, {set(statuses)}")
    assert set(statuses) <= {200, 400}
    assert beside >= alone / 3 and peak - before < 500


@pytest.mark.slow
def test_the_largest_reply_of_log_probabilities_takes_under_500_mb(coder, tmp_path):
    body = {"prompt": [300] * 40, "echo": True, "logprobs": 100, "n": 128, "max_tokens": 0}
    with serve_command(tmp_path / "log", "-m", coder, "-t", 1) as client, ThreadPoolExecutor(1) as pool:
        server = psutil.Process(client.process.pid)
        before = peak = server.memory_info().rss
        answer = pool.submit(client.ask, "/v1/completions", body)
        while not answer.done():
            peak = max(peak, server.memory_info().rss)
            time.sleep(0.01)
        print(f"+{(peak - before) / 1e6:.0f} MB")
        assert answer.result().status == 200 and peak - before < 500e6


def _ignoring_disconnects(function):
    with suppress(OSError, http.client.HTTPException):
        function()


@pytest.mark.slow
@needs_signals
def test_sigterm_does_not_wait_for_the_work_of_clients_that_have_left(coder, tmp_path):
    endless = "{% for a in range(99999) if tools %}{% for b in range(99999) %}{% endfor %}{% endfor %}Hi"
    with serve_command(tmp_path / "log", "-m", coder, "-t", 1, "--chat-template", endless) as client:
        connections = [client.send(CHAT, SHORT | {"tools": [WEATHER]}) for _ in range(4)]
        time.sleep(1)
        for connection in connections:
            connection.close()
        client.process.send_signal(signal.SIGTERM)
        assert client.process.wait(timeout=5) == 0
