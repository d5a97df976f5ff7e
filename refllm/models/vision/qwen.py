"""Qwen2.5-VL, and Qwen3-VL, whose encoder Qwen3.5 has too: one tile of any shape, with 2-D RoPE.

Qwen2.5-VL attends within windows in most layers. Qwen3-VL adds learned positions, and DeepStack: the outputs
of a few layers get heads of their own, and are added to the text model's first layers.
Counterparts: llama.cpp's `tools/mtmd/models/qwen2vl.cpp` and `qwen3vl.cpp`.
"""

from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from refllm.backends import Ops, Rope
from refllm.backends.ops import Tensor
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.pictures import fit_grid
from refllm.models.settings import Settings
from refllm.models.vision.config import COLUMN, ROW, SECTION, VisionConfig
from refllm.models.vision.encoder import PATCH_KERNEL, Mlp, Tensors, VisionEncoder, required, reshaped
from refllm.models.vision.preprocessor import Layout, Preprocessor
from refllm.models.weights import Weights, layer_norm
from refllm.quant import dequantize, quantize

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_START, IMAGE_PAD, IMAGE_END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
FRAME_KERNELS = PATCH_KERNEL, PATCH_KERNEL + ".1"
MERGE = 2


class QwenPreprocessor(Preprocessor):
    markers = (IMAGE_START, IMAGE_END)
    filler = IMAGE_PAD
    m_rope = True

    def read_settings(self, text: Config) -> None:
        if (n_added := len(self.config.deepstack_layers)) > text.n_layers:
            raise ModelFileError(f"{self.settings.file.path} is for a model of at least {n_added} layers")

    def usual_limits(self) -> tuple[int, int]:
        return self.limits_in_file(8, 4096)

    def layout(self, picture: "Image") -> Layout:
        unit = self.config.token_size
        grid = fit_grid(picture.height, picture.width, unit, self.min_tokens, self.max_tokens)
        return [IMAGE_START, self.scaled(picture, *grid, "bicubic"), IMAGE_END]


class QwenEncoder(VisionEncoder):
    @classmethod
    def read_config(cls, file: ModelFile) -> VisionConfig:
        cfg = VisionConfig.read(file, "spatial_merge_size", MERGE)
        if cfg.merge != MERGE:
            raise UnsupportedError(f"{file.path}: refllm needs spatial_merge_size = {MERGE}")
        pairs = cfg.head_dim // 4  # 2-D RoPE: this many follow the row, and as many the column
        frequencies = 10000.0 ** (-np.arange(pairs) / pairs)
        return replace(
            cfg, rope=Rope(np.tile(frequencies, 2), neox=True, axes=np.repeat([ROW, COLUMN], pairs))
        )

    @classmethod
    def tensors_of(cls, cfg: VisionConfig, file: ModelFile, read: bool) -> Tensors:
        """The file has a patch kernel for each of two video frames. A still image is both, so they add up."""
        tensors = super().tensors_of(cfg, file, read)
        first = tensors[PATCH_KERNEL]
        second = reshaped(required(tensors, FRAME_KERNELS[1], cfg.shapes[PATCH_KERNEL]), *first.shape)
        del tensors[FRAME_KERNELS[1]]
        if read:
            tensors[PATCH_KERNEL] = quantize(dequantize(first) + dequantize(second), "F32", name=PATCH_KERNEL)
        return tensors

    def load(self, weights: Weights) -> None:
        cfg = self.config
        self.post_ln = self.load_norm(weights, "v.post_ln")
        self.merger = Mlp(weights, ("mm.0", "mm.2"), cfg.merged_width, cfg.merged_width, cfg.out_width)

    def patch_order(self, n_rows: int, n_columns: int) -> np.ndarray:
        """The patches of a token are adjacent."""
        positions = super().patch_order(n_rows, n_columns)
        return positions[:, np.argsort(_square_of(positions, MERGE), kind="stable")]

    def final(self, ops: Ops, x: Tensor) -> Tensor:
        return self.norm(ops, x, self.post_ln)

    def head(self, ops: Ops, x: Tensor) -> Tensor:
        return self.merger(ops, x)


class Qwen25Encoder(QwenEncoder):
    rms_norms = True
    gated = True
    learns_positions = False

    @classmethod
    def read_config(cls, file: ModelFile) -> VisionConfig:
        cfg = super().read_config(file)
        settings = Settings(file, SECTION)
        period = settings.count("n_wa_pattern")
        window = settings.count("window_size", 112, at_least=cfg.token_size) // cfg.token_size
        windowed = frozenset(index for index in range(cfg.n_layers) if (index + 1) % period)
        return replace(cfg, window=window, windowed_layers=windowed)

    def patch_order(self, n_rows: int, n_columns: int) -> np.ndarray:
        """The tokens of a window are adjacent too."""
        positions = super().patch_order(n_rows, n_columns)
        return positions[:, np.argsort(self._window_of(positions), kind="stable")]

    def attention_groups(self, index: int, positions: np.ndarray) -> list[range]:
        if index not in self.config.windowed_layers:
            return super().attention_groups(index, positions)
        stops = np.cumsum(np.bincount(self._window_of(positions)))
        return [range(start, stop) for start, stop in pairwise([0, *stops])]

    def _window_of(self, positions: np.ndarray) -> np.ndarray:
        return _square_of(positions, MERGE * self.config.window)


class Qwen3Encoder(QwenEncoder):
    @classmethod
    def read_config(cls, file: ModelFile) -> VisionConfig:
        cfg = super().read_config(file)
        tapped = (index for index in range(cfg.n_layers) if f"v.deepstack.{index}.fc1.weight" in cfg.shapes)
        return replace(cfg, deepstack_layers=tuple(tapped))

    def load(self, weights: Weights) -> None:
        super().load(weights)
        cfg = self.config
        self.position_embd = weights.packed("v.position_embd.weight", (cfg.table_side**2, cfg.width))
        self.deepstack = {}
        for index in cfg.deepstack_layers:
            own = weights.under(f"v.deepstack.{index}.")
            merger = Mlp(own, ("fc1", "fc2"), cfg.merged_width, cfg.merged_width, cfg.out_width)
            self.deepstack[index] = own.layer_norm("norm", cfg.merged_width), merger

    def learned_positions(self, positions: np.ndarray) -> np.ndarray:
        side = self.config.table_side
        rows, columns = positions
        table = _interpolate(dequantize(self.position_embd).reshape(side, side, -1), rows.max() + 1)
        return _interpolate(table.swapaxes(0, 1), columns.max() + 1)[columns, rows]

    def deepstack_head(self, ops: Ops, index: int, x: Tensor) -> Tensor:
        norm, merger = self.deepstack[index]
        return merger(ops, layer_norm(ops, x, norm, self.config.norm_eps))


def _square_of(positions: np.ndarray, side: int) -> np.ndarray:
    """Which square of patches each lies in, numbered row by row."""
    rows, columns = positions // side
    return rows * (columns.max() + 1) + columns


def _interpolate(table: np.ndarray, size: int) -> np.ndarray:
    """Interpolate the first of three axes linearly, with aligned corners."""
    below, share = np.divmod(np.linspace(0, len(table) - 1, size), 1)
    below = below.astype(int)
    share = share.astype(np.float32)[:, None, None]
    return (1 - share) * table[below] + share * table[np.minimum(below + 1, len(table) - 1)]
