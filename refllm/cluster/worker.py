"""What runs on each node: the ordinary stages of a range of layers, behind methods that Ray can call."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import numpy as np

from refllm import __version__
from refllm.backends import Batch
from refllm.backends.cache_interface import Cache, CacheGroup
from refllm.cluster.source import FileReference
from refllm.engine.capacity import CacheCapacity, ContextParams
from refllm.engine.hardware import Hardware
from refllm.engine.placement import Placement, load_stages
from refllm.engine.stage import ForwardPass, LocalStage
from refllm.machine import free_memory, peak_memory, usable_cores
from refllm.models.loading import tensors_of
from refllm.quant import PackedTensor, get_format

MAX_WARNINGS = 100


@dataclass(frozen=True)
class LoadRequest:
    """What every worker is asked to load, and how."""

    model: FileReference
    adapters: Sequence[tuple[FileReference, float]]
    sizes: ContextParams
    hardware: Hardware


class WorkerInfo(NamedTuple):
    version: str
    pid: int
    cores: int
    free_bytes: int
    peak_bytes: int


class Loaded(NamedTuple):
    backends: str
    sizes: dict[str, int]  # the bytes of each tensor that it holds
    warnings: list[str]


class Worker:
    """Ray runs its calls one at a time, in the order in which they were made."""

    def __init__(self) -> None:
        self.stages: list[LocalStage] = []  # more than one if only some of the layers fit a GPU

    def ping(self) -> None:
        pass

    def info(self) -> WorkerInfo:
        return WorkerInfo(__version__, os.getpid(), usable_cores(), free_memory(), peak_memory())

    def load(self, request: LoadRequest, layers: range, threads: int, capacity: CacheCapacity) -> Loaded:
        warnings = BufferingHandler(MAX_WARNINGS)  # they belong in the driver's log
        warnings.setLevel(logging.WARNING)
        file = request.model.open()
        adapters = []
        request.model.check(file, tensors_of(file, layers))
        for source, scale in request.adapters:
            adapters.append((adapter := source.open(), scale))
            source.check(adapter, adapter.tensors)
        logging.getLogger("refllm").addHandler(warnings)

        def build(plan: Placement) -> None:
            self.stages = load_stages(file, plan, adapters, request.sizes.n_ctx, layers)
            self.allocate(capacity)

        request.hardware._replace(threads=threads).load(build, file, request.sizes, layers)
        return Loaded(
            "; ".join(stage.describe() for stage in self.stages),
            {name: tensor.data.nbytes for stage in self.stages for name, tensor in stage.tensors.items()},
            [record.getMessage() for record in warnings.buffer],
        )

    def allocate(self, capacity: CacheCapacity) -> None:
        for stage in self.stages:
            stage.allocate(capacity)

    def run(self, work: ForwardPass, x: Any) -> np.ndarray:
        for stage in self.stages:
            x = stage.run(work, x)
        return x

    def copy(self, group: CacheGroup, source: np.ndarray, target: np.ndarray) -> None:
        for stage in self.stages:
            stage.copy(group, source, target)

    def move_back(self, source: Batch, target: Batch) -> None:
        for stage in self.stages:
            stage.move_back(source, target)

    def read(self, index: int, slots: np.ndarray) -> Sequence[np.ndarray]:
        return self._cache(index).read_slots(slots)

    def write(self, index: int, slots: np.ndarray, arrays: Sequence[np.ndarray]) -> None:
        self._cache(index).write_slots(slots, arrays)

    def replace_tensor(self, name: str, format_name: str, shape: tuple[int, ...], data: np.ndarray) -> None:
        tensor = PackedTensor(get_format(format_name), shape, data.copy(), name)  # out of Ray's object store
        for stage in self.stages:
            if name in stage.tensors:
                stage.replace_tensor(name, tensor)

    def _cache(self, index: int) -> Cache:
        return [cache for stage in self.stages for _, cache in stage.owned][index]
