"""`refllm perplexity -m MODEL -f TEXT`. Counterpart: llama-perplexity."""

import argparse
import sys
from typing import TYPE_CHECKING

from refllm.cli.model_source import add_model_arguments, kv_overrides, model_path

if TYPE_CHECKING:
    from refllm.tools.perplexity import Perplexity


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_corpus_arguments(parser, text_required=True)
    add = parser.add_argument
    add(
        "--against",
        metavar="BASE",
        help="another file of this model, best in F16: adds KL divergence from it",
    )
    add("-ctk", "--cache-type-k", default="f16", metavar="TYPE", help="how keys are cached (default: f16)")
    add("-ctv", "--cache-type-v", default="f16", metavar="TYPE", help="how values are cached (default: f16)")


def add_corpus_arguments(parser: argparse.ArgumentParser, text_required: bool) -> None:
    add = parser.add_argument
    add("-f", "--file", required=text_required, metavar="TEXT", help="a text file")
    add("-c", "--ctx-size", type=int, default=512, metavar="N", help="tokens in a chunk (default: 512)")
    add("--chunks", type=int, default=-1, metavar="K", help="stop after this many (default: -1, all)")
    add("-b", "--batch-size", type=int, default=512, metavar="N", help="tokens in a step (default: 512)")
    add("-t", "--threads", type=int, metavar="N", help="default: one per core")
    add("--backend", metavar="NAME", help="such as cpu, cuda or reference")


def read_corpus(args: argparse.Namespace) -> str:
    from refllm.files import read_text

    return read_text(args.file).removesuffix("\n")  # as llama.cpp's -f does


def chunk_limit(args: argparse.Namespace) -> int | None:
    return None if args.chunks == -1 else args.chunks


def run(args: argparse.Namespace) -> None:
    from refllm.api import LoadOptions
    from refllm.tools.perplexity import measure_perplexity

    text = read_corpus(args)
    options = LoadOptions(
        backend=args.backend,
        threads=args.threads,
        n_batch=args.batch_size,
        type_k=args.cache_type_k.lower(),
        type_v=args.cache_type_v.lower(),
        kv_overrides=kv_overrides(args),
    )
    print(
        measure_perplexity(
            model_path(args),
            text,
            against=args.against,
            n_ctx=args.ctx_size,
            chunks=chunk_limit(args),
            options=options,
            progress=_show,
        )
    )


def _show(result: "Perplexity", done: int, total: int) -> None:
    if done == 1:
        print(f"perplexity so far, after each of {total} chunks:", file=sys.stderr)
    print(f"[{done}]{result.value:.4f}", end="," if done < total else "\n", file=sys.stderr, flush=True)
