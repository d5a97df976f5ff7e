"""Decoding speed on `cpu` of formats that are only described by `Codes`, as a ratio to Q4_0's.

    python benchmarks/own_format.py

The models have random weights of the Llama-3.2-1B shape, and run in turns.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from refllm.api.loading import LoadOptions, load_runner
from refllm.engine.pages import CachedSequence
from refllm.engine.runner import Chunk, Runner
from refllm.files import open_model
from refllm.quant import Codes, Format, register_format
from refllm.quant.bits import HALF, column, layout, unpack
from refllm.tools.synthetic import named_shape, write_random_model

NF4 = [-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127]


def described(name: str, type_id: int, levels: Sequence[int], block_size: int) -> Format:
    """An F16 scale, and then the codes in order."""
    bits = (len(levels) - 1).bit_length()
    table = np.array(levels, np.float32)

    def split(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return unpack(blocks["qs"], bits), column(blocks["d"])

    def decode(blocks: np.ndarray) -> np.ndarray:
        codes, scales = split(blocks)
        return scales * table[codes]

    block = layout(d=HALF, qs=block_size * bits // 8)
    return register_format(Format(name, type_id, block_size, block, decode, codes=Codes(levels, split=split)))


def tokens_per_second(runner: Runner, n_tokens: int) -> float:
    sequence = CachedSequence()
    start = time.perf_counter()
    for token in range(n_tokens):
        runner.step([Chunk(sequence, [token])])
    seconds = time.perf_counter() - start
    runner.page_manager.truncate(sequence, 0)
    return n_tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=16)
    args = parser.parse_args()

    formats = [
        described("LINEAR_4", 1001, range(-8, 8), 32),  # Q4_0's own maths
        described("TABLE_4", 1002, NF4, 64),
        described("TABLE_2", 1003, [-10, -3, 3, 10], 64),
        described("LINEAR_8", 1004, range(-128, 128), 64),
    ]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:

        def load(name: str) -> Runner:
            path = Path(folder) / f"{name}.gguf"
            write_random_model(path, named_shape("llama-3.2-1b"), name)
            options = LoadOptions(backend="cpu", threads=args.threads, n_ctx=args.tokens + 8)
            runner = stack.enter_context(load_runner(open_model(path), options))
            tokens_per_second(runner, 2)
            return runner

        base = load("Q4_0")
        for format in formats:
            own = load(format.name)
            rounds = [
                [tokens_per_second(each, args.tokens) for each in (own, base)] for _ in range(args.rounds)
            ]
            speeds = np.median(rounds, axis=0)
            ratio = statistics.median(ours / q4_0 for ours, q4_0 in rounds)
            print(f"{format.name:<10}{speeds[0]:6.1f} t/s, Q4_0 {speeds[1]:.1f}: {ratio:.2f}", flush=True)
            own.close()


if __name__ == "__main__":
    main()
