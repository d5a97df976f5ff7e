"""Open the backends that a machine offers and the user allows: its GPUs, its CPU, or both."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from refllm import machine
from refllm.backends import Backend, backend_class, find_gpu_backend, is_gpu_backend, open_backend
from refllm.engine.capacity import ContextParams
from refllm.engine.offload import MemoryEstimate, Offloader
from refllm.engine.placement import Placement
from refllm.files import ModelFile

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Hardware(NamedTuple):
    backend: str | None
    threads: int | None
    n_gpu_layers: int | str
    tensor_split: Sequence[float]

    @property
    def host_backend(self) -> str | None:
        """For what is not on a GPU."""
        return None if is_gpu_backend(self.backend) else self.backend

    @property
    def wants_gpus(self) -> bool:
        """A backend that was named keeps all layers, unless GPUs were asked for as well."""
        if is_gpu_backend(self.backend):
            return True
        return bool(self.n_gpu_layers) and (self._gpu_requested or not self.backend)

    def load(
        self,
        build: Callable[[Placement], T],
        file: ModelFile,
        sizes: ContextParams,
        layers: range,
        reserved: int = 0,
    ) -> T:
        """Place these layers and return `build(placement)`, whose result must close the backends."""
        if gpu_type := self._gpu_type():
            estimate = MemoryEstimate(file, sizes, layers, gpu_type, reserved)
            return Offloader(estimate, *self).place(build)
        if self.wants_gpus and self._gpu_requested:
            logger.warning("GPU layers were asked for, but %s; running on the CPU", machine.NO_GPU)
        backend = open_backend(self.backend, self.threads)
        try:
            return build([(backend, layers)])
        except BaseException:
            backend.close()
            raise

    def _gpu_type(self) -> type[Backend] | None:
        if self.backend and is_gpu_backend(self.backend):
            return backend_class(self.backend)
        return find_gpu_backend(in_packages=self._gpu_requested) if self.wants_gpus else None

    @property
    def _gpu_requested(self) -> bool:
        return self.n_gpu_layers != "auto" or bool(self.tensor_split)
