"""`refllm tokenize`: the tokens of a text, printed as llama-tokenize prints them."""

import argparse
import logging
import sys
from argparse import BooleanOptionalAction
from pathlib import Path

from refllm.cli.model_source import add_model_arguments, kv_overrides, model_path
from refllm.cli.parser import flag
from refllm.errors import InvalidInputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    source = parser.add_argument_group("text (give one)").add_mutually_exclusive_group(required=True)
    flag(source, "-p --prompt", "the text itself", metavar="TEXT")
    flag(source, "-f --file", "a text file; a byte-order mark is dropped, and CRLF becomes LF")
    flag(source, "-bf --binary-file", "a file, byte for byte", metavar="FILE")
    flag(source, "--stdin", "standard input, byte for byte", action="store_true")
    flag(parser, "-e --escape", r"read \n, \t, \xNN (default)", action=BooleanOptionalAction, default=True)
    flag(parser, "--ids", "print only the ids, as [1, 2, 3]", action="store_true")
    flag(parser, "--no-bos", "add no BOS token, even if the model wants one", action="store_true")
    flag(parser, "--no-parse-special", "read special tokens such as <s> as plain text", action="store_true")
    flag(parser, "--show-count", "end with the number of tokens", action="store_true")
    flag(parser, "--log-disable", "print no notices or warnings", action="store_true")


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
        show = _escaped if sys.stdout.isatty() else bytes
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


def _escaped(piece: bytes) -> bytes:
    """For a terminal: control characters and parts of characters as escapes."""
    from refllm.quant.display import printable

    return printable(piece.decode(errors="backslashreplace")).encode()
