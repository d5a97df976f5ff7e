"""`/v1/embeddings`, and llama-server's `/embedding`, which can also give a vector for each token."""

import base64

import numpy as np

from refllm.api import embedding_reply
from refllm.api.embedding import check_text, naming, truncated
from refllm.errors import InvalidInputError
from refllm.server import prompts
from refllm.server.schema import EmbeddingRequest, Json
from refllm.server.service import Ticket
from refllm.server.settings import MAX_EMBEDDING_VALUES, MAX_EMBEDDINGS

HOW_TO_TRUNCATE = '; send "truncate": true, or start the server with --truncate-embeddings, to cut it'


async def openai_embeddings(ticket: Ticket, body: EmbeddingRequest) -> Json:
    if _pooling(ticket) == "rank":
        raise InvalidInputError("this model is a reranker, which gives scores: use /v1/rerank")
    if _pooling(ticket) == "none":
        raise InvalidInputError(
            "OpenAI's format needs one vector for a text: set --pooling, or use /embedding"
        )
    vectors, n_tokens = await _embed(ticket, body)

    def entry(index: int, vector: np.ndarray) -> Json:
        plain = {"object": "embedding", "embedding": vector, "index": index}
        if body.encoding_format == "float":
            return plain
        packed = base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return plain | {"embedding": packed, "encoding_format": "base64"}

    data = await ticket.in_thread(lambda: [entry(index, vector) for index, vector in enumerate(vectors)])
    return embedding_reply(body.model or ticket.service.name, [], n_tokens) | {"data": data}


async def native_embeddings(ticket: Ticket, body: EmbeddingRequest) -> list[Json]:
    if body.encoding_format != "float":
        raise InvalidInputError("only /v1/embeddings has encoding_format base64")
    vectors, _ = await _embed(ticket, body)
    return [{"index": i, "embedding": list(np.atleast_2d(rows))} for i, rows in enumerate(vectors)]


def _pooling(ticket: Ticket) -> str | None:
    return ticket.settings.pooling or ticket.model.pooling


async def _embed(ticket: Ticket, body: EmbeddingRequest) -> tuple[list[np.ndarray], int]:
    model = ticket.model
    pooling = _pooling(ticket)
    width = model.pooler.width
    if (body.dimensions or 0) > width:
        raise InvalidInputError(f"dimensions is {body.dimensions}, but this model's vectors have {width}")

    def encode(index: int, text: object) -> list[int]:
        ticket.checkpoint()
        with naming(f"input {index}"):
            tokens = prompts.encode(model, text)
        if truncate and tokens:
            tokens = truncated(model, tokens, n_closing=int(tokens[-1] in model.vocabulary.control))
        return check_text(model, tokens, f"input {index}", HOW_TO_TRUNCATE)

    truncate = ticket.settings.truncate_embeddings if body.truncate is None else body.truncate
    given = prompts.split_prompts(body.input, "input", MAX_EMBEDDINGS)
    texts = await ticket.in_thread(lambda: [encode(index, text) for index, text in enumerate(given)])
    n_tokens = sum(map(len, texts))
    n_values = width * (n_tokens if pooling == "none" else len(texts))
    if n_values > MAX_EMBEDDING_VALUES:
        raise InvalidInputError(
            f"these vectors would have {n_values} numbers; one request may have {MAX_EMBEDDING_VALUES}"
        )
    vectors = [vector[..., : body.dimensions] for vector in await ticket.embed(texts, pooling)]
    if body.embd_normalize >= 0 and pooling not in ("none", "rank"):
        vectors = [vector / max(_norm(vector, body.embd_normalize), np.float32(1e-30)) for vector in vectors]
    return vectors, n_tokens


def _norm(vector: np.ndarray, p: int) -> np.floating:
    """The p-norm. As in llama.cpp, 0 asks for the scale that fits the largest element into an int16."""
    if p == 2:
        return np.linalg.norm(vector)
    largest = np.abs(vector).max()
    if p == 0 or not largest:
        return largest / np.float32(32760)
    return largest * np.linalg.norm(vector / largest, p)  # scaled first, or a large p would overflow
