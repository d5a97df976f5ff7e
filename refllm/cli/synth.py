"""`refllm synth`: a tiny model to trace another engine against, made offline from a seed."""

import argparse
import logging
from pathlib import Path

from refllm.cli.parser import flag
from refllm.errors import InvalidInputError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag(parser, "-a --arch --architecture", "see --list (default: llama)", default="llama", metavar="NAME")
    flag(parser, "--type", "a weight format, or a recipe such as Q4_K_M (default: F32)", default="F32")
    flag(parser, "-s --seed", "the same seed gives the same weights (default: 0)", type=int, default=0)
    flag(parser, "-o --outfile --output", "default: tiny-ARCH-TYPE.gguf", type=Path, metavar="FILE")
    flag(parser, "--list", "show the architectures and formats, and write nothing", action="store_true")


def run(args: argparse.Namespace) -> None:
    from refllm.quant import FORMATS
    from refllm.tools.synthetic import TINY_SHAPES, write_tiny_model

    if args.list:
        print(f"architectures: {' '.join(TINY_SHAPES)}\nformats: {' '.join(FORMATS)}")
        return
    if args.seed < 0:
        raise InvalidInputError(f"the seed must not be negative, but is {args.seed}")
    path = args.outfile or Path(f"tiny-{args.arch.lower()}-{args.type.upper()}.gguf")
    write_tiny_model(path, args.arch, args.type, args.seed)
    logger.info("wrote %.1f MB of random weights", path.stat().st_size / 1e6)
    print(path)
