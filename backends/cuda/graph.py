"""A tape as a CUDA graph. A step is one upload of the batch, one launch, and one download.

A graph freezes its grids and addresses. So a pass is recorded once for each of a few sizes, a batch is padded
to the next of them, and whatever else differs (positions, pages, lengths) is data in the upload.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from refllm.backends.batch import Batch
from refllm.backends.cuda.compiler import TILE_TOKENS
from refllm.backends.cuda.device import Device, Handle
from refllm.backends.cuda.fusion import Fuser, schedule
from refllm.backends.cuda.launch import ALIGNMENT, DeviceBuffer, as_call, memory_of
from refllm.backends.cuda.staging import Staging, download, place_inputs
from refllm.backends.cuda.top_k import MAX_K, TopK
from refllm.backends.cuda.weights import upload_weights
from refllm.backends.gpu_program import GpuProgram, LogitsGone, Rows
from refllm.backends.recording import Buffer, Input, padded, place_buffers, round_up, upper_bound
from refllm.backends.tape import Record, Tape, Unread, check_size, downloaded

MAX_GRAPHS = 32  # for one forward pass; the least recently used makes room
K_STEP = 64  # candidates come in multiples of this, so that few graphs serve all samplers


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

        self.offsets, self.input_bytes = place_inputs(tape.inputs)
        temporaries = [[one for one in used if not isinstance(one, DeviceBuffer | Input)] for used in uses]
        offsets, nbytes = place_buffers(temporaries, ALIGNMENT)
        self.offsets |= {buffer: self.input_bytes + offset for buffer, offset in offsets.items()}
        self.nbytes = self.input_bytes + nbytes
        self._top_k: dict[int, TopK] = {}

    def capture(self, workspace: Handle) -> None:
        self._workspace = workspace
        calls = [as_call(group, self.place) for group in self._groups]
        self._handle = self._device.capture(calls) if calls else None

    def start(self, inputs: Staging) -> None:
        inputs.upload(self._workspace)
        if self._handle:
            self._device.replay(self._handle)

    def top_k(self, n_candidates: int) -> TopK | None:
        """What picks so many of each row of the result, unless whole rows serve as well."""
        k = round_up(n_candidates, K_STEP)
        result = self.tape.result
        if k not in self._top_k:
            rows = upper_bound(result.shape[0])
            if not (rows and 0 < k <= min(MAX_K, result.width // 2)):
                return None
            self._top_k[k] = TopK(self._device, self.place(result.buffer), rows, result.width, k)
        return self._top_k[k]

    def download(self, buffer: Buffer, array: np.ndarray, offset: int = 0) -> None:
        download(self._device, array, self.place(buffer).at(offset), self.tape.workspace)

    def place(self, buffer: Buffer) -> Handle:
        return self._workspace.at(self.offsets[buffer]) if buffer in self.offsets else memory_of(buffer)


@dataclass(slots=True, weakref_slot=True)
class Step:
    """A pass that has been launched."""

    graph: Graph
    batch: Batch
    top_k: TopK | None = None
    rows: Rows | None = None  # once it has been waited for


class GraphCache(GpuProgram):
    """A forward pass for batches of any size. Its graphs share one workspace, as only one runs at a time."""

    def __init__(self, device: Device, record: Record, max_tokens: int) -> None:
        self._device = device
        self._record = record
        self._max_tokens = max_tokens
        self._graphs: dict[tuple[int, int, bool], Graph] = {}
        self._workspace: Handle | None = None
        self._nbytes = 0
        self._staging: list[Staging] = []  # the next step's, and the one that a running step may still read
        self._prepared: tuple[Graph, Unread] | None = None
        self._running: Step | None = None
        self._latest: Step | None = None  # whose result is in the workspace
        self._needs_tokens = self._graph_for(max_tokens, 1).tape.needs_tokens  # a lack of room shows now
        self._graph_for(1, 1)

    def start(self, batch: Batch, n_candidates: int = 0) -> Callable[[], Rows]:
        with self._device.current():
            if self._running:  # nobody has waited for it, and its result is about to be overwritten
                self._running.top_k = None
                self._wait(self._running)
            self._latest = None
            graph = self._stage(batch)
            step = self._running = self._latest = Step(graph, batch)
            self._staging.reverse()
            graph.start(self._staging[1])
            if top_k := graph.top_k(n_candidates):
                top_k.start()
                step.top_k = top_k
        return partial(self._wait, step)

    def prepare(self, batch: Batch) -> None:
        """Only for a graph that there is: a new one might move the workspace."""
        with self._device.current():
            self._prepared = None
            if graph := self._graphs.get(self._key(batch.size, len(batch.outputs))):
                arrays, unread = graph.tape.read_ahead(batch)
                self._staging[0].clear()
                self._staging[0].write(arrays, graph.offsets)
                self._prepared = graph, unread

    def _stage(self, batch: Batch) -> Graph:
        """Put the batch's inputs in the next staging buffer, or those that `prepare` had to leave out."""
        prepared = self._prepared
        self._prepared = None
        if prepared and prepared[1].belongs_to(batch) and self._has_usual_input(batch):
            graph, unread = prepared
            arrays = unread.read(batch)
        else:
            del prepared  # its graph holds a workspace that may have to go
            check_size(batch, self._max_tokens)
            graph = self._graph_for(batch.size, len(batch.outputs), self._has_usual_input(batch))
            arrays = graph.tape.read(batch)
            self._staging[0].clear()
        self._staging[0].write(arrays, graph.offsets)
        return graph

    def _wait(self, step: Step) -> Rows:
        with self._device.current():
            if step.rows is None:
                tape = step.graph.tape
                tape.download_exports(step.batch, step.graph.download)
                if step.top_k:
                    # Whoever keeps a row must not keep the graph, and with it a KV cache that was replaced.
                    row = partial(_whole_row, weakref.ref(self), weakref.ref(step))
                    step.rows = step.top_k.wait([partial(row, i) for i in range(len(step.batch.outputs))])
                else:
                    step.rows = downloaded(tape.result, step.batch, step.graph.download)
                self._running = None
            return step.rows

    def download_row(self, step: Step | None, row: int) -> np.ndarray:
        with self._device.current():
            if step is None or step is not self._latest:
                raise LogitsGone("these logits are gone from the GPU, as another pass has run")
            result = step.graph.tape.result
            logits = np.empty(result.width, np.float32)
            step.graph.download(result.buffer, logits, row * logits.nbytes)
        return logits

    def _has_usual_input(self, batch: Batch) -> bool:
        """If the GPU embeds tokens, a batch that brings embeddings, as of an image, needs another graph."""
        return batch.tokens is not None or not self._needs_tokens

    def _key(self, tokens: int, outputs: int, usual_input: bool = True) -> tuple[int, int, bool]:
        most = self._max_tokens
        return min(padded(tokens, TILE_TOKENS), most), min(padded(outputs, TILE_TOKENS), most), usual_input

    def _graph_for(self, tokens: int, outputs: int, usual_input: bool = True) -> Graph:
        key = self._key(tokens, outputs, usual_input)
        graph = self._graphs.pop(key, None) or self._capture(*key)
        self._graphs[key] = graph
        if len(self._graphs) > MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        return graph

    def _capture(self, tokens: int, outputs: int, usual_input: bool) -> Graph:
        graph = Graph(self._device, self._record(tokens, outputs, has_tokens=usual_input))
        if self._workspace is None or graph.nbytes > self._nbytes:  # as when many tokens' logits are wanted
            self._graphs = {}  # they point into the old workspace
            self._workspace = None  # freed before the new one is taken
            allocate = partial(self._device.allocate, purpose=f"a batch of {tokens} tokens (see -b)")
            self._workspace = graph.tape.workspace.at_least(graph.nbytes, allocate)
            self._nbytes = graph.nbytes
        self._staging = [
            graph.tape.workspace.at_least(graph.input_bytes, partial(Staging, self._device), use)
            for use in ("even steps", "odd steps")
        ]
        graph.capture(self._workspace)
        return graph


def _whole_row(program: weakref.ref[GraphCache], step: weakref.ref[Step], row: int) -> np.ndarray:
    if (alive := program()) is None:
        raise LogitsGone("these logits are gone from the GPU, as its cache has been replaced")
    return alive.download_row(step(), row)
