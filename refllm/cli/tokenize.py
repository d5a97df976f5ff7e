"""`refllm tokenize`: the tokens of a text, printed as llama-tokenize prints them."""

import argparse
import logging
import sys
from pathlib import Path

from refllm.cli.model_source import add_model_arguments, kv_overrides, model_path
from refllm.errors import InvalidInputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    source = parser.add_argument_group("text (give one)").add_mutually_exclusive_group(required=True)
    source.add_argument("-p", "--prompt", metavar="TEXT", help="the text itself")
    source.add_argument("-f", "--file", help="a text file; a byte-order mark is dropped, and CRLF becomes LF")
    source.add_argument("-bf", "--binary-file", metavar="FILE", help="a file, byte for byte")
    source.add_argument("--stdin", action="store_true", help="standard input, byte for byte")
    parser.add_argument(
        "-e",
        "--escape",
        action=argparse.BooleanOptionalAction,
        default=True,
        help=r"read \n, \t, \xNN (default)",
    )
    parser.add_argument("--ids", action="store_true", help="print only the ids, as [1, 2, 3]")
    parser.add_argument("--no-bos", action="store_true", help="add no BOS token, even if the model wants one")
    parser.add_argument(
        "--no-parse-special", action="store_true", help="read markers such as <s> as plain text"
    )
    parser.add_argument("--show-count", action="store_true", help="end with the number of tokens")
    parser.add_argument("--log-disable", action="store_true", help="print no notices or warnings")


def run(args: argparse.Namespace) -> None:
    from refllm.files import open_model
    from refllm.text import Tokenizer
    from refllm.text.escapes import expand_escapes

    if args.log_disable:
        logging.getLogger("refllm").setLevel(logging.ERROR)
    tokenizer = Tokenizer(open_model(model_path(args), kv_overrides(args), allow_unknown_types=True))
    text = expand_escapes(_read(args)) if args.escape else _read(args)
    tokens = tokenizer.encode(text, tokenizer.add_bos and not args.no_bos, not args.no_parse_special)

    lines = [str(tokens).encode()]
    if not args.ids:
        show = _harmless if sys.stdout.isatty() else bytes
        lines = [b"%6d -> '%s'" % (token, show(tokenizer.piece(token, special=True))) for token in tokens]
    if args.show_count:
        lines.append(b"Total number of tokens: %d" % len(tokens))
    sys.stdout.buffer.writelines(line + b"\n" for line in lines)


def _read(args: argparse.Namespace) -> str:
    from refllm.files import read_text

    if args.prompt is not None:
        return args.prompt
    if args.file is not None:
        return read_text(args.file)
    if args.stdin and sys.stdin is None:
        raise InvalidInputError("--stdin was given, but standard input is closed")
    data = sys.stdin.buffer.read() if args.stdin else Path(args.binary_file).read_bytes()
    return data.decode("utf-8", "surrogateescape")


def _harmless(piece: bytes) -> bytes:
    """For a terminal: control characters and parts of characters as escapes."""
    from refllm.quant.display import printable

    return printable(piece.decode(errors="backslashreplace")).encode()
