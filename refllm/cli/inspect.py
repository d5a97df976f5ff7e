"""`refllm inspect MODEL`. Counterpart: gguf-dump."""

import argparse
import json
import sys

from refllm.cli.model_source import add_model_arguments, kv_overrides, model_path
from refllm.cli.parser import flag
from refllm.errors import InvalidInputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag(parser, "file", "the same as -m", nargs="?", metavar="MODEL")
    add_model_arguments(parser)
    flag(parser, "-c --ctx-size", "the context to size the KV cache for; 0 is the longest", type=int)
    flag(parser, "-ctk --cache-type-k", "KV cache type of keys (default: f16)", default="f16", metavar="TYPE")
    flag(parser, "-ctv --cache-type-v", "the same for values", default="f16", metavar="TYPE")
    flag(parser, "--json", "print everything, whole vocabulary included, as JSON", action="store_true")


def run(args: argparse.Namespace) -> None:
    from refllm.files import open_model
    from refllm.tools.inspect import inspect_model

    if args.file is not None:
        if args.model is not None:
            raise InvalidInputError("name the model once: with -m or without it")
        args.model = args.file
    file = open_model(model_path(args), kv_overrides(args), allow_unknown_types=True)
    report = inspect_model(file, args.ctx_size, args.cache_type_k.lower(), args.cache_type_v.lower())
    text = json.dumps(report.as_dict(), indent=1) if args.json else str(report)
    encoding = sys.stdout.encoding or "utf-8"  # a locale's encoding may not carry every token
    print(text.encode(encoding, "backslashreplace").decode(encoding))
