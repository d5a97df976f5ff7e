"""A kernel with its arguments, whose addresses may not be known yet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refllm.backends.cuda.compiler import MAX_MERGED, Kernel
from refllm.backends.cuda.device import Call, Device, Handle
from refllm.backends.recording import Buffer, TapeTensor
from refllm.errors import UnsupportedError

ALIGNMENT = 256


@dataclass(eq=False)
class DeviceBuffer(Buffer):
    """Memory of its own on the GPU, as opposed to a place in a tape's workspace."""

    memory: Handle | None = None

    @classmethod
    def holding(cls, device: Device, array: np.ndarray) -> "DeviceBuffer":
        memory = device.allocate(array.nbytes)
        device.upload(memory, array)
        return cls(array.nbytes, memory=memory)


class Launch:
    """The fields of the kernel's argument struct are given by name; those left out are zero or null."""

    def __init__(self, kernel: Kernel, blocks: int, threads: int, /, **fields: Any) -> None:
        assert set(kernel.args.fields).issuperset(fields), (kernel.name, fields)
        self.kernel = kernel
        self.blocks = blocks
        self.threads = threads
        self.fields: dict[str, Any] = {
            name: value.buffer if isinstance(value, TapeTensor) else value
            for name, value in fields.items()
            if value is not None
        }

    def become(self, other: "Launch", **changes: Any) -> None:
        """Do another launch's work at this place in the tape, with some of its fields changed."""
        self.kernel = other.kernel
        self.blocks = other.blocks
        self.threads = other.threads
        self.fields = other.fields | changes

    @property
    def buffers(self) -> list[Buffer]:
        return [value for value in self.fields.values() if isinstance(value, Buffer)]

    @property
    def written(self) -> list[Buffer]:
        return [value for name, value in self.fields.items() if name in self.kernel.args.outputs]


def memory_of(buffer: Buffer) -> Handle:
    assert isinstance(buffer, DeviceBuffer) and buffer.memory
    return buffer.memory


def as_call(launches: Sequence[Launch], place: Callable[[Buffer], Handle] = memory_of) -> Call:
    """Merge independent launches of the same kernel into one."""
    kernel = launches[0].kernel
    argument = np.zeros(1, kernel.args.argument)
    ends = np.cumsum([launch.blocks for launch in launches] + [0] * (MAX_MERGED - len(launches)))
    for number, launch in enumerate(launches):
        values = [launch.fields.get(name, 0) for name in kernel.args.fields]
        if max((value for value in values if isinstance(value, int)), default=0) >= 2**31 - 2**12:
            raise UnsupportedError("the cuda backend takes tensors of up to 2^31 values; use a smaller batch")
        argument["args"][0, number] = tuple(
            place(value).value if isinstance(value, Buffer) else value for value in values
        )
    argument["ends"] = ends
    return Call(kernel, int(ends[-1]), launches[0].threads, argument, launches)
