"""`refllm perplexity -m MODEL -f TEXT`. Counterpart: llama-perplexity."""

import argparse
import sys
from typing import TYPE_CHECKING, Any

from refllm.cli.load_flags import add_load_arguments, command_log, load_options
from refllm.cli.model_source import model_path
from refllm.cli.parser import flag
from refllm.errors import InvalidInputError

if TYPE_CHECKING:
    from refllm.tools.multiple_choice import Accuracy
    from refllm.tools.perplexity import Perplexity

_CHUNK_LENGTH = 512
_TASK_SETS = {"hellaswag": 400, "winogrande": 0, "multiple-choice": 0}  # and how many tasks by default


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_corpus_arguments(parser, text_required=False)
    flag(parser, "--against", "another file of this model, best in F16: adds KL divergence", metavar="BASE")
    flag(parser, "--kl-divergence-base --save-all-logits", "write the logits to this file", metavar="FILE")
    flag(parser, "--kl-divergence", "read that file instead, and compare with it", action="store_true")
    flag(parser, "-bf --binary-file", "the tasks of --multiple-choice", metavar="FILE")
    for name, default in _TASK_SETS.items():
        flag(
            parser,
            f"--{name}",
            "the file holds such tasks: give the share that is right",
            action="store_true",
        )
        flag(parser, f"--{name}-tasks", f"how many (default: {default}; 0 is all)", type=int, metavar="N")


def add_corpus_arguments(parser: argparse.ArgumentParser, text_required: bool) -> None:
    add_load_arguments(parser)
    parser.set_defaults(ctx_size=_CHUNK_LENGTH)
    parser.epilog = f"Here -c is the length of a chunk, and its default is {_CHUNK_LENGTH}."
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
    from refllm.files import check_output
    from refllm.tools.perplexity import measure_divergence, measure_perplexity

    with command_log(args):
        progress = _show if args.verbosity >= 3 else None
        saved = args.kl_divergence_base
        if task_set := _task_set(args):
            print(_accuracy(args, task_set))
        elif args.kl_divergence:
            if not saved or args.against:
                raise InvalidInputError("--kl-divergence needs --kl-divergence-base FILE, and no --against")
            if args.file:
                print(f"{args.file} is not read: {saved} holds the text", file=sys.stderr)
            if args.ctx_size != _CHUNK_LENGTH:
                print(f"-c is not used: {saved} sets the length of a chunk", file=sys.stderr)
            chunks = None if args.chunks == -1 else args.chunks
            options = load_options(args)
            print(
                measure_divergence(model_path(args), saved, chunks=chunks, options=options, progress=progress)
            )
        elif args.file:
            if saved:
                check_output(saved, [args.file])
            shared = corpus_options(args) | {"against": args.against, "save_logits": saved}
            print(measure_perplexity(model_path(args), progress=progress, **shared))
        else:
            raise InvalidInputError("name a text file with -f")


def _task_set(args: argparse.Namespace) -> str | None:
    given = vars(args)
    names = [name.replace("-", "_") for name in _TASK_SETS]
    chosen = [name for name in names if given[name]]
    for name in names:
        if (count := given[name + "_tasks"]) is not None and (count < 0 or name not in chosen):
            option = "--" + name.replace("_", "-")
            raise InvalidInputError(f"{option}-tasks needs {option}, and a number from 0")
    has_others = args.against or args.kl_divergence or args.kl_divergence_base or args.chunks != -1
    if len(chosen) > 1 or (chosen and has_others):
        raise InvalidInputError("score one set of tasks at a time, with no flags for chunks or KL divergence")
    if args.binary_file and (args.file or chosen != ["multiple_choice"]):
        raise InvalidInputError("-bf takes the place of -f, for --multiple-choice")
    return chosen[0] if chosen else None


def _accuracy(args: argparse.Namespace, task_set: str) -> "Accuracy":
    from refllm.files import task_sets
    from refllm.tools.multiple_choice import measure_accuracy

    if not (path := args.file or args.binary_file):
        raise InvalidInputError("name the file of tasks with -f")
    count = getattr(args, task_set + "_tasks")
    read = getattr(task_sets, "read_" + task_set)
    tasks = read(path, _TASK_SETS[task_set.replace("_", "-")] if count is None else count)

    def show(result: "Accuracy") -> None:
        print(f"{len(result.right)}\t{100 * result.value:.4f}", file=sys.stderr)

    progress = show if args.verbosity >= 3 else None
    return measure_accuracy(model_path(args), tasks, options=load_options(args), progress=progress)


def _show(result: "Perplexity", done: int, total: int) -> None:
    if done == 1:
        print(f"perplexity so far, after each of {total} chunks:", file=sys.stderr)
    print(f"[{done}]{result.value:.4f}", end="," if done < total else "\n", file=sys.stderr, flush=True)
