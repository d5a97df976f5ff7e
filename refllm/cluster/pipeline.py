"""Pipeline parallelism: a chain of workers, which the engine sees as one stage.

A pass is one call on each worker, whose input is the result of the call before it. The driver makes all these
calls without waiting, so while one batch is in the second worker, the next can be in the first.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import ray

from refllm.backends import Batch, open_backend
from refllm.backends.cache_interface import CacheGroup, owned_specs
from refllm.cluster import LOCAL
from refllm.cluster.actor import Actor, WorkerLost, batch_timeout, result_of
from refllm.cluster.nodes import Node, connect, usable_nodes
from refllm.cluster.source import FileReference
from refllm.cluster.worker import LoadRequest
from refllm.cluster.worker_group import WorkerGroup
from refllm.engine.capacity import CacheCapacity, ContextParams
from refllm.engine.hardware import Hardware
from refllm.engine.stage import CacheLost, ForwardPass, LocalStage, Stage
from refllm.errors import BackendError, InvalidInputError, UnsupportedError
from refllm.files import ModelFile
from refllm.models import architecture_of
from refllm.models.loading import tensors_of
from refllm.models.lora import apply_adapters
from refllm.models.weights import DryRunWeights
from refllm.quant import PackedTensor

LOCAL_SHARES = (1, 1)


class Pipeline(Stage):
    """`model` describes the whole model, and holds no weights. Its backend is the driver's, for a drafter."""

    def __init__(
        self,
        address: str,
        file: ModelFile,
        adapters: Sequence[tuple[ModelFile, float]],
        sizes: ContextParams,
        hardware: Hardware,
    ) -> None:
        architecture = architecture_of(file)
        config = architecture.read_config(file).for_context(sizes.n_ctx)
        self.model = architecture(config, DryRunWeights(tensors_of(file)))
        if adapters:
            apply_adapters(self.model, file, adapters)
        self._layer_specs = self.model.cache_specs(config, sizes.type_k, sizes.type_v)
        self.specs = owned_specs(self._layer_specs)
        batch_timeout()  # called for its error, which should not wait for a cluster
        connect(address)
        nodes, shares = choose_nodes(usable_nodes(), hardware.tensor_split, address == LOCAL)
        sources = [(FileReference.of(adapter), scale) for adapter, scale in adapters]
        self.workers = WorkerGroup(
            LoadRequest(FileReference.of(file), sources, sizes, hardware._replace(tensor_split=()))
        )
        self._unconfirmed: list[ray.ObjectRef] = []  # edits of the cache, which the next pass counts on
        try:
            self.workers.start_workers(file, nodes, shares)
            self.model.weights.backend = open_backend(hardware.host_backend, hardware.threads)
        except BaseException:
            self.close()
            raise
        self.depth = len(self.workers.actors)
        self.window_pages = self.model.weights.backend.window_pages

    def allocate(self, capacity: CacheCapacity) -> None:
        self._unconfirmed = []
        self.workers.allocate(capacity)

    def run(self, work: ForwardPass, x: Any) -> list[ray.ObjectRef]:
        if work.hooks:
            raise UnsupportedError("hooks need the model in this process, and its layers are on Ray")
        with self.workers.lock:
            if self.workers.cache_lost:
                raise self._report_loss("a worker was replaced")
            self.workers.check()
            for actor in self.workers.actors:
                x = actor.call("run", work, x)
            calls = [*self._unconfirmed, x]
            self._unconfirmed = []
        return calls

    def wait(self, x: list[ray.ObjectRef]) -> np.ndarray:
        try:
            *_, rows = [result_of(call, batch_timeout()) for call in x]
        except WorkerLost as error:
            with self.workers.lock:
                if not self.workers.problem:
                    self.workers.replace_dead()
                raise self._report_loss(f"a pass was lost ({error})") from None
        return np.array(rows)  # out of Ray's object store, where it is read-only

    def copy(self, group: CacheGroup, source: np.ndarray, target: np.ndarray) -> None:
        self._edit_cache(self.workers.actors, "copy", group, source, target)

    def move_back(self, source: Batch, target: Batch) -> None:
        self._edit_cache(self.workers.actors, "move_back", source, target)

    def read(self, index: int, slots: np.ndarray) -> Sequence[np.ndarray]:
        with self.workers.lock:
            if self.workers.cache_lost:
                raise BackendError("the cache cannot be saved: part of it was lost with a worker")
            actor, index = self._locate(index)
            return actor.expect(actor.call("read", index, slots), batch_timeout())

    def write(self, index: int, slots: np.ndarray, arrays: Sequence[np.ndarray]) -> None:
        actor, index = self._locate(index)
        self._edit_cache([actor], "write", index, slots, arrays)

    @property
    def tensors(self) -> Mapping[str, PackedTensor]:
        return LocalStage(self.model).tensors

    def replace_tensor(self, name: str, tensor: PackedTensor) -> None:
        self.model.replace_tensor(name, tensor)  # checks its shape
        self.workers.replace_tensor(name, tensor)

    def describe(self) -> str:
        return "; ".join(
            f"{actor.loaded.backends} ({actor.weight_bytes / 2**20:.1f} MiB, "
            f"process {actor.info.pid} on {actor.node.address})"
            for actor in self.workers.actors
        )

    @property
    def problem(self) -> str | None:
        return self.workers.problem

    def peak_memory(self) -> int:
        return max(
            actor.expect(actor.call("info"), batch_timeout()).peak_bytes for actor in self.workers.actors
        )

    def close(self) -> None:
        self.workers.close()
        self.model.weights.backend.close()

    def _locate(self, index: int) -> tuple[Actor, int]:
        """The worker that has the cache of `specs[index]`, and which of its own caches that is."""
        for actor in self.workers.actors:
            n_caches = len(owned_specs(self._layer_specs[layer] for layer in actor.layers))
            if index < n_caches:
                break
            index -= n_caches
        return actor, index

    def _edit_cache(self, actors: Sequence[Actor], method: str, *arguments: object) -> None:
        with self.workers.lock:
            if not self.workers.cache_lost:
                self._unconfirmed += [actor.call(method, *arguments) for actor in actors]

    def _report_loss(self, reason: str) -> CacheLost:
        """The engine is told once all workers are there again, and then starts afresh."""
        self.workers.check()
        self.workers.cache_lost = False
        self._unconfirmed = []
        return CacheLost(reason)


def choose_nodes(
    nodes: list[Node], shares: Sequence[float], is_local: bool
) -> tuple[list[Node], list[float]]:
    """A node for each worker, and their shares if any were given. Nodes that are left out stand by."""
    if not nodes:
        raise BackendError("the Ray cluster has no node with CPUs")
    if is_local:
        shares = shares or LOCAL_SHARES
        nodes = nodes[:1] * len(shares)
    if any(shares[len(nodes) :]):
        addresses = ", ".join(node.address for node in nodes)
        raise InvalidInputError(f"--tensor-split has {len(shares)} shares, but the nodes are: {addresses}")
    if not shares:
        return nodes, []
    return [node for node, share in zip(nodes, shares, strict=False) if share], list(filter(None, shares))
