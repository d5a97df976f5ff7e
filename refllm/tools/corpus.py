"""Cut a text into the chunks that `perplexity` and `imatrix` run, as llama.cpp's tools cut it."""

import os

import numpy as np

from refllm.errors import InvalidInputError
from refllm.files import ModelFile
from refllm.text import Tokenizer

ModelSource = ModelFile | str | os.PathLike[str]
MIN_CONTEXT = 8


def text_chunks(
    file: ModelFile, text: str, n_ctx: int, limit: int | None = None, parse_special: bool = False
) -> list[list[int]]:
    """Up to `limit` runs of exactly `n_ctx` tokens. If the model wants BOS, it replaces each one's first."""
    if n_ctx < MIN_CONTEXT:
        raise InvalidInputError(f"the context must be at least {MIN_CONTEXT} tokens, not {n_ctx}")
    if limit is not None and limit < 1:
        raise InvalidInputError(f"the number of chunks must be at least 1, not {limit}")
    tokenizer = Tokenizer(file)
    tokens = tokenizer.encode(text, add_special=True, parse_special=parse_special)
    if len(tokens) < n_ctx:
        raise InvalidInputError(
            f"the text has {len(tokens)} tokens, and one chunk needs {n_ctx}; give more text or a smaller -c"
        )
    chunks = np.reshape(tokens[: len(tokens) - len(tokens) % n_ctx], (-1, n_ctx))[:limit]
    if tokenizer.add_bos and tokenizer.bos is not None:
        chunks[:, 0] = tokenizer.bos
    return chunks.tolist()
