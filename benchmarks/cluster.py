"""Two one-thread Ray workers against one one-thread process, and the time of a hop between workers.

python benchmarks/cluster.py --ray ADDRESS
python -m tests.cluster.sandbox --nodes 2 python benchmarks/cluster.py      # on two local nodes
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import ray

from refllm.api import LoadOptions
from refllm.api.loading import load_runner, open_file
from refllm.cluster.actor import start_actor
from refllm.cluster.nodes import usable_nodes
from refllm.machine import cache_dir, reset_peak_memory
from refllm.tools.bench.workload import Sequences, Workload
from refllm.tools.synthetic import named_shape, write_random_model

WIDTH_OF_70B = 8192
STREAM_TOKENS = 8  # in each turn


def compare(path: Path, address: str, n_prompt: int, rounds: int) -> None:
    one = LoadOptions(backend="cpu", threads=1, n_ctx=n_prompt + STREAM_TOKENS)
    file = open_file(path, one)
    reset_peak_memory()
    with (
        load_runner(file, replace(one, ray=address, tensor_split=(1, 1))) as spread,
        load_runner(file, one) as alone,
    ):
        print(spread.describe())
        both = [Sequences(runner, Workload()) for runner in (alone, spread)]
        for name, n_tokens, n_turns, method in (
            ("warm-up", 1, 1, Sequences.generate),
            ("one stream", STREAM_TOKENS, 5 * rounds, Sequences.generate),
            (f"prompt of {n_prompt}", n_prompt, rounds, Sequences.read_prompts),
        ):
            turns = []
            for _ in range(n_turns):
                turns.append([method(sequences, n_tokens) for sequences in both])
                for sequences in both:
                    sequences.rewind(0)
            before, after = n_tokens / np.median(turns, axis=0)
            ratios = " ".join(f"{a / b:.2f}" for a, b in turns)
            print(
                f"{name}: {before:.2f} -> {after:.2f} tokens/s, {after / before:.2f}x ({ratios})", flush=True
            )
        print(f"weights: {sum(tensor.data.nbytes for tensor in file.tensors.values()) / 1e6:.0f} MB")
        print(f"peak memory of one process: {alone.stages[0].peak_memory() / 1e6:.0f} MB")
        for actor in spread.stages[0].workers.actors:
            peak = actor.expect(actor.call("facts")).peak_bytes
            idle = actor.info.peak_bytes
            print(f"of a worker: {peak / 1e6:.0f} MB, {idle / 1e6:.0f} of them before it loaded anything")


class Relay:
    def run(self, x: np.ndarray) -> np.ndarray:
        return x


def time_hops(n_hops: int = 8) -> None:
    """Activations go back and forth between two nodes, in a chain of calls like that of a pass."""
    nodes = usable_nodes()
    relays = [start_actor(Relay, node) for node in (nodes[0], nodes[-1])]
    for n_tokens, repetitions in ((1, 60), (64, 10)):
        seconds = []
        for _ in range(repetitions):
            x = np.ones((n_tokens, WIDTH_OF_70B), np.float32)
            started = time.perf_counter()
            for hop in range(n_hops):
                x = relays[hop % 2].run.remote(x)
            ray.get(x)
            seconds.append((time.perf_counter() - started) / n_hops)
        print(f"a hop of {n_tokens} x {WIDTH_OF_70B} floats: {statistics.median(seconds) * 1e3:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--model", type=Path, help="by default, random Q8_0 weights in the shape of Llama-3.2-1B"
    )
    parser.add_argument("--ray", default="auto", metavar="ADDRESS")
    parser.add_argument("--prompt", type=int, default=2048, metavar="TOKENS")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=cache_dir("bench")) as folder:
        path = args.model or Path(folder, "model.gguf")
        if not args.model:
            write_random_model(path, named_shape("llama-3.2-1b"), "Q8_0")
        compare(path, args.ray, args.prompt, args.rounds)
    time_hops()


if __name__ == "__main__":
    main()
