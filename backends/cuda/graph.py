"""A tape as a CUDA graph. A step is one upload of the batch, one launch, and one download.

A graph freezes its grids and addresses. So a pass is recorded once for each of a few sizes, a batch is padded
to the next of them, and whatever else differs (positions, pages, lengths) is data in the upload.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from refllm.backends.batch import Batch
from refllm.backends.cuda.compiler import TILE_TOKENS
from refllm.backends.cuda.device import Device, Handle
from refllm.backends.cuda.fusion import Fuser, schedule
from refllm.backends.cuda.launch import ALIGNMENT, DeviceBuffer, as_call, memory_of
from refllm.backends.cuda.weights import upload_weights
from refllm.backends.recording import Buffer, Input, place_buffers, round_up
from refllm.backends.tape import Arrays, Tape
from refllm.errors import InvalidInputError

MAX_GRAPHS = 32  # for one forward pass; the least recently used makes room


def padded(size: int) -> int:
    """Powers of two, and then whole tiles, whose padding is free."""
    if size > TILE_TOKENS:
        return round_up(size, TILE_TOKENS)
    return 1 << (size - 1).bit_length() if size else 0


class Graph:
    """The launches for one size of batch, and where their buffers lie in a workspace: inputs first."""

    def __init__(self, device: Device, tape: Tape) -> None:
        self._device = device
        self.tape = tape
        counters = cache(lambda count: DeviceBuffer.holding(device, np.zeros(count, np.uint32)))
        self._groups = schedule(Fuser(tape.outputs, counters).fuse(tape.launches))
        uses = [[buffer for launch in group for buffer in launch.buffers] for group in self._groups]
        uses.append([*tape.outputs])
        upload_weights(device, (buffer for used in uses for buffer in used))

        # The page table is rarely full, so it goes last, and the upload stops where it does.
        self._inputs = sorted(tape.inputs, key=lambda buffer: buffer.padding is None)
        self._offsets: dict[Buffer, int] = {}
        self.input_bytes = 0
        for buffer in self._inputs:
            self._offsets[buffer] = self.input_bytes
            self.input_bytes += round_up(buffer.nbytes, ALIGNMENT)
        temporaries = [[one for one in used if not isinstance(one, DeviceBuffer | Input)] for used in uses]
        offsets, nbytes = place_buffers(temporaries, ALIGNMENT)
        self._offsets |= {buffer: self.input_bytes + offset for buffer, offset in offsets.items()}
        self.nbytes = self.input_bytes + nbytes

    def capture(self, workspace: Handle) -> None:
        self._workspace = workspace
        calls = [as_call(group, self._place) for group in self._groups]
        self._handle = self._device.capture(calls) if calls else None

    def execute(self, arrays: Arrays, staging: np.ndarray) -> None:
        stop = 0
        for buffer in self._inputs:
            values = arrays[buffer].ravel()
            if values.nbytes > buffer.nbytes:
                raise InvalidInputError("a sequence of this batch lists more pages than the cache has")
            start = self._offsets[buffer]
            stop = start + (values.nbytes if buffer.padding is None else buffer.nbytes)
            staged = staging[start:stop].view(values.dtype)
            staged[: len(values)] = values
            staged[len(values) :] = buffer.padding or 0
        self._device.upload(self._workspace, staging[:stop], wait=False)
        if self._handle:
            self._device.replay(self._handle)
        for output in self.tape.outputs:
            self._device.download(arrays[output], self._place(output))
        if not self.tape.outputs:  # the next step overwrites `staging`
            self._device.wait()

    def _place(self, buffer: Buffer) -> Handle:
        return self._workspace.at(self._offsets[buffer]) if buffer in self._offsets else memory_of(buffer)


class GraphCache:
    """A forward pass for batches of any size. Its graphs share one workspace, as only one runs at a time."""

    def __init__(self, device: Device, record: Callable[[int, int], Tape], max_tokens: int) -> None:
        self._device = device
        self._record = record
        self._max_tokens = max_tokens
        self._graphs: dict[tuple[int, int], Graph] = {}
        self._workspace: Handle | None = None
        self._nbytes = 0
        self._staging = np.empty(0, np.uint8)
        self._graph_for(max_tokens, 1)  # so that a model that does not fit fails now
        self._graph_for(1, 1)

    def replay(self, batch: Batch) -> np.ndarray:
        graph = self._graph_for(batch.size, len(batch.outputs))
        return graph.tape.play(batch, lambda _, arrays: graph.execute(arrays, self._staging))

    def _graph_for(self, tokens: int, outputs: int) -> Graph:
        sizes = min(padded(tokens), self._max_tokens), min(padded(outputs), self._max_tokens)
        graph = self._graphs.pop(sizes, None) or self._capture(*sizes)
        self._graphs[sizes] = graph
        if len(self._graphs) > MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        return graph

    def _capture(self, tokens: int, outputs: int) -> Graph:
        graph = Graph(self._device, self._record(tokens, outputs))
        if self._workspace is None or graph.nbytes > self._nbytes:  # as when many tokens' logits are wanted
            self._graphs = {}  # they point into the old workspace
            self._workspace = None  # freed before the new one is taken
            allocate = partial(self._device.allocate, purpose=f"a batch of {tokens} tokens (see -b)")
            self._workspace = graph.tape.workspace.at_least(graph.nbytes, allocate)
            self._nbytes = graph.nbytes
        if graph.input_bytes > len(self._staging):
            self._staging = np.zeros(graph.input_bytes, np.uint8)
        graph.capture(self._workspace)
        return graph
