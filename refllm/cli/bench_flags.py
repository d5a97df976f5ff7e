"""What the two benchmark commands share. A flag may be repeated or given a list; every combination runs."""

import argparse
import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from refllm.cli.load_flags import add_device_list_argument, add_ray_argument, layer_count, shares
from refllm.cli.model_source import add_hub_arguments
from refllm.cli.parser import flag
from refllm.errors import InvalidInputError
from refllm.machine import cache_dir

if TYPE_CHECKING:
    from refllm.api import LoadOptions
    from refllm.tools.bench.measure import Result
    from refllm.tools.bench.workload import Workload

log = logging.getLogger(__name__)


def listed(kind: Any, metavar: str) -> dict[str, Any]:
    return {"type": kind, "action": "extend", "metavar": f"{metavar},..."}


def add_common_arguments(parser: argparse.ArgumentParser, peer_program: str, repetitions: int) -> None:
    g = parser.add_argument_group("model (default: SmolLM2-135M-Instruct at Q8_0, from Hugging Face)")
    flag(g, "-m --model", "GGUF or legacy GGML files", **listed(_paths, "FILE"))
    add_hub_arguments(g)
    flag(g, "--shape", "random weights in a real model's shape, as llama-3.2-1b", **listed(_words, "NAME"))
    flag(g, "--type", "their format or recipe (default: Q8_0)", **listed(_words, "TYPE"))

    g = parser.add_argument_group("settings")
    flag(g, "--backend", "default: cpu, with -ngl layers on the GPU", **listed(_words, "NAME"))
    flag(g, "-t --threads", "default: one for each usable core", **listed(counts, "N"))
    flag(g, "-b --batch-size", "most tokens in a forward pass (default: 2048)", **listed(counts, "N"))
    flag(g, "-ub --ubatch-size", "the same; the smaller counts (default: 512)", **listed(counts, "N"))
    flag(g, "-ctk --cache-type-k", "KV cache: f16 (default), f32, q8_0 or q4_0", **listed(_words, "TYPE"))
    flag(g, "-ctv --cache-type-v", "the same for values", **listed(_words, "TYPE"))
    flag(g, "-ngl --n-gpu-layers", "layers on the GPU (default: auto)", **listed(_layer_counts, "N"))
    flag(g, "-ts --tensor-split", "each GPU's share of them, as 3/1", **listed(_splits, "N/N"))
    flag(g, "-cmoe --cpu-moe", "keep a MoE model's experts in RAM", action="store_true")
    flag(g, "-ncmoe --n-cpu-moe", "the same for the first N layers", **listed(numbers, "N"))
    flag(g, "-dev --device", "the GPUs to use, as CUDA0/CUDA1, or none", **listed(_device_sets, "NAME/NAME"))
    add_device_list_argument(g)
    add_ray_argument(g)

    g = parser.add_argument_group("measuring")
    flag(g, "-r --repetitions", f"default: {repetitions}", type=_count, default=repetitions, metavar="N")
    flag(g, "--no-warmup", "time the first run too", action="store_true")
    flag(
        g, "--peer", f"take turns with this {peer_program}, and show ratios", action="append", metavar="PATH"
    )
    flag(
        g, "-o --output --output-format", "default: md", choices=("md", "json", "jsonl", "csv"), default="md"
    )


def models(args: argparse.Namespace) -> Iterator[Path]:
    """A random model exists only until the next one is asked for."""
    from refllm.convert import resolve_model
    from refllm.files.scratch import scratch_folder
    from refllm.tools.synthetic import named_shape, write_random_model

    if args.type and not args.shape:
        raise InvalidInputError("--type goes with --shape; a model file has its own types")
    shapes = {name: named_shape(name) for name in args.shape or ()}
    if args.hf_repo or args.hf_file or not (args.model or shapes):
        yield resolve_model(None, args.hf_repo, args.hf_file, offline=args.offline)
    yield from [resolve_model(path) for path in args.model or ()]
    for (name, shape), type_name in itertools.product(shapes.items(), args.type or ["q8_0"]):
        with scratch_folder(parent=cache_dir("bench")) as folder:  # /tmp may be in memory
            log.info("writing random %s weights in the shape of %s", type_name.upper(), name)
            write_random_model(path := folder / f"{name}-{type_name}.gguf", shape, type_name)
            yield path


