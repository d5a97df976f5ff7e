"""`refllm batched-bench`, with llama-batched-bench's flags."""

import argparse
import itertools

from refllm.cli.bench_flags import add_common_arguments, counts, listed, measure_all
from refllm.cli.parser import flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_arguments(parser, "llama-batched-bench", repetitions=1)
    g = parser.add_argument_group("tests")
    lists = listed(counts, "N")
    flag(g, "-npp", "tokens in each sequence's prompt (default: 128)", **lists)
    flag(g, "-ntg", "tokens that each sequence generates (default: 128)", **lists)
    flag(g, "-npl", "sequences at once (default: 1,2,4,8)", **lists)
    flag(g, "-c --ctx-size", "leave out the tests that need a larger cache in all", type=int, default=0)


def run(args: argparse.Namespace) -> None:
    from refllm.errors import InvalidInputError
    from refllm.tools.bench.report import BATCHED_COLUMNS, batched_record, print_all
    from refllm.tools.bench.workload import Workload

    sizes = itertools.product(args.npp or [128], args.ntg or [128], args.npl or [1, 2, 4, 8])
    workloads = [Workload(pp, tg, 0, pl) for pp, tg, pl in sizes if not 0 < args.ctx_size < pl * (pp + tg)]
    if not workloads:
        raise InvalidInputError(f"no test fits a context of {args.ctx_size}")
    if args.peer is not None and args.no_warmup:
        raise InvalidInputError("--no-warmup does not go with --peer: llama-batched-bench always warms up")
    results = measure_all(args, workloads, "llama-batched-bench")
    print_all(map(batched_record, results), args.output, BATCHED_COLUMNS)
