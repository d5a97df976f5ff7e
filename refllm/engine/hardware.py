"""Open the backends that a machine offers and the user allows: its GPUs, its CPU, or both."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from refllm.backends import backend_class, is_gpu_backend, likely_gpu_backends, open_backend, why_no_gpu
from refllm.backends.gpu import UnusableGpu
from refllm.engine.capacity import ContextParams
from refllm.engine.gpus import Gpus, beats_cpu, parse_devices
from refllm.engine.offload import MemoryEstimate, NotOpened, Offloader, opening_gpus
from refllm.engine.placement import Placement
from refllm.errors import BackendError
from refllm.files import ModelFile

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Hardware(NamedTuple):
    backend: str | None
    threads: int | None
    n_gpu_layers: int | str
    tensor_split: Sequence[float]
    devices: Sequence[str] | None = None  # None leaves the choice to us
    n_cpu_moe: int = 0

    @property
    def host_backend(self) -> str | None:
        """For what is not on a GPU."""
        return None if is_gpu_backend(self.backend) else self.backend

    @property
    def wants_gpus(self) -> bool:
        """A backend that was named keeps all layers, unless GPUs were asked for as well."""
        if not self.n_gpu_layers or self.devices == ():
            return False
        return self._gpu_named or self._gpu_requested or not self.backend

    def load(
        self,
        build: Callable[[Placement], T],
        file: ModelFile,
        sizes: ContextParams,
        layers: range,
        reserved: int = 0,
    ) -> T:
        """Place these layers and return `build(placement)`, whose result must close the backends."""

        def offload(gpus: Gpus) -> T:
            estimate = MemoryEstimate(file, sizes, layers, gpus.backend, reserved, self.n_cpu_moe)
            choices = self.host_backend, self.threads, self.n_gpu_layers, self.tensor_split
            return Offloader(estimate, gpus.indices, *choices, required=self._gpu_named).place(build)

        if not self.wants_gpus:
            return self._on_the_host(build, layers)
        if named := self.named_gpus():
            return offload(named)
        failures: list[BackendError] = []
        for name in likely_gpu_backends(in_packages=self._gpu_requested):
            try:
                if gpus := self._worthwhile_gpus(name):
                    for failure in failures:
                        logger.warning("%s; trying %s", failure, name)
                    return offload(gpus)
            except NotOpened as error:
                failures.append(error.reason)
        self._explain_the_cpu(failures)
        return self._on_the_host(build, layers)

    def named_gpus(self) -> Gpus | None:
        if self.devices:
            return Gpus.named(*parse_devices(self.devices))
        return Gpus.named(self.backend) if self.backend and self._gpu_named else None

    def _on_the_host(self, build: Callable[[Placement], T], layers: range) -> T:
        backend = open_backend(self.host_backend, self.threads)
        try:
            return build([(backend, layers)])
        except BaseException:
            backend.close()
            raise

    def _worthwhile_gpus(self, backend: str) -> Gpus | None:
        with opening_gpus():
            gpus = Gpus.best_of(backend_class(backend))
            return gpus if gpus.indices and (self._gpu_requested or beats_cpu(gpus, self.threads)) else None

    def _explain_the_cpu(self, failures: list[BackendError]) -> None:
        """A GPU that is absent or too old is only a warning. With "auto", so is a package that is missing."""
        for failure in failures:
            if self.n_gpu_layers != "auto" and not isinstance(failure, UnusableGpu):
                raise failure
        if failures:
            logger.warning("%s; running on the CPU", failures[0])
        elif self._gpu_requested:
            logger.warning("GPU layers were asked for, but %s; running on the CPU", why_no_gpu())

    @property
    def _gpu_named(self) -> bool:
        """Then falling back to the CPU would be wrong."""
        return bool(self.devices) or is_gpu_backend(self.backend)

    @property
    def _gpu_requested(self) -> bool:
        return self.n_gpu_layers != "auto" or bool(self.tensor_split)
