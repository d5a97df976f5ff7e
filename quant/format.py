"""What a weight format is, and a tensor stored in one. Counterpart: ggml's `type_traits`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field

import numpy as np

from refllm.errors import InvalidInputError
from refllm.quant.display import block_table, layout_table
from refllm.quant.search import GroupScales


@dataclass(frozen=True, eq=False)
class Codes:
    """Says that a format rounds each weight by itself: weight = scale * levels[code] + offset."""

    levels: Sequence[int]  # what each code stands for: at most 256 integers from -128 to 127
    _: KW_ONLY
    # blocks [N] -> codes [N, block_size], scales [N, groups], and perhaps offsets of that shape too.
    # With it, the `cpu` backend runs a format that has no kernel of its own packed.
    split: Callable[[np.ndarray], tuple[np.ndarray, ...]] | None = None
    # Stores other codes, uint8 [N, block_size], in blocks [N]. With it, the format gets error feedback.
    store: Callable[[np.ndarray, np.ndarray], None] | None = None
    groups: GroupScales | None = None  # a K-quant's. With it, error feedback chooses each group's scale too.

    def __post_init__(self) -> None:
        if not 2 <= len(self.levels) <= 256 or not set(self.levels) <= set(range(-128, 128)):
            raise InvalidInputError(f"levels must be 2 to 256 integers from -128 to 127, not {self.levels}")


@dataclass(frozen=True, eq=False)
class Format:
    """A way to store `block_size` consecutive weights of a row as one `block` of named fields."""

    name: str
    type_id: int
    block_size: int
    block: np.dtype
    decode: Callable[[np.ndarray], np.ndarray]  # blocks [N] -> float32 [N, block_size]
    encode: Callable[[np.ndarray], np.ndarray] | None = None  # float32 [N, block_size] -> blocks [N]
    _: KW_ONLY
    # Like `encode`, given also how much each weight matters: float32 [N, block_size], never negative.
    encode_weighted: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    # Upper bound on a block's RMS error after `encode`, as a fraction of its largest magnitude.
    error_bound: float = 1.0
    # Magnitudes below this fall under the smallest normal scale, and may be lost.
    underflow: float = 2.0**-14
    # Magnitudes above this are refused. Needed only if the format has no infinity that would give them away.
    overflow: float = math.inf
    # Whether `encode` searches for scales. If not, encoding what was decoded gives the same weights.
    searches: bool = False
    aliases: tuple[str, ...] = ()
    # Stores scales [N] in blocks [N], for formats whose scale is not a float field. See `random_tensor`.
    set_scale: Callable[[np.ndarray, np.ndarray], None] | None = None
    codes: Codes | None = None

    def __repr__(self) -> str:
        return f"<Format {self.name}: {self.block_size} weights in {self.block.itemsize} bytes>"

    def _repr_html_(self) -> str:
        return layout_table(self)._repr_html_()

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block.itemsize / self.block_size

    def nbytes(self, shape: tuple[int, ...]) -> int:
        """The size of a tensor of this shape."""
        return math.prod(shape) // self.block_size * self.block.itemsize


@dataclass(frozen=True, eq=False)
class PackedTensor:
    """A tensor's bytes as a file stores them. The shape is in NumPy order, so a matrix is [out, in]."""

    format: Format
    shape: tuple[int, ...]
    data: np.ndarray = field(repr=False)  # uint8 [nbytes], contiguous; often a view of a mapped file
    name: str = ""
    # Drops bytes [start, stop) of a mapped file from this process's memory. They stay readable.
    release: Callable[[int, int], None] = field(default=lambda start, stop: None, repr=False)

    def __post_init__(self) -> None:
        label = self.name or "the tensor"
        block_size = self.format.block_size
        if not self.shape or min(self.shape) < 0 or self.shape[-1] % block_size:
            raise InvalidInputError(
                f"{label} has shape {self.shape}; {self.format.name} needs rows that are a multiple of "
                f"{block_size} long"
            )
        data = self.data
        nbytes = self.format.nbytes(self.shape)
        if data.dtype != np.uint8 or data.shape != (nbytes,) or not data.flags.c_contiguous:
            raise InvalidInputError(
                f"{label} needs {nbytes} contiguous uint8 values for shape {self.shape} in "
                f"{self.format.name}, not {data.dtype} {data.shape}"
            )

    def _repr_html_(self) -> str:
        return block_table(self)._repr_html_()

    @property
    def blocks(self) -> np.ndarray:
        """The same bytes as records with named fields: [rows, blocks per row]."""
        rows = math.prod(self.shape[:-1])
        per_row = self.shape[-1] // self.format.block_size
        return self.data.view(self.format.block).reshape(rows, per_row)

    def take_rows(self, rows: slice | np.ndarray) -> "PackedTensor":
        """Some rows, still packed, counting through all leading axes."""
        data = self.data.reshape(-1, self.format.nbytes(self.shape[-1:]))[rows]
        return PackedTensor(self.format, (len(data), self.shape[-1]), data.reshape(-1), self.name)
