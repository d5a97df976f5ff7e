"""Repack a file's matrices into panels on the GPU, which `formats/layout.wgsl` describes."""

import logging
import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from refllm.backends.recording import ceil_div, round_up
from refllm.backends.table import HostTable
from refllm.backends.webgpu.device import Device, DeviceBuffer
from refllm.backends.webgpu.shader import FOLDER
from refllm.quant import FORMATS, Format, PackedTensor, dequantize, get_format, grids, quantize

log = logging.getLogger(__name__)

PANEL = 16  # rows, so that even a field of one byte fills a 16-byte load
GROUP = 32  # rows are padded to a multiple of this many weights
COPY_BYTES = 32 << 20  # the most of a tensor that is in this process's memory at once


@dataclass(frozen=True)
class Layout:
    """What the host needs to know about a format."""

    format: Format
    file: str  # that has its routine

    @property
    def block_size(self) -> int:
        return max(self.format.block_size, GROUP)

    @property
    def block_bytes(self) -> int:
        return self.format.nbytes((self.block_size,))

    @property
    def fields(self) -> dict[str, range]:
        """The bytes of each in a block."""
        named = self.format.block.fields or {"qs": (np.dtype(("u1", self.block_bytes)), 0)}
        return {name: range(start, start + kind.itemsize) for name, (kind, start, *_) in named.items()}

    @property
    def table(self) -> np.ndarray:
        if self.file == "nonlinear":
            return grids.FP4_VALUES if "FP4" in self.format.name else grids.IQ4_NL_VALUES
        return grids.grid(self.format.name) if self.file == "codebooks" else np.empty(0, np.int8)

    def panel_bytes(self, n_in: int) -> int:
        return PANEL * ceil_div(n_in, self.block_size) * self.block_bytes

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return self.table.nbytes + math.prod(shape[:-2]) * ceil_div(shape[-2], PANEL) * self.panel_bytes(
            shape[-1]
        )

    def panels(self, rows: PackedTensor) -> np.ndarray:
        n_rows, n_in = rows.shape
        if rows.format is not self.format:
            rows = quantize(dequantize(rows), self.format, name=rows.name)
        padded = np.zeros((round_up(n_rows, PANEL), self.panel_bytes(n_in) // PANEL), np.uint8)
        padded[:n_rows, : self.format.nbytes((n_in,))] = rows.data.reshape(n_rows, -1)
        blocks = padded.reshape(len(padded) // PANEL, PANEL, -1, self.block_bytes)
        interleaved = []
        for field in self.fields.values():
            pieces = blocks[..., field.start : field.stop].view(f"V{math.gcd(len(field), 16)}")
            rows_last = np.ascontiguousarray(pieces.transpose(0, 2, 3, 1))  # [panel, block, piece, row]
            interleaved.append(rows_last.view(np.uint8).reshape(*rows_last.shape[:2], -1))
        return np.concatenate(interleaved, axis=2)

    def glue(self, side: str) -> str:
        """WGSL for `first_side` or `second_side`: find a block's fields, and call the format's routine."""
        second = str(side == "second").lower()
        lines = [
            f"let start = {self.table.nbytes} + block_start(row, i, {self.block_size}, {self.block_bytes});",
            "var b: Block;",
            f"b.table = Field({second}, 0, 16);",
            *(
                f"b.{name} = field_of({second}, start, row, {field.start}, {math.gcd(len(field), 16)});"
                for name, field in self.fields.items()
            ),
            f"return {self.format.name}(b, i % {self.block_size // 16});",
        ]
        return "\n    ".join([f"fn {side}_side(row: u32, i: u32) -> mat4x4f {{", *lines]) + "\n}\n"


@cache
def layout_for(format: Format) -> Layout:
    """A format that was registered from outside has no routine here, and is expanded."""
    for path in sorted(FOLDER.glob("formats/*.wgsl")):
        if FORMATS.get(format.name) is format and f"fn {format.name}(b: Block" in path.read_text("utf-8"):
            return Layout(format, path.stem)
    log.warning("the webgpu backend has no routine for %s, so it keeps those weights as F32", format.name)
    return layout_for(get_format("F32"))


class WebGpuMatrix(HostTable):
    """Rows are looked up on the host, so a table that serves only for that takes no GPU memory."""

    def __init__(self, device: Device, tensor: PackedTensor, rank: int) -> None:
        super().__init__(tensor, rank)
        self.layout = layout_for(tensor.format)
        self._device = device
        self._n_experts = math.prod(self.shape[:-2])

    @property
    def shard_outputs(self) -> list[range]:
        """A matrix that is larger than a buffer is cut into shards, each with some rows of every expert."""
        *_, n_out, n_in = self.shape
        room = self._device.max_bytes - self.layout.table.nbytes
        step = PANEL * max(1, room // (self._n_experts * self.layout.panel_bytes(n_in)))
        return [range(start, min(start + step, n_out)) for start in range(0, n_out, step)]

    @cached_property
    def shards(self) -> list[DeviceBuffer]:
        """They are uploaded when a product first needs them."""
        return [self._upload(outputs) for outputs in self.shard_outputs]

    def _upload(self, outputs: range) -> DeviceBuffer:
        *_, n_out, n_in = self.shape
        layout = self.layout
        nbytes = layout.nbytes((self._n_experts, len(outputs), n_in))
        memory = self._device.allocate(nbytes, self.tensor.name or "a matrix")
        self._device.write(memory, layout.table)
        offset = layout.table.nbytes
        step = PANEL * max(1, COPY_BYTES // layout.panel_bytes(n_in))
        for expert in range(self._n_experts):
            rows = range(expert * n_out + outputs.start, expert * n_out + outputs.stop)
            for start in rows[::step]:
                panels = layout.panels(self.take_rows(slice(start, min(start + step, rows.stop))))
                self._device.write(memory, panels, offset)
                offset += panels.nbytes
                if offset == nbytes or offset // COPY_BYTES > (offset - panels.nbytes) // COPY_BYTES:
                    self._device.wait()  # until then, wgpu holds a copy
                    self.tensor.release(0, self.tensor.format.nbytes(self.shape))
        return DeviceBuffer(nbytes, memory=memory)
