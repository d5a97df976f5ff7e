"""What the ops ask of whoever runs them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from refllm.backends.batch import Batch
from refllm.backends.cuda.device import Device
from refllm.backends.cuda.launch import Launch
from refllm.backends.ops import Ops
from refllm.backends.recording import Size, TapeTensor, upper_bound

T = TypeVar("T")
Fill = Callable[[Batch], np.ndarray]


class Launcher(Ops, ABC):
    """On a tape, kernels see the upper bound of each size. Rows beyond the batch's own are padding."""

    tensor_type = TapeTensor
    device: Device

    @abstractmethod
    def launch(self, launch: Launch) -> None:
        """Run it, now or at every replay."""

    @abstractmethod
    def new(self, *shape: Size, dtype: DTypeLike = np.float32) -> TapeTensor:
        """A tensor with nothing in it yet."""

    @abstractmethod
    def count(self, batch: Batch, of: Callable[[Batch], int]) -> Size:
        """The batch's number of tokens, or of outputs."""

    @abstractmethod
    def read(
        self, batch: Batch, fill: Fill, *shape: Size, dtype: DTypeLike = np.int32, padding: int | None = 0
    ) -> TapeTensor:
        """An array that Python makes from the batch. What it lacks of `shape` is `padding`, or never read."""

    @abstractmethod
    def check(self, batch: Batch, method: Callable[[Batch, int], None], limit: int) -> None:
        """Have the batch checked before any kernel sees it."""

    @abstractmethod
    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` returns, perhaps remembered from an earlier op with the same key."""

    @abstractmethod
    def verify(self, family: str, *variant: Any) -> None:
        """Make sure that these kernels give right answers on this GPU: see `self_check.py`."""


def rows_of(x: TapeTensor) -> int:
    return upper_bound(x.shape[0])


def size_of(x: TapeTensor) -> int:
    return math.prod(map(upper_bound, x.shape))
