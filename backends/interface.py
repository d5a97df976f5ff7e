"""A backend: the ops, plus where weights and caches live and how a forward pass is run.

To write one, subclass `Backend`, override whatever you can do faster, and register the class under the
entry-point group `refllm.backends`. Counterpart: `ggml_backend`.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Literal, Protocol, Self

import numpy as np
from threadpoolctl import ThreadpoolController

from refllm.backends.batch import Batch
from refllm.backends.cache import CacheSpec, LayerCache
from refllm.backends.ops import Matrix, Ops, Tensor, Vector
from refllm.backends.state import LayerState, StateShapes
from refllm.errors import InvalidInputError, UnsupportedError
from refllm.machine import Closing, usable_cores, usable_memory
from refllm.quant import PackedTensor

Forward = Callable[[Ops, Batch], Tensor]
Program = Callable[[Batch], np.ndarray]

MAX_THREADS = 1024


class KernelTimes(Protocol):
    """For each kernel, under any name: its time, and the bytes of weights that it read."""

    @property
    def seconds(self) -> Mapping[str, float]: ...

    @property
    def nbytes(self) -> Mapping[str, int]: ...


class Backend(Ops, Closing):
    name = "unnamed"
    is_gpu = False  # True if `-ngl` may place layers on its `devices`
    rounds_activations = False  # True if products with quantized weights round their input to int8
    batch_invariant = False  # True if a token's result is the same, bit for bit, in any batch
    window_pages = False  # True if `store` and `attend` take their pages from `batch.for_window`
    attention_variants = True  # True if they follow a `CacheSpec`'s `latent`, `chunked` and `score_cap`
    room_for_embeddings = True  # placement clears it on a GPU that has none to spare for the embedding table

    def __init_subclass__(cls) -> None:
        """A class with attention of its own does not inherit what it can do; it has to say so itself."""
        if vars(cls).keys() & {"store", "attend"}:
            for ability in {"window_pages", "attention_variants"} - vars(cls).keys():
                setattr(cls, ability, False)

    def __init__(self, threads: int | None = None) -> None:
        if threads is not None and not 1 <= threads <= MAX_THREADS:
            raise InvalidInputError(f"threads must be between 1 and {MAX_THREADS}, not {threads}")
        self.threads = threads or usable_cores()

    @classmethod
    def devices(cls) -> list[str]:
        """A few words on each GPU that it can use. It may raise `UnusableGpu` to say why there is none."""
        return []

    @classmethod
    def device_kind(cls, index: int) -> Literal["discrete", "integrated", "software"]:
        """An integrated GPU shares the CPU's memory. A software one is the CPU, and is used only by name."""
        return "discrete"

    @classmethod
    def open_device(cls, index: int, threads: int | None = None, checked: bool = True) -> Self:
        """The backend on one of its `devices`. With `checked` off, it skips any test of its own kernels."""
        return cls(threads)

    @classmethod
    def weight_bytes(cls, tensor: PackedTensor) -> int:
        """The device memory that a tensor takes once it is loaded."""
        return tensor.data.nbytes

    def free_bytes(self) -> int:
        """The device memory that is left for weights, caches and activations."""
        return usable_memory()

    def read_bandwidth(self) -> float | None:
        """Measure the bytes per second at which a GPU reads its memory, for `refllm bench`."""
        return None

    def profile(self) -> AbstractContextManager[KernelTimes]:
        """Time the kernels of the programs that run in a `with` block. The result is filled in at its end."""
        raise UnsupportedError(f"the {self.name} backend cannot time its kernels")

    def describe(self) -> str:
        return f"{self.name}, {self.threads} {'thread' if self.threads == 1 else 'threads'}"

    def expect_weights(self, nbytes: int) -> None:
        """Called before a model is loaded, with the size of its tensors."""

    def load_matrix(self, tensor: PackedTensor) -> Matrix:
        """Prepare a weight for `matmul`, `embed` and `look_up`. Override the four together."""
        return tensor

    def load_experts(self, tensor: PackedTensor) -> Matrix:
        """Prepare a stack of matrices [E, out, in] for `matmul_experts`. Override the two together."""
        return tensor

    def loader_for_experts(self, name: str) -> "Backend":
        """What loads the stack of this name, with its bias and scales. See `HostExperts`."""
        return self

    def load_vector(self, values: np.ndarray) -> Vector:
        """Prepare a norm's weight, a bias or a convolution's kernel."""
        return np.array(values, np.float32)

    def new_cache(self, spec: CacheSpec, n_pages: int) -> LayerCache:
        return LayerCache(spec, n_pages)

    def new_state(self, spec: StateShapes, n_slots: int) -> LayerState:
        return LayerState(spec, n_slots)

    def record(self, forward: Forward, max_tokens: int) -> Program:
        """Turn `forward` into a function of batches of up to `max_tokens` tokens.

        By default it runs op by op (eager mode). A fast backend records the launches once, and replays them.
        """
        blas = ThreadpoolController()

        def run(batch: Batch) -> np.ndarray:
            with blas.limit(limits=self.threads, user_api="blas"), np.errstate(all="ignore"):
                return self.to_numpy(forward(self, batch))

        return run

    def cancel(self) -> None:
        """From another thread: make a running program raise `Cancelled`, if this backend can."""

    def close(self) -> None:
        """Stop threads and free memory."""
