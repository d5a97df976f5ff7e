"""`refllm convert SOURCE`. Counterparts: convert_hf_to_gguf.py and convert_llama_ggml_to_gguf.py."""

import argparse
import logging
from pathlib import Path

from refllm.cli.load_flags import add_lora_arguments, lora_adapters
from refllm.cli.model_source import add_override_argument, kv_overrides
from refllm.cli.parser import flag
from refllm.cli.quantize import tool_progress
from refllm.convert.adapters import merged, open_peft
from refllm.convert.checkpoint import is_adapter
from refllm.convert.conversion import FILE_TYPES, open_source, write_converted
from refllm.convert.resolve import resolve_source
from refllm.errors import InvalidInputError, ModelFileError
from refllm.files import ModelFile, check_output
from refllm.files.address import parse_address
from refllm.files.safetensors import FLOAT_TYPES
from refllm.quant import dequantize, quantize
from refllm.tools.quantize import quantize_model
from refllm.tools.recipes import get_recipe

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source", metavar="SOURCE", help="a checkpoint or PEFT adapter folder, an OWNER/REPO, or a model file"
    )
    flag(parser, "--outtype", "f32, f16, bf16, q8_0 or any type of `refllm quantize` (default: unchanged)",
         default="auto", metavar="TYPE")  # fmt: skip
    add("-o", "--outfile", metavar="FILE", help="default: NAME-TYPE.gguf in the current folder")
    add("--model-name", metavar="NAME", help="the name stored in the file; default: the source's")
    add("--mmproj", action="store_true", help="write the image encoder in place of the text model")
    add("--no-mtp", dest="mtp", action="store_false", help="leave out the multi-token prediction block")
    add("--offline", action="store_true", help="use only what has already been downloaded")
    add_override_argument(parser)
    add("--base", metavar="MODEL", help="an adapter's base model: a GGUF file, a folder or an OWNER/REPO")
    add_lora_arguments(parser, "an adapter to merge into SOURCE")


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
    adapters = lora_adapters(args)
    stem = f"{name}-merged" if adapters else name
    stem = stem if outtype == "AUTO" else f"{stem}-{outtype}"
    outfile = Path(args.outfile or (f"mmproj-{stem}.gguf" if args.mmproj else f"{stem}.gguf"))
    if not args.outfile and outfile.exists():
        raise InvalidInputError(f"{outfile} exists; to replace it or to choose another name, give --outfile")
    check_output(outfile)

    if not is_local:
        source = resolve_source(args.source, offline=args.offline)
    model_name = args.model_name or (name if source.is_dir() else None)
    if is_adapter(source):
        if adapters or args.mmproj or outtype not in ("AUTO", *FLOAT_TYPES):
            raise InvalidInputError(
                f"{args.source} is an adapter, which takes no --lora, --mmproj or quantized type"
            )
        model = _in_type(open_peft(source, args.base, args.offline), "F32" if outtype == "AUTO" else outtype)
        model.set("general.name", model_name)
        model.override(overrides)
        write_converted(outfile, model)
    elif args.base is not None:
        raise InvalidInputError(
            f"--base goes with an adapter, and {args.source} is not one; --lora merges one"
        )
    elif not adapters and outtype in FILE_TYPES and source.is_dir():
        write_converted(outfile, open_source(source, outtype, overrides, model_name, args.mmproj, args.mtp))
    else:
        model = open_source(source, "AUTO", overrides, model_name, args.mmproj, args.mtp)
        model = merged(model, source, adapters, offline=args.offline, exact=outtype != "AUTO")
        model.override(overrides)  # again, since an adapter may bring a chat template
        if outtype == "AUTO":
            write_converted(outfile, model)
        else:
            with tool_progress() as progress:
                log.info("%s", quantize_model(model, outfile, outtype, progress=progress))
    print(outfile)


def _in_type(adapter: ModelFile, type_name: str) -> ModelFile:
    for name, tensor in adapter.tensors.items():
        adapter.tensors[name] = quantize(dequantize(tensor), type_name, name=name)
    return adapter


def _local_name(source: Path) -> str:
    return source.resolve().name if source.is_dir() else source.stem


def _repo_name(source: str) -> str:
    try:
        return parse_address(source).repo.rpartition("/")[2]
    except InvalidInputError:
        raise ModelFileError(f"{source} does not exist, and is not of the form OWNER/REPO") from None
