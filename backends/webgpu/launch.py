"""A kernel with its arguments, and how it is bound to memory."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from refllm.backends.recording import Buffer, TapeTensor
from refllm.backends.webgpu.device import LIMITS, Device, DeviceBuffer
from refllm.backends.webgpu.native import Dispatch
from refllm.backends.webgpu.shader import Kernel, compiled

MAX_WORKGROUPS = LIMITS["max-compute-workgroups-per-dimension"]
ARGS_BYTES = LIMITS["min-uniform-buffer-offset-alignment"]


class Launch:
    """Its fields are the kernel's `Args` and buffers, by name."""

    def __init__(self, kernel: Kernel, workgroups: int, /, **fields: Any) -> None:
        self.kernel = kernel
        self.workgroups = workgroups
        self.fields: dict[str, Any] = {
            name: value.buffer if isinstance(value, TapeTensor) else value
            for name, value in fields.items()
            if value is not None
        }

    @property
    def buffers(self) -> list[Buffer]:
        return [value for value in self.fields.values() if isinstance(value, Buffer)]

    def parts(self) -> Iterator["Launch"]:
        """Launches that do its work, each within the limits of one dispatch."""
        for first in range(0, self.workgroups, MAX_WORKGROUPS):
            count = min(self.workgroups - first, MAX_WORKGROUPS)
            yield Launch(self.kernel, count, first_workgroup=first, **self.fields)


def bind(device: Device, launches: Iterable[Launch], temporaries: Mapping[Buffer, Any]) -> list[Dispatch]:
    """All their `Args` go into one uniform buffer."""
    parts = {part: launch for launch in launches for part in launch.parts()}
    packed = b"".join(part.kernel.pack_args(part.fields).ljust(ARGS_BYTES, b"\0") for part in parts)
    args = device.holding(np.frombuffer(packed, np.uint8)).memory

    def resource(part: Launch, name: str, kind: str) -> dict[str, Any]:
        buffer = part.fields.get(name)
        if buffer is None:
            return {"buffer": device.placeholder(writable=kind == "storage")}
        return {"buffer": buffer.memory if isinstance(buffer, DeviceBuffer) else temporaries[buffer]}

    dispatches = []
    for number, part in enumerate(parts):
        _, *bindings = part.kernel.bindings.items()
        resources = [{"buffer": args, "offset": number * ARGS_BYTES, "size": ARGS_BYTES}]
        resources += [resource(part, name, kind) for name, kind in bindings]
        entries = [{"binding": binding, "resource": one} for binding, one in enumerate(resources)]
        with device.use(f"the kernel {part.kernel.name}") as gpu:
            pipeline, layout = compiled(gpu, part.kernel)
            bind_group = gpu.create_bind_group(layout=layout, entries=entries)
        dispatches.append(Dispatch(part.kernel.name, pipeline, bind_group, part.workgroups, parts[part]))
    return dispatches
