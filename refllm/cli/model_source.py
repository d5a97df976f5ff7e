"""The options by which every command is told which model to use. They follow llama.cpp's."""

import argparse
import math
from pathlib import Path
from typing import Any

from refllm.cli.parser import flag
from refllm.errors import InvalidInputError


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model (default: SmolLM2-135M-Instruct at Q8_0, from Hugging Face)")
    flag(group, "-m --model", "a GGUF or legacy GGML file, or a checkpoint folder", "MODEL", metavar="FILE")
    add_hub_arguments(group)
    add_override_argument(group)


def add_hub_arguments(group: argparse._ActionsContainer) -> None:
    flag(group, "-hf -hfr --hf-repo", "a model on Hugging Face, fetched once", "HF_REPO",
         metavar="REPO[:QUANT]")  # fmt: skip
    flag(group, "-hff --hf-file", "which file of that repository", "HF_FILE", metavar="FILE")
    flag(group, "--offline", "use only what has already been downloaded", "OFFLINE", action="store_true")


def add_override_argument(group: argparse._ActionsContainer) -> None:
    flag(group, "--override-kv", "replace metadata, as in llama.context_length=int:4096; TYPE is int, float, "
         "bool or str", action="append", default=[], metavar="KEY=TYPE:VALUE,...")  # fmt: skip


def model_path(args: argparse.Namespace) -> Path:
    """The file that the options name, downloaded and converted if need be."""
    from refllm.convert import resolve_model

    return resolve_model(args.model, args.hf_repo, args.hf_file, offline=args.offline)


def kv_overrides(args: argparse.Namespace) -> dict[str, Any]:
    """The `--override-kv` options, as `open_model` takes them."""
    items: list[str] = []
    for option in args.override_kv:
        first, *others = option.split(",")
        items.append(first)
        for piece in others:  # a comma inside a string starts no new item
            if piece.partition("=")[2].partition(":")[0] in _PARSERS or "=str:" not in items[-1]:
                items.append(piece)
            else:
                items[-1] += "," + piece
    return dict(map(_parse_override, items))


def _parse_override(item: str) -> tuple[str, Any]:
    key, _, typed = item.partition("=")
    kind, colon, text = typed.partition(":")
    if not key.strip() or not colon or kind not in _PARSERS:
        raise InvalidInputError(
            f"--override-kv {item!r}: expected KEY=TYPE:VALUE; TYPE is int, float, bool or str"
        )
    try:
        return key.strip(), _PARSERS[kind](text)
    except (KeyError, ValueError):
        raise InvalidInputError(f"--override-kv {item!r}: {text!r} is not a valid {kind}") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


_PARSERS: dict[str, Any] = {
    "int": int,
    "float": _finite,
    "bool": lambda text: {"true": True, "false": False}[text.lower()],
    "str": str,
}
