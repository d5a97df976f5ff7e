"""The flags that `cli`, `completion` and `serve` share: sampling, grammars, context shift and chat."""

import argparse
import json
import re
from argparse import BooleanOptionalAction
from contextlib import suppress
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from refllm.cli.draft_flags import add_draft_arguments
from refllm.cli.parser import flag, switch
from refllm.errors import InvalidInputError

if TYPE_CHECKING:
    from refllm.api import ChatOptions, GenerationOptions, Grammar, TextModel

# The field of `Sampling`: flags, type, help, and the variable if there is one.
_SAMPLING: dict[str, tuple[Any, ...]] = {
    "seed": ("-s --seed", int, "-1 is random (default)"),
    "temperature": ("--temp --temperature", float, "0 always takes the likeliest token (0.8)", "TEMPERATURE"),
    "top_k": ("--top-k", int, "keep the N likeliest; 0 is off (40)", "TOP_K"),
    "top_p": ("--top-p", float, "nucleus sampling: probability kept; 1 is off (0.95)", "TOP_P"),
    "min_p": ("--min-p", float, "keep those N times as likely as the best; 0 is off (0.05)", "MIN_P"),
    "top_n_sigma": ("--top-nsigma --top-n-sigma", float, "keep logits within N deviations of the best (off)"),
    "typical_p": ("--typical --typical-p", float, "locally typical sampling (1, off)"),
    "tfs_z": ("--tfs", float, "tail-free sampling (1, off)"),
    "xtc_probability": ("--xtc-probability", float, "how often to exclude the top choices (0)"),
    "xtc_threshold": ("--xtc-threshold", float, "the probability that makes a top choice (0.1)"),
    "repeat_last_n": ("--repeat-last-n", int, "tokens that the penalties look back; -1 is all (64)"),
    "repeat_penalty": ("--repeat-penalty", float, "divides a used token's logit (1, off)", "REPEAT_PENALTY"),
    "presence_penalty": ("--presence-penalty", float, "subtracted from it once (0)", "PRESENCE_PENALTY"),
    "frequency_penalty": ("--frequency-penalty", float, "subtracted for each use (0)", "FREQUENCY_PENALTY"),
    "dry_multiplier": ("--dry-multiplier", float, "the penalty for repeating a phrase (0, off)"),
    "dry_base": ("--dry-base", float, "its growth with each token of the phrase (1.75)"),
    "dry_allowed_length": ("--dry-allowed-length", int, "tokens that may repeat freely (2)"),
    "dry_penalty_last_n": ("--dry-penalty-last-n", int, "tokens that DRY looks back; -1 is all (64)"),
    "dynatemp_range": ("--dynatemp-range", float, "how far entropy moves the temperature (0, off)"),
    "dynatemp_exponent": ("--dynatemp-exp", float, "the power of the entropy (1)"),
    "adaptive_target": ("--adaptive-target", float, "adaptive_p prefers tokens this likely (-1, off)"),
    "adaptive_decay": ("--adaptive-decay", float, "the decay of its moving average, up to 0.99 (0.9)"),
    "mirostat": ("--mirostat", int, "version 1 or 2, in place of top-k, top-p and the like (0, off)"),
    "mirostat_eta": ("--mirostat-lr", float, "its learning rate (0.1)"),
    "mirostat_tau": ("--mirostat-ent", float, "its target surprise, in bits (5)"),
}


def add_generation_arguments(parser: argparse.ArgumentParser) -> None:
    g = parser.add_argument_group("length")
    flag(g, "-n --n-predict --predict", "tokens in a reply; -1 is no limit (default), -2 a full context",
         "N_PREDICT", type=int, default=-1)  # fmt: skip
    flag(g, "--context-shift", "when the context is full, forget its older half and go on", "CONTEXT_SHIFT",
         action=BooleanOptionalAction)  # fmt: skip
    flag(g, "--keep", "shift, but never forget the first N tokens; -1 is the whole prompt", type=int)

    g = parser.add_argument_group("sampling (default: what the model file suggests, or as in parentheses)")
    for field, (names, kind, *texts) in _SAMPLING.items():
        flag(g, names, *texts, type=kind, dest=field)
    flag(g, "--dry-sequence-breaker", r'where phrases end; may be repeated, or none (\n : " *)',
         action="append", metavar="TEXT")  # fmt: skip
    flag(g, "-l --logit-bias", "such as 15043+1 or 15043-inf; may be repeated", type=_bias, action="append",
         metavar="TOKEN+BIAS")  # fmt: skip
    flag(g, "--ignore-eos", "never end the text", action="store_true", default=None)
    flag(g, "--samplers", "which samplers, in order, such as 'top_k;temperature'", metavar="NAMES")
    flag(g, "--sampler-seq --sampling-seq", "the same by letter (edskfypmxt)", metavar="LETTERS")

    g = parser.add_argument_group("constrained output").add_mutually_exclusive_group()
    flag(g, "--grammar", "a GBNF grammar", metavar="GBNF")
    flag(g, "--grammar-file", "the same, from a file", metavar="FILE")
    flag(g, "-j --json-schema", "a JSON schema; {} is any JSON", metavar="SCHEMA")
    flag(g, "-jf --json-schema-file", "the same, from a file", metavar="FILE")

    add_draft_arguments(parser)


