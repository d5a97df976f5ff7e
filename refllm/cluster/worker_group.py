"""The workers of one model: which node has which layers, and who takes over when one dies."""

import atexit
import logging
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress

import ray

from refllm.cluster.actor import Actor, WorkerLost, batch_timeout, result_of
from refllm.cluster.nodes import Node, usable_nodes
from refllm.cluster.worker import LoadRequest
from refllm.engine.capacity import CacheCapacity
from refllm.engine.placement import split_layers
from refllm.errors import BackendError, RefllmError
from refllm.files import ModelFile
from refllm.quant import PackedTensor

log = logging.getLogger(__name__)

WATCH_S = 1.0  # between two health checks
LONGEST_PAUSE_S = 30.0  # between two attempts to replace one
LOAD_TIMEOUTS = 10  # a replacement may take this many times as long to load as a batch may to pass


class WorkerGroup:
    """Whoever calls the actors holds `lock`, so that none is replaced meanwhile."""

    def __init__(self, request: LoadRequest) -> None:
        self.request = request
        self.lock = threading.RLock()
        self.actors: list[Actor] = []  # in the order of their layers
        self.cache_lost = False  # a worker has died, and the engine has yet to be told
        self.problem: str | None = None  # why it cannot be replaced
        self._capacity: CacheCapacity | None = None
        self._edits: dict[str, PackedTensor] = {}  # which a replacement needs too
        self._started: list[Actor] = []  # with those that are still loading
        self._closed = threading.Event()
        self._watcher = threading.Thread(
            target=_watch, args=(weakref.ref(self), self._closed), name="refllm-workers", daemon=True
        )

    def start_workers(self, file: ModelFile, nodes: Sequence[Node], shares: Sequence[float]) -> None:
        """Give each node its share of the layers, by default its share of the free memory."""
        actors = [self._start(node, self._gpus(node, nodes.count(node))) for node in nodes]
        for actor in actors:
            actor.wait_until_started()
        ranges = split_layers(file, shares or [_free_bytes(actor) or 1 for actor in actors])
        for actor, layers in zip(actors, ranges, strict=True):
            actor.layers = layers
            if not layers:
                self._stop(actor)
        self.actors = list(self._started)

    def allocate(self, capacity: CacheCapacity) -> None:
        """Start with empty caches. The first call also loads the weights, on all nodes at once."""
        with self.lock:
            is_first = self._capacity is None
            self._capacity = capacity
            if is_first:
                self._load(self.actors)
                self._watcher.start()
            else:
                self._on_each(self.actors, lambda actor: actor.call("allocate", capacity))
            self.cache_lost = False

    def replace_tensor(self, name: str, tensor: PackedTensor) -> None:
        with self.lock:
            self._edits[name] = tensor
            holders = [actor for actor in self.actors if name in actor.loaded.sizes]
            self._on_each(holders, lambda actor: _send(actor, name, tensor))

    def replace_dead(self) -> None:
        """Replace the workers that are gone, or else set `problem`."""
        with self.lock:
            for index, actor in enumerate(self.actors):
                if self._closed.is_set() or actor.is_alive():
                    continue
                self.cache_lost = True
                self._stop(actor)
                name = (
                    f"the worker for layers {actor.layers[0]} to {actor.layers[-1]} on {actor.node.address}"
                )
                try:
                    self.actors[index] = self._replacement(actor)
                except RefllmError as error:
                    is_news = self.problem is None and not self._closed.is_set()
                    self.problem = f"{name} died, and cannot be replaced: {error}"
                    if is_news:
                        log.error("%s", self.problem)
                    return
                log.warning("%s died; a new one on %s has taken over", name, self.actors[index].node.address)
            self.problem = None

    def check(self) -> None:
        if self._closed.is_set():
            raise BackendError("the model has been closed")
        if self.problem:
            raise BackendError(self.problem)

    def close(self) -> None:
        self._closed.set()
        for actor in list(self._started):
            actor.kill()

    def _on_each(self, actors: Sequence[Actor], call: Callable[[Actor], ray.ObjectRef]) -> None:
        """For what a replacement does by itself when it loads."""
        self.check()
        for actor, started in [(actor, call(actor)) for actor in actors]:
            try:
                actor.expect(started, batch_timeout())
            except WorkerLost:
                self.replace_dead()
                self.check()

    def _replacement(self, dead: Actor) -> Actor:
        """On the same node if it is still there, or else on an idle one, or else beside another worker."""
        busy = [actor.node for actor in self._started]
        needed = dead.weight_bytes
        reasons = []
        for node in sorted(usable_nodes(), key=lambda node: (node != dead.node, node in busy)):
            gpus = dead.gpus if node == dead.node else 0 if node in busy else self._gpus(node, 1)
            actor = self._start(node, gpus)
            actor.layers = dead.layers
            try:
                actor.wait_until_started()
                if node != dead.node and _free_bytes(actor) < needed:
                    raise BackendError(
                        f"the node {node.address} has {_free_bytes(actor) >> 20} MiB free, "
                        f"and the layers need {needed >> 20}"
                    )
                self._load([actor], LOAD_TIMEOUTS * batch_timeout())
                return actor
            except BaseException as error:
                self._stop(actor)
                if not isinstance(error, RefllmError):
                    raise
                reasons.append(str(error))
        raise BackendError("; ".join(reasons) or "the cluster has no node left")

    def _load(self, actors: Sequence[Actor], timeout: float | None = None) -> None:
        loading = {
            actor.call("load", self.request, actor.layers, self._threads(actor), self._capacity): actor
            for actor in actors
        }
        while loading:  # as they finish, so that a refusal does not wait for another node's download
            done, _ = ray.wait(list(loading), timeout=timeout)
            if not done:
                raise WorkerLost(f"a worker did not load its layers in {timeout:g} s")
            actor = loading.pop(call := done[0])
            actor.loaded = actor.expect(call)
            for warning in actor.loaded.warnings:
                log.warning("on the node %s: %s", actor.node.address, warning)
            for name in self._edits.keys() & actor.loaded.sizes.keys():
                actor.expect(_send(actor, name, self._edits[name]), timeout)

    def _start(self, node: Node, gpus: float) -> Actor:
        if self._closed.is_set():
            raise BackendError("the model has been closed")
        self._started.append(Actor(node, gpus))
        return self._started[-1]

    def _stop(self, actor: Actor) -> None:
        actor.kill()
        self._started = [other for other in self._started if other is not actor]

    def _gpus(self, node: Node, n_workers: int) -> float:
        """Ray hands out whole GPUs, or a fraction of one."""
        if not (node.gpus and self.request.hardware.wants_gpus):
            return 0
        return node.gpus // n_workers or 1 / math.ceil(n_workers / node.gpus)

    def _threads(self, actor: Actor) -> int:
        n_workers = sum(other.node == actor.node for other in self._started)
        return self.request.hardware.threads or max(1, min(actor.info.cores, actor.node.cpus) // n_workers)


def _free_bytes(actor: Actor) -> int:
    return min(actor.info.free_bytes, actor.node.memory)


def _send(actor: Actor, name: str, tensor: PackedTensor) -> ray.ObjectRef:
    return actor.call("replace_tensor", name, tensor.format.name, tensor.shape, tensor.data)


def _watch(group: "weakref.ref[WorkerGroup]", closed: threading.Event) -> None:
    """Health checks keep `problem` up to date while idle. A weak reference lets an unclosed model go."""
    atexit.register(closed.set)  # runs before Ray's own shutdown
    pings: list[ray.ObjectRef] = []
    pause = WATCH_S
    while not closed.wait(pause) and ray.is_initialized() and (watched := group()):
        with suppress(BackendError):  # Ray has been shut down meanwhile
            pings = _check_health(watched, pings)
        pause = min(2 * pause, LONGEST_PAUSE_S) if watched.problem else WATCH_S
        del watched
    atexit.unregister(closed.set)


def _check_health(group: WorkerGroup, pings: list[ray.ObjectRef]) -> list[ray.ObjectRef]:
    """Returns the pings that are under way. A busy worker answers late, and that is no fault."""
    answered, waiting = ray.wait(pings, num_returns=len(pings), timeout=0) if pings else ([], [])
    try:
        for ping in answered:
            result_of(ping, batch_timeout())
    except WorkerLost:
        group.replace_dead()
        waiting = []
    return waiting or [actor.call("ping") for actor in group.actors]
