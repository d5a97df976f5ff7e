"""From a picture to its place in a prompt: tiles of pixels, and the markers around them.

Counterparts: transformers' processors, and llama.cpp's `mtmd_image_preprocessor` with `mtmd_tokenize`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from refllm.errors import InvalidInputError, ModelFileError
from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.settings import Settings
from refllm.models.vision.config import SECTION, VisionConfig
from refllm.models.vision.masks import Mask

if TYPE_CHECKING:
    from PIL.Image import Image

TOKEN_LIMIT = 16384  # for one image: the most that any of these models was trained on
Layout = list[str | np.ndarray]  # text, in which special tokens count, and tiles: uint8 [height, width, 3]


class Preprocessor(ABC):
    """It reads no weights. `min_tokens` and `max_tokens` are the user's limits for one image, if any."""

    markers: tuple[str, ...]  # special tokens that the text model must have
    filler: str  # the token that stands for each embedding in a list of ids
    margin = ""  # text on each side of an image, which is tokenized together with its neighbours
    follows_role_closely = False  # no space comes between the role and an image that opens a message
    m_rope = False  # a token has a row and a column in the text model, and not one position
    mask = Mask.CAUSAL

    def __init__(
        self, file: ModelFile, cfg: VisionConfig, text: Config, min_tokens: int | None, max_tokens: int | None
    ) -> None:
        self.config = cfg
        self.settings = Settings(file, SECTION)
        if text.width != cfg.out_width or (self.m_rope and text.rope.axes is None):
            kind = "a Qwen-VL or qwen35 model" if self.m_rope else "a model"
            raise ModelFileError(
                f"{file.path} is for {kind} of width {cfg.out_width}, which this model is not"
            )
        self.read_settings(text)
        fewest, most = self.usual_limits()
        self.max_tokens = max(most, min_tokens or 1) if max_tokens is None else max_tokens
        self.min_tokens = min(fewest, self.max_tokens) if min_tokens is None else min_tokens
        if not 1 <= self.min_tokens <= self.max_tokens <= TOKEN_LIMIT:
            raise InvalidInputError(
                f"an image may take 1 to {TOKEN_LIMIT} tokens, not {self.min_tokens} to {self.max_tokens}"
            )
        self.check_limits()

    def read_settings(self, text: Config) -> None:  # noqa: B027
        """Whatever else the family needs from `self.settings`."""

    @abstractmethod
    def usual_limits(self) -> tuple[int, int]:
        """The fewest and the most tokens for an image, unless the user says otherwise."""

    def check_limits(self) -> None:  # noqa: B027
        """Refuse limits that this family cannot keep to."""

    @abstractmethod
    def layout(self, picture: "Image") -> Layout: ...

    @property
    def largest_tile(self) -> int:
        """In tokens."""
        return self.max_tokens

    def n_tokens(self, rows: int, columns: int) -> int:
        """The embeddings of a tile of this many tokens down and across."""
        return rows * columns

    def limits_in_file(self, fewest: int, most: int) -> tuple[int, int]:
        """A file may state other limits than these, in pixels."""
        area = self.config.token_size**2
        min_pixels = self.settings.count("image_min_pixels", fewest * area)
        return math.ceil(min_pixels / area), self.settings.count("image_max_pixels", most * area) // area

    def need_room_for(self, n_tokens: int) -> None:
        """For families with tiles of one size."""
        if not self.min_tokens <= n_tokens <= self.max_tokens:
            raise InvalidInputError(
                f"this projector's tiles are {n_tokens} tokens each, so its limits must allow that many, "
                f"not {self.min_tokens} to {self.max_tokens}"
            )

    def scaled(self, picture: "Image", rows: int, columns: int, method: str) -> np.ndarray:
        """The picture, stretched to this many tokens."""
        size = self.config.token_size
        return np.asarray(resized(picture, rows * size, columns * size, method))


def resized(picture: "Image", height: int, width: int, method: str) -> "Image":
    from PIL.Image import Resampling

    return picture.resize((width, height), Resampling[method.upper()])


def tiles_of(picture: "Image", size: int) -> Iterator[list[np.ndarray]]:
    """Each row of square tiles."""
    for strip in np.split(np.asarray(picture), picture.height // size):
        yield np.split(strip, picture.width // size, axis=1)
