"""A base model's predictions on a text, kept so that many files can be compared with it in half the time.

The file has a header, the text's tokens, and for each scored token a log-probability of 16 bits for every
entry of the vocabulary. Counterpart: the file of llama-perplexity's `--kl-divergence-base`.
"""

import os
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from refllm.files.atomic import atomic_write
from refllm.files.mapped import MappedFile

MAGIC = b"_logits_"
FLOOR = -16  # llama.cpp keeps no logit further below the largest, and sums no smaller log-probability
_HEADER = struct.Struct("<8siii")  # the magic, the tokens in a chunk, the vocabulary's size, the chunks


def _record(n_vocab: int) -> np.dtype:
    """log p = lowest + step * code"""
    return np.dtype([("step", "<f4"), ("lowest", "<f4"), ("codes", "<u2", (n_vocab + n_vocab % 2,))])


class BaseLogits:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = file = MappedFile(path)
        if file.size < _HEADER.size or file.bytes[:8] != MAGIC:
            raise file.error("does not hold a base model's logits; --kl-divergence-base writes those")
        _, self.n_ctx, self.n_vocab, n_chunks = _HEADER.unpack(file.bytes[: _HEADER.size])
        self._n_scored = self.n_ctx - 1 - self.n_ctx // 2
        if min(self._n_scored, self.n_vocab, n_chunks) < 1 or self.n_vocab > 2**24:
            raise file.damaged("its header has an impossible size")
        self._start = _HEADER.size + 4 * n_chunks * self.n_ctx
        self._chunk_bytes = self._n_scored * _record(self.n_vocab).itemsize
        if file.size < self._start + n_chunks * self._chunk_bytes:
            raise file.damaged(f"it is too short for its {n_chunks} chunks")
        self.chunks = file.view(_HEADER.size, self._start - _HEADER.size).view("<i4").reshape(n_chunks, -1)
        if not ((self.chunks >= 0) & (self.chunks < self.n_vocab)).all():
            raise file.damaged("it has tokens outside its vocabulary")

    def log_probabilities(self, chunk: int) -> np.ndarray:
        """[scored tokens, V]"""
        offset = self._start + chunk * self._chunk_bytes
        rows = np.fromfile(self._file.path, _record(self.n_vocab), self._n_scored, offset=offset)
        return rows["lowest"][:, None] + rows["step"][:, None] * rows["codes"][:, : self.n_vocab]


@contextmanager
def write_base_logits(
    path: str | os.PathLike[str],
    chunks: list[list[int]],
    n_vocab: int,
    inputs: Iterable[str | os.PathLike[str]],
) -> Iterator[Callable[[np.ndarray], None]]:
    """Gives a function to call with the log-probabilities [V] of each scored token. Writes atomically."""
    with atomic_write(path, inputs) as file:
        file.write(_HEADER.pack(MAGIC, len(chunks[0]), n_vocab, len(chunks)))
        file.write(np.array(chunks, "<i4").tobytes())

        def add(log_p: np.ndarray) -> None:
            row = np.zeros((), _record(n_vocab))
            lowest = max(log_p.min(), log_p.max() + FLOOR)
            step = (log_p.max() - lowest) / 65535
            row["step"] = step
            row["lowest"] = lowest
            row["codes"][:n_vocab] = np.rint(np.maximum(log_p - lowest, 0) / (step or 1))
            file.write(row.tobytes())

        yield add
