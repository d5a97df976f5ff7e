"""Choose the layers that go to GPUs, or say what would fit. Counterpart: `llama_params_fit`.

The last layers go, with the head; the embedding table is always read on the host.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from refllm.backends import PAGE_SIZE, Backend, StateSpec, open_backend
from refllm.backends.batch import pages_for
from refllm.backends.cuda import CudaBackend, OutOfGpuMemory, SelfCheckFailed
from refllm.backends.cuda.device import size_text
from refllm.backends.cuda.installation import UnusableGpu, gpu_architectures
from refllm.backends.cuda.weights import bytes_on_gpu
from refllm.engine.placement import Placement, split_sizes, tensors_by_layer
from refllm.engine.runner import state_slots
from refllm.errors import BackendError, InvalidInputError
from refllm.files import ModelFile
from refllm.models import architecture_of
from refllm.models.config import Config

log = logging.getLogger(__name__)

T = TypeVar("T")

MARGIN = 512 << 20  # that `auto` leaves on each GPU: for graphs, split attention, rounding and the desktop
CONTEXT_STEP = 256  # of the sizes that are suggested


@dataclass(frozen=True)
class MemoryEstimate:
    """The GPU memory that a model's layers take. `layers` are those to place, by default all."""

    file: ModelFile
    n_ctx: int
    n_batch: int = 512
    n_sequences: int = 1
    type_k: str = "f16"
    type_v: str = "f16"
    layers: range | None = None
    reserved: int = 0  # beside the first layer, for what is loaded later

    @property
    def wanted(self) -> range:
        return range(self.config.n_layers) if self.layers is None else self.layers

    @cached_property
    def config(self) -> Config:
        return architecture_of(self.file).read_config(self.file)

    @cached_property
    def weights(self) -> list[int]:
        """For each layer; the last has the head too."""
        return [sum(map(bytes_on_gpu, tensors)) for tensors in tensors_by_layer(self.file)]

    @cached_property
    def caches(self) -> list[int]:
        specs = architecture_of(self.file).cache_specs(self.config, self.type_k, self.type_v)
        state_bytes = sum(spec.bytes_per_slot for spec in specs if isinstance(spec, StateSpec))
        n_states = state_slots(state_bytes, self.n_sequences)
        n_slots = self.n_sequences * pages_for(self.n_ctx) * PAGE_SIZE
        return [
            n_states * spec.bytes_per_slot if isinstance(spec, StateSpec) else n_slots * spec.bytes_per_token
            for spec in specs
        ]

    def held(self, layers: range) -> int:
        """Weights and cache, which are known exactly."""
        return sum(self.weights[layer] + self.caches[layer] for layer in layers)

    def total(self, layers: range) -> int:
        """With an estimate of a batch's workspace: a few of the widest activations, or all its logits."""
        if not layers:
            return 0
        config = self.config
        widest = max(config.ffn_width * max(1, config.n_experts_used), config.width * config.n_experts_used)
        logits = config.n_vocab * (1 + bool(config.logit_cap)) * (layers.stop == config.n_layers)
        n_tokens = min(self.n_batch, self.n_ctx * self.n_sequences) if config.causal else self.n_ctx
        per_token = max(4 * widest, logits) + 8 * config.width + self.n_sequences * pages_for(self.n_ctx)
        return self.held(layers) + 4 * n_tokens * per_token + MARGIN + self.reserved * (layers.start == 0)

    def spread(self, count: int, free: Sequence[int], shares: Sequence[float]) -> list[range]:
        """A range of the last `count` layers for each GPU: by `shares`, or else by their free memory."""
        if not count:
            return [range(0)] * len(free)
        layers = self.wanted[len(self.wanted) - count :]
        sizes = [self.held(range(layer, layer + 1)) for layer in layers]
        if not shares:
            overhead = self.total(layers) - sum(sizes)
            shares = [room if (room := nbytes - overhead) >= max(sizes) else 0 for nbytes in free]
            if self.total(layers) <= max(free) or not any(shares):  # a second GPU adds room, but no speed
                shares = [gpu == free.index(max(free)) for gpu in range(len(free))]
        return [layers[part.start : part.stop] for part in split_sizes(sizes, shares)]

    def fits(self, count: int, free: Sequence[int], shares: Sequence[float]) -> bool:
        parts = self.spread(count, free, shares)
        return all(self.total(part) <= nbytes for part, nbytes in zip(parts, free, strict=True))

    def most_layers(self, limit: int, free: Sequence[int], shares: Sequence[float]) -> int:
        return next((count for count in range(limit, 0, -1) if self.fits(count, free, shares)), 0)

    def longest_context(self, count: int, free: Sequence[int], shares: Sequence[float]) -> int:
        sizes = range(CONTEXT_STEP, self.n_ctx, CONTEXT_STEP)
        return CONTEXT_STEP * bisect_left(
            sizes, True, key=lambda n_ctx: not replace(self, n_ctx=n_ctx).fits(count, free, shares)
        )


