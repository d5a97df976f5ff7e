"""`refllm convert SOURCE`. Counterparts: convert_hf_to_gguf.py and convert_llama_ggml_to_gguf.py."""

import argparse
import logging
from pathlib import Path

from refllm.cli.model_source import add_override_argument, kv_overrides
from refllm.cli.parser import flag
from refllm.cli.quantize import tool_progress
from refllm.convert.conversion import FILE_TYPES, open_source, write_converted
from refllm.convert.resolve import resolve_source
from refllm.errors import InvalidInputError, ModelFileError
from refllm.files import check_output
from refllm.files.listing import parse_repo
from refllm.tools.quantize import quantize_model
from refllm.tools.recipes import get_recipe

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a checkpoint folder, an OWNER/REPO, a legacy file or a split GGUF")
    flag(parser, "--outtype", "f32, f16, bf16, q8_0 or any type of `refllm quantize` (default: unchanged)",
         default="auto", metavar="TYPE")  # fmt: skip
    add("-o", "--outfile", metavar="FILE", help="default: NAME-TYPE.gguf in the current folder")
    add("--model-name", metavar="NAME", help="the name stored in the file; default: the source's")
    add("--mmproj", action="store_true", help="write the image encoder in place of the text model")
    add("--offline", action="store_true", help="use only what has already been downloaded")
    add_override_argument(parser)


def run(args: argparse.Namespace) -> None:
    outtype = "AUTO" if args.outtype.lower() == "auto" else get_recipe(args.outtype).name
    overrides = kv_overrides(args)
    source = Path(args.source)
    is_local = source.exists()
    if not is_local and (source.suffix.lower() in (".bin", ".gguf") or source.parent.is_dir()):
        raise ModelFileError(
            f"{source} does not exist; for a repository of that name, write hf.co/OWNER/REPO"
        )
    name = _local_name(source) if is_local else _repo_name(args.source)
    stem = name if outtype == "AUTO" else f"{name}-{outtype}"
    outfile = Path(args.outfile or (f"mmproj-{stem}.gguf" if args.mmproj else f"{stem}.gguf"))
    if not args.outfile and outfile.exists():
        raise InvalidInputError(f"{outfile} exists; to replace it or to choose another name, give --outfile")
    check_output(outfile)

    if not is_local:
        source = resolve_source(args.source, offline=args.offline)
    model_name = args.model_name or (name if source.is_dir() else None)
    if outtype == "AUTO" or (outtype in FILE_TYPES and source.is_dir()):
        write_converted(outfile, open_source(source, outtype, overrides, model_name, args.mmproj))
    else:
        model = open_source(source, "AUTO", overrides, model_name, args.mmproj)
        with tool_progress() as progress:
            report = quantize_model(model, outfile, outtype, progress=progress)
        log.info("%s", report)
    print(outfile)


def _local_name(source: Path) -> str:
    return source.resolve().name if source.is_dir() else source.stem


def _repo_name(source: str) -> str:
    try:
        return parse_repo(source)[0].rpartition("/")[2]
    except InvalidInputError:
        raise ModelFileError(f"{source} does not exist, and is not of the form OWNER/REPO") from None
