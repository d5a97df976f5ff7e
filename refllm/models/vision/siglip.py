"""SigLIP encoders whose large images are cut into tiles: Idefics3, which is SmolVLM's, and LFM2-VL.

SigLIP is the plain ViT, with a learned embedding for each position. Each tile is encoded alone, and an
overview of the whole image follows them. Counterpart: llama.cpp's `tools/mtmd/models/siglip.cpp`.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from refllm.backends import Ops
from refllm.backends.ops import Tensor
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.pictures import fit_grid
from refllm.models.vision.config import VisionConfig
from refllm.models.vision.encoder import Mlp, Tensors, VisionEncoder
from refllm.models.vision.preprocessor import Layout, Preprocessor, resized, tiles_of
from refllm.models.weights import Weights, layer_norm, linear
from refllm.quant import dequantize

if TYPE_CHECKING:
    from PIL.Image import Image

SCALE_FACTOR = "projector.scale_factor"
POSITION_TABLE = "v.position_embd.weight"


class SiglipEncoder(VisionEncoder):
    def load(self, weights: Weights) -> None:
        cfg = self.config
        self.position_embd = weights.packed(POSITION_TABLE, (cfg.table_side**2, cfg.width))
        self.post_ln = self.load_norm(weights, "v.post_ln")

    def learned_positions(self, positions: np.ndarray) -> np.ndarray:
        return dequantize(self.position_embd)  # a tile is as large as the table, and in its order

    def final(self, ops: Ops, x: Tensor) -> Tensor:
        return self.norm(ops, x, self.post_ln)


def tokens_in_square(cfg: VisionConfig, size: int) -> int:
    if size % cfg.token_size:
        raise ModelFileError(f"a tile of {size} pixels does not divide into tokens of {cfg.token_size}")
    return (size // cfg.token_size) ** 2


class Idefics3Encoder(SiglipEncoder):
    @classmethod
    def read_config(cls, file: ModelFile) -> VisionConfig:
        return VisionConfig.read(file, SCALE_FACTOR, 2)

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self.fc = weights.linear("mm.model.fc", self.config.out_width, self.config.merged_width)

    def head(self, ops: Ops, x: Tensor) -> Tensor:
        return linear(ops, x, self.fc)


class Idefics3Preprocessor(Preprocessor):
    """Every image, however small, is scaled to one length. A limit on tokens shortens that by whole tiles."""

    markers = ("<fake_token_around_image>",)
    filler = "<image>"
    follows_role_closely = True

    def read_settings(self, text: Config) -> None:
        size = self.config.image_size
        self.longest_side = self.settings.count("preproc_image_size", 4 * size, at_most=16 * size)
        # SmolVLM-Instruct's 384 pixels hold 27 patches and a rest, which its convolution drops.
        self.tile_tokens = tokens_in_square(self.config, size - size % self.config.patch_size)

    def usual_limits(self) -> tuple[int, int]:
        across = math.ceil(self.longest_side / self.config.image_size)
        return self.tile_tokens, self._n_tokens(across, across)

    def check_limits(self) -> None:
        self.need_room_for(self.tile_tokens)

    @property
    def largest_tile(self) -> int:
        return self.tile_tokens

    def layout(self, picture: "Image") -> Layout:
        size = self.config.image_size
        (marker,) = self.markers
        for longest in range(self.longest_side, size, -size):
            height, width = _with_longest_side(picture, longest)
            rows, columns = math.ceil(height / size), math.ceil(width / size)
            if self._n_tokens(rows, columns) <= self.max_tokens:
                break
        else:
            height, width = _with_longest_side(picture, self.longest_side)
            rows = columns = 1
        picture = resized(resized(picture, height, width, "lanczos"), rows * size, columns * size, "lanczos")
        layout: Layout = []
        for row, tiles in enumerate(tiles_of(picture, size) if rows * columns > 1 else (), 1):
            for column, tile in enumerate(tiles, 1):
                layout += [f"{marker}<row_{row}_col_{column}>", self._whole_patches(tile)]
            layout.append("\n" if row < rows else "\n\n")
        overview = np.asarray(resized(picture, size, size, "lanczos"))
        return [*layout, f"{marker}<global-img>", self._whole_patches(overview), marker]

    def _n_tokens(self, rows: int, columns: int) -> int:
        return self.tile_tokens * (1 if rows * columns == 1 else rows * columns + 1)

    def _whole_patches(self, tile: np.ndarray) -> np.ndarray:
        side = self.config.table_side * self.config.patch_size
        return tile[:side, :side]


def _with_longest_side(picture: "Image", longest: int) -> tuple[int, int]:
    """A height and width in the picture's proportions. The shorter side is even."""
    ratio = picture.width / picture.height
    shorter = int(longest / ratio if ratio >= 1 else longest * ratio)
    shorter = max(1, shorter + shorter % 2)
    return (shorter, longest) if ratio >= 1 else (longest, shorter)


