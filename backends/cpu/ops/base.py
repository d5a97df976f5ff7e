"""What the ops need from whoever runs them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from refllm.backends.batch import Batch
from refllm.backends.cpu.calls import Kernel
from refllm.backends.cpu.tape import Launch
from refllm.backends.ops import Ops
from refllm.backends.recording import Count, Size, TapeTensor
from refllm.errors import InvalidInputError

T = TypeVar("T")


class Launcher(Ops, ABC):
    tensor_type = TapeTensor
    threads: int

    @abstractmethod
    def launch(self, *launches: Launch) -> None:
        """Run them, now or at every replay."""

    @abstractmethod
    def new(self, *shape: Size, dtype: DTypeLike = np.float32) -> TapeTensor:
        """A tensor with nothing in it yet."""

    @abstractmethod
    def count(self, batch: Batch, of: Callable[[Batch], int]) -> Size:
        """A size that depends on the batch."""

    @abstractmethod
    def read(
        self, batch: Batch, fill: Callable[[Batch], np.ndarray], *shape: Size, dtype: DTypeLike = np.int32
    ) -> TapeTensor:
        """An array that Python makes from the batch."""

    @abstractmethod
    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` returns, perhaps remembered from an earlier op with the same key."""

    def derive(self, size: Size, rule: Callable[[int, int], int], constant: int) -> Size:
        """`rule(size, constant)`, which must never fall as the size grows."""
        if isinstance(size, int):
            return rule(size, constant)
        derived = Count(lambda batch: rule(size.of(batch), constant), rule(size.limit, constant))
        return self.once((size, rule, constant), lambda: derived)

    def by_token(self, kernel: Kernel, like: TapeTensor, first: TapeTensor, *others: Any) -> TapeTensor:
        """Launch a kernel whose result has the shape of `like`, and is indexed as its first argument is."""
        out = self.new(*like.shape)
        self.launch(Launch(kernel, (first, *others, out.reshape(*first.shape)), like.shape[0]))
        return out


def in_parts(x: TapeTensor) -> TapeTensor:
    """As [T, parts, last axis]."""
    return x.reshape(-1, x.width // x.shape[-1], x.shape[-1])


def constant(user: str, values: np.ndarray, *shape: int) -> TapeTensor:
    if values.shape != shape:
        raise InvalidInputError(f"{user} needs values of shape {shape}, not {values.shape}")
    return TapeTensor.holding(np.ascontiguousarray(values, np.float32))
