"""`refllm quantize IN OUT TYPE [THREADS]`. Counterpart: llama-quantize."""

import argparse
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from refllm.cli.model_source import add_override_argument, kv_overrides
from refllm.cli.parser import flag
from refllm.errors import InvalidInputError
from refllm.files import check_output, open_model, read_text
from refllm.tools.quantize import Calibration, quantize_model
from refllm.tools.recipes import recipe_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] IN OUT TYPE [THREADS]"
    parser.epilog = f"TYPE is one of {', '.join(recipe_names())}. If in doubt, take Q4_K_M."
    add = parser.add_argument
    add("source", metavar="IN", help="a model file, best in F16, BF16 or F32")
    add("output", metavar="OUT", nargs="?", help="the GGUF file to write; a dry run may leave it out")
    add("type", metavar="TYPE", nargs="?", help="the recipe")
    add("threads", metavar="THREADS", nargs="?", type=int, help="default: one per core")
    add("--imatrix", metavar="FILE", help="an importance matrix from `refllm imatrix` or llama-imatrix")
    add("--calibrate", action="store_true", help="less error in the same formats, using text from the model")
    add("--calibration-file", metavar="TEXT", help="calibrate on this text instead")
    add("--calibration-tokens", metavar="N", type=int, help="default: 8192 to 32768, by the model's width")
    add("--target-size", metavar="SIZE", type=_size, help="in place of TYPE: the best file of, say, 3.5GB")
    add("--target-bpw", metavar="BITS", type=float, help="the same, in bits per weight")
    add("--pure", action="store_true", help="give every matrix the base format, with no mixing")
    add("--allow-requantize", action="store_true", help="accept tensors that are already quantized")
    flag(parser, "--tensor-type", "such as ffn_down=Q6_K; may be repeated", action="append", default=[],
         metavar="REGEX=FORMAT")  # fmt: skip
    add("--output-tensor-type", metavar="FORMAT", help="the format of the output matrix")
    add("--token-embedding-type", metavar="FORMAT", help="the format of the token embedding")
    add("--dry-run", action="store_true", help="list each tensor's format and the size, and write nothing")
    add_override_argument(parser)


def run(args: argparse.Namespace) -> None:
    has_target = args.target_size is not None or args.target_bpw is not None
    is_number = args.type is not None and args.type.isdecimal() and args.threads is None
    if has_target:
        if is_number:  # IN OUT THREADS
            args.threads = int(args.type)
            args.type = None
    # llama-quantize also takes IN TYPE THREADS, which must not be read as a file Q4_K_M of type number 2.
    elif args.type is None or (is_number and args.output.isidentifier()):
        if not args.dry_run or args.output is None:
            raise InvalidInputError("name the input, the output and the type: refllm quantize IN OUT Q4_K_M")
        args.output, args.type = None, args.output
    with tool_progress() as progress, _step_progress() as step_progress:
        report = quantize_model(
            open_model(args.source, kv_overrides(args)),
            args.output,
            args.type,
            threads=args.threads or None,  # as in llama-quantize, 0 means the default
            imatrix=args.imatrix,
            pure=args.pure,
            allow_requantize=args.allow_requantize,
            tensor_types=_tensor_types(args.tensor_type),
            output_tensor_type=args.output_tensor_type,
            token_embedding_type=args.token_embedding_type,
            dry_run=args.dry_run,
            progress=progress,
            calibration=_calibration(args, has_target, step_progress),
            target_size=args.target_size,
            target_bpw=args.target_bpw,
        )
    if args.dry_run or has_target:
        for choice in report.tensors:
            print(f"{choice.name:<36} {choice.shape!s:<20} {choice.source.name:>7} -> {choice.format.name}")
    print(report)


def _calibration(
    args: argparse.Namespace, has_target: bool, progress: Callable[[str, int, int], None]
) -> Calibration | None:
    path = args.calibration_file
    if not (args.calibrate or path is not None or has_target):
        if args.calibration_tokens is not None:
            raise InvalidInputError("--calibration-tokens needs --calibrate")
        return None
    text = None if path is None else read_text(path)
    if path is not None and args.output is not None:
        check_output(args.output, [path])
    return Calibration(text=text, n_tokens=args.calibration_tokens, progress=progress)


def _size(text: str) -> int:
    """Bytes, from a number with perhaps a unit: G and GB are 1000^3, and GiB is 1024^3."""
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 900MB or 3.5GiB")
    power = " kmgt".index(found[2] or " ")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


@contextmanager
def _step_progress() -> Iterator[Callable[[str, int, int], None]]:
    """A bar for each step of calibration."""
    with ExitStack() as bars:
        shows: dict[str, Callable[[int, int], None]] = {}

        def show(step: str, done: int, total: int) -> None:
            if step not in shows:
                shows[step] = bars.enter_context(tool_progress("", step))
            shows[step](done, total)
            if done == total:
                bars.close()

        yield show


@contextmanager
def tool_progress(unit: str = " weights", title: str | None = None) -> Iterator[Callable[[int, int], None]]:
    """A tool's `progress` callback. Its bar appears at the first call, and redraws rarely in a log."""
    from tqdm import tqdm

    bars: list[tqdm] = []

    def show(done: int, total: int) -> None:
        if not bars:
            interval = 0.1 if sys.stderr.isatty() else 10
            bars.append(
                tqdm(desc=title, total=total, unit=unit, unit_scale=total > 1e5, mininterval=interval)
            )
        bars[0].update(done - bars[0].n)

    try:
        yield show
    finally:
        for bar in bars:
            bar.close()


def _tensor_types(arguments: list[str]) -> dict[str, str]:
    types: dict[str, str] = {}
    for argument in arguments:
        pattern, _, type_name = argument.rpartition("=")
        if not pattern or not type_name:
            raise InvalidInputError(
                f"--tensor-type takes REGEX=FORMAT, such as ffn_down=Q6_K, not {argument!r}"
            )
        types.setdefault(pattern, type_name)
    return types
