"""Time each format's encoder beside llama.cpp's, in turns, by one thread's CPU time.

    python benchmarks/encoders.py [FORMAT ...]

Run it in the checkout, after .ci/peer. A ratio above 1 means that refllm is faster.
"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent))

from refllm.quant import FORMATS, quantize
from tests.quant.ggml import KNOWN, bell_weights, ggml_quantize


def seconds(encode: Callable, *arguments: object) -> float:
    start = time.thread_time()
    encode(*arguments)
    return time.thread_time() - start


def main() -> None:
    rows, importance = bell_weights()
    print(f"{'format':<10}{'plain':>8}{'imatrix':>9}")
    for name in sys.argv[1:] or KNOWN:
        has_codebook = name.startswith(("IQ1", "IQ2", "IQ3"))  # which is far slower, for both
        weights = rows if has_codebook else np.tile(rows, (16, 1))  # a chunk of `refllm quantize`
        ratios = []
        for by in (None, importance) if FORMATS[name].encode_weighted else (None,):
            rounds = [[seconds(f, weights, name, by) for f in (ggml_quantize, quantize)] for _ in range(6)]
            ratios.append(statistics.median(theirs / ours for theirs, ours in rounds[1:]))  # after a warm-up
        print(f"{name:<10}" + " ".join(f"{ratio:8.2f}" for ratio in ratios), flush=True)


if __name__ == "__main__":
    main()
