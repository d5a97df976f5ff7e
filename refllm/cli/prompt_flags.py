"""The flags that give a command its text."""

import argparse
from pathlib import Path

from refllm.cli.parser import flag


def add_prompt_arguments(parser: argparse.ArgumentParser, meaning: str) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("prompt")
    source = group.add_mutually_exclusive_group()
    flag(source, "-p --prompt", meaning, metavar="TEXT")
    flag(source, "-f --file", "the same from a text file, less its last line end")
    flag(source, "-bf --binary-file", "the same, byte for byte", metavar="FILE")
    flag(group, "-e --escape", r"read \n, \t and \xNN in them (default)",
         action=argparse.BooleanOptionalAction, default=True)  # fmt: skip
    return group


def read_prompt(args: argparse.Namespace) -> str:
    if args.binary_file is not None:
        return Path(args.binary_file).read_bytes().decode("utf-8", "surrogateescape")
    return expand(args, text_or_file(args.prompt, args.file))


def text_or_file(text: str | None, path: str | None) -> str:
    from refllm.files import read_text

    return text or "" if path is None else read_text(path).removesuffix("\n")


def expand(args: argparse.Namespace, text: str) -> str:
    from refllm.text.escapes import expand_escapes

    return expand_escapes(text) if args.escape else text
