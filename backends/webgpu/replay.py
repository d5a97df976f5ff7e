"""A tape as a list of bound dispatches. A step writes the batch's inputs, and makes one submission.

Bind groups freeze sizes and buffers. So a pass is recorded once for each of a few sizes, a batch is padded to
the next of them, and whatever else differs (positions, pages, lengths) is data in the inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from refllm.backends.batch import Batch
from refllm.backends.gpu import OutOfGpuMemory
from refllm.backends.recording import Buffer, padded
from refllm.backends.tape import Arrays, Tape
from refllm.backends.webgpu.device import Device, DeviceBuffer, DeviceLost
from refllm.backends.webgpu.fusion import Fuser
from refllm.backends.webgpu.launch import Launch, bind
from refllm.backends.webgpu.ops.products import FEW_TOKENS, TILE, Product
from refllm.backends.webgpu.submission import ComputePass, Read
from refllm.errors import InvalidInputError

MAX_REPLAYS = 32  # for one forward pass; the least recently used makes room
MAX_PARTS = 128  # command buffers for a prompt, which may take many seconds


def share_memory(tape: Tape, launches: list[Launch]) -> list[list[Buffer]]:
    """Groups of temporaries of one size whose lifetimes do not overlap, from the largest down.

    Each group takes a whole buffer, since WebGPU lets no dispatch both read and write one.
    """
    uses: list[list[Buffer]] = [[*tape.inputs], *(launch.buffers for launch in launches), [*tape.outputs]]
    first_use = {buffer: number for number, buffers in reversed(list(enumerate(uses))) for buffer in buffers}
    last_use = {buffer: number for number, buffers in enumerate(uses) for buffer in buffers}
    groups: list[list[Buffer]] = []
    for buffer in (buffer for buffer in last_use if not isinstance(buffer, DeviceBuffer)):
        same_size = (group for group in groups if group[0].nbytes == buffer.nbytes)
        if free := next((group for group in same_size if last_use[group[-1]] < first_use[buffer]), None):
            free.append(buffer)
        else:
            groups.append([buffer])
    return sorted(groups, key=lambda group: -group[0].nbytes)


@dataclass
class Replay:
    """The dispatches for one size of batch."""

    device: Device
    tape: Tape
    memory: dict[Buffer, Any]  # for each temporary
    work: ComputePass

    def execute(self, _: Batch, arrays: Arrays) -> None:
        for buffer in self.tape.inputs:
            values = arrays[buffer].ravel()
            if values.nbytes > buffer.nbytes:
                raise InvalidInputError("a sequence of this batch lists more pages than the cache has")
            if buffer.padding is not None and (missing := buffer.nbytes // values.itemsize - len(values)):
                values = np.concatenate([values, np.full(missing, buffer.padding, values.dtype)])
            self.device.write(self.memory[buffer], values)
        reads = [Read(arrays[buffer], self.memory[buffer]) for buffer in self.tape.outputs]
        self.device.run(self.work, reads, again=True)


class Replays:
    """A forward pass for batches of any size. Its replays share one workspace, as only one runs at a time."""

    def __init__(
        self, device: Device, verify: Callable[..., None], record: Callable[[int, int], Tape], max_tokens: int
    ) -> None:
        self._device = device
        self._verify = verify
        self._record = record
        self._max_tokens = max_tokens
        self._mark = device.holding(np.ones(1, np.uint32)).memory
        self._replays: dict[tuple[int, int], Replay] = {}
        self._replay_for(max_tokens, 1)  # so that a model that does not fit fails now
        self._replay_for(1, 1)

    def __call__(self, batch: Batch) -> np.ndarray:
        replay = self._replay_for(batch.size, len(batch.outputs))
        try:
            return replay.tape.play(batch, replay.execute)
        except DeviceLost as error:
            raise DeviceLost(f"{error} ({_advice(batch.size // 2)})") from None

    def _replay_for(self, tokens: int, outputs: int) -> Replay:
        sizes = min(padded(tokens, TILE), self._max_tokens), min(padded(outputs, TILE), self._max_tokens)
        replay = self._replays.pop(sizes, None) or self._prepare(*sizes)
        self._replays[sizes] = replay
        if len(self._replays) > MAX_REPLAYS:
            del self._replays[next(iter(self._replays))]
        return replay

    def _prepare(self, tokens: int, outputs: int) -> Replay:
        tape = self._record(tokens, outputs)
        launches = Fuser(tape.outputs).fuse(tape.launches)
        for launch in launches:
            if isinstance(launch, Product) and len(launch.matrices) == 2:
                self._verify("pairs", *(matrix.layout.format.name for matrix in launch.matrices))
        allocate = partial(self._allocate, tokens=tokens)
        memory: dict[Buffer, Any] = {}
        for number, group in enumerate(share_memory(tape, launches)):
            shared = tape.workspace.at_least(group[0].nbytes, allocate, f"group {number}")
            memory |= dict.fromkeys(group, shared)
        n_parts = MAX_PARTS if tokens > FEW_TOKENS else 1
        work = ComputePass(bind(self._device, launches, memory), n_parts, self._mark)
        return Replay(self._device, tape, memory, work)

    def _allocate(self, nbytes: int, tokens: int) -> Any:
        self._replays = {}  # they would keep alive the smaller buffer that this one replaces
        try:
            return self._device.allocate(nbytes, f"a batch of {tokens} tokens")
        except OutOfGpuMemory as error:
            fitting = min(tokens // 2, tokens * self._device.max_bytes // nbytes)
            raise OutOfGpuMemory(f"{error} ({_advice(fitting)})") from None


def _advice(most_tokens: int) -> str:
    return f"try -b {1 << most_tokens.bit_length() - 1}" if most_tokens else "fewer layers may fit: see -ngl"
