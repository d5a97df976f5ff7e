"""Layouts that a panel is converted to at load, because they are much faster to unpack than the file's.

The weights stay exactly the same, and so do the bits of every product. Some such layouts are wider, and
`CpuBackend` takes those only if there is memory to spare.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from refllm.backends.cpu.formats.layout import Block, CpuLayout, WordField, add_layout, layout_for
from refllm.backends.cpu.simd import Vec
from refllm.quant import Format, get_format
from refllm.quant.bits import layout

Convert = Callable[[Block], dict[str, Vec]]
Unpack = Callable[[Any], Iterator[Any]]

CONVERTED: dict[Format, CpuLayout] = {}


def converts(
    name: str, unpack: Unpack, fields: dict[str, Any], **properties: Any
) -> Callable[[Convert], Any]:
    """Register a routine that makes the new `fields` of a block from the file's. The others are copied.

    A format that has no routine of its own runs packed by converting each block as it goes, and `properties`
    then describe both layouts.
    """

    def register(convert: Convert) -> Any:
        format = get_format(name)
        if not layout_for(format, format.block_size):
            packed = properties | {"slow_to_unpack": True}
            add_layout(format, lambda block: unpack(_Converting(block, convert)), **packed)
        source = layout_for(format, format.block_size)
        assert source
        own = {"name": f"{name}_converted", "block": layout(**fields), "slow_to_unpack": False, **properties}
        CONVERTED[format] = replace(source, unpack=unpack, source=source, convert=convert, **own)
        return convert

    return register


class _Converting:
    """Looks like the converted block."""

    def __init__(self, block: Block, convert: Convert) -> None:
        self._block = block
        self._new = convert(block)

    def __getattr__(self, name: str) -> Any:
        if name in self._new:
            return WordField(self._new[name].__getitem__, len(self._new[name]))
        return getattr(self._block, name)
