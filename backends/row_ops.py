"""Move `select` up a tape, so that the last layer skips unwanted rows. Counterpart: `inp_out_ids`.

A prompt needs logits for its last token alone, and a model says so with `select`, just before its head. But
every op since the last attention treats each row alone, so the rows can be chosen there instead. That saves
most of a layer: 6% of a prompt's work in a model of 16 layers. To allow it, such ops wait to be launched
until an op of another kind comes.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from refllm.backends.recording import Buffer, Size, TapeTensor


@dataclass(frozen=True, eq=False)
class RowOp:
    """A kernel's call, in which each row of `out` depends only on the same row of the inputs."""

    kernel: Callable[..., None]
    out: TapeTensor
    arguments: tuple[Any, ...]

    def is_input(self, argument: Any) -> bool:
        """As opposed to a weight or a setting."""
        return isinstance(argument, TapeTensor) and argument.shape[0] is self.out.shape[0]

    def launch(self) -> None:
        self.kernel(self.out, *self.arguments)


def needed_for(results: Iterable[TapeTensor], ops: list[RowOp]) -> list[RowOp]:
    """The ops that these results depend on, in their order."""
    buffers = {x.buffer for x in results}
    for op in reversed(ops):
        if op.out.buffer in buffers:
            buffers.update(x.buffer for x in op.arguments if isinstance(x, TapeTensor))
    return [op for op in ops if op.out.buffer in buffers]


def select_first(
    x: TapeTensor,
    ops: list[RowOp],
    select: Callable[[TapeTensor], TapeTensor],
    new: Callable[..., TapeTensor],
    n_rows: Size,
) -> tuple[TapeTensor, list[RowOp]]:
    """`select(x)`, where `ops` would make x: select from their inputs, and return ops for those rows."""
    selected: dict[Buffer, TapeTensor] = {}

    def rows_of(x: TapeTensor) -> TapeTensor:
        if x.buffer not in selected:
            selected[x.buffer] = select(x)
        return replace(selected[x.buffer], shape=(n_rows, *x.shape[1:]))

    moved = []
    for op in needed_for([x], ops):
        arguments = tuple(rows_of(each) if op.is_input(each) else each for each in op.arguments)
        selected[op.out.buffer] = out = new(n_rows, *op.out.shape[1:])
        moved.append(RowOp(op.kernel, out, arguments))
    return rows_of(x), moved
