"""How a model is loaded. Counterpart: `llama_model_params` and `llama_context_params`."""

import hashlib
import logging
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from refllm.api.drafting import Drafting, load_drafters
from refllm.api.images import ImageReader
from refllm.backends import is_gpu_backend
from refllm.backends.host_experts import EVERY_LAYER, stays_in_ram
from refllm.cluster import check_address
from refllm.convert import resolve_model, resolve_projector
from refllm.convert.adapters import open_adapter
from refllm.engine.capacity import ContextParams
from refllm.engine.engine import Engine
from refllm.engine.gpus import parse_devices
from refllm.engine.hardware import Hardware
from refllm.engine.placement import Placement, load_stages
from refllm.engine.runner import Runner
from refllm.engine.sampling import Sampling, check_number, samplers_by_name
from refllm.errors import InvalidInputError
from refllm.files import ModelFile, open_model
from refllm.models import Config, architecture_of
from refllm.models.control_vectors import open_control_vector
from refllm.models.projector import Projector, open_preprocessor
from refllm.models.vision import Mask
from refllm.text import Tokenizer

logger = logging.getLogger(__name__)

T = TypeVar("T")

DEFAULT_CONTEXT = 8192  # unless the model was trained on less
_SAMPLE_BYTES = 1024
_SUGGESTIONS = {
    **{name: name for name in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")},
    **{name: name for name in ("mirostat", "mirostat_tau", "mirostat_eta")},
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
    "sequence": "samplers",
}


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    backend: str | None = None
    threads: int | None = None
    n_ctx: int | None = None  # for each sequence; 0 is the model's training context
    n_batch: int = 512
    n_sequences: int = 1  # generated at once; more requests wait their turn
    type_k: str = "f16"
    type_v: str = "f16"
    kv_overrides: Mapping[str, Any] = field(default_factory=dict)
    rope_scaling: str | None = None  # "none", "linear" or "yarn"; for all four, unset is the file's value
    rope_freq_base: float = 0.0
    rope_freq_scale: float = 0.0  # 1 / the factor by which the context is stretched
    yarn_orig_ctx: int = 0
    lora: Sequence[tuple[str | os.PathLike[str], float]] = ()  # adapter files, each with its scale
    control_vectors: Sequence[tuple[str | os.PathLike[str], float]] = ()  # likewise
    control_vector_layers: tuple[int, int] | None = None  # the first and last layer that they steer
    n_gpu_layers: int | str = "auto"  # as many as fit; or "all", or a number
    tensor_split: Sequence[float] = ()  # each GPU's share of them; by default, as its free memory
    cpu_moe: bool = False  # experts stay in RAM, and run on the CPU, whichever layers go to a GPU
    n_cpu_moe: int = 0  # the same for the model's first layers only
    device: str | Sequence[str] | None = None  # the GPUs to use, as "CUDA0,CUDA1", or "none"
    ray: str | None = None  # a Ray cluster's address, "auto" or "local"; the shares are then its nodes'
    drafting: Drafting = field(default_factory=Drafting)
    mmproj: str | os.PathLike[str] | None = None  # the projector, for images
    image_min_tokens: int | None = None  # for each image; unset is the projector's own limit
    image_max_tokens: int | None = None
    chat_template: str | None = None  # Jinja source or a built-in name
    vocab_only: bool = False
    swa_full: bool = False  # sliding-window layers keep every token, so a context shift can move their keys

    def __post_init__(self) -> None:
        for name in ("n_ctx", "threads", "n_batch", "n_sequences", "yarn_orig_ctx", "n_cpu_moe"):
            if (value := getattr(self, name)) is not None or name not in ("n_ctx", "threads"):
                check_number(name, value, whole=True, low=0)
        for name in ("image_min_tokens", "image_max_tokens"):
            if (value := getattr(self, name)) is not None:
                check_number(name, value, whole=True, low=1)
                if self.mmproj is None:
                    raise InvalidInputError(f"{name} needs a projector (--mmproj)")
        if self.control_vector_layers is not None:
            first, last = self.control_vector_layers
            check_number("the first of control_vector_layers", first, whole=True, high=2**31 - 1)
            check_number("the last of control_vector_layers", last, whole=True, high=2**31 - 1)
            if not self.control_vectors or first > last > 0:
                raise InvalidInputError("a range of layers needs a control vector, and must not be empty")
        check_number("rope_freq_base", self.rope_freq_base, low=0)
        check_number("rope_freq_scale", self.rope_freq_scale, low=0)
        if self.rope_scaling not in (None, "none", "linear", "yarn"):
            raise InvalidInputError(f"RoPE scaling must be none, linear or yarn, not {self.rope_scaling!r}")
        if self.n_gpu_layers not in ("all", "auto"):
            check_number('n_gpu_layers, unless "all" or "auto",', self.n_gpu_layers, whole=True, low=0)
            object.__setattr__(self, "n_gpu_layers", int(self.n_gpu_layers))
        if not self.n_gpu_layers and is_gpu_backend(self.backend):
            raise InvalidInputError(
                f"the {self.backend} backend needs at least one GPU layer; leave out -ngl 0"
            )
        if self.ray is not None:
            check_address(self.ray)
        if not isinstance(self.tensor_split, Iterable):
            raise InvalidInputError(f"tensor_split must be a list of numbers, not {self.tensor_split!r:.40}")
        shares = tuple(self.tensor_split)
        for share in shares:
            check_number("each share of tensor_split", share, low=0, high=1e18)
        object.__setattr__(self, "tensor_split", shares if any(shares) else ())  # as llama.cpp reads zeros
        if (devices := hardware_of(self).devices) is not None:
            owner = parse_devices(devices)[0] if devices else None
            if is_gpu_backend(self.backend) and str(self.backend).lower() != owner:
                named = ",".join(devices) or "none"
                raise InvalidInputError(f"the {self.backend} backend cannot run with --device {named}")


def hardware_of(options: LoadOptions) -> Hardware:
    devices = None if options.device is None else _device_names(options.device)
    n_cpu_moe = EVERY_LAYER if options.cpu_moe else min(int(options.n_cpu_moe), EVERY_LAYER)
    return Hardware(
        options.backend, options.threads, options.n_gpu_layers, options.tensor_split, devices, n_cpu_moe
    )


def _device_names(device: str | Sequence[str]) -> tuple[str, ...]:
    names = device.split(",") if isinstance(device, str) else device
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise InvalidInputError(f'device must be names such as "CUDA0", or "none", not {device!r:.40}')
    names = tuple(name.strip() for name in names)
    return () if [name.lower() for name in names] == ["none"] else names


def open_file(path: str | os.PathLike[str], options: LoadOptions) -> ModelFile:
    """The file, with the options that stand for metadata written over its own."""
    file = open_model(resolve_model(os.fspath(path)), options.kv_overrides)
    prefix = file.get("general.architecture", str, "") + ".rope."
    scaling = options.rope_scaling
    if scaling is None and options.rope_freq_scale and file.metadata.get(prefix + "scaling.type") == "none":
        scaling = "linear"
    for key, value in {
        "scaling.type": scaling,
        "freq_base": float(options.rope_freq_base),
        "scaling.factor": options.rope_freq_scale and 1 / options.rope_freq_scale,
        "scaling.original_context_length": options.yarn_orig_ctx,
    }.items():
        if value:
            file.set(prefix + key, value)
    return file


def suggested_sampling(file: ModelFile) -> Sampling:
    """The defaults, with any that the file's `general.sampling.*` keys replace. A bad value is left out."""
    sampling = Sampling()
    for key, name in _SUGGESTIONS.items():
        if (value := file.metadata.get(f"general.sampling.{key}")) is None:
            continue
        value = value.item() if isinstance(value, np.generic) else value
        value = float(f"{value:.7g}") if isinstance(value, float) else value  # it was stored as float32
        change: dict[str, Any] = {name: samplers_by_name(str(value)) if key == "sequence" else value}
        try:
            sampling = replace(sampling, **change)
        except InvalidInputError as error:
            logger.warning("ignoring the file's general.sampling.%s: %s", key, error)
    return sampling


def load_engine(file: ModelFile, options: LoadOptions) -> Engine:
    return _load(file, options, lambda runner: Engine(runner, load_drafters(options.drafting, file, runner)))


def open_images(engine: Engine, tokenizer: Tokenizer, options: LoadOptions) -> ImageReader | None:
    """Only the projector's header is read. If it does not suit the model, the engine is closed."""
    if options.mmproj is None:
        return None
    runner = engine.runner
    try:
        projector = Projector(
            _projector_file(options.mmproj), runner.backend, runner.model.config,
            min_tokens=options.image_min_tokens, max_tokens=options.image_max_tokens,
            cache_type="f32" if runner.type_k.lower() == "f32" else "f16",
        )  # fmt: skip
        return ImageReader(projector, tokenizer, runner.n_ctx)
    except BaseException:
        engine.close()
        raise


def _projector_file(path: str | os.PathLike[str]) -> ModelFile:
    return open_model(resolve_projector(path))


def _image_tokens_at_once(config: Config, options: LoadOptions) -> int:
    """Tokens that attend to each other have to be in one batch."""
    if options.mmproj is None:
        return 0
    limits = options.image_min_tokens, options.image_max_tokens
    preprocessor = open_preprocessor(_projector_file(options.mmproj), config, *limits)
    return 0 if preprocessor.mask is Mask.CAUSAL else preprocessor.largest_tile


def load_runner(file: ModelFile, options: LoadOptions) -> Runner:
    return _load(file, options, lambda runner: runner)


def _load(file: ModelFile, options: LoadOptions, finish: Callable[[Runner], T]) -> T:
    """What `finish` loads needs memory too, so it is part of finding a placement that fits."""
    config = architecture_of(file).read_config(file)
    trained = config.n_ctx_train
    n_ctx = min(trained, DEFAULT_CONTEXT) if options.n_ctx is None else options.n_ctx or trained
    if config.max_positions and n_ctx > config.max_positions:
        logger.warning(
            "the context is cut to %d tokens, all the positions that the model has", config.max_positions
        )
    elif n_ctx > trained > 0:
        logger.warning(
            "the context of %d tokens is longer than the %d the model was trained on", n_ctx, trained
        )
    adapters = [(open_adapter(path, file), scale) for path, scale in options.lora]
    for path, scale in options.control_vectors:
        adapters.append((open_control_vector(path, options.control_vector_layers), scale))
    n_batch = max(options.n_batch, _image_tokens_at_once(config, options))
    sizes = ContextParams(
        n_ctx, n_batch, options.n_sequences, options.type_k, options.type_v, options.swa_full
    )
    hardware = hardware_of(options)
    if hardware.n_cpu_moe and not any(stays_in_ram(name, hardware.n_cpu_moe) for name in file.tensors):
        logger.info("no expert stays in RAM: the layers that --cpu-moe or --n-cpu-moe names have none")

    def build(plan: Placement) -> T:
        stages = load_stages(file, plan, adapters, n_ctx)
        return finish(Runner(stages[0].model, **sizes._asdict(), stages=stages))

    if options.ray is None:
        projector = _projector_file(options.mmproj).tensors.values() if options.mmproj else ()
        reserved = 2 * sum(tensor.data.nbytes for tensor in projector)  # as much again for an image's buffers
        return hardware.load(build, file, sizes, range(config.n_layers), reserved)
    from refllm.cluster.pipeline import Pipeline

    pipeline = Pipeline(options.ray, file, adapters, sizes, hardware)
    try:
        return finish(Runner(pipeline.model, **sizes._asdict(), stages=[pipeline]))
    except BaseException:
        pipeline.close()
        raise


def fingerprint(file: ModelFile, runner: Runner, replaced: Collection[str]) -> bytes:
    """A digest of what decides the cache's contents. Samples stand for a tensor, unless it was edited."""
    digest = hashlib.sha256(repr((runner.backend.name, runner.specs)).encode())
    for key, value in sorted(file.metadata.items()):
        if key.startswith(file.get("general.architecture", str) + "."):
            digest.update(f"{key}={value.tolist() if isinstance(value, np.ndarray) else value!a}".encode())
    if rope := runner.model.config.rope_of(0):  # some models choose their frequencies by the context's size
        digest.update(rope.frequencies.astype("<f4").tobytes())  # the last bits of a float64 power vary
    for name, tensor in sorted(runner.tensors.items()):
        digest.update(f"{name} {tensor.format.name} {tensor.shape}".encode())
        data = tensor.data
        n = _SAMPLE_BYTES
        for part in [data] if name in replaced else [data[:n], data[len(data) // 2 :][:n], data[-n:]]:
            digest.update(part.tobytes())
    return digest.digest()
