"""Time `refllm serve` against llama-server on 1,000 short texts: embedding, or with a reranker, ranking.

    python benchmarks/embeddings.py -m MODEL.gguf --peer ~/.cache/refllm-peer/build/bin/llama-server

The texts are runs of 5 to 25 words of English prose, and one client sends them. refllm has its defaults.
llama-server has 32 slots, with which it is faster than with its default 4. The servers take turns, and the
medians are shown.
"""

import argparse
import http.client
import json
import random
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from server import REFLLM, running

from refllm.files import open_model
from refllm.machine import usable_cores
from refllm.models.pooling import has_rank_head

PROSE = Path(__file__).parent.parent / "tests" / "data" / "prose.txt"
QUERY = "What did they find at the end of the road?"
N_TEXTS = 1000
MANY_SLOTS = ["-np", "32", "-c", "16384"]


def short_texts() -> list[str]:
    rng = random.Random(0)
    words = PROSE.read_text(encoding="utf-8").split()
    starts = rng.choices(range(len(words) - 25), k=N_TEXTS)
    return [" ".join(words[start : start + rng.randint(5, 25)]) for start in starts]


def texts_per_second(port: int, texts: list[str], per_request: int, ranks: bool) -> float:
    """The clock stops before the replies are parsed, which would take the servers' cores."""
    replies = []
    started = time.perf_counter()
    for first in range(0, len(texts), per_request):
        part = texts[first : first + per_request]
        body = {"query": QUERY, "documents": part} if ranks else {"input": part}
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/v1/rerank" if ranks else "/v1/embeddings", json.dumps(body))
            replies.append(connection.getresponse().read())
    seconds = time.perf_counter() - started
    assert sum(len(json.loads(reply)["results" if ranks else "data"]) for reply in replies) == len(texts)
    return len(texts) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("--peer", help="a native llama-server")
    parser.add_argument("-t", "--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--per-request", type=int, nargs="+", default=[N_TEXTS], help="texts in each request")
    args = parser.parse_args()

    ranks = has_rank_head(open_model(args.model))
    commands = {"refllm": REFLLM}
    if args.peer:
        commands["llama-server"] = [args.peer, "--reranking" if ranks else "--embeddings", *MANY_SLOTS]
    texts = short_texts()
    with ExitStack() as stack:
        ports = {name: stack.enter_context(running(command, args)) for name, command in commands.items()}
        for port in ports.values():
            texts_per_second(port, texts[:64], 64, ranks)
        for per_request in args.per_request:
            rounds = [
                [texts_per_second(port, texts, per_request, ranks) for port in ports.values()]
                for _ in range(args.rounds)
            ]
            ours, *theirs = speeds = [median(column) for column in zip(*rounds, strict=True)]
            figures = ", ".join(f"{name} {speed:.0f}" for name, speed in zip(ports, speeds, strict=True))
            ratio = f": {ours / theirs[0]:.2f}x" if theirs else ""
            print(f"{per_request} in a request, texts/s: {figures}{ratio}", flush=True)


if __name__ == "__main__":
    main()
