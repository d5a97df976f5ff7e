"""A shape in Q4_K_M beside llama.cpp: python benchmarks/architectures.py PEER_FOLDER SHAPE DEPTH

`refllm bench --peer -d` fills llama.cpp's cache four times in each round. This fills it once, so beyond
depth 0 it tries only llama.cpp's default layout of the weights. Figures are medians of alternating rounds.
"""

import argparse
import json
import subprocess
from pathlib import Path

import numpy as np

from refllm.api.loading import LoadOptions, load_runner
from refllm.files import open_model
from refllm.machine import cache_dir, peak_memory, reset_peak_memory, usable_cores
from refllm.tools.bench.workload import WARM_UP_PROMPT, Sequences, Workload
from refllm.tools.synthetic import named_shape, write_random_model

N_PROMPT, N_GEN = 512, 16


def peer_speeds(peer: Path, model: Path, depth: int) -> list[float]:
    """Tokens per second for the prompt and for decode."""
    prompts = N_PROMPT if depth else f"{WARM_UP_PROMPT},{N_PROMPT}"  # filling the cache is a warm-up too
    flags = ["-m", model, "-t", usable_cores(), "-p", prompts, "-n", N_GEN, "-d", depth, "-r", 1]
    flags += ["--no-warmup", "--repack", "1" if depth else "0,1", "-o", "json"]
    command = [peer / "build" / "bin" / "llama-bench", *map(str, flags)]
    runs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    tests = (("n_prompt", N_PROMPT), ("n_gen", N_GEN))
    return [max(run["avg_ts"] for run in runs if run[key] == size) for key, size in tests]


def our_speeds(sequences: Sequences, depth: int) -> list[float]:
    sequences.rewind(depth)
    decode = N_GEN / sequences.generate(N_GEN)
    sequences.rewind(depth)
    return [N_PROMPT / sequences.read_prompts(N_PROMPT), decode]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path)
    parser.add_argument("shape")
    parser.add_argument("depth", type=int)
    parser.add_argument("-r", "--rounds", type=int, default=3)
    args = parser.parse_args()
    model = cache_dir("bench") / f"{args.shape}-Q4_K_M.gguf"
    if not model.exists():
        write_random_model(model, named_shape(args.shape), "Q4_K_M")
    reset_peak_memory()
    workload = Workload(N_PROMPT, N_GEN, args.depth)
    with load_runner(open_model(model), LoadOptions(n_ctx=workload.n_ctx, n_gpu_layers=0)) as runner:
        sequences = Sequences(runner, workload)
        sequences.read_prompts(N_PROMPT)
        sequences.generate(4)
        rounds = []
        for _ in range(args.rounds):
            rounds.append([our_speeds(sequences, args.depth), peer_speeds(args.peer, model, args.depth)])
            print("refllm and llama.cpp:", *np.round(rounds[-1], 1), flush=True)
        ours, theirs = np.array(rounds).swapaxes(0, 1)
        for column, part in enumerate(("prompt", "decode")):
            figures = (np.median(each[:, column]) for each in (ours, theirs, ours / theirs))
            print("{}: {:.1f} t/s, llama.cpp {:.1f}, ratio {:.2f}".format(part, *figures))
        sizes = {"peak": peak_memory(), "file": model.stat().st_size, "cache": runner.cache_bytes}
        print(*(f"{name} {nbytes / 1e6:.0f} MB" for name, nbytes in sizes.items()), sep=", ")
