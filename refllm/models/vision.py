"""The Qwen3-VL vision encoder, which turns pixels into input embeddings for a text model.

It is a vision transformer (ViT): square patches are its tokens, and attention is bidirectional. At the end a
merger turns every 2 x 2 patches into one embedding. P counts the patches.
Counterpart: llama.cpp's `tools/mtmd/models/qwen3vl.cpp`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from refllm.backends import Batch, LayerCache, Ops, Rope
from refllm.backends.ops import Tensor
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import ModelFile
from refllm.models.settings import Settings
from refllm.models.weights import Weights, layer_norm, linear
from refllm.quant import PackedTensor, dequantize, quantize

MERGE = 2  # patches along each side of a token
PROJECTOR_TYPE = "qwen3vl_merger"
FRAME_KERNELS = "v.patch_embd.weight", "v.patch_embd.weight.1"


@dataclass(frozen=True)
class VisionConfig:
    n_layers: int
    width: int
    ffn_width: int
    n_heads: int
    out_width: int  # the text model's
    patch_size: int
    table_side: int  # learned positions along each side of their square
    norm_eps: float
    mean: np.ndarray  # [3], of pixels from 0 to 1
    deviation: np.ndarray  # [3]
    rope: Rope

    @classmethod
    def read(cls, file: ModelFile) -> Self:
        if file.get("general.architecture", str) != "clip":
            raise ModelFileError(f"{file.path} is not an image projector; their names usually hold 'mmproj'")
        kind = file.get("clip.projector_type", str, "") or file.get("clip.vision.projector_type", str, "")
        if kind != PROJECTOR_TYPE:
            raise UnsupportedError(
                f"{file.path} is a projector of type {kind!r}; refllm has {PROJECTOR_TYPE}"
            )
        settings = Settings(file, "clip.vision")
        if settings.count("spatial_merge_size", MERGE) != MERGE or not file.get("clip.use_gelu", bool, False):
            raise UnsupportedError(f"{file.path}: refllm needs spatial_merge_size = {MERGE} and use_gelu")
        width = settings.count("embedding_length", at_most=2**16)
        n_heads = settings.count("attention.head_count")
        if width % (4 * n_heads):
            raise ModelFileError(f"{file.path}: a width of {width} does not suit {n_heads} heads")
        mean = settings.get("image_mean", np.ndarray).astype(np.float32)
        deviation = settings.get("image_std", np.ndarray).astype(np.float32)
        if not (mean.shape == deviation.shape == (3,) and np.isfinite(mean).all() and deviation.min() > 0):
            raise ModelFileError(f"{file.path}: image_mean and image_std must hold a number for each colour")
        pairs = width // n_heads // 4  # 2-D RoPE: this many follow the row, and as many the column
        frequencies = 10000.0 ** (-np.arange(pairs) / pairs)
        patch_size = settings.count("patch_size", at_most=256)
        return cls(
            n_layers=settings.count("block_count"),
            width=width,
            ffn_width=settings.count("feed_forward_length"),
            n_heads=n_heads,
            out_width=settings.count("projection_dim"),
            patch_size=patch_size,
            table_side=settings.count("image_size", at_least=patch_size) // patch_size,
            norm_eps=settings.number("attention.layer_norm_epsilon"),
            mean=mean,
            deviation=deviation,
            rope=Rope(np.tile(frequencies, 2), neox=True, axes=np.repeat([0, 1], pairs)),
        )

    @property
    def head_dim(self) -> int:
        return self.width // self.n_heads

    @property
    def patch_width(self) -> int:
        return 3 * self.patch_size**2


class VisionLayerWeights:
    def __init__(self, cfg: VisionConfig, weights: Weights) -> None:
        D, F = cfg.width, cfg.ffn_width
        weights.unfuse("attn_qkv", attn_q=D, attn_k=D, attn_v=D)
        self.ln1 = weights.layer_norm("ln1", D)
        self.attn_qkv = [weights.linear(f"attn_{part}", D, D) for part in "qkv"]
        self.attn_out = weights.linear("attn_out", D, D)
        self.ln2 = weights.layer_norm("ln2", D)
        self.ffn_up = weights.linear("ffn_up", F, D)
        self.ffn_down = weights.linear("ffn_down", D, F)


class VisionEncoder:
    def __init__(self, cfg: VisionConfig, weights: Weights) -> None:
        self.config = cfg
        D = cfg.width
        merged = MERGE**2 * D
        self.patch_embd = weights.linear("v.patch_embd", D, cfg.patch_width)
        self.position_embd = weights.packed("v.position_embd.weight", (cfg.table_side**2, D))
        self.layers = [VisionLayerWeights(cfg, weights.under(f"v.blk.{i}.")) for i in range(cfg.n_layers)]
        self.post_ln = weights.layer_norm("v.post_ln", D)
        self.mm_0 = weights.linear("mm.0", merged, merged)
        self.mm_2 = weights.linear("mm.2", cfg.out_width, merged)

    def inputs(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each patch's pixels with its learned position beside them, and its row and column [2, P]."""
        cfg = self.config
        size = cfg.patch_size
        n_rows, n_columns = pixels.shape[0] // size, pixels.shape[1] // size
        grid = np.indices((n_rows, n_columns)).reshape(2, n_rows // MERGE, MERGE, n_columns // MERGE, MERGE)
        rows, columns = positions = grid.swapaxes(2, 3).reshape(2, -1)  # the patches of a token are adjacent
        patches = pixels.reshape(n_rows, size, n_columns, size, 3)[rows, :, columns]  # [P, y, x, colour]
        patches = ((patches / np.float32(255) - cfg.mean) / cfg.deviation).transpose(0, 3, 1, 2)
        table = dequantize(self.position_embd).reshape(cfg.table_side, cfg.table_side, cfg.width)
        learned = _interpolate(_interpolate(table, n_rows).swapaxes(0, 1), n_columns)[columns, rows]  # [P, D]
        return np.concatenate([patches.reshape(len(rows), -1), learned], axis=1), positions

    def forward(self, ops: Ops, batch: Batch, cache: LayerCache) -> Tensor:
        """From `inputs` to [P, D]. No layer needs another's keys, so they all use one KV cache."""
        cfg = self.config
        n_pixels = cfg.patch_width
        given = ops.given(batch, n_pixels + cfg.width)
        x = linear(ops, ops.columns(given, 0, n_pixels), self.patch_embd)
        x = x + ops.columns(given, n_pixels, n_pixels + cfg.width)
        for w in self.layers:
            normed = layer_norm(ops, x, w.ln1, cfg.norm_eps)
            q, k, v = (
                linear(ops, normed, part).reshape(-1, cfg.n_heads, cfg.head_dim) for part in w.attn_qkv
            )
            ops.store(cache, ops.rope(k, batch, cfg.rope), v, batch)
            heads = ops.attend(ops.rope(q, batch, cfg.rope), cache, batch, 1 / math.sqrt(cfg.head_dim))
            x = x + linear(ops, heads.reshape(-1, cfg.width), w.attn_out)
            up = linear(ops, layer_norm(ops, x, w.ln2, cfg.norm_eps), w.ffn_up)
            x = x + linear(ops, ops.activate(up, "gelu"), w.ffn_down)
        return layer_norm(ops, x, self.post_ln, cfg.norm_eps)

    def merge(self, ops: Ops, batch: Batch) -> Tensor:
        """Four patches side by side become one token. [P / 4, 4 D] -> [P / 4, the text model's width]"""
        x = linear(ops, ops.given(batch, MERGE**2 * self.config.width), self.mm_0)
        return linear(ops, ops.activate(x, "gelu_erf"), self.mm_2)


def for_still_images(cfg: VisionConfig, file: ModelFile, read: bool = True) -> Mapping[str, PackedTensor]:
    """The file has a patch kernel for each of two video frames. A still image is both, so they add up.

    Without `read`, the result has the right shapes only.
    """
    tensors = dict(file.tensors)
    shape = (cfg.width, 3, cfg.patch_size, cfg.patch_size)
    frames = [tensors.pop(name, None) for name in FRAME_KERNELS]
    kernels = [frame for frame in frames if frame and frame.shape == shape]
    if len(kernels) < 2:
        raise ModelFileError(f"{file.path} needs {' and '.join(FRAME_KERNELS)} of shape {shape}")
    both = quantize(dequantize(kernels[0]) + dequantize(kernels[1]), "F32") if read else kernels[0]
    name = FRAME_KERNELS[0]
    return tensors | {name: PackedTensor(both.format, (cfg.width, cfg.patch_width), both.data, name)}


def _interpolate(table: np.ndarray, size: int) -> np.ndarray:
    """Interpolate the first of three axes linearly, with aligned corners."""
    below, share = np.divmod(np.linspace(0, len(table) - 1, size), 1)
    below = below.astype(int)
    share = share.astype(np.float32)[:, None, None]
    return (1 - share) * table[below] + share * table[np.minimum(below + 1, len(table) - 1)]
