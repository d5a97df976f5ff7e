"""Load a model with each range of its layers on a backend of its own. Counterpart: `n_gpu_layers`."""

import re
from collections.abc import Sequence
from itertools import accumulate

from refllm.backends import Backend
from refllm.engine.stage import LocalStage
from refllm.errors import InvalidInputError
from refllm.files import ModelFile
from refllm.models import architecture_of, load_model
from refllm.models.loading import tensors_of
from refllm.models.lora import apply_adapters
from refllm.quant import PackedTensor

Plan = Sequence[tuple[Backend, range]]


def load_stages(
    file: ModelFile, plan: Plan, adapters: Sequence[tuple[ModelFile, float]] = (), n_ctx: int | None = None
) -> list[LocalStage]:
    """Each backend gets only its own tensors. The first also embeds, and the last also runs the head."""
    n_layers, ranges = architecture_of(file).read_config(file).n_layers, [layers for _, layers in plan]
    if not all(ranges) or [layer for layers in ranges for layer in layers] != list(range(n_layers)):
        raise InvalidInputError(f"the ranges must each hold a layer, and run from 0 to {n_layers}: {ranges}")
    stages = []
    for backend, layers in plan:
        model = load_model(file, backend, layers, n_ctx)
        if adapters:
            apply_adapters(model, file, adapters)
        stages.append(LocalStage(model))
    return stages


def split_layers(file: ModelFile, shares: Sequence[float]) -> list[range]:
    """A range of layers for each share, with about that share of the weights' bytes."""
    return split_sizes([sum(one.data.nbytes for one in layer) for layer in tensors_by_layer(file)], shares)


def split_sizes(sizes: Sequence[int], shares: Sequence[float]) -> list[range]:
    """Runs of `sizes` whose sums follow the shares. A share of 0 gets nothing, and any other something."""
    sums, parts, start = [0, *accumulate(sizes)], [], 0
    for number, so_far in enumerate(accumulate(shares)):
        waiting = sum(map(bool, shares[number + 1 :]))
        least = min(start + 1, len(sizes))
        stops = range(least, max(least, len(sizes) - waiting) + 1) if waiting else [len(sizes)]
        goal = sums[-1] * so_far / sum(shares)
        stop = min((abs(sums[stop] - goal), stop) for stop in stops)[1] if shares[number] else start
        parts.append(range(start, stop))
        start = stop
    return parts


def tensors_by_layer(file: ModelFile, with_input: bool = True) -> list[list[PackedTensor]]:
    """The embedding's tensors count as the first layer's, and the head's as the last one's."""
    n_layers = architecture_of(file).read_config(file).n_layers
    layers: list[list[PackedTensor]] = [[] for _ in range(n_layers)]
    for name, tensor in tensors_of(file).items():
        if block := re.match(r"blk\.(\d+)\.", name):
            layers[int(block[1])].append(tensor)
    if with_input:
        layers[0] += tensors_of(file, range(0)).values()
    layers[-1] += tensors_of(file, range(n_layers, n_layers)).values()
    return layers
