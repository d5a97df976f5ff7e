"""The sizes of a vision encoder, from an mmproj file's `clip.vision.*` keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from refllm.backends import Rope
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import ModelFile
from refllm.models.config import MAX_LAYERS
from refllm.models.settings import Settings

SECTION = "clip.vision"
ROW, COLUMN = 0, 1  # the axes of a patch's position


@dataclass(frozen=True)
class VisionConfig:
    n_layers: int
    width: int
    ffn_width: int
    n_heads: int
    out_width: int  # the text model's
    patch_size: int
    image_size: int  # in pixels, of the square that the learned positions cover
    merge: int  # patches along each side of a token
    norm_eps: float
    activation: str
    mean: np.ndarray  # [3], of pixels from 0 to 1
    deviation: np.ndarray  # [3]
    rope: Rope | None = None
    window: int = 0  # tokens along each side of an attention window
    windowed_layers: frozenset[int] = frozenset()
    deepstack_layers: tuple[int, ...] = ()  # whose output also goes to the text model
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # for sizes that no key states

    @classmethod
    def read(
        cls, file: ModelFile, merge_key: str, usual_merge: int, only_activation: str | None = None
    ) -> Self:
        settings = Settings(file, SECTION)
        width = settings.count("embedding_length", at_most=2**16)
        n_heads = settings.count("attention.head_count")
        if width % (4 * n_heads):
            raise ModelFileError(f"{file.path}: a width of {width} does not suit {n_heads} heads")
        mean = settings.get("image_mean", np.ndarray).astype(np.float32)
        deviation = settings.get("image_std", np.ndarray).astype(np.float32)
        if not (mean.shape == deviation.shape == (3,) and np.isfinite(mean).all() and deviation.min() > 0):
            raise ModelFileError(f"{file.path}: image_mean and image_std must hold a number for each colour")
        activations = [kind for kind in ("gelu", "silu") if file.get(f"clip.use_{kind}", bool, False)]
        if only_activation:  # earlier converters did not name it
            activations = [only_activation]
        if len(activations) != 1:
            raise UnsupportedError(f"{file.path}: refllm needs one of use_gelu and use_silu")
        shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
        gate = shapes.get("v.blk.0.ffn_gate.weight")  # early Qwen2.5-VL files misstate its width
        patch_size = settings.count("patch_size", at_most=256)
        return cls(
            n_layers=settings.count("block_count", at_most=MAX_LAYERS),
            width=width,
            ffn_width=gate[0] if gate else settings.count("feed_forward_length"),
            n_heads=n_heads,
            out_width=settings.count("projection_dim"),
            patch_size=patch_size,
            image_size=settings.count("image_size", at_least=patch_size, at_most=8192),
            merge=settings.count(merge_key, usual_merge, at_most=16),
            norm_eps=settings.number("attention.layer_norm_epsilon"),
            activation=activations[0],
            mean=mean,
            deviation=deviation,
            shapes=shapes,
        )

    @property
    def head_dim(self) -> int:
        return self.width // self.n_heads

    @property
    def patch_width(self) -> int:
        return 3 * self.patch_size**2

    @property
    def merged_width(self) -> int:
        """Of a token's patches side by side."""
        return self.merge**2 * self.width

    @property
    def token_size(self) -> int:
        """Pixels along each side of a token."""
        return self.merge * self.patch_size

    @property
    def table_side(self) -> int:
        """Learned positions along each side of their square."""
        return self.image_size // self.patch_size

    def rows_of(self, name: str) -> int:
        """The first size of a tensor that the file must have."""
        if name not in self.shapes:
            raise ModelFileError(f"the file has no tensor {name}")
        return self.shapes[name][0]