class Lfm2Encoder(SiglipEncoder):
    """SigLIP 2's NaFlex: a tile has any shape, and the table of positions is resized to suit it."""

    HEAD_NORM_EPS = 1e-5

    @classmethod
    def read_config(cls, file: ModelFile) -> VisionConfig:
        cfg = VisionConfig.read(file, SCALE_FACTOR, 2)
        return replace(cfg, image_size=math.isqrt(cfg.rows_of(POSITION_TABLE)) * cfg.patch_size)

    @classmethod
    def tensors_of(cls, cfg: VisionConfig, file: ModelFile, read: bool) -> Tensors:
        """Some models stop before the last layer, which is in the file all the same."""
        unused = f"v.blk.{cfg.n_layers}."
        tensors = super().tensors_of(cfg, file, read)
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(unused)}

    def load(self, weights: Weights) -> None:
        super().load(weights)
        cfg = self.config
        has_norm = weights.has("mm.input_norm")
        self.input_norm = weights.layer_norm("mm.input_norm", cfg.merged_width) if has_norm else None
        self.mlp = Mlp(weights, ("mm.1", "mm.2"), cfg.merged_width, cfg.rows_of("mm.1.weight"), cfg.out_width)

    def learned_positions(self, positions: np.ndarray) -> np.ndarray:
        side = self.config.table_side
        down, across = (_resampling(side, size) for size in positions.max(axis=1) + 1)
        table = (down @ dequantize(self.position_embd).reshape(side, -1)).reshape(len(down), side, -1)
        return (across @ table).reshape(-1, self.config.width)

    def head(self, ops: Ops, x: Tensor) -> Tensor:
        if self.input_norm is not None:
            x = layer_norm(ops, x, self.input_norm, self.HEAD_NORM_EPS)
        return self.mlp(ops, x)


def _resampling(n_in: int, n_out: int) -> np.ndarray:
    """Linear interpolation with antialiasing: when shrinking, the triangle filter widens. -> [out, in]"""
    step = n_in / n_out
    distances = np.abs((np.arange(n_out)[:, None] + 0.5) * step - (np.arange(n_in) + 0.5))
    weights = np.maximum(0, 1 - distances / max(step, 1))
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


class Lfm2Preprocessor(Preprocessor):
    """The limits are for one tile of free shape: a small image as it is, or a large one's thumbnail."""

    markers = ("<|image_start|>", "<|image_end|>")
    filler = "<image>"

    def read_settings(self, text: Config) -> None:
        settings = self.settings
        self.tile_size = settings.count("preproc_tile_size", 512, at_most=4096)
        self.tile_tokens = tokens_in_square(self.config, self.tile_size)
        self.tolerance = settings.number("preproc_max_pixels_tolerance", 2.0)
        most = settings.count("preproc_max_tiles", 10, at_most=64)
        fewest = settings.count("preproc_min_tiles", min(2, most), at_most=most)
        self.grids = [(n // c, c) for n in range(fewest, most + 1) for c in range(1, n + 1) if n % c == 0]
        self.method = settings.get("image_resize_algo", str, "bilinear")
        if self.method not in ("bilinear", "bicubic", "lanczos"):
            raise UnsupportedError(f"{settings.file.path}: refllm cannot resize by {self.method!r}")

    def usual_limits(self) -> tuple[int, int]:
        return self.limits_in_file(64, 256)

    @property
    def largest_tile(self) -> int:
        return max(self.max_tokens, self.tile_tokens)

    def layout(self, picture: "Image") -> Layout:
        start, end = self.markers
        unit = self.config.token_size
        grid = fit_grid(picture.height, picture.width, unit, self.min_tokens, self.max_tokens)
        thumbnail = self.scaled(picture, *grid, self.method)
        n_tokens = math.prod(max(round(side / unit), 1 / self.config.merge) for side in picture.size)
        rows, columns = self._grid(picture) if n_tokens > self.tolerance * self.max_tokens else (1, 1)
        if rows * columns == 1:
            return [start, thumbnail, end]
        layout: Layout = [start]
        picture = resized(picture, rows * self.tile_size, columns * self.tile_size, self.method)
        for row, tiles in enumerate(tiles_of(picture, self.tile_size), 1):
            for column, tile in enumerate(tiles, 1):
                layout += [f"<|img_row_{row}_col_{column}|>", tile]
        return [*layout, "<|img_thumbnail|>", thumbnail, end]

    def _grid(self, picture: "Image") -> tuple[int, int]:
        """The one nearest to the picture's proportions. Of equals, the largest that it half fills."""
        errors = {(r, c): abs(picture.width / picture.height - c / r) for r, c in self.grids}
        nearest = [grid for grid in self.grids if errors[grid] == min(errors.values())]
        n_tiles = picture.width * picture.height / self.tile_size**2
        return max((grid for grid in nearest if n_tiles > math.prod(grid) / 2), default=nearest[0])
