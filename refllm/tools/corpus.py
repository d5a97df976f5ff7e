"""What `perplexity` and `imatrix` share: a model, and a text cut into chunks as llama.cpp's tools cut it."""

import numpy as np

from refllm.api.loading import LoadOptions, open_file
from refllm.errors import InvalidInputError, UnsupportedError
from refllm.files import ModelFile
from refllm.files.opening import ModelSource
from refllm.models import architecture_of
from refllm.text import Tokenizer

MIN_CONTEXT = 8


def open_causal_model(source: ModelSource, options: LoadOptions) -> ModelFile:
    """Open a causal language model. A `ModelFile` is taken as it is, edited tensors and all."""
    file = source if isinstance(source, ModelFile) else open_file(source, options)
    if not architecture_of(file).read_config(file).causal:
        raise UnsupportedError(f"{file.path} makes embeddings, and predicts no text")
    return file


def text_chunks(
    file: ModelFile,
    text: str,
    n_ctx: int,
    limit: int | None = None,
    parse_special: bool = False,
    remedy: str = "give more text or a smaller -c",
) -> list[list[int]]:
    """Up to `limit` chunks of exactly `n_ctx` tokens. If the model adds BOS, each starts with it instead."""
    if n_ctx < MIN_CONTEXT:
        raise InvalidInputError(f"the context must be at least {MIN_CONTEXT} tokens, not {n_ctx}")
    if limit is not None and limit < 1:
        raise InvalidInputError(f"the number of chunks must be at least 1, not {limit}")
    tokenizer = Tokenizer(file)
    tokens = tokenizer.encode(text, add_special=True, parse_special=parse_special)
    if len(tokens) < n_ctx:
        raise InvalidInputError(f"the text has {len(tokens)} tokens, and one chunk needs {n_ctx}; {remedy}")
    return with_bos(tokenizer, np.reshape(tokens[: len(tokens) - len(tokens) % n_ctx], (-1, n_ctx))[:limit])


def with_bos(tokenizer: Tokenizer, chunks: np.ndarray) -> list[list[int]]:
    chunks = chunks.copy()
    if tokenizer.add_bos and tokenizer.bos is not None:
        chunks[:, 0] = tokenizer.bos
    return chunks.tolist()
