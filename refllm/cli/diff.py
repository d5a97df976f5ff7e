"""`refllm diff`: exits with 0 if the engine or file agrees, 1 if it differs, and 2 if it could not tell."""

import argparse
import json
import re
import traceback
from typing import TYPE_CHECKING

from refllm.cli.model_source import add_model_arguments, kv_overrides, model_path
from refllm.cli.parser import flag
from refllm.errors import InvalidInputError, RefllmError

if TYPE_CHECKING:
    from refllm.files import ModelFile

ERROR_STATUS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    title = "prompt (default: a short sentence, or the trace's tokens)"
    source = parser.add_argument_group(title).add_mutually_exclusive_group()
    flag(source, "-p --prompt", "a text", metavar="TEXT")
    flag(source, "-f --file", "a text file")
    flag(source, "--tokens", "token ids, as 1,2,3 or [1, 2, 3]", type=_token_ids, metavar="IDS")

    flag(source, "--image", "judge the vision encoder on this image's first tile", metavar="FILE")
    g = parser.add_argument_group("for --image")
    flag(g, "-mm --mmproj", "the model's projector (default: that of -hf's repository)", metavar="FILE")
    flag(g, "--image-max-tokens", "shrink a larger image", type=int)

    g = parser.add_argument_group("what to compare with")
    flag(
        g,
        "--against",
        "an engine to judge: llama.cpp, a backend (default: cpu) or a trace file; or, to judge the "
        "model file, its source: a GGUF file, a checkpoint folder, OWNER/REPO, or transformers",
        default="cpu",
        metavar="ENGINE|TRACE|SOURCE",
    )
    flag(g, "--source", "the original checkpoint, for --against transformers", metavar="FOLDER|REPO")
    flag(g, "--llama-cpp", "your build of llama.cpp (default: llama-cpp-python's)", metavar="FOLDER")
    flag(g, "-n --steps --predict --n-predict", "decode steps after the prompt (default: 4)", type=int)
    flag(g, "--cache-type", "its cache: f16 (default), f32, q8_0 or q4_0", metavar="TYPE")
    flag(g, "-t --threads", "default: one for each usable core", type=int, default=-1)

    g = parser.add_argument_group("the verdict")
    flag(g, "--tolerance", "for an op, such as rope=1e-3, matmul:Q4_0=0.1 or kl=0.2; may be repeated",
         type=_tolerance, action="append", default=[], metavar="OP=N")  # fmt: skip
    flag(g, "--tolerance-scale", "multiply all tolerances", type=float, default=1.0)
    flag(g, "-v --verbose", "list every tensor", action="store_true")
    flag(g, "--json", "print the report as JSON", action="store_true")
    flag(g, "--save", "write that engine's trace", metavar="TRACE")


def run(args: argparse.Namespace) -> int:
    try:
        return _run(args)
    except (RefllmError, OSError, MemoryError):
        raise
    except Exception:  # a new backend may raise anything, and Python's status 1 would say "differ"
        traceback.print_exc()
        return ERROR_STATUS


def _run(args: argparse.Namespace) -> int:
    from refllm.files import check_output, open_model, read_text
    from refllm.tools.diff import diff
    from refllm.tools.diff.comparison import names_a_source

    prompt = args.prompt if args.file is None else read_text(args.file)
    file = open_model(model_path(args), kv_overrides(args))
    if args.image is not None:
        return _check_encoder(args, file)
    if args.mmproj or args.image_max_tokens is not None:
        raise InvalidInputError("--mmproj and --image-max-tokens need --image")
    if names_a_source(args.against):
        return _check_file(args, file, prompt)
    inputs = [*file.paths, args.against, *filter(None, [args.file])]
    if args.save is not None:
        check_output(args.save, inputs)
    report = diff(
        file,
        args.against,
        prompt=prompt,
        tokens=args.tokens,
        steps=args.steps,
        cache_type=args.cache_type,
        threads=args.threads if args.threads > 0 else None,
        llama_cpp=args.llama_cpp,
        tolerances=dict(args.tolerance),
        tolerance_scale=args.tolerance_scale,
        source=args.source,
        offline=args.offline,
    )
    if args.save is not None:
        report.trace.save(args.save, inputs)
    print(json.dumps(report.to_json(), indent=1) if args.json else report.text(args.verbose))
    if report.inconclusive:
        return ERROR_STATUS
    return 0 if report.agrees else 1


def _check_file(args: argparse.Namespace, file: "ModelFile", prompt: str | None) -> int:
    from refllm.tools.diff import check_file

    for_engines = {
        "--source": args.source is not None,
        "--llama-cpp": args.llama_cpp is not None,
        "--steps": args.steps is not None,
        "--cache-type": args.cache_type is not None,
        "--tolerance": bool(args.tolerance),
        "--tolerance-scale": args.tolerance_scale != 1,
        "--save": args.save is not None,
    }
    if given := [name for name, is_given in for_engines.items() if is_given]:
        raise InvalidInputError(f"{given[0]} is for an engine, and {args.against} is the file's source")
    threads = args.threads if args.threads > 0 else None
    report = check_file(
        file, args.against, prompt=prompt, tokens=args.tokens, threads=threads, offline=args.offline
    )
    print(json.dumps(report.to_json(), indent=1) if args.json else report.text(args.verbose))
    return 0 if report.agrees else 1


def _check_encoder(args: argparse.Namespace, file: "ModelFile") -> int:
    from refllm.api.image_sources import read_image_file
    from refllm.convert import resolve_projector
    from refllm.tools.diff import diff_encoder

    for name in ("source", "steps", "save"):
        if getattr(args, name) is not None:
            raise InvalidInputError(f"--{name} does not go with --image")
    if not (args.mmproj or args.hf_repo):
        raise InvalidInputError("--image needs the model's projector: give it with --mmproj")
    report = diff_encoder(
        file,
        resolve_projector(args.mmproj, None if args.mmproj else args.hf_repo, offline=args.offline),
        read_image_file(args.image),
        args.against,
        max_tokens=args.image_max_tokens,
        cache_type=args.cache_type or "f16",
        llama_cpp=args.llama_cpp,
        threads=args.threads if args.threads > 0 else None,
        tolerances=dict(args.tolerance),
        tolerance_scale=args.tolerance_scale,
    )
    print(json.dumps(report.to_json(), indent=1) if args.json else report.text(args.verbose))
    return 0 if report.agrees else 1


def _token_ids(text: str) -> list[int]:
    try:
        return [int(word) for word in re.split(r"[,\s]+", text.strip("[], \t\r\n"))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected ids such as 1,2,3, not {text!r}") from None


def _tolerance(text: str) -> tuple[str, float]:
    op, _, value = text.partition("=")
    try:
        return op.strip(), float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected OP=N, such as rope=1e-3, not {text!r}") from None
