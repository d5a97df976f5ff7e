"""GPU offloading: choose the layers that go to GPUs, or say what would fit. Counterpart: `llama_params_fit`.

The last layers go, with the head. The embedding table joins the first layer only in room that is left over.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from refllm.backends import Backend, open_backend
from refllm.backends.batch import pages_for
from refllm.backends.cache_interface import owned_specs
from refllm.backends.gpu import OutOfGpuMemory, SelfCheckFailed, UnusableGpu, size_text
from refllm.backends.host_experts import HostExperts, stays_in_ram
from refllm.engine.capacity import CacheCapacity, ContextParams
from refllm.engine.placement import Placement, split_points_of, split_sizes, tensors_by_layer
from refllm.errors import BackendError, InvalidInputError
from refllm.files import ModelFile
from refllm.models import architecture_of
from refllm.models.config import Config
from refllm.models.rotations import EMBEDDINGS
from refllm.quant import PackedTensor

log = logging.getLogger(__name__)

T = TypeVar("T")

MARGIN = 512 << 20  # that `auto` leaves on each GPU: for graphs, split attention, rounding and the desktop
CONTEXT_STEP = 256  # of the sizes that are suggested


@dataclass(frozen=True)
class MemoryEstimate:
    """The GPU memory that a model's layers take."""

    file: ModelFile
    sizes: ContextParams
    wanted: range  # the layers to place
    gpu_type: type[Backend]
    reserved: int = 0  # beside the first layer, for what is loaded later
    n_cpu_moe: int = 0  # the experts of the layers before this one stay in RAM

    @cached_property
    def config(self) -> Config:
        return architecture_of(self.file).read_config(self.file)

    @cached_property
    def tensors(self) -> list[list[PackedTensor]]:
        return tensors_by_layer(self.file)

    @cached_property
    def weights(self) -> list[int]:
        """For each layer; the last has the head too."""
        return [
            sum(
                self.gpu_type.weight_bytes(one)
                for one in tensors
                if not stays_in_ram(one.name, self.n_cpu_moe)
            )
            for tensors in self.tensors
        ]

    def experts_in_ram(self, layers: range) -> int:
        tensors = (one for layer in layers for one in self.tensors[layer])
        return sum(one.data.nbytes for one in tensors if stays_in_ram(one.name, self.n_cpu_moe))

    @cached_property
    def caches(self) -> list[int]:
        specs = architecture_of(self.file).cache_specs(self.config, self.sizes.type_k, self.sizes.type_v)
        capacity = CacheCapacity.plan(owned_specs(specs), self.sizes)
        return [capacity.nbytes(owned_specs([wanted])) for wanted in specs]

    @cached_property
    def split_points(self) -> list[int]:
        return split_points_of(self.file)

    def counts(self, limit: int) -> list[int]:
        """How many of the last layers can go, from the most down. Layers that share a cache stay together."""
        return [count for count in range(limit, 0, -1) if self.wanted.stop - count in self.split_points]

    def resident(self, layers: range) -> int:
        """The bytes of weights and caches, which are known exactly."""
        return sum(self.weights[layer] + self.caches[layer] for layer in layers)

    def total(self, layers: range) -> int:
        """With an estimate of a batch's workspace: a few of the widest activations, or all its logits."""
        if not layers:
            return 0
        config = self.config
        widest = max(config.ffn_width * max(1, config.n_experts_used), config.width * config.n_experts_used)
        logits = config.n_vocab if layers.stop == config.n_layers else 0
        if config.logit_cap:
            logits *= 2  # before and after the softcap
        sizes = self.sizes
        n_tokens = min(sizes.n_batch, sizes.n_ctx * sizes.n_sequences) if config.causal else sizes.n_ctx
        per_token = max(4 * widest, logits) + 8 * config.width + sizes.n_sequences * pages_for(sizes.n_ctx)
        reserved = self.reserved if layers.start == 0 else 0
        return self.resident(layers) + 4 * n_tokens * per_token + MARGIN + reserved

    def has_room_for_table(self, layers: range, free: int) -> bool:
        """Whether a GPU with these layers should embed tokens. A tied table is only where the head is."""
        table = self.file.tensors.get(EMBEDDINGS)
        if layers.start or table is None:
            return False
        if self.config.causal and "output.weight" not in self.file.tensors:
            return layers.stop == self.config.n_layers
        return self.total(layers) + self.gpu_type.weight_bytes(table) <= free

    def spread(self, count: int, free: Sequence[int], shares: Sequence[float]) -> list[range]:
        """A range of the last `count` layers for each GPU: by `shares`, or else by their free memory."""
        if not count:
            return [range(0)] * len(free)
        layers = self.wanted[len(self.wanted) - count :]
        sizes = [self.resident(range(layer, layer + 1)) for layer in layers]
        if not shares:
            overhead = self.total(layers) - sum(sizes)
            shares = [nbytes - overhead if nbytes - overhead >= max(sizes) else 0 for nbytes in free]
            if self.total(layers) <= max(free) or not any(shares):  # a second GPU adds room, but no speed
                shares = [1 if gpu == free.index(max(free)) else 0 for gpu in range(len(free))]
        points = [point - layers.start for point in self.split_points]
        return [layers[part.start : part.stop] for part in split_sizes(sizes, shares, points)]

    def fits(self, count: int, free: Sequence[int], shares: Sequence[float]) -> bool:
        parts = self.spread(count, free, shares)
        return all(self.total(part) <= nbytes for part, nbytes in zip(parts, free, strict=True))

    def most_layers(self, limit: int, free: Sequence[int], shares: Sequence[float]) -> int:
        return next((count for count in self.counts(limit) if self.fits(count, free, shares)), 0)

    def longest_context(self, count: int, free: Sequence[int], shares: Sequence[float]) -> int:
        def too_long(n_ctx: int) -> bool:
            return not replace(self, sizes=self.sizes._replace(n_ctx=n_ctx)).fits(count, free, shares)

        contexts = range(CONTEXT_STEP, self.sizes.n_ctx, CONTEXT_STEP)
        return CONTEXT_STEP * bisect_left(contexts, True, key=too_long)

    def least_cpu_moe(self, count: int, free: Sequence[int], shares: Sequence[float]) -> int | None:
        """The smallest `n_cpu_moe` above the present one with which `count` layers fit, if there is one."""

        def is_enough(n_cpu_moe: int) -> bool:
            return replace(self, n_cpu_moe=n_cpu_moe).fits(count, free, shares)

        larger = range(self.n_cpu_moe + 1, self.wanted.stop + 1)
        if not larger or not is_enough(larger[-1]):
            return None
        return larger[bisect_left(larger, True, key=is_enough)]


