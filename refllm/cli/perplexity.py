"""`refllm perplexity -m MODEL -f TEXT`. Counterpart: llama-perplexity."""

import argparse
import sys
from typing import TYPE_CHECKING, Any

from refllm.cli.load_flags import add_load_arguments, command_log, load_options
from refllm.cli.model_source import model_path
from refllm.cli.parser import flag

if TYPE_CHECKING:
    from refllm.tools.perplexity import Perplexity


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_corpus_arguments(parser, text_required=True)
    flag(parser, "--against", "another file of this model, best in F16: adds KL divergence", metavar="BASE")


def add_corpus_arguments(parser: argparse.ArgumentParser, text_required: bool) -> None:
    add_load_arguments(parser)
    parser.set_defaults(ctx_size=512)
    parser.epilog = "Here -c is the length of a chunk, and its default is 512."
    flag(parser, "-f --file", "a text file", required=text_required, metavar="TEXT")
    flag(parser, "--chunks", "stop after this many (default: -1, all)", type=int, default=-1)


def corpus_options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments that `measure_perplexity` and `measure_importance` share."""
    from refllm.files import read_text

    return {
        "text": read_text(args.file).removesuffix("\n"),  # as llama.cpp's -f does
        "n_ctx": args.ctx_size,
        "chunks": None if args.chunks == -1 else args.chunks,
        "options": load_options(args),
    }


def run(args: argparse.Namespace) -> None:
    from refllm.tools.perplexity import measure_perplexity

    with command_log(args):
        shared = corpus_options(args)
        progress = _show if args.verbosity >= 3 else None
        print(measure_perplexity(model_path(args), against=args.against, progress=progress, **shared))


def _show(result: "Perplexity", done: int, total: int) -> None:
    if done == 1:
        print(f"perplexity so far, after each of {total} chunks:", file=sys.stderr)
    print(f"[{done}]{result.value:.4f}", end="," if done < total else "\n", file=sys.stderr, flush=True)
