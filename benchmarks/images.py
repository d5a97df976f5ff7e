"""Time an image to its first token, in `refllm serve` against llama-server, on SmolVLM-256M-Instruct.

    python benchmarks/images.py --peer ~/.cache/refllm-peer/build/bin/llama-server --type Q8_0

Both run the same two files. A request is a new JPEG and a question, and is timed until its one token arrives,
so decoding the file, scaling, encoding and prefill all count. The servers take turns, after a round that is
not timed, and the medians are shown.
"""

import argparse
import base64
import io
import json
import time
import urllib.request
from contextlib import ExitStack
from statistics import median

import numpy as np
from PIL import Image
from server import REFLLM, running

from refllm.convert import resolve_model, resolve_projector
from refllm.machine import usable_cores

REPO = "HuggingFaceTB/SmolVLM-256M-Instruct"


def picture_url(size: list[int], seed: int) -> str:
    colours = np.random.default_rng(seed).integers(256, size=(12, 16, 3), dtype=np.uint8)
    Image.fromarray(colours).resize(size).save(file := io.BytesIO(), "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def first_token(port: int, url: str) -> tuple[float, int]:
    """The seconds that it took, and the tokens of the prompt."""
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "cache_prompt": False}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    started = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        n_tokens = json.load(response)["usage"]["prompt_tokens"]
    return time.perf_counter() - started, n_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer", required=True, help="llama-server")
    parser.add_argument("--type", default="Q8_0", help="of both files: Q8_0, F16, BF16 or F32")
    parser.add_argument("--size", type=int, nargs=2, default=[640, 480], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    repo = f"{REPO}:{args.type}"
    args.model = resolve_model(repo=repo)
    flags = ["--mmproj", str(resolve_projector(repo=repo)), "-c", "2048", "-np", "1"]
    commands = {"refllm": REFLLM, "llama.cpp": [args.peer]}
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    with ExitStack() as stack:
        ports = {name: stack.enter_context(running([*commands[name], *flags], args)) for name in commands}
        for port in ports.values():
            first_token(port, picture_url([2000, 100], seed=0))
        for number in range(1, args.rounds + 1):
            for name, port in ports.items():
                taken, n_tokens = first_token(port, picture_url(args.size, seed=number))
                seconds[name].append(taken)
                print(f"round {number}: {name} took {taken:.2f} s for {n_tokens} tokens", flush=True)
    ours, theirs = map(median, seconds.values())
    print(f"{args.type}: refllm {ours:.2f} s, llama.cpp {theirs:.2f} s, {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
