"""Time `refllm serve` against llama-server under several clients, and against `refllm bench` under one.

    python benchmarks/server.py --peer ~/.cache/refllm-peer/build/bin/llama-server
    python benchmarks/server.py --cold

Without --model, it first writes random Q4_0 weights of the Llama-3.2-1B shape to a temporary folder. Clients
start together, each with a prompt of its own, and stream from /v1/completions with the default samplers. The
contenders take turns, and the medians are shown. Without --peer, only the second comparison is made.

--cold instead times a start with no kernel compiled, by default of the Bonsai-27B shape in Q1_0.
"""

import argparse
import http.client
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from refllm.api.loading import LoadOptions, load_runner, open_file
from refllm.machine import usable_cores
from refllm.text.vocabulary import TokenType
from refllm.tools.bench.workload import Sequences, Workload
from refllm.tools.synthetic import named_shape, write_random_model
from refllm.tools.tiny_vocabulary import vocabulary_for

REFLLM = [sys.executable, "-m", "refllm", "serve"]
COLD_FLAGS = ["--ctx-size", "4096", "-ctk", "q4_0", "-ctv", "q4_0"]
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
FIRST_REQUESTS = [
    ("/v1/chat/completions", HELLO | {"n": 3, "logprobs": True}),
    ("/v1/chat/completions", HELLO | {"response_format": {"type": "json_object"}}),
    ("/v1/completions", {"prompt": list(range(10, 80)), "echo": True, "logprobs": 1, "max_tokens": 1}),
    ("/v1/embeddings", {"input": ["a", "b"]}),
]
rng = random.Random(0)


class Times(NamedTuple):
    sent: float
    first_token: float
    done: float


@contextmanager
def running(command: list[str], args: argparse.Namespace, **env: str) -> Iterator[int]:
    """The port of a server, as soon as it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = map(str, ["-m", args.model, "--host", "127.0.0.1", "--port", port, "-t", args.threads])
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([*command, *flags], stdout=log, stderr=log, env=os.environ | env)
        try:
            while status_of(port, "/health") != 200:
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{command[0]} failed:\n{log.read()[-2000:].decode(errors='replace')}")
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()
            process.wait()


@contextmanager
def started(command: list[str], args: argparse.Namespace) -> Iterator[int]:
    """The port of a server that has room for the clients, and has answered once."""
    n_ctx = 2 * (args.prompt + args.generate) * args.clients  # llama-server divides it among its slots
    with running([*command, "-np", str(args.clients), "-c", str(n_ctx)], args) as port:
        stream(port, 8, 2)
        yield port


def status_of(port: int, path: str, body: dict | None = None) -> int | None:
    with suppress(ConnectionError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        return connection.getresponse().status
    return None


def stream(port: int, n_prompt: int, n_generated: int) -> Times:
    body = {"prompt": rng.choices(range(10, 380), k=n_prompt), "max_tokens": n_generated, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        sent = time.perf_counter()
        connection.request("POST", "/v1/completions", json.dumps(body))
        events = [(time.perf_counter(), line) for line in connection.getresponse() if line[:7] == b"data: {"]
    assert json.loads(events[-1][1][6:])["usage"]["completion_tokens"] == n_generated
    assert len(events) > n_generated / 2, "most tokens had no text, so the first could not be timed"
    return Times(sent, events[0][0], events[-1][0])


def crowd(port: int, args: argparse.Namespace) -> tuple[float, float, float]:
    """Generated tokens a second, prompts' time included; the mean and the longest wait for a first token."""
    with ThreadPoolExecutor(args.clients) as pool:
        times = list(pool.map(lambda _: stream(port, args.prompt, args.generate), range(args.clients)))
    waits = [t.first_token - t.sent for t in times]
    seconds = max(t.done for t in times) - min(t.sent for t in times)
    return args.clients * args.generate / seconds, mean(waits), max(waits)


def against_peer(port: int, args: argparse.Namespace) -> None:
    with ExitStack() as stack:
        ports = {"refllm serve": port}
        for flag in ("--repack", "--no-repack"):  # which is faster depends on the processor
            ports[f"llama-server {flag}"] = stack.enter_context(started([args.peer, flag], args))
        rounds = [{name: crowd(port, args) for name, port in ports.items()} for _ in range(args.rounds)]
    print(f"{args.clients} clients, each with {args.prompt} tokens of prompt and {args.generate} generated")
    print(f"{'':<26}{'tokens/s':>10}{'first token, mean':>20}{'longest':>10}")
    speeds = []
    for name in ports:
        speed, wait, longest = map(median, zip(*(results[name] for results in rounds), strict=True))
        print(f"{name:<26}{speed:>10.1f}{wait:>18.2f} s{longest:>8.2f} s")
        speeds.append(speed)
    print(f"ratio to the faster llama-server: {speeds[0] / max(speeds[1:]):.2f}", flush=True)


def against_bench(port: int, args: argparse.Namespace) -> None:
    """Both sides time the same steps: those after the first token of a one-token prompt."""
    options = LoadOptions(threads=args.threads, n_ctx=args.generate + 8)
    n = args.generate
    with load_runner(open_file(args.model, options), options) as runner:
        sequences = Sequences(runner, Workload(n_gen=n))
        pairs = []
        for _ in range(3 * args.rounds):
            sequences.rewind(0)
            sequences.generate(1)
            bench = n / sequences.generate(n)
            times = stream(port, 1, n + 1)
            pairs.append((n / (times.done - times.first_token), bench))
    served, bench = map(median, zip(*pairs, strict=True))
    ratios = sorted(served / bench for served, bench in pairs)
    print(f"one client: {served:.1f} tokens/s; refllm bench: {bench:.1f}")
    print(f"ratio: {median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f} over {len(ratios)} pairs)")


def cold_start(args: argparse.Namespace, cache: Path) -> None:
    began = time.perf_counter()
    with running([*REFLLM, *COLD_FLAGS], args, REFLLM_CACHE=str(cache)) as port:
        seconds = time.perf_counter() - began
        compiled = set(cache.rglob("*"))
        print(f"healthy after {seconds:.0f} s, with {len(compiled)} entries in the kernel cache", flush=True)
        for path, body in FIRST_REQUESTS:
            assert status_of(port, path, body) == 200, path
        print(f"added by the first requests: {len(set(cache.rglob('*')) - compiled)}")


def write_model(path: Path, shape_name: str, type_name: str) -> None:
    """The vocabulary's padding is made into words, so that every token has text to stream."""
    shape = named_shape(shape_name)
    metadata = vocabulary_for(shape.architecture, shape.n_vocab)
    types = metadata["tokenizer.ggml.token_type"]
    types[types == TokenType.UNUSED] = TokenType.NORMAL
    write_random_model(path, shape, type_name, metadata=metadata)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer", help="a native build of llama-server")
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--model", type=Path, help="a file with a tokenizer")
    parser.add_argument("--threads", type=int, default=usable_cores())
    for name, default in (("clients", 8), ("prompt", 128), ("generate", 64), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.model is None:
            args.model = Path(folder) / "model.gguf"
            write_model(args.model, *(("bonsai-27b", "Q1_0") if args.cold else ("llama-3.2-1b", "Q4_0")))
        if args.cold:
            cold_start(args, Path(folder) / "cache")
            return
        with started(REFLLM, args) as port:
            if args.peer:
                against_peer(port, args)
            against_bench(port, args)


if __name__ == "__main__":
    main()
