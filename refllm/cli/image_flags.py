"""llama.cpp's flags for image input. docs/images.md explains them."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from refllm.cli.parser import flag
from refllm.errors import InvalidInputError

if TYPE_CHECKING:
    from refllm.api import ImageSources


def add_image_arguments(parser: argparse.ArgumentParser, serving: bool = False) -> None:
    g = parser.add_argument_group("images")
    flag(g, "-mm --mmproj", "the model's projector; with -hf, it may be a file of that repository", "MMPROJ",
         metavar="FILE")  # fmt: skip
    flag(g, "--no-mmproj", "use none", action="store_const", const=None, dest="mmproj")
    flag(g, "--image-min-tokens", "enlarge smaller images (default: 8)", "IMAGE_MIN_TOKENS", type=int)
    flag(g, "--image-max-tokens", "shrink larger ones (default: 4096)", "IMAGE_MAX_TOKENS", type=int)
    if serving:
        flag(g, "--media-path", "let requests name the files in this folder, as file://NAME", metavar="DIR")
        flag(g, "--media-hosts", "let requests name http(s) URLs on these hosts, or * for any", default="",
             metavar="HOST,...")  # fmt: skip
    else:
        flag(g, "--image", "add it to the first message; may be repeated", action="append", default=[],
             metavar="FILE,...")  # fmt: skip


def projector_options(args: argparse.Namespace) -> dict[str, Any]:
    """Fields of `LoadOptions`. The projector is fetched here, if need be."""
    from refllm.convert import resolve_model
    from refllm.files.address import parse_address

    path = args.mmproj or None
    if path and args.hf_repo and not Path(path).exists():
        path = resolve_model(None, parse_address(args.hf_repo).top, path, offline=args.offline)
    limits = {name: getattr(args, name) for name in ("image_min_tokens", "image_max_tokens")}
    return {"mmproj": path} | {name: None if n == -1 else n for name, n in limits.items()}


def image_sources(args: argparse.Namespace) -> "ImageSources":
    """What the server's requests may name."""
    from refllm.api import ImageSources

    hosts = [host.strip() for host in args.media_hosts.split(",") if host.strip()]
    if (hosts or args.media_path is not None) and not (args.mmproj or args.models_dir):
        raise InvalidInputError("--media-path and --media-hosts need --mmproj")
    if args.media_path is not None and not (args.media_path and Path(args.media_path).is_dir()):
        raise InvalidInputError(f"--media-path {args.media_path!r} is not a folder")
    for host in hosts:
        if not re.fullmatch(r"\*|([\w.-]+|\[[0-9A-Fa-f:.]+\])(:\d+)?", host):
            raise InvalidInputError(f"--media-hosts {host!r}: expected *, or a form like host or host:8000")
    return ImageSources(folder=args.media_path, hosts=hosts)