def load_options(args: argparse.Namespace) -> list["LoadOptions"]:
    from refllm.api import LoadOptions

    choices = {
        "backend": args.backend,
        "threads": args.threads,
        "n_batch": [min(b, ub) for b in args.batch_size or [2048] for ub in args.ubatch_size or [512]],
        "type_k": args.cache_type_k,
        "type_v": args.cache_type_v,
        "n_gpu_layers": args.n_gpu_layers,
        "tensor_split": args.tensor_split,
        "cpu_moe": [args.cpu_moe],
        "n_cpu_moe": args.n_cpu_moe,
        "device": args.device,
        "ray": [args.ray],
    }
    given = {name: dict.fromkeys(values) for name, values in choices.items() if values}
    return [LoadOptions(**dict(zip(given, row, strict=True))) for row in itertools.product(*given.values())]


def measure_all(
    args: argparse.Namespace, workloads: list["Workload"], peer_program: str, **more: Any
) -> Iterator["Result"]:
    """Each workload, on each model, with each combination of settings. `more` goes to `measure`."""
    from refllm.tools.bench.ik_peer import open_peer
    from refllm.tools.bench.measure import measure

    peers = [open_peer(path, peer_program) for path in args.peer or ()]
    if len({peer.name for peer in peers}) < len(peers):
        raise InvalidInputError("--peer may be given once for llama.cpp and once for ik_llama.cpp")
    for peer in peers:
        from refllm.backends.cpu.simd import TIER

        peer.warn_if_handicapped(TIER.features)
    settings = load_options(args)
    warm_up = not args.no_warmup
    for model in models(args):
        for options in settings:
            yield from measure(
                model, options, workloads, args.repetitions, warm_up=warm_up, peers=peers, **more
            )


def numbers(text: str) -> list[int]:
    """A list of numbers and ranges: 8,16 or 1-4 or 0-1024+256 or 1-16*2."""
    values: list[int] = []
    for item in text.split(","):
        if not (match := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9})(?:([+*])(\d{1,9}))?)?", item.strip())):
            raise argparse.ArgumentTypeError(f"expected numbers such as 8,16 or 1-16*2, not {text!r}")
        value = int(match[1])
        last = int(match[2] or match[1])
        step = int(match[4] or 1)
        while value <= last:
            values.append(value)
            value = value * step if match[3] == "*" else value + step
            if value <= values[-1] or len(values) > 1000:
                raise argparse.ArgumentTypeError(f"the range {item} does not end within 1000 values")
    if not values:
        raise argparse.ArgumentTypeError(f"the range {text} is empty")
    return values


def counts(text: str) -> list[int]:
    if 0 in (values := numbers(text)):
        raise argparse.ArgumentTypeError("expected numbers above 0")
    return values


def _count(text: str) -> int:
    if len(values := counts(text)) > 1:
        raise argparse.ArgumentTypeError("expected one number")
    return values[0]


def _words(text: str) -> list[str]:
    return [word.strip().lower() for word in text.split(",")]


def _paths(text: str) -> list[str]:
    return [text] if Path(text).exists() else text.split(",")


def _layer_counts(text: str) -> list[int | str]:
    return list(map(layer_count, _words(text)))


def _device_sets(text: str) -> list[str | None]:
    return [None if word == "auto" else word.upper().replace("/", ",") for word in _words(text)]


def _splits(text: str) -> list[tuple[float, ...]]:
    return list(map(shares, _words(text)))
