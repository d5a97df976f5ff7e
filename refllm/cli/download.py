"""`refllm download`: fetch a model, or its newest version, and print where it is."""

import argparse

from refllm.cli.model_source import add_hub_arguments
from refllm.cli.parser import flag
from refllm.errors import InvalidInputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag(parser, "repo", "default: SmolLM2-135M-Instruct", nargs="?", metavar="OWNER/REPO[:QUANT]")
    add_hub_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from refllm.convert import resolve_model

    if args.repo is not None and args.hf_repo is not None:
        raise InvalidInputError("name the repository once: with -hf or without it")
    repo = args.hf_repo if args.repo is None else args.repo
    print(resolve_model(None, repo, args.hf_file, offline=args.offline, refresh=True))
