"""Pixtral's encoder, which Mistral Small 3 and Ministral 3 have too: llama's blocks with 2-D RoPE.

The text model learns an image's shape from an `[IMG_BREAK]` after each row of tokens.
Counterpart: llama.cpp's `tools/mtmd/models/pixtral.cpp`.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from refllm.backends import Ops, Rope
from refllm.backends.ops import Tensor
from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.pictures import fit_grid
from refllm.models.vision.config import COLUMN, ROW, VisionConfig
from refllm.models.vision.encoder import Mlp, VisionEncoder
from refllm.models.vision.preprocessor import Layout, Preprocessor
from refllm.models.weights import Weights, linear
from refllm.quant import dequantize

if TYPE_CHECKING:
    from PIL.Image import Image

ROW_BREAK = "v.token_embd.img_break"


class PixtralPreprocessor(Preprocessor):
    """An image is shrunk to a longest side, and rounded up to whole tokens. The limits leave out breaks."""

    markers = ("[IMG_END]",)
    filler = "[IMG]"

    def read_settings(self, text: Config) -> None:
        self.longest_side = self.settings.count("preproc_image_size", self.config.image_size)

    def usual_limits(self) -> tuple[int, int]:
        return 1, math.ceil(self.longest_side / self.config.token_size) ** 2

    def n_tokens(self, rows: int, columns: int) -> int:
        return rows * (columns + 1) - 1

    def layout(self, picture: "Image") -> Layout:
        unit = self.config.token_size
        excess = max(1, max(picture.size) / self.longest_side)
        columns, rows = (max(1, math.ceil(int(side / excess) / unit)) for side in picture.size)
        if not self.min_tokens <= rows * columns <= self.max_tokens:
            rows, columns = fit_grid(rows * unit, columns * unit, unit, self.min_tokens, self.max_tokens)
        return [self.scaled(picture, rows, columns, "bicubic"), *self.markers]


class PixtralEncoder(VisionEncoder):
    rms_norms = True
    gated = True
    learns_positions = False

    @classmethod
    def read_config(cls, file: ModelFile) -> VisionConfig:
        """Of RoPE's usual frequencies, the even ones follow the row and the odd ones the column."""
        cfg = VisionConfig.read(file, "spatial_merge_size", 1)
        pairs = cfg.head_dim // 2
        frequencies = 10000.0 ** (-np.arange(pairs) / pairs)
        by_axis = np.concatenate([frequencies[0::2], frequencies[1::2]])
        return replace(cfg, rope=Rope(by_axis, axes=np.repeat([ROW, COLUMN], pairs // 2)))

    def load(self, weights: Weights) -> None:
        cfg = self.config
        self.input_norm = self.load_optional_norm(weights, "mm.input_norm")
        self.patch_merger = None  # the first Pixtral has a token for each patch
        if cfg.merge > 1 or weights.has("mm.patch_merger"):
            self.patch_merger = weights.linear("mm.patch_merger", cfg.width, cfg.merged_width)
        self.mlp = Mlp(weights, ("mm.1", "mm.2"), cfg.width, cfg.out_width, cfg.out_width)
        self.row_break = weights.packed(ROW_BREAK, (cfg.out_width,))

    def final(self, ops: Ops, x: Tensor) -> Tensor:
        return x if self.input_norm is None else self.norm(ops, x, self.input_norm)

    def merge(self, patches: np.ndarray) -> np.ndarray:
        return super().merge(patches.swapaxes(1, 2))  # channel by channel, as `torch.nn.Unfold` has them

    def head(self, ops: Ops, x: Tensor) -> Tensor:
        return self.mlp(ops, x if self.patch_merger is None else linear(ops, x, self.patch_merger))

    def finish(self, tokens: np.ndarray) -> np.ndarray:
        breaks = np.tile(dequantize(self.row_break), (len(tokens), 1, 1))
        return super().finish(np.concatenate([tokens, breaks], axis=1))[:-1]