def add_chat_arguments(parser: argparse.ArgumentParser) -> None:
    g = parser.add_argument_group("chat template and reasoning")
    flag(g, "--chat-template", "Jinja, or a name such as chatml, llama2 or vicuna (default: the model's)",
         "CHAT_TEMPLATE", metavar="TEMPLATE")  # fmt: skip
    flag(g, "--chat-template-file", "the same, from a file", "CHAT_TEMPLATE_FILE", metavar="FILE")
    flag(g, "--chat-template-kwargs", "variables for the template", "CHAT_TEMPLATE_KWARGS", type=_json_object,
         default={}, metavar="JSON")  # fmt: skip
    flag(g, "-rea --reasoning", "whether the model thinks first", "REASONING", type=switch,
         metavar="on|off|auto")  # fmt: skip
    flag(g, "--reasoning-effort", "for templates that take one, such as low", "REASONING_EFFORT",
         metavar="LEVEL")  # fmt: skip
    flag(g, "--reasoning-budget", "tokens of thinking; -1 is no limit (default)", "THINK_BUDGET", type=int,
         default=-1)  # fmt: skip
    flag(g, "--reasoning-budget-message", "added to thinking that the budget ends", "THINK_BUDGET_MESSAGE",
         default="", metavar="TEXT")  # fmt: skip
    flag(g, "--reasoning-format", "none leaves the thinking in the reply, with its markers", "THINK",
         choices=("auto", "deepseek", "none"), default="auto")  # fmt: skip


def generation_options(args: argparse.Namespace, model: "TextModel | None" = None) -> "GenerationOptions":
    """With the model, sampling starts from what its file suggests. Without, this only checks the flags."""
    from refllm.api import GenerationOptions, Sampling

    if args.n_predict < -2:
        raise InvalidInputError(f"-n must be at least -2, not {args.n_predict}")
    shifts = args.keep is not None if args.context_shift is None else args.context_shift
    return GenerationOptions(
        sampling=replace(model.default_sampling if model else Sampling(), **_sampling_changes(args)),
        max_tokens=args.n_predict if args.n_predict >= 0 else None,
        grammar=_grammar(args),
        keep=(args.keep or 0) if shifts and args.n_predict != -2 else None,
    )


def chat_options(args: argparse.Namespace) -> "ChatOptions":
    from refllm.api import ChatOptions

    effort = {} if args.reasoning_effort in (None, "default") else {"reasoning_effort": args.reasoning_effort}
    return ChatOptions(
        template_variables=effort | args.chat_template_kwargs,
        reasoning=args.reasoning,
        reasoning_budget=args.reasoning_budget,
        reasoning_budget_message=args.reasoning_budget_message,
        reasoning_format=args.reasoning_format,
    )


def chat_template(args: argparse.Namespace) -> str | None:
    from refllm.files import read_text

    if args.chat_template is not None and args.chat_template_file is not None:
        raise InvalidInputError("give either --chat-template or --chat-template-file, not both")
    return args.chat_template if args.chat_template_file is None else read_text(args.chat_template_file)


def _sampling_changes(args: argparse.Namespace) -> dict[str, Any]:
    from refllm.api import Sampling
    from refllm.engine.sampling import samplers_by_letter, samplers_by_name
    from refllm.text.escapes import expand_escapes

    changes = {field.name: getattr(args, field.name, None) for field in fields(Sampling)}
    if args.logit_bias:
        changes["logit_bias"] = {
            token: sum(bias for same, bias in args.logit_bias if same == token)
            for token, _ in args.logit_bias
        }
    if breakers := args.dry_sequence_breaker:
        changes["dry_sequence_breakers"] = [expand_escapes(text) for text in breakers if text != "none"]
    if args.samplers is not None:
        changes["samplers"] = samplers_by_name(args.samplers)
    if args.sampler_seq is not None:
        changes["samplers"] = samplers_by_letter(args.sampler_seq)
    return {name: value for name, value in changes.items() if value is not None}


def _grammar(args: argparse.Namespace) -> "Grammar | None":
    from refllm.api import Grammar
    from refllm.files import read_text

    if args.grammar or args.grammar_file is not None:
        return Grammar.from_text(args.grammar or read_text(args.grammar_file))
    if args.json_schema or args.json_schema_file is not None:
        return Grammar.from_json_schema(args.json_schema or read_text(args.json_schema_file))
    return None


def _bias(text: str) -> tuple[int, float]:
    token, bias = re.split(r"(?=[+-])|$", text.strip(), maxsplit=1)
    try:
        return int(token), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected TOKEN+BIAS or TOKEN-BIAS, not {text!r}") from None


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"expected a JSON object, not {text!r}")
