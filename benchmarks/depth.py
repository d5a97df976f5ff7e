"""How the time per token grows with the context: python benchmarks/depth.py [MODEL.gguf]

The cache is filled with random values, since reading 30,000 tokens would take far longer than the test.
"""

import sys
from statistics import median

import numpy as np

from refllm.api.loading import LoadOptions, load_runner, open_file
from refllm.convert import resolve_model
from refllm.tools.bench.workload import Sequences, Workload

DEPTHS = [3000, 12000, 21000, 30000]

if __name__ == "__main__":
    options = LoadOptions(n_ctx=DEPTHS[-1] + 64, n_gpu_layers=0)
    times = []
    with load_runner(open_file(resolve_model(*sys.argv[1:2]), options), options) as runner:
        for depth in DEPTHS:
            sequences = Sequences(runner, Workload())
            sequences.invent(depth)
            times.append(1e3 * median(sequences.generate(1) for _ in range(24)))
            sequences.rewind(0)
    line = np.polyfit(DEPTHS, times, 1)
    for depth, time in zip(DEPTHS, times, strict=True):
        print(f"depth {depth}: {time:.1f} ms a token; a straight line gives {np.polyval(line, depth):.1f}")
