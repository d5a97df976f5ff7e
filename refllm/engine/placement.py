"""Load a model with each range of its layers on a backend of its own. Counterpart: `n_gpu_layers`."""

import re
from collections.abc import Collection, Sequence
from itertools import accumulate

from refllm.backends import Backend
from refllm.backends.cache_interface import split_points
from refllm.engine.stage import LocalStage
from refllm.errors import InvalidInputError
from refllm.files import ModelFile
from refllm.models import architecture_of, load_model
from refllm.models.loading import tensors_of
from refllm.models.lora import apply_adapters
from refllm.quant import PackedTensor

Placement = Sequence[tuple[Backend, range]]


def load_stages(
    file: ModelFile,
    plan: Placement,
    adapters: Sequence[tuple[ModelFile, float]] = (),
    n_ctx: int | None = None,
    wanted: range | None = None,
) -> list[LocalStage]:
    """Each backend gets only its own tensors. The ranges must cover the `wanted` layers, by default all.

    The stage with the first layer also embeds, and the one with the last also runs the head.
    """
    wanted = wanted or range(architecture_of(file).read_config(file).n_layers)
    ranges = [layers for _, layers in plan]
    if not all(ranges) or [layer for layers in ranges for layer in layers] != list(wanted):
        raise InvalidInputError(
            f"the ranges must each hold a layer, and run from {wanted.start} to {wanted.stop}: {ranges}"
        )
    stages = []
    for backend, layers in plan:
        model = load_model(file, backend, layers, n_ctx)
        if adapters:
            apply_adapters(model, file, adapters)
        stages.append(LocalStage(model))
    return stages


def split_layers(file: ModelFile, shares: Sequence[float]) -> list[range]:
    """A range of layers for each share, with about that share of the weights' bytes.

    The head counts half: it takes memory, but no time during prefill, when all ranges work at once.
    """
    sizes = [sum(tensor.data.nbytes for tensor in layer) for layer in tensors_by_layer(file)]
    head = tensors_of(file, range(len(sizes), len(sizes)))
    sizes[-1] -= sum(tensor.data.nbytes for tensor in head.values()) // 2
    return split_sizes(sizes, shares, split_points_of(file))


def split_points_of(file: ModelFile) -> list[int]:
    architecture = architecture_of(file)
    return split_points(architecture.cache_specs(architecture.read_config(file), "f32", "f32"))


def split_sizes(sizes: Sequence[int], shares: Sequence[float], points: Collection[int] = ()) -> list[range]:
    """Runs of `sizes` whose sums follow the shares. A share of 0 gets nothing, and any other something.

    If `points` are given, a run stops at one of them or at the end, so the last shares may get nothing.
    """
    sums = [0, *accumulate(sizes)]
    parts = []
    start = 0
    for number, so_far in enumerate(accumulate(shares)):
        n_later = sum(1 for share in shares[number + 1 :] if share)  # each needs a layer too
        least = min(start + 1, len(sizes))
        stops = range(least, max(least, len(sizes) - n_later) + 1) if n_later else [len(sizes)]
        allowed = [stop for stop in stops if stop in points or not points] or [len(sizes)]
        goal = sums[-1] * so_far / sum(shares)
        stop = min((abs(sums[stop] - goal), stop) for stop in allowed)[1] if shares[number] else start
        parts.append(range(start, stop))
        start = stop
    return parts


def tensors_by_layer(file: ModelFile) -> list[list[PackedTensor]]:
    """The head's tensors count as the last layer's. The embedding table is left out: it is optional."""
    n_layers = architecture_of(file).read_config(file).n_layers
    layers: list[list[PackedTensor]] = [[] for _ in range(n_layers)]
    for name, tensor in tensors_of(file).items():
        if block := re.match(r"blk\.(\d+)\.", name):
            layers[int(block[1])].append(tensor)
    layers[-1] += tensors_of(file, range(n_layers, n_layers)).values()
    return layers
