"""Seconds from the start of a process to its first token: python benchmarks/first_token.py [-m FILE]

Engines take turns in each round, and figures are medians. A cold start has no compiled kernels.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from refllm.convert import resolve_model
from refllm.files import open_model
from refllm.machine import cache_dir, usable_cores
from refllm.tools.bench.report import markdown
from refllm.tools.synthetic import named_shape, write_random_model

CHECKOUT = Path(__file__).resolve().parent.parent
PROMPT = "The capital of France is"
# llama.cpp would size its cache for the training context, and refllm needs no memory for one that is unused.
FLAGS = ["-p", PROMPT, "-c", "512", "--temp", "0", "-ngl", "0", "--no-display-prompt", "--ignore-eos"]
COLUMNS = {
    "Start": "{start}",
    "Engine": "{engine}",
    "Seconds": "{seconds:.2f}",
    "Fastest": "{fastest:.2f}",
    "refllm's time over its": "{ratio:.2f}",
}


class Engine(NamedTuple):
    name: str
    command: list[str]
    folder: Path | None = None  # `python -m` finds refllm there


def random_model(shape_name: str, type_name: str) -> Path:
    """With SmolLM2's vocabulary, since a prompt needs one. The file is kept for the next run."""
    path = cache_dir("bench") / f"{shape_name}-{type_name}-with-vocabulary.gguf"
    if not path.exists():
        metadata = open_model(resolve_model(None)).metadata
        vocabulary = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
        shape = replace(named_shape(shape_name), n_vocab=len(vocabulary["tokenizer.ggml.tokens"]))
        write_random_model(path, shape, type_name, metadata=vocabulary)
    return path


def first_token(engine: Engine, flags: list[str], cache: Path) -> float:
    command = [*engine.command, *flags]
    env = os.environ | {"REFLLM_CACHE": str(cache)}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        with subprocess.Popen(command, cwd=engine.folder, env=env, stderr=log, **pipes) as process:
            first_byte = process.stdout.read(1)
            seconds = time.perf_counter() - started
            process.stdout.read()
        if process.returncode or not first_byte:
            log.seek(0)
            sys.exit(f"{engine.name} gave no token:\n{log.read()[-1000:].decode(errors='replace')}")
    return seconds


def compare(start: str, engines: list[Engine], flags: list[str], rounds: int, caches: Path) -> list[dict]:
    """The first engine is the one that the others are compared with."""
    times = {engine.name: [] for engine in engines}
    for _ in range(rounds):
        for engine in engines:
            cache = Path(tempfile.mkdtemp(dir=caches)) if start == "cold" else caches
            times[engine.name].append(first_token(engine, flags, cache))
    print(f"{start}:", {name: [round(s, 2) for s in own] for name, own in times.items()}, file=sys.stderr)
    ours = times[engines[0].name]
    return [
        {
            "start": start,
            "engine": name,
            "seconds": median(own),
            "fastest": min(own),
            "ratio": None if own is ours else median(a / b for a, b in zip(ours, own, strict=True)),
        }
        for name, own in times.items()
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("-m", "--model", help="default: SmolLM2-135M")
    source.add_argument(
        "--shape", nargs=2, metavar=("NAME", "TYPE"), help="random weights: llama-2-7b Q4_K_M"
    )
    parser.add_argument("--release", type=Path, help="the source folder of another version of refllm")
    parser.add_argument("--peer", type=Path, help="the folder that `.ci/peer` filled")
    parser.add_argument("--chat", action="store_true", help="go through the chat template")
    parser.add_argument("-t", "--threads", type=int, default=usable_cores())
    parser.add_argument("-r", "--rounds", type=int, default=5)
    parser.add_argument("--cold-rounds", type=int, default=3)
    args = parser.parse_args()

    model = random_model(*args.shape) if args.shape else resolve_model(args.model)
    flags = [*FLAGS, "-m", str(model.absolute()), "-t", str(args.threads), "-n", "1"]
    flags += ["-cnv", "--single-turn"] if args.chat else ["-no-cnv"]
    refllm = [sys.executable, "-m", "refllm", "completion"]
    versions = [Engine("refllm", refllm, CHECKOUT)]
    if args.release:
        if not (args.release / "refllm").is_dir():
            parser.error(f"{args.release} has no refllm folder")
        versions.append(Engine(args.release.name, refllm, args.release))
    peers = []
    if args.peer:
        peer = [str(args.peer / "build" / "bin" / "llama-completion"), "--no-warmup"]
        peers = [Engine("llama.cpp", peer), Engine("llama.cpp --no-repack", [*peer, "--no-repack"])]

    with tempfile.TemporaryDirectory() as folder:
        caches = Path(folder)
        for engine in versions + peers:  # compile the kernels, and bring the files into the page cache
            first_token(engine, flags, caches)
        rows = compare("warm", versions + peers, flags, args.rounds, caches)
        if args.cold_rounds:
            rows += compare("cold", versions, flags, args.cold_rounds, caches)
    print(markdown(rows, COLUMNS))
