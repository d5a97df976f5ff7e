"""Match a plan's weights with a checkpoint's tensors, and encode them as they are written."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import numpy as np

from refllm.convert.checkpoint import Checkpoint
from refllm.convert.plan import ConversionPlan, TensorShape, Weight
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import LazyTensor
from refllm.files.safetensors import StoredTensor
from refllm.quant import Format, PackedTensor, dequantize, get_format, quantize

_CHUNK_WEIGHTS = 1 << 22  # encoded at once, so that a 5 GB embedding table never has to be in memory
_HEAD = "lm_head.weight"
_VALUE_HEAD = "v_head."  # only reinforcement learning uses it
# What torch.compile, DDP, FSDP, activation checkpointing, TRL and PEFT add to the names of tensors.
_WRAPPERS = re.compile(
    r"^(_orig_mod\.|module\.|pretrained_model\.|base_model\.model\.)+"
    r"|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\."
)


def match_weights(checkpoint: Checkpoint, plan: ConversionPlan) -> list[tuple[Weight, list[StoredTensor]]]:
    """Each GGUF tensor's sources. Nothing may be missing, misshapen or left over."""
    stored = checkpoint.tensors()
    matched = []
    shapes = {name: tensor.shape for name, tensor in stored.items()}
    for weight, names in match_names(checkpoint, plan, stored, shapes):
        for name, shape in zip(names, weight.sources.values(), strict=True):
            check_source(stored[name], shape, weight)
        matched.append((weight, [stored[name] for name in names]))
    return matched


def match_names(
    checkpoint: Checkpoint,
    plan: ConversionPlan,
    names: Iterable[str],
    shapes: Mapping[str, TensorShape] | None = None,
) -> list[tuple[Weight, list[str]]]:
    """The part of `match_weights` that needs only the tensors' names. `shapes` tell more layouts apart."""
    stored: dict[str, str] = {}
    for name in names:
        if (other := stored.setdefault(usual_name(name, plan), name)) != name:
            raise ModelFileError(f"{other} and {name} are two names for one tensor")

    def fits(weight: Weight) -> bool:
        sources = weight.sources.items()
        return all(
            name in stored and (not shapes or shapes[stored[name]] == shape) for name, shape in sources
        )

    matched = []
    for usual in plan.weights:
        weight = next(filter(fits, usual.alternatives), usual)
        missing = [name for name in weight.sources if name not in stored]
        may_be_tied = checkpoint.config.text_model().values.get("tie_word_embeddings") is not False
        if missing and weight.name == "token_embd.weight" and _HEAD in stored and may_be_tied:
            stored[missing.pop()] = stored.pop(_HEAD)  # of two tied tensors, safetensors may keep either
        if not missing:
            matched.append((weight, [stored[name] for name in weight.sources]))
        elif weight.required:
            raise ModelFileError(f"{checkpoint.folder} lacks the tensor {missing[0]}")
    used = {name for weight, _ in matched for name in weight.sources}
    for name in stored:
        if name not in used and not re.search(plan.ignored, name) and not name.startswith(_VALUE_HEAD):
            raise UnsupportedError(
                f"{checkpoint.folder} has the tensor {stored[name]}, which has no place in a "
                f"{plan.architecture} model with this config.json"
            )
    return matched


def usual_name(name: str, plan: ConversionPlan) -> str:
    name = _WRAPPERS.sub("", name)
    for pattern, usual in plan.renames.items():
        name = re.sub(pattern, usual, name)
    return name


def encode_weight(weight: Weight, sources: list[StoredTensor], matrix_format: Format) -> LazyTensor:
    """Vectors stay F32, as in llama.cpp: they are small, and precision matters most in them."""
    format = matrix_format
    if weight.format or not is_matrix(weight):
        format = get_format(weight.format or "F32")
    elif weight.shape[-1] % format.block_size:
        format = get_format("F16")
    encode = weight.repack or partial(_encoded_chunks, weight, format)
    return LazyTensor(weight.name, format, weight.shape, partial(encode, *sources))


def is_matrix(weight: Weight) -> bool:
    """Whether `--outtype` applies to it."""
    return len(weight.shape) > 1 and weight.name.endswith(".weight") and not weight.format


def check_source(source: StoredTensor, shape: tuple[int, ...], weight: Weight) -> None:
    if source.shape != shape:
        raise ModelFileError(f"{source.name} has shape {source.shape}; config.json implies {shape}")
    if not weight.repack:
        source.packed()  # refuses what is not a float
    elif source.dtype != "U8" or source.data.size != np.prod(shape):
        raise ModelFileError(f"{source.name} should hold one byte for each of its {shape} entries")


def _encoded_chunks(weight: Weight, format: Format, *sources: StoredTensor) -> Iterator[PackedTensor]:
    for source in sources:
        for rows in _float_chunks(weight, source.packed()):
            yield quantize(rows, format.name, name=weight.name)
            source.release(0, len(source.data))


def _float_chunks(weight: Weight, source: PackedTensor) -> Iterator[np.ndarray]:
    if weight.transform:
        yield np.ascontiguousarray(weight.transform(dequantize(source))).reshape(-1, weight.shape[-1])
        return
    step = max(1, _CHUNK_WEIGHTS // source.shape[-1])
    for start in range(0, len(source.blocks), step):
        yield dequantize(source.take_rows(slice(start, start + step)))