def place(
    build: Callable[[Placement], T],
    demand: MemoryEstimate,
    backend: str | None,
    threads: int | None,
    n_gpu_layers: int | str,
    tensor_split: Sequence[float] = (),
) -> T:
    """Open the backends and return `build(plan)`, whose result must close them. `backend` runs the rest.

    Unless `backend` is "cuda", a GPU that is too old is only a warning, and with "auto" so is a missing CuPy.
    If the estimate of memory proves too low, as it may with a drafter, "auto" tries again with fewer layers.
    """
    insists, automatic = (backend or "").lower() == "cuda", n_gpu_layers == "auto"
    n_layers = len(demand.wanted)
    limit = min(n_gpu_layers, n_layers) if isinstance(n_gpu_layers, int) else n_layers
    while True:
        with ExitStack() as opened:
            try:
                gpus, free = _open_gpus(opened, demand, limit, tensor_split, threads) if limit else ({}, [])
            except BackendError as error:
                if (
                    insists
                    or isinstance(error, SelfCheckFailed)
                    or not (automatic or isinstance(error, UnusableGpu))
                ):
                    raise
                log.warning("%s; running on the CPU", error)
                limit = 0
                continue
            shares = [*tensor_split, *[0] * len(free)][: len(free)] if tensor_split else ()
            count = demand.most_layers(limit, free, shares) if automatic else limit
            if insists and not count:
                count, automatic = 1, False  # to fail with the reason, if it must
            parts = demand.spread(count, free, shares)
            plan: list[tuple[Backend, range]] = [(gpus[gpu], part) for gpu, part in enumerate(parts) if part]
            _close_unused(gpus.values(), plan)
            if rest := demand.wanted[: n_layers - count]:
                plan.insert(
                    0, (opened.enter_context(open_backend(None if insists else backend, threads)), rest)
                )
            try:
                _refuse_hopeless(demand, parts, free)
                built = build(plan)
            except OutOfGpuMemory as error:
                # An estimate that let these layers in has been proved wrong, so go well below it.
                limit = count * 3 // 4 if demand.fits(count, free, shares) else count - 1
                if automatic:
                    log.info("%s; trying again with fewer layers on the GPU", error)
                    continue
                raise OutOfGpuMemory(f"{error}; {_advice(demand, count, limit, free, shares)}") from None
            if automatic and gpus and rest:
                log.info("%d of %d layers fit on the GPU; a smaller -c makes room for more", count, n_layers)
            opened.pop_all()
            return built


def _open_gpus(
    opened: ExitStack, demand: MemoryEstimate, count: int, shares: Sequence[float], threads: int | None
) -> tuple[dict[int, CudaBackend], list[int]]:
    """Those that may be needed, and each one's free bytes. Merely opening a GPU takes some of its memory."""
    n_gpus = len(gpu_architectures())
    if any(shares[n_gpus:]):
        raise InvalidInputError(f"the split has {len(shares)} shares, but the number of GPUs is {n_gpus}")
    gpus, free = dict[int, CudaBackend](), [0] * n_gpus
    for index in [index for index, share in enumerate(shares) if share] or range(n_gpus):
        try:
            gpus[index] = opened.enter_context(CudaBackend(threads, index))
        except (UnusableGpu, OutOfGpuMemory) as error:
            if shares or (not gpus and index == n_gpus - 1):
                raise
            log.warning("%s; going on without that GPU", error)
            continue
        free[index] = gpus[index].device.free_bytes()
        if not shares and demand.fits(count, free, ()):
            break
    return gpus, free


def _close_unused(gpus: Iterable[Backend], plan: Placement) -> None:
    for gpu in gpus:
        if all(gpu is not backend for backend, _ in plan):
            gpu.close()


def _refuse_hopeless(demand: MemoryEstimate, parts: Sequence[range], free: Sequence[int]) -> None:
    """Before any weight is read."""
    for gpu, (part, nbytes) in enumerate(zip(parts, free, strict=True)):
        if (held := demand.held(part)) > nbytes:
            cache = sum(demand.caches[layer] for layer in part)
            raise OutOfGpuMemory(
                f"GPU {gpu} is out of memory: {len(part)} layers need {size_text(held - cache)} for weights "
                f"and {size_text(cache)} for the cache, and {size_text(nbytes)} is free"
            )


def _advice(
    demand: MemoryEstimate, count: int, limit: int, free: Sequence[int], shares: Sequence[float]
) -> str:
    advice = f"try -ngl {demand.most_layers(limit, free, shares)}"
    if not demand.fits(count, free, shares) and (n_ctx := demand.longest_context(count, free, shares)):
        advice += f", or -c {n_ctx}"
    return advice
