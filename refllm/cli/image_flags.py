"""llama.cpp's flags for image input. docs/images.md explains them."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from refllm.cli.parser import flag
from refllm.errors import InvalidInputError

if TYPE_CHECKING:
    from refllm.api import ImageSources

_NEED_A_PROJECTOR = (
    "mmproj_auto",
    "image",
    "image_min_tokens",
    "image_max_tokens",
    "media_path",
    "media_hosts",
)


def add_image_arguments(parser: argparse.ArgumentParser, serving: bool = False) -> None:
    g = parser.add_argument_group("images")
    flag(g, "-mm --mmproj", "the model's projector; with -hf, it may be a file of that repository", "MMPROJ",
         metavar="FILE")  # fmt: skip
    flag(g, "--mmproj-auto", "fetch or convert the one that -hf's repository has", action="store_true")
    flag(g, "--no-mmproj --no-mmproj-auto", "use none", action="store_const", const="", dest="mmproj")
    flag(g, "--image-min-tokens", "enlarge smaller images (default: by model)", "IMAGE_MIN_TOKENS", type=int)
    flag(g, "--image-max-tokens", "shrink larger ones (default: by model)", "IMAGE_MAX_TOKENS", type=int)
    if serving:
        flag(g, "--media-path", "let requests name the files in this folder, as file://NAME", metavar="DIR")
        flag(g, "--media-hosts", "let requests name http(s) URLs on these hosts, or * for any", default="",
             metavar="HOST,...")  # fmt: skip
    else:
        flag(g, "--image", "add it to the first message; may be repeated", action="append", default=[],
             metavar="FILE,...")  # fmt: skip


def projector_options(args: argparse.Namespace) -> dict[str, Any]:
    """Fields of `LoadOptions`. The projector is fetched here, if need be."""
    limits = {name: getattr(args, name) for name in ("image_min_tokens", "image_max_tokens")}
    return {"mmproj": _projector_path(args)} | {name: None if n == -1 else n for name, n in limits.items()}


def may_find_projector(args: argparse.Namespace) -> bool:
    """Whether one is named, or may come with the model."""
    if args.mmproj is not None:
        return bool(args.mmproj)
    return bool(args.hf_repo or (args.model and Path(args.model).is_dir()))


def checkpoints_projector(args: argparse.Namespace) -> Path | None:
    """Once the model is here: if it came from a checkpoint, its encoder costs no further download."""
    from refllm.convert.resolve import checkpoint_sees, resolve_projector

    unwanted = not may_find_projector(args) or args.hf_file or vars(args).get("prompt_cache")
    if unwanted or not checkpoint_sees(args.model, args.hf_repo):
        return None
    return resolve_projector(args.model, args.hf_repo, offline=args.offline)


def _projector_path(args: argparse.Namespace) -> Path | None:
    """The one that is named, or the model's own if a flag needs it."""
    from refllm.convert import resolve_model, resolve_projector
    from refllm.files.address import parse_address

    if not may_find_projector(args):
        if args.mmproj_auto and args.mmproj is None:
            raise InvalidInputError("--mmproj-auto needs a repository (-hf) or a checkpoint folder")
        return None
    if args.mmproj and args.hf_repo and not Path(args.mmproj).exists():
        return resolve_model(None, parse_address(args.hf_repo).top, args.mmproj, offline=args.offline)
    if args.mmproj:
        return Path(args.mmproj)
    if any(vars(args).get(name) not in (None, False, -1, "", []) for name in _NEED_A_PROJECTOR):
        return resolve_projector(args.model, args.hf_repo, offline=args.offline)
    return None


def image_sources(args: argparse.Namespace) -> "ImageSources":
    """What the server's requests may name."""
    from refllm.api import ImageSources

    hosts = [host.strip() for host in args.media_hosts.split(",") if host.strip()]
    if (hosts or args.media_path is not None) and not (may_find_projector(args) or args.models_dir):
        raise InvalidInputError("--media-path and --media-hosts need --mmproj")
    if args.media_path is not None and not (args.media_path and Path(args.media_path).is_dir()):
        raise InvalidInputError(f"--media-path {args.media_path!r} is not a folder")
    for host in hosts:
        if not re.fullmatch(r"\*|([\w.-]+|\[[0-9A-Fa-f:.]+\])(:\d+)?", host):
            raise InvalidInputError(f"--media-hosts {host!r}: expected *, or a form like host or host:8000")
    return ImageSources(folder=args.media_path, hosts=hosts)
