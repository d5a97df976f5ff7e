"""How the time per token grows with the context: python benchmarks/depth.py [MODEL.gguf]

The cache is filled with random values, since reading 30,000 tokens would take far longer than the test.
"""

import sys
from statistics import median

import numpy as np

from refllm.api.loading import LoadOptions, load_runner, open_file
from refllm.backends import PAGE_SIZE
from refllm.backends.cache_interface import CacheGroup
from refllm.convert import resolve_model
from refllm.tools.bench.workload import Sequences, Workload

DEPTHS = [3000, 12000, 21000, 30000]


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


if __name__ == "__main__":
    options = LoadOptions(n_ctx=DEPTHS[-1] + 64, n_gpu_layers=0)
    times = []
    with load_runner(open_file(resolve_model(*sys.argv[1:2]), options), options) as runner:
        for depth in DEPTHS:
            sequences = Sequences(runner, Workload())
            invent(sequences, depth)
            times.append(1e3 * median(sequences.generate(1) for _ in range(24)))
            sequences.rewind(0)
    line = np.polyfit(DEPTHS, times, 1)
    for depth, time in zip(DEPTHS, times, strict=True):
        print(f"depth {depth}: {time:.1f} ms a token; a straight line gives {np.polyval(line, depth):.1f}")
