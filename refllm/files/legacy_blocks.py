"""Quantized blocks from before GGJT v3, rewritten in today's layouts so that today's kernels run them.

Two things changed in May 2023. GGJT v2 reordered the 4-bit codes: until then neighbours shared a byte.
GGJT v3 shrank the scales of Q4_0, Q4_1 and Q8_0 from F32 to F16. Every code survives the upgrade;
rounding a scale moves its weights by at most 0.05%, about a hundredth of what Q4_0 itself does.
"""

from dataclasses import dataclass

import numpy as np

from refllm.errors import ModelFileError
from refllm.quant import Format, PackedTensor
from refllm.quant.bits import pack, unpack

_HAD_F32_SCALES = ("Q4_0", "Q4_1", "Q8_0")
_HAD_PAIRED_CODES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1")
_SCALES = ("d", "m")


@dataclass(frozen=True)
class OldLayout:
    """How files of one GGJT version stored a format. GGML and GGMF files count as version 1."""

    format: Format
    version: int

    @property
    def block(self) -> np.dtype:
        today = self.format.block
        if self.version > 2 or self.format.name not in _HAD_F32_SCALES:
            return today
        return np.dtype([(name, "<f4" if name in _SCALES else today[name]) for name in today.names or ()])

    @property
    def paired_codes(self) -> bool:
        return self.version < 2 and self.format.name in _HAD_PAIRED_CODES

    @property
    def is_current(self) -> bool:
        return self.block == self.format.block and not self.paired_codes

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return self.format.nbytes(shape) // self.format.block.itemsize * self.block.itemsize

    def upgrade(self, name: str, shape: tuple[int, ...], data: np.ndarray) -> PackedTensor:
        """A copy in memory, in today's layout."""
        if self.is_current:
            return PackedTensor(self.format, shape, data.copy(), name)
        with np.errstate(all="ignore"):
            blocks = data.view(self.block).astype(self.format.block)  # cast field by field
        if not np.isfinite(blocks["d"]).all():
            raise ModelFileError(f"{name} has a scale that is NaN or too large, so the file is damaged")
        if self.paired_codes:
            blocks["qs"] = pack(unpack(blocks["qs"], 4), 4, run=16)
        return PackedTensor(self.format, shape, blocks.view(np.uint8), name)
