"""An mmproj (multimodal projector) file: a model's vision encoder. Counterpart: llama.cpp's `mtmd_context`.

Opening one reads its header only. `prepare` decodes an image and cuts it into tiles, which settles how many
tokens it takes. The encoder is loaded, and run, when somebody first wants a tile's embeddings.
"""

import hashlib
import threading
from dataclasses import dataclass

import numpy as np

from refllm.backends import Backend
from refllm.files import ModelFile
from refllm.files.file_guard import FileGuard
from refllm.machine import after_fork
from refllm.models.config import Config
from refllm.models.pictures import decode_picture
from refllm.models.vision import Preprocessor, VisionEncoder, projector_type_of
from refllm.models.vision.encoding import Encoding, Pieces, Watch, finished
from refllm.models.vision.qwen import IMAGE_END, IMAGE_PAD, IMAGE_START
from refllm.models.weights import DryRunWeights, Weights

__all__ = ["IMAGE_END", "IMAGE_PAD", "IMAGE_START", "ImageEmbedding", "PreparedImage", "Projector"]


def open_preprocessor(
    file: ModelFile, text: Config, min_tokens: int | None = None, max_tokens: int | None = None
) -> Preprocessor:
    """`text` describes the model that will read the images."""
    kind = projector_type_of(file)
    return kind.preprocessor(file, kind.encoder.read_config(file), text, min_tokens, max_tokens)


class Projector:
    def __init__(
        self,
        file: ModelFile,
        backend: Backend,
        text: Config,
        *,
        min_tokens: int | None = None,
        max_tokens: int | None = None,
        cache_type: str = "f16",
    ) -> None:
        self.file = file
        self.backend = backend
        self.preprocessor = open_preprocessor(file, text, min_tokens, max_tokens)
        self.config = self.preprocessor.config
        self.min_tokens = self.preprocessor.min_tokens
        self.max_tokens = self.preprocessor.max_tokens
        self._encoder_class = projector_type_of(file).encoder
        dry_run = DryRunWeights(self._encoder_class.tensors_of(self.config, file, read=False))
        self._encoder_class(self.config, dry_run)
        dry_run.refuse_unused()

        self._cache_type = cache_type
        self._files = FileGuard(file.tensors.values())
        self._encoder: VisionEncoder | None = None
        self._idle: Encoding | None = None  # kept for the next tile, which then records nothing
        self._lock = threading.Lock()
        after_fork(self, Projector._forget_other_threads)

    def prepare(self, data: bytes) -> "PreparedImage":
        """Check, decode and lay out an image file's bytes. It uses no weights, and any thread may call it."""
        layout = self.preprocessor.layout(decode_picture(data))
        return PreparedImage(
            [part if isinstance(part, str) else ImageEmbedding(self, part) for part in layout]
        )

    def encode(self, pixels: np.ndarray) -> np.ndarray:
        """A tile, uint8 [height, width, 3] -> [tokens, D], with any DeepStack embeddings beside them."""
        return finished(self.encode_in_pieces(pixels))

    def encode_in_pieces(self, pixels: np.ndarray, watch: Watch | None = None) -> Pieces:
        """As `encode`. Dropping the generator abandons the work."""
        with self._files.unchanged():
            encoding = self._take_encoding(pixels[..., 0].size // self.config.patch_size**2)
        pieces = encoding.pieces(pixels, watch)
        while True:
            with self._files.unchanged():
                try:
                    next(pieces)
                except StopIteration as end:
                    self._idle = encoding
                    return end.value
            yield

    def _take_encoding(self, n_patches: int) -> Encoding:
        with self._lock:
            if self._encoder is None:
                tensors = self._encoder_class.tensors_of(self.config, self.file, read=True)
                self._encoder = self._encoder_class(self.config, Weights(tensors, self.backend))
            idle = self._idle
            self._idle = None
            if idle is not None and idle.max_patches >= n_patches:
                return idle
            return Encoding(self._encoder, n_patches, self._cache_type)

    def _forget_other_threads(self) -> None:
        self._lock = threading.Lock()


class ImageEmbedding:
    """One tile as the text model sees it: `rows` x `columns` tokens, in one run of embeddings."""

    def __init__(self, projector: Projector, pixels: np.ndarray) -> None:
        preprocessor = projector.preprocessor
        self._projector = projector
        self._m_rope = preprocessor.m_rope
        self._embeddings: np.ndarray | None = None
        self.pixels = pixels
        self.rows, self.columns = (side // projector.config.token_size for side in pixels.shape[:2])
        self.mask = preprocessor.mask
        self.n_tokens = preprocessor.n_tokens(self.rows, self.columns)
        # How far the tile advances the position of the text after it.
        self.n_positions = max(self.rows, self.columns) if self._m_rope else self.n_tokens
        self.digest = hashlib.sha256(f"{self.rows}x{self.columns}:".encode() + pixels.tobytes()).digest()

    def positions(self, start: int) -> np.ndarray:
        """For a tile that follows `start` positions. M-RoPE's axes are time, row and column. -> [axes, N]"""
        if not self._m_rope:
            return start + np.arange(self.n_tokens, dtype=np.int32)[None]
        return start + np.indices((1, self.rows, self.columns), np.int32).reshape(3, -1)

    @property
    def embeddings(self) -> np.ndarray:
        return finished(self.encode_in_pieces())

    def encode_in_pieces(self, watch: Watch | None = None) -> Pieces:
        """The result is remembered, unless hooks had a hand in it."""
        if watch:
            return (yield from self._projector.encode_in_pieces(self.pixels, watch))
        if self._embeddings is None:
            self._embeddings = yield from self._projector.encode_in_pieces(self.pixels)
        return self._embeddings


@dataclass(frozen=True, eq=False)
class PreparedImage:
    parts: list[str | ImageEmbedding]  # its tiles, and the markers around them

    @property
    def tiles(self) -> list[ImageEmbedding]:
        return [part for part in self.parts if isinstance(part, ImageEmbedding)]

    @property
    def n_tokens(self) -> int:
        """Without the markers."""
        return sum(tile.n_tokens for tile in self.tiles)
