"""`refllm bench`, with llama-bench's flags."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from refllm.cli.bench_flags import add_common_arguments, listed, measure_all, numbers
from refllm.cli.parser import flag
from refllm.errors import InvalidInputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_arguments(parser, "llama-bench", repetitions=5)
    g = parser.add_argument_group("tests")
    lists = listed(numbers, "N")
    flag(g, "-p --n-prompt", "prompt tokens to prefill (default: 512)", **lists)
    flag(g, "-n --n-gen", "tokens to decode (default: 128)", **lists)
    flag(g, "-d --n-depth", "tokens in the KV cache before each test (default: 0)", **lists)
    flag(g, "-pg", "a prompt, then generation", type=_pair, action="append", default=[], metavar="PP,TG")
    flag(
        g, "--profile", "also show each kernel's time and GB/s, from one more repetition", action="store_true"
    )


def run(args: argparse.Namespace) -> None:
    from refllm.tools.bench.report import BENCH_COLUMNS, bench_record, print_all
    from refllm.tools.bench.workload import Workload

    sizes = [(n, 0) for n in args.n_prompt or [512]] + [(0, n) for n in args.n_gen or [128]] + args.pg
    workloads = [Workload(pp, tg, depth) for depth in args.n_depth or [0] for pp, tg in sizes if pp or tg]
    if not workloads:
        raise InvalidInputError("there is nothing to measure: -p and -n are both 0")
    if args.profile and args.output == "csv":
        raise InvalidInputError("a profile does not fit CSV; use -o md or -o json")
    # Measuring the bandwidth takes a gigabyte, which must not count as the model's memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other_process:

        def bandwidth(threads: int | None, nbytes: int) -> float:
            return other_process.submit(_read_bandwidth, threads, nbytes).result()

        results = measure_all(args, workloads, "llama-bench", profile=args.profile, bandwidth=bandwidth)
        print_all(map(bench_record, results), args.output, BENCH_COLUMNS)


def _read_bandwidth(threads: int | None, nbytes: int) -> float:
    from refllm.backends.cpu.bandwidth import read_bandwidth

    return read_bandwidth(threads, nbytes=nbytes)


def _pair(text: str) -> tuple[int, ...]:
    if len(pair := tuple(numbers(text))) != 2:
        raise argparse.ArgumentTypeError(f"expected two numbers, as in 512,128, not {text!r}")
    return pair
