"""An mmproj (multimodal projector) file: a model's vision encoder. Counterpart: llama.cpp's `mtmd_context`.

Opening one reads its header only. `prepare` decodes and sizes an image, which settles how many tokens it
takes. The encoder is loaded, and run, when somebody first reads an image's `embeddings`.
"""

import hashlib
import math
import threading
from functools import cached_property, partial

import numpy as np

from refllm.backends import Backend, Batch, CacheSpec, Span
from refllm.backends.batch import pages_for
from refllm.backends.interface import Forward
from refllm.errors import InvalidInputError, ModelFileError
from refllm.files import ModelFile
from refllm.files.file_guard import FileGuard
from refllm.machine import after_fork
from refllm.models.config import Config
from refllm.models.pictures import read_pixels
from refllm.models.settings import Settings
from refllm.models.vision import MERGE, VisionConfig, VisionEncoder, for_still_images
from refllm.models.weights import DryRunWeights, Weights

# In a prompt, an image is IMAGE_START, one IMAGE_PAD for each of its tokens, and IMAGE_END.
IMAGE_START, IMAGE_PAD, IMAGE_END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
MIN_TOKENS, MAX_TOKENS = 8, 4096  # per image, unless the file or the caller says otherwise
_TOKEN_LIMIT = 16384  # the most that the model was trained on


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
        """`text` describes the model that will read the images."""
        self.file = file
        self.backend = backend
        self.config = VisionConfig.read(file)
        if text.rope.axes is None or text.width != self.config.out_width:
            raise ModelFileError(
                f"{file.path} is for a qwen35 model of width {self.config.out_width}, which this model is not"
            )
        dry_run = DryRunWeights(for_still_images(self.config, file, read=False))
        VisionEncoder(self.config, dry_run)
        dry_run.refuse_unused()

        settings = Settings(file, "clip.vision")
        self._unit = MERGE * self.config.patch_size  # pixels along each side of a token
        area = self._unit**2
        if max_tokens is None:
            max_tokens = max(settings.count("image_max_pixels", MAX_TOKENS * area) // area, min_tokens or 1)
        if min_tokens is None:
            min_pixels = settings.count("image_min_pixels", MIN_TOKENS * area)
            min_tokens = min(math.ceil(min_pixels / area), max_tokens)
        if not 1 <= min_tokens <= max_tokens <= _TOKEN_LIMIT:
            raise InvalidInputError(
                f"an image may take 1 to {_TOKEN_LIMIT} tokens, not {min_tokens} to {max_tokens}"
            )
        self.min_tokens, self.max_tokens = min_tokens, max_tokens
        self._cache_spec = CacheSpec(self.config.n_heads, self.config.head_dim, cache_type, cache_type)
        self._encoder: VisionEncoder | None = None
        self._lock = threading.Lock()
        after_fork(self, lambda owner: setattr(owner, "_lock", threading.Lock()))

    def prepare(self, data: bytes) -> "ImageEmbedding":
        """Check and decode an image file's bytes. It uses no weights, and any thread may call it."""
        pixels = read_pixels(data, self._unit, self.min_tokens, self.max_tokens)
        return ImageEmbedding(self, pixels, len(pixels) // self._unit, pixels.shape[1] // self._unit)

    def encode(self, pixels: np.ndarray) -> np.ndarray:
        """uint8 [height, width, 3] -> [tokens, the text model's width], row by row."""
        with self._lock, FileGuard(self.file.tensors.values()).unchanged():
            if self._encoder is None:
                weights = Weights(for_still_images(self.config, self.file), self.backend)
                self._encoder = VisionEncoder(self.config, weights)
            inputs, positions = self._encoder.inputs(pixels)
            cache = self.backend.new_cache(self._cache_spec, pages_for(len(inputs)))
            patches = self._run(partial(self._encoder.forward, cache=cache), inputs, positions)
            return self._run(self._encoder.merge, patches.reshape(len(patches) // MERGE**2, -1))

    def _run(self, forward: Forward, rows: np.ndarray, positions: np.ndarray | None = None) -> np.ndarray:
        """Recorded for this image alone, so that its large buffers are freed afterwards."""
        span = Span(0, len(rows), range(pages_for(len(rows))))
        batch = Batch([span], embeddings=rows, positions=positions, causal=False)
        return self.backend.record(forward, len(rows))(batch)


class ImageEmbedding:
    """An image as a text model sees it: `rows` x `columns` tokens."""

    def __init__(self, projector: Projector, pixels: np.ndarray, rows: int, columns: int) -> None:
        self._projector = projector
        self.pixels = pixels
        self.rows, self.columns = rows, columns
        self.n_tokens = rows * columns
        self.n_positions = max(rows, columns)  # how far the image advances the position of the text after it
        self.digest = hashlib.sha256(f"{rows}x{columns}:".encode() + pixels.tobytes()).digest()

    def positions(self, start: int) -> np.ndarray:
        """M-RoPE's time, row and column, for an image that follows `start` positions. -> [3, tokens]"""
        return start + np.indices((1, self.rows, self.columns), np.int32).reshape(3, -1)

    @cached_property
    def embeddings(self) -> np.ndarray:
        return self._projector.encode(self.pixels)
