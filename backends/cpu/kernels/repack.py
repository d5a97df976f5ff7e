"""Turn a file's rows into panels, which `formats/layout.py` describes: once, or at every use."""

from typing import Any

import numpy as np

from refllm.backends.cpu.calls import bytes_at, ceil_div, kernel
from refllm.backends.cpu.formats.layout import Block, CpuLayout, block_data
from refllm.backends.cpu.kernels.matmul import FIRST, MATRIX, STOP
from refllm.backends.cpu.simd import LANES, Array, Vec, simd, store
from refllm.backends.cpu.simd.atomics import call_address
from refllm.backends.cpu.simd.vector import Operand
from refllm.jit import inline


@simd
def copy_block(
    layout: CpuLayout, row: Array, index: Operand, matrix: Array, number: Vec, lane: Operand
) -> None:
    """Move block `index` of one row to its lane of the matrix's block `number`, in the file's layout."""
    data = block_data(layout, matrix, number)
    for offset, unit in layout.in_file.units():
        piece = row.view(unit, index * layout.in_file.block.itemsize + offset).scalar(0)
        store(data.view(unit, LANES * offset), lane, piece)


@simd
def convert_block(layout: CpuLayout, matrix: Array, number: Vec) -> None:
    """From the file's layout, in place: all of the block is read before any of it is written."""
    if layout.convert:
        data = block_data(layout, matrix, number)
        old = Block(layout.in_file, data)
        new = Block(layout, data)
        fields = layout.convert(old)
        fields |= {name: old.raw(name)[:] for name in layout.fields if name not in fields}
        for name, words in fields.items():
            store(new.memory(name), 0, words)


@inline
def fill_panel(
    layout: Any,
    address: int,
    n_out: int,
    panel_number: int,
    matrix: np.ndarray,
    first_block: int,
    n_blocks: int,
) -> None:
    """Repack LANES rows of the matrix at `address`. A partial last panel repeats the matrix's last row."""
    row_bytes = n_blocks * layout.in_file.block_bytes // LANES
    for lane in range(LANES):
        row = bytes_at(address + row_bytes * min(panel_number * LANES + lane, n_out - 1), row_bytes)
        for index in range(n_blocks):
            copy_block(layout, row, index, matrix, first_block + index, lane)
    for index in range(n_blocks):
        convert_block(layout, matrix, first_block + index)


@kernel(writes=["scratch"])
def interleave(
    item: int,
    thread: int,
    layout: Any,
    sources: np.ndarray,
    n_out: int,
    n_blocks: int,
    gemms: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """For weights that stay in the mapped file: repack a panel at every use. `sources` are addresses."""
    gemm, panel_number = divmod(item, ceil_div(n_out, LANES))
    if gemms[gemm, FIRST] < gemms[gemm, STOP]:
        fill_panel(layout, sources[gemms[gemm, MATRIX]], n_out, panel_number, scratch[thread], 0, n_blocks)


@kernel(writes=["panels", "done"])
def repack(
    item: int,
    thread: int,
    layout: Any,
    sources: np.ndarray,
    n_out: int,
    n_blocks: int,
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
    n_panels = ceil_div(n_out, LANES)
    for number in range(n_panels * part // done.shape[1], n_panels * (part + 1) // done.shape[1]):
        fill_panel(layout, sources[matrix], n_out, number, panels[matrix], number * n_blocks, n_blocks)
    done[matrix, part] = 1
    if madvise:
        call_address(madvise, releases[matrix, part, 0], releases[matrix, part, 1], advice)
