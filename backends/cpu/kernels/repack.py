"""Turn a file's rows into panels, which `formats/layout.py` describes: once, or at every use."""

from typing import Any

import numpy as np

from refllm.backends.cpu.calls import bytes_at, ceil_div, kernel
from refllm.backends.cpu.formats.layout import Block, CpuLayout
from refllm.backends.cpu.kernels.matmul import FIRST, MATRIX, STOP
from refllm.backends.cpu.simd import LANES, Array, Vec, simd, store
from refllm.backends.cpu.simd.atomics import call_address
from refllm.backends.cpu.simd.vector import Operand
from refllm.jit import inline


@simd
def copy_block(layout: CpuLayout, row: Array, index: Operand, panel: Array, lane: Operand) -> None:
    """Move one row's block to its place in a panel."""
    for offset, unit in layout.units():
        piece = row.view(unit, index * layout.block.itemsize + offset).scalar(0)
        store(panel.view(unit, index * layout.block_bytes + LANES * offset), lane, piece)


@simd
def convert_block(layout: CpuLayout, panel: Array, index: Vec) -> None:
    """From the file's layout, in place: all of the block is read before any of it is written."""
    if layout.convert:
        old = Block(layout.in_file, panel.view(np.uint8, index * layout.in_file.block_bytes))
        new = Block(layout, panel.view(np.uint8, index * layout.block_bytes))
        fields = layout.convert(old)
        fields |= {name: old.raw(name)[:] for name in layout.fields if name not in fields}
        for name, words in fields.items():
            store(new.memory(name), 0, words)


@inline
def fill_panel(layout: Any, address: int, n_out: int, panel_number: int, panel: np.ndarray) -> None:
    """Repack LANES rows of the matrix at `address`. A partial last panel repeats the matrix's last row."""
    row_bytes = len(panel) // LANES
    for lane in range(LANES):
        row = bytes_at(address + row_bytes * min(panel_number * LANES + lane, n_out - 1), row_bytes)
        for index in range(len(panel) // layout.block_bytes):
            copy_block(layout, row, index, panel, lane)


@kernel(writes=["scratch"])
def interleave(
    item: int,
    thread: int,
    layout: Any,
    sources: np.ndarray,
    n_out: int,
    gemms: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """For weights that stay in the mapped file: repack a panel at every use. `sources` are addresses."""
    gemm, panel_number = divmod(item, ceil_div(n_out, LANES))
    if gemms[gemm, FIRST] < gemms[gemm, STOP]:
        fill_panel(layout, sources[gemms[gemm, MATRIX]], n_out, panel_number, scratch[0, thread])


@kernel(writes=["panels", "done"])
def repack(
    item: int,
    thread: int,
    layout: Any,
    sources: np.ndarray,
    n_out: int,
    gemms: np.ndarray,
    panels: np.ndarray,
    done: np.ndarray,
    madvise: int,
    advice: int,
    releases: np.ndarray,
) -> None:
    """Repack one slice of a GEMM's matrix, unless it is `done` [matrices, slices], and drop its file pages.

    `releases` [matrices, slices, 2] has the address and length for `madvise`, which is 0 if there is none.
    """
    gemm, part = divmod(item, done.shape[1])
    matrix = gemms[gemm, MATRIX]
    if gemms[gemm, FIRST] == gemms[gemm, STOP] or done[matrix, part]:
        return
    n_panels = panels.shape[1]
    n_blocks = panels.shape[2] // layout.block_bytes
    for number in range(n_panels * part // done.shape[1], n_panels * (part + 1) // done.shape[1]):
        panel = panels[matrix, number]
        fill_panel(
            layout.in_file, sources[matrix], n_out, number, panel[: n_blocks * layout.in_file.block_bytes]
        )
        for index in range(n_blocks - 1, -1, -1):  # from the end, since blocks may grow
            convert_block(layout, panel, index)
    done[matrix, part] = 1
    if madvise:
        call_address(madvise, releases[matrix, part, 0], releases[matrix, part, 1], advice)
