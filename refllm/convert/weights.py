"""Match a plan's weights with a checkpoint's tensors, and encode them as they are written."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from refllm.convert.checkpoint import Checkpoint
from refllm.convert.plan import ConversionPlan, Weight
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import LazyTensor
from refllm.files.safetensors import StoredTensor
from refllm.quant import Format, PackedTensor, dequantize, get_format, quantize

_CHUNK_WEIGHTS = 1 << 22  # encoded at once, so that a 5 GB embedding table never has to be in memory


def match_weights(checkpoint: Checkpoint, plan: ConversionPlan) -> list[tuple[Weight, list[StoredTensor]]]:
    """Each GGUF tensor's sources. Nothing may be missing, misshapen or left over."""
    stored = _renamed(checkpoint.tensors(), plan)
    matched = []
    for weight in plan.weights:
        if missing := [name for name in weight.sources if name not in stored]:
            if weight.required:
                raise ModelFileError(f"{checkpoint.folder} lacks the tensor {missing[0]}")
            continue
        for name, shape in weight.sources.items():
            _check(stored[name], shape, weight)
        matched.append((weight, [stored[name] for name in weight.sources]))
    used = {name for weight, _ in matched for name in weight.sources}
    if left_over := [name for name in stored if name not in used and not re.search(plan.ignored, name)]:
        raise UnsupportedError(
            f"{checkpoint.folder} has the tensor {stored[left_over[0]].name}, which has no place in a "
            f"{plan.architecture} model with this config.json"
        )
    return matched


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


def _renamed(tensors: dict[str, StoredTensor], plan: ConversionPlan) -> dict[str, StoredTensor]:
    renamed: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        for pattern, usual in plan.renames.items():
            name = re.sub(pattern, usual, name)
        if renamed.setdefault(name, tensor) is not tensor:
            raise ModelFileError(f"{renamed[name].name} and {tensor.name} are two names for one tensor")
    return renamed


def _check(source: StoredTensor, shape: tuple[int, ...], weight: Weight) -> None:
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
