"""Repack a file's matrices into panels on the GPU, which `formats/layout.cuh` describes."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from refllm.backends.cuda.compiler import CHUNK, PANEL, Kernel, KernelSource
from refllm.backends.cuda.device import Device, Handle
from refllm.backends.cuda.launch import ALIGNMENT, DeviceBuffer, Launch, as_call, memory_of
from refllm.backends.deferred import DeferredTensor
from refllm.backends.recording import Buffer, ceil_div, round_up
from refllm.backends.table import HostTable
from refllm.quant import Format, PackedTensor, dequantize, get_format, grids, quantize

log = logging.getLogger(__name__)

INTERLEAVE = Kernel(KernelSource.of("kernels/interleave.cu"), "interleave")
COPY_BYTES = 32 << 20  # the most of a tensor that is on the GPU twice, or in this process's memory
BYTES_AHEAD = 144  # of weights, that a thread has room for in its registers

FILES = {
    "floats": ("F32", "F16", "BF16", "F8_E4M3"),
    "linear": ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    "k_quants": ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    "nonlinear": ("IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4"),
    "codebooks": ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ1_S", "IQ1_M"),
    "ternary": ("Q1_0", "Q2_0", "Q2_0_G128", "PQ2_0", "TQ2_0", "TQ1_0"),
}
# The fields that `in_order` reads, with their bits per code.
IN_ORDER = {
    "Q5_0": {"qh": 1},
    "Q5_1": {"qh": 1},
    "Q1_0": {"qs": 1},
    **{name: {"qs": 2} for name in ("Q2_0", "Q2_0_G128", "PQ2_0")},
}


@dataclass(frozen=True)
class CudaLayout:
    """What the host needs to know about a format."""

    format: Format
    file: str

    @property
    def is_float(self) -> bool:
        return self.format.block_size == 1

    @property
    def group_size(self) -> int:
        return 8 if self.is_float else 32

    @property
    def block_bytes(self) -> int:
        return self.format.block.itemsize * (8 if self.is_float else 1)

    def blocks_per_row(self, n_in: int) -> int:
        """Rows are padded to whole chunks."""
        chunk = CHUNK * self.group_size
        return round_up(n_in, chunk) // max(self.format.block_size, 8)

    def panel_bytes(self, n_in: int) -> int:
        return PANEL * self.blocks_per_row(n_in) * self.block_bytes

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[:-2]) * ceil_div(shape[-2], PANEL) * self.panel_bytes(shape[-1])

    @property
    def chunks_ahead(self) -> int:
        """How many chunks a thread fetches at once (`packed.cuh`), to keep several loads in flight."""
        return self._ahead(CHUNK * self.group_size)

    @property
    def spans_ahead(self) -> int:
        """The same for spans, which are whole blocks."""
        return self._ahead(max(CHUNK * self.group_size, self.format.block_size))

    @cache  # noqa: B019 (there is one layout to a format)
    def kernel(self, name: str, **macros: int) -> Kernel:
        """The kernel of `kernels/NAME.cu`, with this format plugged in."""
        return Kernel(self._source(f"kernels/{name}.cu", **macros), name)

    @cache  # noqa: B019
    def mma_kernel(self, name: str, **macros: int) -> Kernel:
        """The same for `mma/NAME.cu`."""
        operands = "f16" if self.is_float else "int8"
        return Kernel(self._source(f"mma/{operands}_operands.cuh", f"mma/{name}.cu", **macros), name)

    def bit_sources(self) -> np.ndarray:
        """Where each bit of a panel's block comes from: its row << 16 | its bit in that row. [32, words]"""
        bits = np.arange(PANEL)[:, None] << 16 | np.arange(8 * self.block_bytes)
        parts = []
        for name, (kind, offset, *_) in self._fields.items():
            own = bits[:, 8 * offset : 8 * (offset + kind.itemsize)]
            if code_bits := IN_ORDER.get(self.format.name, {}).get(name):
                # Of the codes in a word, number j goes to byte j % 4.
                own = own.reshape(PANEL, -1, 8 // code_bits, 4, code_bits).swapaxes(2, 3)
            piece_bits = 8 * math.gcd(kind.itemsize, 16)
            parts.append(own.reshape(PANEL, -1, piece_bits).swapaxes(0, 1).ravel())
        return np.ascontiguousarray(np.concatenate(parts).reshape(-1, 32).T, np.int32)

    @property
    def _fields(self) -> Mapping[str, tuple]:
        """Each field of a block, with its type and offset."""
        return self.format.block.fields or {"values": (np.dtype(("u1", self.block_bytes)), 0)}

    def _ahead(self, n_weights: int) -> int:
        nbytes = n_weights * self.format.block.itemsize // self.format.block_size
        most = 2 if self.format.block_size > CHUNK * self.group_size else 4  # or the unrolled code gets long
        return min(max(BYTES_AHEAD // nbytes, 1), most)

    def _source(self, *files: str, **macros: int) -> KernelSource:
        own: dict[str, int | str] = {"FORMAT": self.format.name, "BLOCK_BYTES": self.block_bytes}
        own["FIELD_BYTES"] = ",".join(str(kind.itemsize) for kind, *_ in self._fields.values())
        if (table := self._table()) is not None:
            words = np.ascontiguousarray(table).view("<u4").ravel()
            own |= {"TABLE": ",".join(map(hex, words)), "TABLE_WORDS": len(words)}
        return KernelSource.of(f"formats/{self.file}.cuh", *files, **own, **macros)

    def _table(self) -> np.ndarray | None:
        if self.file == "nonlinear":
            return grids.FP4_VALUES if "FP4" in self.format.name else grids.IQ4_NL_VALUES
        return grids.grid(self.format.name) if self.file == "codebooks" else None


LAYOUTS = {get_format(name): CudaLayout(get_format(name), file) for file in FILES for name in FILES[file]}


def layout_for(format: Format) -> CudaLayout:
    """A format that was registered from outside has no routine here, and is expanded."""
    return LAYOUTS.get(format) or LAYOUTS[get_format("F32")]


def bytes_on_gpu(tensor: PackedTensor) -> int:
    """A matrix becomes panels, and a vector float32."""
    nbytes = layout_for(tensor.format).nbytes(tensor.shape) if len(tensor.shape) > 1 else 4 * tensor.shape[0]
    return round_up(nbytes, ALIGNMENT)


@dataclass(eq=False)
class Panels(DeviceBuffer):
    """A matrix or a stack of them. It is uploaded when a kernel first needs it."""

    tensor: PackedTensor = field(kw_only=True)


class CudaMatrix(HostTable):
    """A table whose rows are only ever looked up on the host takes no GPU memory."""

    def __init__(self, tensor: PackedTensor, rank: int, room_for_embeddings: bool = False) -> None:
        super().__init__(tensor, rank)
        self.layout = layout_for(tensor.format)
        expands = self.layout.format is not tensor.format or isinstance(tensor, DeferredTensor)  # to F32
        self.embeds_on_device = room_for_embeddings and not expands
        self.panels = Panels(self.layout.nbytes(tensor.shape), tensor=tensor)


def upload_weights(device: Device, buffers: Iterable[Buffer]) -> None:
    """Those of them that are not there yet, into one block: CUDA rounds each allocation up to 2 MiB."""
    waiting = [one for one in dict.fromkeys(buffers) if isinstance(one, Panels) and not one.memory]
    if not waiting:
        return
    block = device.allocate(sum(round_up(panels.nbytes, ALIGNMENT) for panels in waiting), "weights")
    offset = 0
    for panels in waiting:
        _interleave(device, panels.tensor, block.at(offset))
        panels.memory = block.at(offset)
        offset += round_up(panels.nbytes, ALIGNMENT)


def _interleave(device: Device, tensor: PackedTensor, memory: Handle) -> None:
    layout = layout_for(tensor.format)
    *_, n_out, n_in = tensor.shape
    if layout.format is not tensor.format:
        _note_expansion(tensor.format.name)
    n_rows = math.prod(tensor.shape[:-1])
    row_bytes = layout.format.nbytes((n_in,))
    run = n_out if n_out % PANEL else n_rows  # each expert starts a new panel
    step = min(max(1, COPY_BYTES // (PANEL * row_bytes)) * PANEL, run)
    sources = DeviceBuffer.holding(device, layout.bit_sources())
    rows = DeviceBuffer(memory=device.allocate(step * row_bytes, "copying weights"))
    offset = 0
    for first in range(0, n_rows, run):
        for start in range(first, first + run, step):
            part = tensor.take_rows(slice(start, min(start + step, first + run)))
            if layout.format is not tensor.format:
                part = quantize(dequantize(part), layout.format, name=tensor.name)
            device.upload(memory_of(rows), part.data)
            nbytes = layout.nbytes(part.shape)
            launch = Launch(
                INTERLEAVE,
                ceil_div(nbytes // 4, 256),
                256,
                rows=rows,
                sources=sources,
                panels=DeviceBuffer(memory=memory.at(offset)),
                n_words=nbytes // 4,
                n_rows=part.shape[0],
                row_bytes=row_bytes,
                block_bytes=layout.block_bytes,
                blocks_per_row=layout.blocks_per_row(n_in),
            )
            device.run([as_call([launch])])
            offset += nbytes
            tensor.release(0, tensor.format.nbytes((start + part.shape[0], n_in)))
    device.wait()


@cache
def _note_expansion(format_name: str) -> None:
    log.warning("the cuda backend has no kernel for %s, so it keeps those weights as F32", format_name)
