"""A graph's inputs and results pass through pinned memory, which the GPU copies without the host's help.

All of this is called within `Device.current`.
"""

import numpy as np

from refllm.backends.cuda.device import Device, Handle
from refllm.backends.cuda.launch import ALIGNMENT
from refllm.backends.recording import Buffer, Input, Workspace, round_up
from refllm.backends.tape import Arrays
from refllm.errors import InvalidInputError

MAX_PINNED_RESULT = 16 << 20  # bytes; pinned memory cannot be swapped, and a prompt's logits may be huge


def place_inputs(inputs: list[Input]) -> tuple[dict[Buffer, int], int]:
    """The offset of each, and the total size. The page table is rarely full, so it goes last."""
    offsets: dict[Buffer, int] = {}
    nbytes = 0
    for buffer in sorted(inputs, key=lambda buffer: buffer.padding is None):
        offsets[buffer] = nbytes
        nbytes += round_up(buffer.nbytes, ALIGNMENT)
    return offsets, nbytes


class Staging:
    """All inputs, for one copy. The GPU reads it some time after `upload`: wait before writing it again."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self._device = device
        self._pinned = device.allocate_pinned(nbytes)
        self._stop = 0  # the upload ends with the last byte that was written

    def clear(self) -> None:
        self._stop = 0

    def write(self, arrays: Arrays, offsets: dict[Buffer, int]) -> None:
        for buffer, values in arrays.items():
            assert isinstance(buffer, Input)
            if values.nbytes > buffer.nbytes:
                raise InvalidInputError("a sequence of this batch lists more pages than the cache has")
            start = offsets[buffer]
            stop = start + values.nbytes
            self._pinned.bytes[start:stop] = values.tobytes()
            if buffer.padding is not None and values.nbytes < buffer.nbytes:
                np.frombuffer(self._pinned.bytes[stop : start + buffer.nbytes], values.dtype).fill(
                    buffer.padding
                )
                stop = start + buffer.nbytes
            self._stop = max(self._stop, stop)

    def upload(self, memory: Handle) -> None:
        if self._stop:
            self._device.start_upload(memory, self._pinned, self._stop)


def download(device: Device, array: np.ndarray, memory: Handle, workspace: Workspace) -> None:
    """Waits for all work so far."""
    if not 0 < array.nbytes <= MAX_PINNED_RESULT:
        device.download(array, memory)
        return
    pinned = workspace.at_least(1 << (array.nbytes - 1).bit_length(), device.allocate_pinned, "results")
    device.start_download(pinned, memory, array.nbytes)
    device.synchronize()
    array.data.cast("B")[:] = pinned.bytes[: array.nbytes]
