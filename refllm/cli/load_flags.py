"""The flags of every command that runs a model: which model, how to load it, and what to log."""

import argparse
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from refllm import __version__
from refllm.cli.console import printable
from refllm.cli.draft_flags import drafting
from refllm.cli.image_flags import checkpoints_projector, projector_options
from refllm.cli.model_source import add_model_arguments, kv_overrides, model_path
from refllm.cli.parser import flag
from refllm.errors import InvalidInputError
from refllm.machine import collector_paused

if TYPE_CHECKING:
    from refllm.api import LoadOptions, TextModel

logger = logging.getLogger(__name__)

_VERBOSITIES = (logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)


def add_load_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--version", action="version", version=f"refllm {__version__}")
    parser.set_defaults(no_effect=[])

    g = parser.add_argument_group("loading")
    flag(g, "--backend", "cpu, reference, cuda, webgpu, or one that a package provides", metavar="NAME")
    flag(g, "-t --threads", "default: one for each usable core", "THREADS", type=int, default=-1)
    flag(g, "-c --ctx-size", "tokens of context; 0 is the model's (default: that, up to 8192)", "CTX_SIZE",
         type=int)  # fmt: skip
    flag(g, "-b --batch-size", "most tokens in a forward pass", "BATCH", type=int, default=2048)
    flag(g, "-ub --ubatch-size", "the same; the smaller counts (default: 512)", "UBATCH", type=int,
         default=512)  # fmt: skip
    for part, name in (("k", "keys"), ("v", "values")):
        flag(g, f"-ct{part} --cache-type-{part}", f"KV cache, {name}: f16 (default), f32, q8_0 or q4_0",
             f"CACHE_TYPE_{part.upper()}", type=str.lower, default="f16", metavar="TYPE")  # fmt: skip
    flag(g, "--swa-full", "sliding-window layers keep every token in the KV cache", "SWA_FULL",
         action="store_true")  # fmt: skip
    flag(g, "-ngl --gpu-layers --n-gpu-layers", "layers on the GPU (default: auto, as many as fit)",
         "N_GPU_LAYERS", type=layer_count, default="auto", metavar="N|all|auto")  # fmt: skip
    flag(g, "-ts --tensor-split", "each GPU's share of them, as 3,1 (default: by free memory)",
         "TENSOR_SPLIT", type=shares, default=(), metavar="N,N,...")  # fmt: skip
    flag(g, "-cmoe --cpu-moe", "keep a MoE model's experts in RAM, and run them on the CPU", "CPU_MOE",
         action="store_true")  # fmt: skip
    flag(g, "-ncmoe --n-cpu-moe", "the same for the first N layers", "N_CPU_MOE", type=int, default=0)
    flag(g, "-dev --device", "the GPUs to use, as CUDA0,CUDA1, or none (default: the best)", "DEVICE",
         metavar="NAME,...")  # fmt: skip
    add_device_list_argument(g)
    add_ray_argument(g)
    add_lora_arguments(g, "a LoRA adapter")
    flag(g, "--control-vector", "steer the model with it; may be repeated", action="append", default=[],
         metavar="FILE")  # fmt: skip
    flag(g, "--control-vector-scaled", "the same, with a scale", action="append", nargs="+", default=[],
         metavar="FILE:SCALE")  # fmt: skip
    flag(g, "--control-vector-layer-range", "steer only these layers, both ends included", type=int, nargs=2,
         metavar=("FIRST", "LAST"))  # fmt: skip

    g = parser.add_argument_group("RoPE (default: as the model file says)")
    flag(g, "--rope-scaling", "how to stretch the context", "ROPE_SCALING_TYPE",
         choices=("none", "linear", "yarn"))  # fmt: skip
    flag(g, "--rope-scale", "stretch it N times", "ROPE_SCALE", type=_inverse, dest="rope_freq_scale",
         default=0.0, metavar="N")  # fmt: skip
    flag(g, "--rope-freq-scale", "stretch it 1/N times", "ROPE_FREQ_SCALE", type=float, default=0.0)
    flag(g, "--rope-freq-base", "the base of the frequencies", "ROPE_FREQ_BASE", type=float, default=0.0)
    flag(g, "--yarn-orig-ctx", "the context before YaRN stretched it", "YARN_ORIG_CTX", type=int, default=0)

    g = parser.add_argument_group("log (on stderr)")
    flag(g, "-lv --verbosity --log-verbosity", "1 errors, 2 warnings, 3 notices (default), 4 all",
         "LOG_VERBOSITY", type=int, default=3)  # fmt: skip
    for names, text, level in (("--log-disable", "only errors", 1), ("-v --verbose --log-verbose", "all", 4)):
        flag(g, names, text, action="store_const", const=level, dest="verbosity")
    flag(g, "--log-file", "write the log there too", "LOG_FILE", metavar="FILE")


def add_lora_arguments(group: argparse._ActionsContainer, meaning: str) -> None:
    flag(group, "--lora", f"{meaning}: a GGUF file or a PEFT folder; may be repeated", action="append",
         default=[], metavar="PATH")  # fmt: skip
    flag(group, "--lora-scaled", "the same, with a scale", action="append", nargs="+", default=[],
         metavar="PATH:SCALE")  # fmt: skip


