"""Match a plan's weights with a checkpoint's tensors, and encode them as they are written."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from refllm.convert.checkpoint import Checkpoint
from refllm.convert.plan import Plan, Weight
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import LazyTensor
from refllm.quant import Format, PackedTensor, dequantize, get_format, quantize

_RUN_WEIGHTS = 1 << 22  # encoded at once, so that a 5 GB embedding table never has to be in memory


def match_weights(checkpoint: Checkpoint, plan: Plan) -> dict[str, tuple[Weight, PackedTensor]]:
    """Each GGUF tensor's source. Nothing may be missing, misshapen or left over."""
    stored, matched = checkpoint.tensors(), {}
    for weight in plan.weights:
        for suffix, shape in ((".weight", weight.shape), (".bias", weight.shape[:1])):
            source = stored.pop(weight.source + suffix, None)
            if source is None:
                if weight.required and suffix == ".weight":
                    raise ModelFileError(f"{checkpoint.folder} lacks the tensor {weight.source}{suffix}")
            elif source.shape != shape:
                raise ModelFileError(f"{source.name} has shape {source.shape}; config.json implies {shape}")
            else:
                matched[weight.name + suffix] = weight, source.packed()
    if left_over := [name for name in stored if not name.endswith(plan.ignored)]:
        raise UnsupportedError(
            f"{checkpoint.folder} has the tensor {left_over[0]}, which has no place in a "
            f"{plan.architecture} model with this config.json"
        )
    return matched


def encode_weight(name: str, weight: Weight, source: PackedTensor, matrix_format: Format) -> LazyTensor:
    """Vectors stay F32, as in llama.cpp: they are small, and precision matters most in them."""
    layout = matrix_format
    if len(source.shape) == 1:
        layout = get_format("F32")
    elif source.shape[-1] % layout.block_size:
        layout = get_format("F16")
    return LazyTensor(name, layout, source.shape, partial(_encoded_runs, name, weight, source, layout))


def _encoded_runs(name: str, weight: Weight, source: PackedTensor, layout: Format) -> Iterator[PackedTensor]:
    for rows in _float_runs(weight, source):
        yield quantize(rows, layout.name, name=name)
        source.release(0, len(source.data))


def _float_runs(weight: Weight, source: PackedTensor) -> Iterator[np.ndarray]:
    if weight.transform:
        yield np.ascontiguousarray(weight.transform(dequantize(source)))
        return
    step = max(1, _RUN_WEIGHTS // source.shape[-1])
    for start in range(0, len(source.blocks), step):
        yield dequantize(source.take_rows(slice(start, start + step)))
