"""A recorded pass on a device that works by itself, while the host gets on with something else.

A GPU stands idle from the end of one step to the launch of the next, so the host should have little to do
then. It prepares the next batch while this one runs (`engine/overlap.py`), and downloads only the likeliest
tokens' logits. Counterpart: llama.cpp's backend sampling.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from refllm.backends.batch import Batch
from refllm.errors import BackendError


class LogitsGone(BackendError):
    """A later pass has overwritten them on the device."""


class DeviceRow(NamedTuple):
    """A row of logits that is still on the device, with the largest few of them.

    Any that is not finite counts as the largest, so that it is seen.
    """

    ids: np.ndarray  # [n], ascending
    logits: np.ndarray  # [n]; none of the others is larger than the smallest of these
    download: Callable[[], np.ndarray]  # the whole row [V], or `LogitsGone`


Row: TypeAlias = np.ndarray | DeviceRow
Rows: TypeAlias = np.ndarray | list[DeviceRow]


def whole(row: Row) -> np.ndarray:
    return row.download() if isinstance(row, DeviceRow) else row


class GpuProgram(ABC):
    """What a backend's `record` or `compile` may return in place of a plain function.

    It checks the size of a batch itself, and any thread may call it.
    """

    def __call__(self, batch: Batch) -> np.ndarray:
        rows = self.start(batch)()
        assert isinstance(rows, np.ndarray)
        return rows

    @abstractmethod
    def start(self, batch: Batch, n_candidates: int = 0) -> Callable[[], Rows]:
        """Launch the pass. The function returned waits for its result, even if another has started since.

        With `n_candidates`, that may be `DeviceRow`s with at least so many logits. Whatever the backend and
        its caches are asked to do meanwhile must happen after the pass.
        """

    def prepare(self, batch: Batch) -> None:  # noqa: B027
        """The next pass will probably be this batch, with other tokens or embeddings: see `Tape.read_ahead`.

        A pass may be running, and what it reads and writes must be left alone.
        """


class InputNotKnown(Exception):
    """Something asked for the tokens or embeddings of a batch that is only being prepared."""


class WithoutInput(Batch):
    """A batch whose tokens are still to be sampled."""

    def __init__(self, batch: Batch) -> None:
        vars(self).update(vars(batch))

    def _refuse(self) -> Any:
        raise InputNotKnown

    tokens = embeddings = property(_refuse)
