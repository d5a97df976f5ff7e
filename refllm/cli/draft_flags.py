"""llama.cpp's flags for speculative decoding. docs/speculation.md explains them."""

import argparse
import logging
from typing import TYPE_CHECKING, Any

from refllm.cli.parser import flag
from refllm.errors import InvalidInputError

if TYPE_CHECKING:
    from refllm.api.drafting import Drafting

logger = logging.getLogger(__name__)

# One n-gram lookup serves for all of llama.cpp's kinds, and a draft model's file says which kind it is.
NGRAM_TYPES = ("ngram-simple", "ngram-mod", "ngram-map-k", "ngram-map-k4v", "ngram-cache")
MODEL_TYPES = ("draft-simple", "draft-dspark", "draft-dflash")
MTP_TYPE = "draft-mtp"  # it needs no second file
# Fields of `Drafting`, and the flags that set them.
_NGRAM_FIELDS = {"ngram_shortest": "spec_ngram_simple_size_n", "ngram_max_tokens": "spec_ngram_simple_size_m"}
_MODEL_FIELDS = {
    "max_tokens": "spec_draft_n_max",
    "min_tokens": "spec_draft_n_min",
    "min_probability": "spec_draft_p_min",
}


def add_draft_arguments(parser: argparse.ArgumentParser) -> None:
    g = parser.add_argument_group("speculative decoding (it changes the speed, never the text)")
    flag(g, "--spec-type", "ngram-simple, draft-simple, draft-mtp, draft-dspark or none; or a list",
         "SPEC_TYPE", type=_types, action="extend", default=[], metavar="TYPE")  # fmt: skip
    flag(g, "--spec-default", "the same as --spec-type ngram-simple",
         action="append_const", const="ngram-simple", dest="spec_type")  # fmt: skip
    flag(g, "--spec-ngram-simple-size-n --spec-ngram-mod-n-match --spec-ngram-map-k-size-n "
         "--spec-ngram-map-k4v-size-n", "tokens that must match (default: 3)", type=int)  # fmt: skip
    flag(g, "--spec-ngram-simple-size-m --spec-ngram-mod-n-max --spec-ngram-map-k-size-m "
         "--spec-ngram-map-k4v-size-m", "most tokens from a match (default: 48)", type=int)  # fmt: skip
    flag(g, "-md --spec-draft-model --model-draft", "a small model, a DSpark drafter or an MTP block",
         "SPEC_DRAFT_MODEL", metavar="FILE")  # fmt: skip
    flag(g, "-hfd -hfrd --spec-draft-hf --hf-repo-draft", "the same, from Hugging Face", "SPEC_DRAFT_HF_REPO",
         metavar="REPO[:QUANT]")  # fmt: skip
    flag(g, "--spec-draft-n-max --draft-max --draft-n --draft", "most tokens from it (default: 8)",
         "SPEC_DRAFT_N_MAX", type=int)  # fmt: skip
    flag(g, "--spec-draft-n-min --draft-min --draft-n-min", "ask it for this many, whatever they cost",
         "SPEC_DRAFT_N_MIN", type=int)  # fmt: skip
    flag(g, "--spec-draft-p-min --draft-p-min", "end its draft before a guess less likely than this",
         "SPEC_DRAFT_P_MIN", type=float)  # fmt: skip


def drafting(args: argparse.Namespace) -> "Drafting":
    """A draft model is fetched here, if need be."""
    from refllm.api.drafting import Drafting
    from refllm.convert import resolve_model

    if args.spec_type[-1:] == ["none"]:
        return Drafting()
    model = args.spec_draft_model
    if args.spec_draft_hf:
        model = resolve_model(None, args.spec_draft_hf, model, offline=args.offline)
    if model is None and (needing := [name for name in args.spec_type if name in MODEL_TYPES]):
        raise InvalidInputError(f"--spec-type {needing[0]} needs a draft model: give one with -md")
    ngram = any(name in NGRAM_TYPES for name in args.spec_type)
    mtp = MTP_TYPE in args.spec_type
    return Drafting(
        ngram=ngram,
        model=model,
        mtp=mtp,
        **_given(args, _NGRAM_FIELDS, None if ngram else "--spec-type ngram-simple"),
        **_given(args, _MODEL_FIELDS, None if model or mtp else "a draft model (-md)"),
    )


def _given(args: argparse.Namespace, fields: dict[str, str], lacking: str | None) -> dict[str, Any]:
    given = {field: value for field, name in fields.items() if (value := getattr(args, name)) is not None}
    if given and lacking:
        names = ", ".join("--" + fields[field].replace("_", "-") for field in given)
        logger.warning("no effect without %s: %s", lacking, names)
    return given


def _types(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    for name in names:
        if name not in ("none", *NGRAM_TYPES, *MODEL_TYPES, MTP_TYPE):
            raise argparse.ArgumentTypeError(
                f"{name!r} is not supported; use ngram-simple, draft-simple, draft-mtp, draft-dspark or none"
            )
    return names
