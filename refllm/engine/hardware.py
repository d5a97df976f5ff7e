"""Open the backends that a machine offers and the user allows: its GPUs, its CPU, or both."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from refllm import machine
from refllm.backends import open_backend
from refllm.engine.placement import Placement
from refllm.files import ModelFile

logger = logging.getLogger(__name__)

T = TypeVar("T")


class ContextParams(NamedTuple):
    """In the order of `Runner`'s arguments."""

    n_ctx: int
    n_batch: int
    n_sequences: int
    type_k: str
    type_v: str


class Hardware(NamedTuple):
    backend: str | None
    threads: int | None
    n_gpu_layers: int | str
    tensor_split: Sequence[float]

    @property
    def host_backend(self) -> str | None:
        """For what is not on a GPU."""
        return None if self._insists else self.backend

    @property
    def wants_gpus(self) -> bool:
        """A backend that was named keeps all layers, unless GPUs were asked for as well."""
        return self._insists or (bool(self.n_gpu_layers) and (self._asks or not self.backend))

    def load(
        self,
        build: Callable[[Placement], T],
        file: ModelFile,
        sizes: ContextParams,
        layers: range,
        reserved: int = 0,
    ) -> T:
        """Find these layers a place and return `build(plan)`, whose result must close the backends."""
        if self.wants_gpus and (self._insists or machine.probe_gpus()[1]):
            from refllm.engine.offload import MemoryEstimate, place

            return place(build, MemoryEstimate(file, *sizes, layers, reserved), *self)
        if self.wants_gpus and self._asks:
            logger.warning("GPU layers were asked for, but %s; running on the CPU", machine.NO_GPU)
        backend = open_backend(self.backend, self.threads)
        try:
            return build([(backend, layers)])
        except BaseException:
            backend.close()
            raise

    @property
    def _insists(self) -> bool:
        return (self.backend or "").lower() == "cuda"

    @property
    def _asks(self) -> bool:
        return self.n_gpu_layers != "auto" or bool(self.tensor_split)