class NotOpened(Exception):
    """A backend could open none of its GPUs, so another backend may have a try."""

    def __init__(self, reason: BackendError) -> None:
        super().__init__(reason)
        self.reason = reason


@contextmanager
def opening_gpus(required: bool = False) -> Iterator[None]:
    try:
        yield
    except BackendError as error:
        if required or isinstance(error, SelfCheckFailed):
            raise
        raise NotOpened(error) from error


@dataclass
class Offloader:
    """Opens GPUs and puts layers on them. `host_backend` runs the rest."""

    estimate: MemoryEstimate
    indices: Sequence[int]  # of the backend's devices that may be used; "GPU" below is a place in this list
    host_backend: str | None
    threads: int | None
    n_gpu_layers: int | str
    tensor_split: Sequence[float]
    required: bool  # falling back to the CPU would be wrong

    def __post_init__(self) -> None:
        self._automatic = self.n_gpu_layers == "auto"
        self._free: list[int] = []  # bytes, on each GPU
        self._shares: list[float] = []  # `tensor_split`, with an entry for each GPU
        self._tries_table = True  # until memory runs out with the embedding table on a GPU

    def place(self, build: Callable[[Placement], T]) -> T:
        """Open the backends and return `build(placement)`, whose result must close them.

        If the estimate of memory proves too low, as it may with a drafter, "auto" retries with fewer layers.
        """
        n_layers = len(self.estimate.wanted)
        limit = min(self.n_gpu_layers, n_layers) if isinstance(self.n_gpu_layers, int) else n_layers
        while True:
            with ExitStack() as opened:
                with opening_gpus(self.required):
                    gpus = self._open_gpus(opened, limit) if limit else {}
                count = self._layers_to_offload(limit) if gpus else 0
                try:
                    built = build(self._placement(opened, gpus, count))
                except OutOfGpuMemory as error:
                    if self._has_table:
                        self._tries_table = False
                    else:
                        limit = self._lower_limit(count, error)
                    continue
                if self._automatic and gpus and count < n_layers:
                    self._explain_split(count, n_layers)
                opened.pop_all()
                return built

    def _explain_split(self, count: int, n_layers: int) -> None:
        advice = "a smaller -c makes room for more"
        if not self._fits(n_layers) and (
            n := self.estimate.least_cpu_moe(n_layers, self._free, self._shares)
        ):
            advice = f"with --n-cpu-moe {n}, all would"
        log.info("%d of %d layers fit on the GPU; %s", count, n_layers, advice)

    def _open_gpus(self, opened: ExitStack, limit: int) -> dict[int, Backend]:
        """Only those that may be needed: merely opening a GPU takes some of its memory."""
        gpu_type = self.estimate.gpu_type
        split = self.tensor_split
        n_gpus = len(self.indices)
        if any(split[n_gpus:]):
            raise InvalidInputError(f"the split has {len(split)} shares, but the number of GPUs is {n_gpus}")
        self._free = [0] * n_gpus
        self._shares = [*split, *[0] * n_gpus][:n_gpus] if split else []
        gpus: dict[int, Backend] = {}
        for gpu in [gpu for gpu, share in enumerate(split) if share] or range(n_gpus):
            try:
                gpus[gpu] = opened.enter_context(gpu_type.open_device(self.indices[gpu], self.threads))
            except (UnusableGpu, OutOfGpuMemory) as error:
                if split or (not gpus and gpu == n_gpus - 1):
                    raise
                log.warning("%s; going on without that GPU", error)
                continue
            self._free[gpu] = gpus[gpu].free_bytes()
            if not split and self._fits(limit):
                break
        return gpus

    def _layers_to_offload(self, limit: int) -> int:
        possible = self.estimate.counts(len(self.estimate.wanted))
        if self._automatic:
            count = self.estimate.most_layers(limit, self._free, self._shares)
        elif (count := max(self.estimate.counts(limit), default=0)) < limit:
            above = min(each for each in possible if each > limit)
            log.warning(
                "layers that share a KV cache stay together, so the GPU can take %d or %d, not %d",
                count,
                above,
                limit,
            )
        if self.required and not count:  # try the fewest layers, so that a failure gives the reason
            self._automatic = False
            return possible[-1]
        return count

    def _placement(self, opened: ExitStack, gpus: dict[int, Backend], count: int) -> Placement:
        """The last `count` layers on GPUs, and the rest on the host. GPUs that get none are closed."""
        parts = self.estimate.spread(count, self._free, self._shares)
        placement = []
        self._has_table = False
        rest = self.estimate.wanted[: len(self.estimate.wanted) - count]
        in_ram = sum(map(self.estimate.experts_in_ram, parts))
        if rest or in_ram:
            host = opened.enter_context(open_backend(self.host_backend, self.threads))
        if in_ram:
            host.expect_weights(
                in_ram + sum(one.data.nbytes for i in rest for one in self.estimate.tensors[i])
            )
        if rest:
            placement.append((host, rest))
        for gpu, backend in gpus.items():
            if parts[gpu]:
                self._refuse_hopeless(gpu, parts[gpu])
                room = self._tries_table and self.estimate.has_room_for_table(parts[gpu], self._free[gpu])
                backend.room_for_embeddings = room
                self._has_table |= room
                if self.estimate.experts_in_ram(parts[gpu]):
                    backend = HostExperts(backend, host, self.estimate.n_cpu_moe)
                placement.append((backend, parts[gpu]))
            else:
                backend.close()
        return placement

    def _refuse_hopeless(self, gpu: int, layers: range) -> None:
        """Before any weight is read."""
        if (resident := self.estimate.resident(layers)) > self._free[gpu]:
            cache = sum(self.estimate.caches[layer] for layer in layers)
            raise OutOfGpuMemory(
                f"GPU {self.indices[gpu]} is out of memory: {len(layers)} layers need "
                f"{size_text(resident - cache)} for weights and {size_text(cache)} for the cache, "
                f"and {size_text(self._free[gpu])} is free"
            )

    def _lower_limit(self, count: int, error: OutOfGpuMemory) -> int:
        """How many layers to try after `count` did not fit. Unless that is "auto", it raises, with advice."""
        # If the estimate let these layers in, it has been proved wrong, so go well below it.
        limit = count * 3 // 4 if self._fits(count) else count - 1
        if self._automatic and count and (limit or not self.required):
            log.info("%s; trying again with fewer layers on the GPU", error)
            return limit
        advice = f"try -ngl {self.estimate.most_layers(limit, self._free, self._shares)}"
        if not self._fits(count) and (
            n_ctx := self.estimate.longest_context(count, self._free, self._shares)
        ):
            advice += f", or -c {n_ctx}"
        if not self._fits(count) and (n := self.estimate.least_cpu_moe(count, self._free, self._shares)):
            advice += f", or --n-cpu-moe {n}"
        raise OutOfGpuMemory(f"{error}; {advice}") from None

    def _fits(self, count: int) -> bool:
        return self.estimate.fits(count, self._free, self._shares)
