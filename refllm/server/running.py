"""Start-up and graceful shutdown: listen at once, serve when the model is ready, drain before stopping.

HTTP runs in a thread of its own, so that the main thread can load the model, and handle signals meanwhile.
"""

import asyncio
import threading
from dataclasses import replace
from typing import Self

import uvicorn

from refllm.api import GenerationOptions, TextModel
from refllm.errors import InvalidInputError
from refllm.server.app import create_app
from refllm.server.exchange import ServerState
from refllm.server.listener import listen
from refllm.server.model_pool import Catalog, Loader
from refllm.server.service import Service
from refllm.server.settings import ServerSettings

CANCEL_GRACE_S = 2.0  # for cancelled requests to tell their clients


class Server:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self._state = ServerState(settings)
        config = uvicorn.Config(
            create_app(self._state),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            headers=[("Server", "refllm")],
            timeout_keep_alive=75,  # longer than clients', so that we never close one as it is reused
            ssl_keyfile=settings.ssl_key_file,
            ssl_certfile=settings.ssl_cert_file,
        )
        try:
            config.load()
        except OSError as error:
            raise InvalidInputError(f"cannot use the TLS certificate and key: {error}") from None
        self._uvicorn = uvicorn.Server(config)
        self._socket = listen(settings.host, settings.port)
        host, self.port = self._socket.getsockname()[:2]
        host = f"[{host}]" if ":" in host else host  # IPv6
        self.url = f"{'https' if config.is_ssl else 'http'}://{host}:{self.port}"
        # Windows' default loop stops listening for good if a client leaves just as it is accepted.
        self._loop = asyncio.SelectorEventLoop()
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="refllm-http", daemon=True).start()

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._uvicorn.serve([self._socket]))
        finally:
            self._socket.close()
            self._stopped.set()

    @property
    def service(self) -> Service | None:
        """The one model's, if it is loaded."""
        pool = self._state.models
        return pool.loaded(pool.only) if pool.only else None

    def serve(
        self, model: TextModel, defaults: GenerationOptions | None = None, reload: Loader | None = None
    ) -> None:
        """Answer from this model from now on. `defaults` replace those chosen before the model was known.

        With `reload`, --sleep-idle-seconds may close the model.
        """
        self.settings = replace(self.settings, generation=defaults or self.settings.generation)
        model.engine.start()
        adopting = self._state.models.adopt(Service(model, self.settings, self._loop), reload)
        asyncio.run_coroutine_threadsafe(adopting, self._loop).result()

    def serve_on_demand(self, catalog: Catalog) -> None:
        """Answer from now on, with the model that each request names."""
        self._state.models.catalog = catalog

    def wait(self) -> None:
        while not self._stopped.wait(1):  # on Windows, an endless wait would not notice Ctrl+C
            pass

    def drain(self) -> None:
        """Take no more connections, and give the requests under way some time to finish."""
        self._uvicorn.should_exit = True
        self._stopped.wait(self.settings.drain_s)

    def close(self) -> None:
        """Cancel what is still running."""
        self._uvicorn.should_exit = True
        if not self._stopped.is_set():
            for service in self._state.models.services:
                service.model.engine.cancel_all()
        if not self._stopped.wait(CANCEL_GRACE_S):
            self._uvicorn.force_exit = True
            self._stopped.wait(CANCEL_GRACE_S)
        self._state.workers.close()
        self._state.models.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
