"""The CPU's kernels, memory and replay. Counterpart: ggml-cpu."""

import logging
import os
from collections.abc import Callable
from functools import partial

import numpy as np

from refllm.backends.batch import Batch
from refllm.backends.cache import CacheSpec
from refllm.backends.cpu.cache import CpuCache, CpuState
from refllm.backends.cpu.executable import Executable, Launch
from refllm.backends.cpu.ops import CpuKernels
from refllm.backends.cpu.pool import ThreadPool
from refllm.backends.cpu.precompile import precompile
from refllm.backends.cpu.profile import Profile
from refllm.backends.cpu.simd import TIER
from refllm.backends.cpu.weights import CpuMatrix, RepackQueue, Slabs
from refllm.backends.interface import Program
from refllm.backends.kernel_backend import KernelBackend
from refllm.backends.kernel_ops import KernelOps
from refllm.backends.recording import Buffer, TapeTensor
from refllm.backends.state import StateShapes
from refllm.backends.tape import Arrays, Tape
from refllm.machine import usable_memory
from refllm.quant import PackedTensor

log = logging.getLogger(__name__)

RESIDENT_SHARE = 0.85  # of memory; a larger model runs from its mapping
WIDENING_SHARE = 1 / 3  # a larger one stays packed, as widening may add two thirds to it


class CpuBackend(KernelBackend):
    name = "cpu"
    rounds_activations = True
    batch_invariant = True

    def __init__(self, threads: int | None = None) -> None:
        super().__init__(threads)
        self.pool = ThreadPool(self.threads)
        self._slabs = Slabs()
        self._to_repack = RepackQueue(self.pool)
        self.streams_weights = False
        self.widens_weights = os.environ.get("REFLLM_CPU_WIDEN") != "0"

    def describe(self) -> str:
        return f"{super().describe()}, {TIER.name}"

    def expect_weights(self, nbytes: int) -> None:
        if nbytes > WIDENING_SHARE * usable_memory():
            self.widens_weights = False
        if nbytes > RESIDENT_SHARE * usable_memory():
            log.warning("the model is too large for memory, so it runs from its file, more slowly")
            self.streams_weights = True

    def load_matrix(self, tensor: PackedTensor) -> CpuMatrix:
        return CpuMatrix(tensor, 2, self._to_repack, self._slabs, self.streams_weights, self.widens_weights)

    def load_experts(self, tensor: PackedTensor) -> CpuMatrix:
        return CpuMatrix(tensor, 3, self._to_repack, self._slabs, self.streams_weights, self.widens_weights)

    def new_cache(self, spec: CacheSpec, n_pages: int) -> CpuCache:
        return CpuCache(spec, n_pages)

    def new_state(self, spec: StateShapes, n_slots: int) -> CpuState:
        return CpuState(spec, n_slots)

    def kernels_for(self, ops: KernelOps) -> CpuKernels:
        return CpuKernels(ops, self.threads)

    def allocate(self, nbytes: int) -> Buffer:
        return Buffer(nbytes, np.empty(nbytes, np.uint8))

    def upload(self, array: np.ndarray) -> Buffer:
        return Buffer(array.nbytes, array)

    def to_numpy(self, x: TapeTensor) -> np.ndarray:
        return np.ndarray(x.shape, x.dtype, x.buffer.array)

    def launch(self, *launches: Launch) -> None:
        self._to_repack.flush()
        self.pool.run(Executable(launches).bind())

    def compile(self, record: Callable[[int, int], Tape], max_tokens: int) -> Program:
        """Kernels take dynamic sizes, so one tape serves every batch."""
        tape = record(max_tokens, max_tokens)
        launches = [*self._to_repack.launches, *tape.launches]
        precompile([(launch.kernel, launch.argument_types) for launch in launches], self.threads)
        self._to_repack.flush()
        executable = Executable(tape.launches, {*tape.inputs, *tape.outputs}, tape.workspace)

        def execute(batch: Batch, arrays: Arrays) -> None:
            self.pool.run(executable.bind(batch, arrays), loops_at_a_time=max(1, 128 // batch.size))

        return partial(tape.play, execute=execute)

    def profile(self) -> Profile:
        return Profile(self.pool)

    def cancel(self) -> None:
        self.pool.cancel()

    def close(self) -> None:
        self.pool.close()
        self._to_repack.launches.clear()
        self._slabs = Slabs()
