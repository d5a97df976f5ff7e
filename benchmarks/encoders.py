"""Time each format's encoder beside llama.cpp's, on one thread, in turns.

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
    start = time.perf_counter()
    encode(*arguments)
    return time.perf_counter() - start


def main() -> None:
    rows, importance = bell_weights()
    weights = np.tile(rows, (8, 1))
    print(f"{'format':<10}{'plain':>8}{'imatrix':>9}")
    for name in sys.argv[1:] or KNOWN:
        ratios = []
        for by in (None, importance) if FORMATS[name].encode_weighted else (None,):
            rounds = [[seconds(f, weights, name, by) for f in (ggml_quantize, quantize)] for _ in range(4)]
            ratios.append(statistics.median(theirs / ours for theirs, ours in rounds[1:]))  # after a warm-up
        print(f"{name:<10}" + " ".join(f"{ratio:8.2f}" for ratio in ratios), flush=True)


if __name__ == "__main__":
    main()
