"""`refllm remove NAME`: delete what refllm downloaded or converted, and nothing else."""

import argparse

from refllm.cli.console import printable
from refllm.cli.list import size_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", nargs="+", metavar="NAME", help="a line of `refllm list`, or OWNER/REPO:QUANT"
    )


def run(args: argparse.Namespace) -> None:
    from refllm.files.stored_models import remove_stored

    for name in args.names:
        print(f"removed {printable(name)}, which freed {size_text(remove_stored(name))}")
