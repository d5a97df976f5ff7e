"""The base of the fast backends: eager mode and recording. A subclass supplies kernels, memory and replay."""

import logging
import threading
from abc import abstractmethod
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from refllm.backends.batch import Batch
from refllm.backends.gpu_program import GpuProgram
from refllm.backends.interface import Backend, Forward, Program
from refllm.backends.kernel_ops import KernelOps
from refllm.backends.kernels import Kernels
from refllm.backends.recording import Buffer, Size, TapeTensor, Workspace, nbytes_of
from refllm.backends.tape import NotRecordable, Record, Tape, check_size
from refllm.errors import InvalidInputError

log = logging.getLogger(__name__)


class KernelBackend(KernelOps, Backend):
    """A subclass also defines `launch` and `to_numpy`. Its matrices and experts are `HostTable`s."""

    window_pages = True

    @abstractmethod
    def kernels_for(self, ops: KernelOps) -> Kernels:
        """Kernels whose launches and scratch tensors go through `ops`: this backend, or a recorder."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer: ...

    @abstractmethod
    def upload(self, array: np.ndarray) -> Buffer: ...

    @abstractmethod
    def compile(self, record: Record, max_tokens: int) -> Program:
        """A program that replays tapes. `record(tokens, outputs)` makes one for batches up to that size."""

    def record(self, forward: Forward, max_tokens: int, workspace: Workspace | None = None) -> Program:
        try:
            replay = self.compile(
                partial(Tape, self, forward, workspace=workspace or Workspace()), max_tokens
            )
        except NotRecordable:
            log.info("this forward pass cannot be recorded, so it runs op by op, more slowly")
            return super().record(forward, max_tokens)
        if isinstance(replay, GpuProgram):
            return replay
        lock = threading.Lock()  # a replay has one set of temporaries

        def run(batch: Batch) -> np.ndarray:
            check_size(batch, max_tokens)
            with lock:
                return replay(batch)

        return run

    @property
    def kernels(self) -> Kernels:
        return self.kernels_for(self)

    def from_numpy(self, array: np.ndarray) -> TapeTensor:
        if array.ndim < 2 or 0 in array.shape[1:]:
            raise InvalidInputError(f"activations need a row of values per token, not shape {array.shape}")
        return self.constant(np.ascontiguousarray(array, np.float32))

    def new(self, *shape: Size, dtype: DTypeLike = np.float32) -> TapeTensor:
        return TapeTensor(self.allocate(nbytes_of(shape, dtype)), shape, np.dtype(dtype), self)

    def constant(self, array: np.ndarray) -> TapeTensor:
        return TapeTensor(self.upload(array), array.shape, array.dtype, self)
