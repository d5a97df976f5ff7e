"""Decode at depth with each type of cache: python benchmarks/depth.py [MODEL.gguf] [-d 4096,32768] [-t 2]

The cache is filled with random values, since reading 32,768 tokens would take far longer than the test.
Figures are medians of alternating rounds, and a ratio is the median of the rounds' own.
"""

import argparse
import time
from contextlib import ExitStack

import numpy as np

from refllm.api.loading import LoadOptions, load_runner, open_file
from refllm.backends import PAGE_SIZE
from refllm.backends.cache_interface import CacheGroup
from refllm.convert import resolve_model
from refllm.tools.bench.workload import Sequences, Workload

CACHE_TYPES = ["f16", "q8_0", "q4_0"]
N_TOKENS = 8  # in a round


def invent(sequences, n_tokens):
    """Fill empty sequences with random keys and values, which is far quicker than reading a prompt."""
    runner = sequences.runner
    rng = np.random.default_rng(0)
    pages = [
        (stage, index, runner.capacity.group_of(spec), random_page(spec, rng))
        for stage in runner.stages
        for index, spec in enumerate(stage.specs)
        if spec.group is not CacheGroup.STATE
    ]
    for sequence in sequences.cached:
        for start in range(0, n_tokens, PAGE_SIZE):
            runner.page_manager.grow(sequence, start + PAGE_SIZE)
            sequence.tokens += [0] * min(PAGE_SIZE, n_tokens - start)
            for stage, index, group, page in pages:
                stage.write(index, sequence.slots(group, start, start + PAGE_SIZE), page)
        if sequence.states:
            sequence.states[n_tokens] = sequence.states.pop(0)


def random_page(spec, rng):
    shape = PAGE_SIZE, spec.n_kv_heads
    return [part.encode(rng.normal(size=(*shape, part.width))) for part in (spec.keys, spec.values)]


def speed(sequences):
    time.sleep(0.05)  # until the last model's threads have gone to sleep
    return 1 / np.median([sequences.generate(1) for _ in range(N_TOKENS)])


def speeds(model, depth, threads, n_rounds):
    """Tokens per second, [rounds, cache types]."""
    with ExitStack() as stack:
        filled = []
        for name in CACHE_TYPES:
            n_ctx = depth + N_TOKENS * n_rounds + 1
            options = LoadOptions(n_ctx=n_ctx, n_gpu_layers=0, threads=threads, type_k=name, type_v=name)
            sequences = Sequences(
                stack.enter_context(load_runner(open_file(model, options), options)), Workload()
            )
            invent(sequences, depth)
            sequences.generate(1)
            filled.append(sequences)
        return np.array([[speed(sequences) for sequences in filled] for _ in range(n_rounds)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("-d", "--depths", default="4096,32768")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("-r", "--rounds", type=int, default=9)
    args = parser.parse_args()
    print("| Depth | Cache | Decode t/s | Ratio to `f16` |\n| ---: | --- | ---: | ---: |")
    for depth in map(int, args.depths.split(",")):
        rounds = speeds(resolve_model(args.model), depth, args.threads, args.rounds)
        for name, own in zip(CACHE_TYPES, rounds.T, strict=True):
            print(
                f"| {depth:,} | `{name}` | {np.median(own):.1f} | {np.median(own / rounds[:, 0]):.2f} |",
                flush=True,
            )
