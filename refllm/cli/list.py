"""`refllm list`: the models that refllm has downloaded or converted, and their sizes."""

import argparse
import logging

from refllm.cli.console import printable
from refllm.cli.parser import flag

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag(parser, "--paths", "print only the path of each model file, for -m", action="store_true")


def run(args: argparse.Namespace) -> None:
    from refllm.files.gguf_reader import shard_names
    from refllm.files.stored_models import stored_models

    stored = [model for model in stored_models() if any(path.parent != model.folder for path in model.files)]
    if not stored:
        log.info("nothing has been downloaded or converted")
    for model in stored:
        if args.paths:
            for path in model.models:
                print(path)
            continue
        print(f"{size_text(model.nbytes):>9}  {printable(model.name)}")
        for path in model.models:
            shards = [shard for shard in map(path.with_name, shard_names(path.name)) if shard in model.files]
            size = size_text(sum(shard.stat().st_size for shard in shards))
            print(f"{size:>9}    {printable(path.relative_to(model.folder).as_posix())}")


def size_text(nbytes: int) -> str:
    return f"{nbytes / 1e9:.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"
