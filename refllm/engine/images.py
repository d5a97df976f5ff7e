"""Prompts that hold images.

An image is a run of embeddings. In the prompt, any valid tokens stand in its place. Their cache key is a
negative number made from the image's digest, so the prefix cache tells two images apart. With M-RoPE an image
takes fewer positions than tokens, so after one a token's position is no longer its index.

A projector's tile is encoded when the prefill reaches it, a piece at a time, between the scheduler's steps.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from refllm.engine.hooks import Hook, run_hooked_encoder
from refllm.engine.runner import Chunk
from refllm.errors import InvalidInputError
from refllm.models.projector import ImageEmbedding
from refllm.models.vision import Mask
from refllm.models.vision.encoding import Pieces


class Image(Protocol):
    @property
    def digest(self) -> bytes:
        """Of everything that decides the embeddings."""

    @property
    def n_positions(self) -> int:
        """The text after the image resumes this far on."""

    def positions(self, first: int, /) -> np.ndarray:
        """[axes, N]"""

    @property
    def embeddings(self) -> np.ndarray:
        """[N, D], and any DeepStack beside it. Read in the engine's thread, if the cache lacks the image."""


class ImageRuns:
    """The images of one prompt, by the index of their first token."""

    def __init__(self, images: Mapping[int, Image], n_tokens: int, n_batch: int) -> None:
        self._runs: list[tuple[range, Image]] = []
        for start, image in sorted(images.items()):
            run = range(start, start + image.positions(0).shape[1])
            if start < (self._runs[-1][0].stop if self._runs else 0) or not start < run.stop <= n_tokens:
                raise InvalidInputError(
                    f"an image of {len(run)} tokens at index {start} overlaps another, "
                    f"or lies outside the prompt's {n_tokens} tokens"
                )
            if _mask_of(image) is not Mask.CAUSAL and len(run) > n_batch:
                raise InvalidInputError(
                    f"this model reads an image whole, and {len(run)} tokens exceed a batch of {n_batch}"
                )
            self._runs.append((run, image))
        self._encoded: dict[range, np.ndarray] = {}  # of the tile that the prefill is in
        self._under_way: dict[range, Pieces] = {}

    @property
    def ends(self) -> list[int]:
        return [run.stop for run, _ in self._runs]

    def cache_keys(self, tokens: list[int]) -> list[int]:
        """The tokens as the prefix cache knows them."""
        keys = list(tokens)
        for run, image in self._runs:
            keys[run.start : run.stop] = [-1 - int.from_bytes(image.digest)] * len(run)
        return keys

    def boundary(self, start: int, stop: int) -> int:
        """Where a chunk [start, stop) has to end in order to be all text or all one image."""
        return min([stop, *(edge for run, _ in self._runs for edge in (run.start, run.stop) if edge > start)])

    def position_of(self, index: int) -> int:
        """Of a text token, or of the first token of an image."""
        return index - sum(len(run) - image.n_positions for run, image in self._runs if run.stop <= index)

    def at_once(self, start: int) -> int:
        """How many tokens from `start` on attend to each other, and so must be in one chunk. Usually none."""
        whole = (run for run, image in self._runs if start in run and _mask_of(image) is not Mask.CAUSAL)
        return next((run.stop - start for run in whole), 0)

    @property
    def is_encoding(self) -> bool:
        return bool(self._under_way)

    def needs_encoding(self, start: int) -> bool:
        """Whether the token at `start` has to wait for `encode`."""
        return any(
            start in run and isinstance(image, ImageEmbedding) and run not in self._encoded
            for run, image in self._runs
        )

    def encode(self, start: int, seconds: float, hooks: Sequence[Hook], prompt_index: int) -> None:
        """Work on the tile that holds `start` for about so long, and for at least one piece."""
        run, tile = next(each for each in self._runs if start in each[0])
        assert isinstance(tile, ImageEmbedding)
        hooks = [hook for hook in hooks if hook.sees_images]
        watch = partial(run_hooked_encoder, hooks, prompt_index) if hooks else None
        pieces = self._under_way.pop(run, None) or tile.encode_in_pieces(watch)  # after an error, it restarts
        deadline = time.perf_counter() + seconds
        try:
            next(pieces)
            while time.perf_counter() < deadline:
                next(pieces)
        except StopIteration as end:
            self._encoded = {run: end.value}
        else:
            self._under_way = {run: pieces}

    def release(self) -> None:
        """Free the memory of an encoding that nobody waits for any more."""
        self._under_way = {}
        self._encoded = {}

    def complete(self, chunk: Chunk, width: int) -> Chunk:
        """Give a chunk its positions and, if it is part of an image, its embeddings."""
        start = len(chunk.sequence.tokens)
        for run, image in self._runs:
            if start in run:
                embeddings = self._encoded[run] if isinstance(image, ImageEmbedding) else image.embeddings
                if embeddings.ndim != 2 or len(embeddings) != len(run) or embeddings.shape[1] % width:
                    raise InvalidInputError(
                        f"an image's embeddings have shape {embeddings.shape}, not {(len(run), width)}"
                    )
                rows = slice(start - run.start, start - run.start + len(chunk.tokens))
                positions = image.positions(self.position_of(run.start))[:, rows]
                return replace(chunk, embeddings=embeddings[rows], positions=positions, mask=_mask_of(image))
        return replace(chunk, positions=np.arange(len(chunk.tokens))[None] + self.position_of(start))


def _mask_of(image: Image) -> Mask:
    return image.mask if isinstance(image, ImageEmbedding) else Mask.CAUSAL
