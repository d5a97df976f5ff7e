"""`refllm imatrix -m MODEL -f TEXT -o imatrix.gguf`. Counterpart: llama-imatrix."""

import argparse
import logging
from pathlib import Path

from refllm.cli.load_flags import command_log
from refllm.cli.model_source import model_path
from refllm.cli.perplexity import add_corpus_arguments, corpus_options
from refllm.errors import InvalidInputError

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_corpus_arguments(parser, text_required=False)
    add = parser.add_argument
    add(
        "-o", "--output", "--output-file", default="imatrix.gguf", metavar="FILE", help="default: %(default)s"
    )
    add("--in-file", action="append", default=[], metavar="FILE", help="a matrix to add in; may be repeated")
    add("--process-output", action="store_true", help="measure the output matrix too")
    add("--parse-special", action="store_true", help="read markers such as <|im_start|> as tokens")


def run(args: argparse.Namespace) -> None:
    with command_log(args):
        _write(args)
    print(args.output)


def _write(args: argparse.Namespace) -> None:
    from refllm.api.loading import open_file
    from refllm.cli.quantize import tool_progress
    from refllm.files import check_output
    from refllm.files.imatrix import ImportanceMatrix, read_imatrix, write_imatrix
    from refllm.tools.imatrix import measure_importance

    if args.file is None and (not args.in_file or args.model or args.hf_repo):
        raise InvalidInputError(
            "give a text to measure with -f, or no model and matrices to add up with --in-file"
        )
    matrix = ImportanceMatrix()
    inputs = list(args.in_file)
    for path in args.in_file:
        matrix.merge(read_imatrix(path))
    if args.file is not None:
        shared = corpus_options(args)
        file = open_file(model_path(args), shared["options"])
        inputs += [args.file, *file.paths, *(path for path, _ in shared["options"].lora)]
        inputs += [path for path, _ in shared["options"].control_vectors]
        check_output(args.output, inputs)
        with tool_progress(" chunks") as progress:
            measured = measure_importance(
                file,
                process_output=args.process_output,
                parse_special=args.parse_special,
                progress=progress if args.verbosity >= 3 else None,
                **shared,
            )
        measured.datasets.append(Path(args.file).name)  # a published file should not give away folders
        matrix.merge(measured)
    write_imatrix(args.output, matrix, inputs=inputs)
    log.info("%d tensors, %d chunks of %d tokens", len(matrix.sums), matrix.chunk_count, matrix.chunk_size)
    if idle := sum(int((counts == 0).sum()) for counts in matrix.counts.values()):
        log.warning("no token reached %d experts' matrices; more varied text would help them", idle)
