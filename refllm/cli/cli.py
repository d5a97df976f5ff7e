"""`refllm cli`: `refllm completion`, but a chat unless -no-cnv is given."""

import argparse

from refllm.cli import completion

run = completion.run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    completion.add_arguments(parser)
    parser.set_defaults(chat_by_default=True)
