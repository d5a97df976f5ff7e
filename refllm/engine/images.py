"""Prompts that hold images.

An image is a run of embeddings. In the prompt, any valid tokens stand in its place. Their cache key is a
negative number made from the image's digest, so the prefix cache tells two images apart. With M-RoPE an image
takes fewer positions than tokens, so after one a token's position is no longer its index.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

import numpy as np

from refllm.engine.runner import Chunk
from refllm.errors import InvalidInputError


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
        """[N, D]. Read in the thread that runs the engine, and only if the cache lacks the image."""


class ImageRuns:
    """The images of one prompt, by the index of their first token."""

    def __init__(self, images: Mapping[int, Image], n_tokens: int) -> None:
        self._runs: list[tuple[range, Image]] = []
        for start, image in sorted(images.items()):
            run = range(start, start + image.positions(0).shape[1])
            if start < (self._runs[-1][0].stop if self._runs else 0) or not start < run.stop <= n_tokens:
                raise InvalidInputError(
                    f"an image of {len(run)} tokens at index {start} overlaps another, "
                    f"or lies outside the prompt's {n_tokens} tokens"
                )
            self._runs.append((run, image))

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

    def complete(self, chunk: Chunk, width: int) -> Chunk:
        """Give a chunk its positions and, if it is part of an image, its embeddings."""
        start = len(chunk.sequence.tokens)
        for run, image in self._runs:
            if start in run:
                if (shape := image.embeddings.shape) != (len(run), width):
                    raise InvalidInputError(
                        f"an image's embeddings have shape {shape}, not {(len(run), width)}"
                    )
                rows = slice(start - run.start, start - run.start + len(chunk.tokens))
                positions = image.positions(self.position_of(run.start))[:, rows]
                return replace(chunk, embeddings=image.embeddings[rows], positions=positions)
        return replace(chunk, positions=np.arange(len(chunk.tokens))[None] + self.position_of(start))