def add_device_list_argument(group: argparse._ActionsContainer) -> None:
    flag(
        group, "--list-devices", "show the names that --device takes, and exit", action=_ListDevices, nargs=0
    )


class _ListDevices(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from refllm.backends import why_no_gpu
        from refllm.engine.gpus import describe_devices

        lines = list(describe_devices()) or [f"(none): {why_no_gpu()}"]
        print("Available devices:", *map(printable, lines), sep="\n  ")
        parser.exit()


def add_ray_argument(group: argparse._ActionsContainer) -> None:
    flag(group, "--ray", "spread the layers over a Ray cluster; -ts is then each node's share",
         metavar="HOST:PORT|auto|local")  # fmt: skip


@contextmanager
def command_log(args: argparse.Namespace) -> Iterator[None]:
    """Apply the log flags while a command runs, and say which flags have no effect."""
    ours = logging.getLogger("refllm")
    with ExitStack() as undo:
        undo.callback(ours.setLevel, ours.level)
        ours.setLevel(_VERBOSITIES[max(0, min(args.verbosity, 4))])
        if args.log_file:
            handler = logging.FileHandler(args.log_file, encoding="utf-8", errors="backslashreplace")
            ours.addHandler(handler)
            undo.callback(handler.close)
            undo.callback(ours.removeHandler, handler)
        if args.no_effect:
            logger.info("no effect in refllm: %s", ", ".join(args.no_effect))
        if args.unread_variables:
            logger.info("this command does not read %s", ", ".join(args.unread_variables))
        yield


def load_options(args: argparse.Namespace, **others: Any) -> "LoadOptions":
    """`others` are fields that these flags do not set, such as `n_sequences`."""
    from refllm.api import LoadOptions
    from refllm.cli.generation_flags import chat_template

    same = ("backend", "device", "rope_scaling", "rope_freq_base", "rope_freq_scale", "yarn_orig_ctx")
    fields: dict[str, Any] = {name: getattr(args, name) for name in same} | {
        "threads": args.threads if args.threads > 0 else None,
        "n_ctx": args.ctx_size,
        "n_batch": min(args.batch_size, args.ubatch_size),
        "type_k": args.cache_type_k,
        "type_v": args.cache_type_v,
        "swa_full": args.swa_full or _moves_keys(args),
        "n_gpu_layers": args.gpu_layers,
        "tensor_split": args.tensor_split,
        "cpu_moe": args.cpu_moe,
        "n_cpu_moe": args.n_cpu_moe,
        "ray": args.ray,
        "kv_overrides": kv_overrides(args),
        "lora": lora_adapters(args),
        "control_vectors": _scaled_files(
            args.control_vector, args.control_vector_scaled, "--control-vector-scaled"
        ),
        "control_vector_layers": args.control_vector_layer_range and tuple(args.control_vector_layer_range),
        "chat_template": chat_template(args) if "chat_template" in args else None,
    }
    if "spec_type" in args:
        fields["drafting"] = drafting(args)
    if "mmproj" in args:
        fields |= projector_options(args)
    return LoadOptions(**fields | others)


def load_model(args: argparse.Namespace, **others: Any) -> "TextModel":
    """Fetch and load the model that the flags name, and log what it is."""
    from refllm.api import TextModel

    options = load_options(args, **others)  # first, so that a bad flag costs no download
    path = model_path(args)
    if "mmproj" in args and options.mmproj is None:
        options = replace(options, mmproj=checkpoints_projector(args))
    with collector_paused():
        model = TextModel(path, options)
    for line in model.describe():
        logger.info("%s", line)
    return model


def layer_count(text: str) -> int | str:
    if text.lower() in ("all", "auto"):
        return text.lower()
    try:
        count = int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number, all or auto, not {text!r}") from None
    if count < 0:
        return "auto" if count == -1 else "all"
    return count


def shares(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.replace("/", ",").split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers such as 3,1 or 3/1, not {text!r}") from None


def _moves_keys(args: argparse.Namespace) -> bool:
    """A K-shift is far quicker than computing the tokens again, but needs the keys of them all."""
    given = vars(args)
    return bool(given.get("context_shift") or given.get("cache_reuse") or given.get("keep") is not None)


def _inverse(text: str) -> float:
    try:
        return 1 / float(text)
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}") from None


def lora_adapters(args: argparse.Namespace) -> list[tuple[str, float]]:
    return _scaled_files(args.lora, args.lora_scaled, "--lora-scaled")


def _scaled_files(plain: list[str], scaled: list[list[str]], scaled_flag: str) -> list[tuple[str, float]]:
    adapters = [(path, 1.0) for option in plain for path in option.split(",")]
    for words in scaled:  # FILE:SCALE,... today, and FILE SCALE in older scripts
        for item in ":".join(words).split(","):
            path, _, scale = item.rpartition(":")
            try:
                adapters.append((path, float(scale)))
            except ValueError:
                raise InvalidInputError(f"{scaled_flag} {item!r}: expected FILE:SCALE") from None
    return adapters
