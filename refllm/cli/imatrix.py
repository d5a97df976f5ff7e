"""`refllm imatrix -m MODEL -f TEXT -o imatrix.gguf`. Counterpart: llama-imatrix."""

import argparse
import logging
from pathlib import Path

from refllm.cli.model_source import add_model_arguments, kv_overrides, model_path
from refllm.cli.perplexity import add_corpus_arguments, chunk_limit, read_corpus
from refllm.errors import InvalidInputError

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_corpus_arguments(parser, text_required=False)
    add = parser.add_argument
    add(
        "-o",
        "--output",
        "--output-file",
        default="imatrix.gguf",
        metavar="FILE",
        help="default: imatrix.gguf",
    )
    add("--in-file", action="append", default=[], metavar="FILE", help="a matrix to add in; may be repeated")
    add("--process-output", action="store_true", help="measure the output matrix too")
    add("--parse-special", action="store_true", help="read markers such as <|im_start|> as tokens")


def run(args: argparse.Namespace) -> None:
    from refllm.cli.quantize import progress_bar
    from refllm.files import check_output, open_model
    from refllm.files.imatrix import ImportanceMatrix, read_imatrix, write_imatrix
    from refllm.tools.imatrix import measure_importance

    if args.file is None and (not args.in_file or args.model or args.hf_repo):
        raise InvalidInputError(
            "give a text to measure with -f, or no model and matrices to add up with --in-file"
        )
    matrix, inputs = ImportanceMatrix(), list(args.in_file)
    for path in args.in_file:
        matrix.merge(read_imatrix(path))
    if args.file is not None:
        text, file = read_corpus(args), open_model(model_path(args), kv_overrides(args))
        inputs += [args.file, *file.paths]
        check_output(args.output, inputs)
        with progress_bar(" chunks") as progress:
            measured = measure_importance(
                file,
                text,
                n_ctx=args.ctx_size,
                chunks=chunk_limit(args),
                process_output=args.process_output,
                parse_special=args.parse_special,
                backend=args.backend,
                threads=args.threads,
                n_batch=args.batch_size,
                progress=progress,
            )
        measured.datasets.append(Path(args.file).name)  # a published file should not give away folders
        matrix.merge(measured)
    write_imatrix(args.output, matrix, inputs=inputs)
    log.info("%d tensors, %d chunks of %d tokens", len(matrix.sums), matrix.chunk_count, matrix.chunk_size)
    if idle := sum(int((counts == 0).sum()) for counts in matrix.counts.values()):
        log.warning("no token reached %d experts' matrices; more varied text would help them", idle)
    print(args.output)
