"""`Table`, which prints in a terminal and in a notebook, and the tables that show a format and a tensor."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from refllm.quant.format import Format, PackedTensor

_ROWS_SHOWN = 4
_VALUES_SHOWN = 8
_NUMBER = re.compile(r"([-+]?\d[\d.,]*(e[-+]\d+)?%?|nan|-?inf)?")


@dataclass(frozen=True, repr=False)
class Table:
    """Cells may come from an untrusted file, so markup and control characters are escaped."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def __repr__(self) -> str:
        columns = []
        for cells, side in zip(zip(*self._cells(), strict=True), self._alignments(), strict=True):
            width = max(map(len, cells))
            columns.append([cell.rjust(width) if side == "right" else cell.ljust(width) for cell in cells])
        lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
        return "\n".join([printable(self.caption), *lines] if self.caption else lines)

    def _repr_html_(self) -> str:
        sides = self._alignments()
        lines = [f"<caption>{escape(printable(self.caption))}</caption>"]
        for index, row in enumerate(self._cells()):
            tag = "td" if index else "th"
            cells = (
                f'<{tag} style="text-align:{side}">{escape(cell)}</{tag}>'
                for cell, side in zip(row, sides, strict=True)
            )
            lines.append(f"<tr>{''.join(cells)}</tr>")
        return '<table class="tex2jax_ignore" style="font-family:monospace">' + "\n".join(lines) + "</table>"

    def _cells(self) -> list[list[str]]:
        return [[printable(str(cell)) for cell in row] for row in (self.header, *self.rows)]

    def _alignments(self) -> list[str]:
        return [
            "right" if all(_NUMBER.fullmatch(str(row[column])) for row in self.rows) else "left"
            for column in range(len(self.header))
        ]


def printable(text: str) -> str:
    """The text with its control characters written as escapes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def layout_table(format: "Format") -> Table:
    """Where each field lies in a block."""
    fields = format.block.fields or {"value": (format.block, 0)}
    rows = [
        (name, kind.base.name, kind.itemsize // kind.base.itemsize, offset, kind.itemsize)
        for name, (kind, offset, *_) in fields.items()
    ]
    caption = (
        f"{format.name}: {format.block_size} weights in {format.block.itemsize} bytes, "
        f"{format.bits_per_weight:g} bits each"
    )
    return Table(caption, ("field", "type", "count", "offset", "bytes"), rows)


def block_table(tensor: "PackedTensor") -> Table:
    """The start of the first rows: a block's fields beside the weights that they stand for."""
    format = tensor.format
    blocks = tensor.blocks[:_ROWS_SHOWN]
    fields = (format.block.names or ()) if format.block_size > 1 else ()
    rows = []
    for index, row in enumerate(blocks if blocks.size else []):
        with np.errstate(all="ignore"):
            weights = format.decode(row[: _VALUES_SHOWN + 1]).ravel()
        rows.append((index, *(_preview(row[name][0]) for name in fields), _preview(weights)))
    caption = (
        f"{tensor.name} {list(tensor.shape)} in {format.name}: {len(tensor.data):,} bytes, "
        f"{format.bits_per_weight:g} bits per weight. The start of {len(rows)} of {len(tensor.blocks):,} rows"
    )
    return Table(caption.lstrip(), ("row", *fields, "weights"), rows)


def _preview(field: np.ndarray) -> str:
    """The first few values. Unsigned fields hold packed bits, which hexadecimal shows best."""
    values = np.ravel(field)
    style = {"u": f"0{2 * values.itemsize}x", "i": "d"}.get(values.dtype.kind, ".4g")
    shown = [format(value, style) for value in values[:_VALUES_SHOWN].tolist()]
    return " ".join(shown) + (" ..." if len(values) > _VALUES_SHOWN else "")
