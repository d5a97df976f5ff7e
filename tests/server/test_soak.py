"""Two thousand mixed requests from 32 clients, some of them rude."""

import gc
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from refllm.api.task import Task
from tests.server.serving import CHAT, WEATHER, serving, until
from tests.server.test_refusals import GOOD
from tests.tiny_models import tiny_model

WORDS = ["once", "upon", "a", "time", "the", "weather", "in", "Paris", "é", "\n", "🦙"]


def one_request(client, number):
    """Returns what kind it was and the status, or None for a request that was dropped."""
    rng = random.Random(number)
    text = "Once upon a time " * rng.randrange(8) + " ".join(rng.choices(WORDS, k=rng.randint(1, 40)))
    common = {"max_tokens": rng.randint(0, 16), "stream": rng.random() < 0.5, "seed": number}
    chat = common | {"messages": [{"role": "user", "content": text}]}
    good = [
        (CHAT, chat),
        (CHAT, chat | {"n": 3, "logprobs": True, "top_logprobs": 3}),
        (CHAT, chat | {"tools": [WEATHER], "tool_choice": "required"}),
        (CHAT, chat | {"response_format": {"type": "json_object"}}),
        ("/v1/completions", common | {"prompt": text, "echo": True, "logprobs": 1}),
        ("/completion", common | {"prompt": text, "stop": ["e"], "dry_multiplier": 1}),
        ("/v1/embeddings", {"input": [text, "a"]}),
        ("/tokenize", {"content": text}),
        (rng.choice(["/slots", "/metrics", "/props"]), None),
    ]
    bad = [
        (rng.choice(list(GOOD)), rng.randbytes(rng.randrange(200))),
        (CHAT, chat | {"grammar": "root ::= ("}),
        (CHAT, chat | {"top_p": "high"}),
        ("/completion", {"prompt": [[5] * 10, [5] * 5000]}),  # fails once its first half is queued
    ]
    kind = rng.choices(["good", "bad", "dropped", "cut short"], [70, 15, 10, 5])[0]
    if kind in ("good", "bad"):
        answer = client.ask(*rng.choice(good if kind == "good" else bad))
        assert kind == "bad" or '{"error":' not in answer.text, answer.text
        return kind, answer.status
    if kind == "dropped":
        connection = client.send(CHAT, chat | {"max_tokens": -1, "ignore_eos": True})
    else:
        connection = client.send(CHAT, b'{"messages": [', {"Content-Length": "1000"})
    time.sleep(rng.random() * 0.2)
    connection.close()
    return kind, None


@pytest.mark.peer
@pytest.mark.parametrize("like", ["llama", "qwen35"])
def test_the_server_stays_up_and_gives_everything_back(tmp_path, caplog, like):
    path = tiny_model(tmp_path / "tiny.gguf", "Q8_0", like=like)
    outcomes, memory = Counter(), []
    with serving(path, "-np", 8, "-c", 1024) as client, ThreadPoolExecutor(32) as pool:
        engine, expected = client.model.engine, client.chat()["choices"]
        for start in range(0, 2000, 500):
            outcomes.update(pool.map(lambda number: one_request(client, number), range(start, start + 500)))
            until(lambda: not engine.jobs and not client.server.service.n_admitted)
            memory.append(psutil.Process().memory_info().rss / 2**20)
        print(dict(outcomes), [round(mib) for mib in memory], "MiB")

        assert set(outcomes) == {("good", 200), ("bad", 400), ("dropped", None), ("cut short", None)}
        assert not [record for record in caplog.records if record.levelname == "ERROR"]
        assert memory[-1] - memory[1] < 15
        assert client.chat()["choices"] == expected
        client.model.clear_cache()
        assert "refllm:cache_pages_used 0\n" in client.ask("/metrics").text
        gc.collect()
        assert sum(type(item) in Task.__subclasses__() for item in gc.get_objects()) < 10
