"""`refllm doctor`: what to paste into a bug report. Exits with 1 if a backend fails its check."""

import argparse

from refllm.cli.console import printable
from refllm.cli.model_source import add_hub_arguments, add_override_argument, kv_overrides, model_path
from refllm.cli.parser import flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model (default: a tiny random one, made offline)")
    flag(group, "-m --model", "check the backends on this file", metavar="FILE")
    add_hub_arguments(group)
    add_override_argument(group)
    flag(parser, "--backend", "check only this one, which must then be usable; may be repeated",
         action="append", metavar="NAME")  # fmt: skip
    flag(parser, "-t --threads", "default: one for each usable core", type=int, default=-1)
    flag(parser, "--conformance", "also run the conformance suite; compiling every format takes minutes",
         action="store_true")  # fmt: skip


def run(args: argparse.Namespace) -> int:
    from refllm.tools.doctor import examine

    path = model_path(args) if args.model or args.hf_repo or args.hf_file else None
    threads = args.threads if args.threads > 0 else None
    healthy = True
    for finding in examine(
        path, args.backend, threads, conformance=args.conformance, kv_overrides=kv_overrides(args)
    ):
        print(f"{finding.topic:<14} {printable(finding.text)}", flush=True)
        healthy &= finding.healthy
    return 0 if healthy else 1
