"""The models that a server offers: loaded on demand, and unloaded when least recently used (LRU) or idle.

With `-m` the pool has one model, which answers to any name. Counterpart: llama-server's router, which starts
a process for each model. Only the event loop changes the pool.
"""

import asyncio
import gc
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from refllm.api import GenerationOptions, TextModel
from refllm.errors import RefllmError
from refllm.files import open_model
from refllm.models import architecture_of
from refllm.server.failures import HttpError
from refllm.server.service import Service
from refllm.server.settings import ServerSettings
from refllm.server.workers import WorkQueue

logger = logging.getLogger(__name__)

Loader = Callable[[], tuple[TextModel, GenerationOptions]]  # gives a model and its requests' defaults


class CatalogEntry(NamedTuple):
    load: Loader
    path: Path | None = None  # of a model in --models-dir


Catalog = Callable[[], Mapping[str, CatalogEntry]]  # asked afresh, so that a new file needs no restart


class _Instance:
    """One load of a model, from the request that asks for it until it is unloaded."""

    loading: asyncio.Task[Service]

    def __init__(self) -> None:
        self.service: Service | None = None
        self.n_users = 0
        self.idle = asyncio.Event()
        self.last_used = time.perf_counter()  # on Windows, `monotonic` moves in steps of 16 ms
        self.timer: asyncio.TimerHandle | None = None


class ModelPool:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.catalog: Catalog | None = None  # until it is set, every request gets a 503
        self.only: str | None = None  # the name of the one model, which any name then means
        self._instances: dict[str, _Instance] = {}
        self._open: set[Service] = set()  # includes a model that is finishing its requests before it goes
        self._changing = asyncio.Lock()  # one load or unload at a time, so that --models-max holds
        self._thread = WorkQueue(1)
        self._tasks: set[asyncio.Task[None]] = set()

    async def adopt(self, service: Service, reload: Loader | None) -> None:
        """Serve one model that is already loaded. With `reload`, it may be put to sleep."""
        instance = self._instances[service.name] = _Instance()
        instance.service = service
        self._open.add(service)
        self.settings = service.settings if reload else replace(service.settings, sleep_idle_s=-1)
        self.only = service.name
        entries = {service.name: CatalogEntry(reload)} if reload else {}
        self.catalog = lambda: entries
        self._on_idle(service.name, instance)

    @property
    def services(self) -> list[Service]:
        return list(self._open)

    def names(self) -> list[str]:
        if self.catalog is None:
            raise HttpError(503, "Loading model")
        return sorted({*self.catalog(), *self._instances})

    def paths(self) -> dict[str, Path]:
        entries = self.catalog() if self.catalog else {}
        return {name: entry.path for name, entry in entries.items() if entry.path}

    def resolve(self, name: object) -> str:
        """The model that a request means."""
        if self.only is not None:
            return self.only
        if isinstance(name, str) and name in self._instances:
            return name
        names = self.names()
        if name in names:
            return str(name)
        if not name and len(names) == 1:
            return names[0]
        known = f"the models are: {', '.join(names) or 'none'}"
        if not name:
            raise HttpError(400, f"the request must name a model; {known}", "model")
        raise HttpError(404, f"there is no model {name!r:.80}; {known}", "model")

    def loaded(self, name: str) -> Service | None:
        instance = self._instances.get(name)
        return instance.service if instance else None

    def status(self, name: str) -> str:
        return "loaded" if self.loaded(name) else "loading" if name in self._instances else "unloaded"

    @asynccontextmanager
    async def use(self, requested: object) -> AsyncIterator[Service]:
        """The model, loaded if need be. It stays loaded until the block ends."""
        name = self.resolve(requested)
        if name not in self._instances:
            instance = self._instances[name] = _Instance()
            instance.loading = asyncio.create_task(self._load(name, instance))
        instance = self._instances[name]
        instance.n_users += 1
        instance.idle.clear()
        if instance.timer:
            instance.timer.cancel()
        try:  # shielded, so that one client's leaving does not fail the others that wait for this load
            yield instance.service or await asyncio.shield(instance.loading)
        finally:
            instance.n_users -= 1
            if not instance.n_users:
                self._on_idle(name, instance)

    def close(self) -> None:
        """From any thread, once the loop has stopped. An adopted model is its owner's to close."""
        self._thread.close()
        for instance in self._instances.values():
            if instance.service and hasattr(instance, "loading"):
                instance.service.model.close()

    async def _load(self, name: str, instance: _Instance) -> Service:
        assert self.catalog is not None
        try:
            async with self._changing:
                entry = self.catalog()[name]
                if 0 < self.settings.max_models <= len(self._open):
                    if entry.path:
                        await self._thread.run(partial(_check_file, entry.path))
                    await self._unload(self._least_recently_used())
                logger.info("loading %s", name)
                model, defaults = await self._thread.run(entry.load)
                model.engine.start()
                aliases = self.settings.aliases if self.only else [name]
                settings = replace(self.settings, generation=defaults, aliases=aliases)
                instance.service = Service(model, settings, asyncio.get_running_loop())
                self._open.add(instance.service)
        except Exception as error:
            del self._instances[name]  # the next request tries again
            expected = isinstance(error, RefllmError | OSError | MemoryError)
            logger.error("%s could not be loaded: %s", name, str(error), exc_info=not expected)
            raise HttpError(500, f"the model {name} could not be loaded: {error}") from None
        if not instance.n_users:
            self._on_idle(name, instance)
        return instance.service

    def _least_recently_used(self) -> str:
        """An idle model if there is one."""
        loaded = {name: instance for name, instance in self._instances.items() if instance.service}
        return min(loaded, key=lambda name: (loaded[name].n_users > 0, loaded[name].last_used))

    async def _unload(self, name: str) -> None:
        """Requests under way finish first. Later ones wait for a new load, so they cannot hold this up."""
        instance = self._instances.pop(name)
        await instance.idle.wait()
        if instance.timer:
            instance.timer.cancel()
        assert instance.service is not None
        logger.info("unloading %s", name)
        self._open.remove(instance.service)
        await self._thread.run(partial(_free, instance.service.model))

    def _on_idle(self, name: str, instance: _Instance) -> None:
        instance.last_used = time.perf_counter()
        instance.idle.set()
        if self.settings.sleep_idle_s > 0 and instance.service:
            loop = asyncio.get_running_loop()
            instance.timer = loop.call_later(self.settings.sleep_idle_s, self._start_sleep, name, instance)

    def _start_sleep(self, name: str, instance: _Instance) -> None:
        async def sleep() -> None:
            async with self._changing:
                if self._instances.get(name) is instance and not instance.n_users:
                    await self._unload(name)

        task = asyncio.create_task(sleep())
        self._tasks.add(task)  # the loop holds its tasks only weakly
        task.add_done_callback(self._tasks.discard)


def _check_file(path: Path) -> None:
    """A damaged file, or an unknown architecture, must not cost another model its place."""
    architecture_of(open_model(path))


def _free(model: TextModel) -> None:
    model.close()
    gc.unfreeze()
    gc.collect()  # reference cycles hold the mapped file and the KV cache
